"""One workload on TRL's GRPOTrainer."""

import tempfile

from datasets import Dataset, Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer, __version__

from benchmarks.measure import Job, TRLRecorder
from benchmarks.workloads import reward

GENERATION_MODES = {
    "generate": {},
    "static_cache": {"cache_implementation": "static"},
    "continuous_batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.25},
    },
}


def model_that_sees(settings):
    """The model and its processor. The tower is frozen, as lit_rl's is, which spares TRL its backward pass."""
    model = AutoModelForImageTextToText.from_pretrained(settings["policy"], dtype="float32")
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    return model, AutoProcessor.from_pretrained(settings["policy"], padding_side="left", **settings["processor"])


def main(folder):
    job = Job()
    settings = job.settings
    function = reward(settings["workload"])

    def counted_reward(completion_ids, **columns):
        job.add("tokens", sum(map(len, completion_ids)))
        return function(completion_ids=completion_ids, **columns)

    config = GRPOConfig(
        output_dir=folder,
        max_steps=settings["steps"],
        num_generations=settings["group_size"],
        per_device_train_batch_size=settings["micro_batch"],
        gradient_accumulation_steps=settings["prompts"] * settings["group_size"] // settings["micro_batch"],
        max_completion_length=settings["new_tokens"],
        beta=settings["kl_coef"],
        learning_rate=settings["lr"],
        lr_scheduler_type=settings.get("lr_schedule", "constant"),
        seed=settings.get("seed", 0),
        bf16=settings["precision"] == "bf16-mixed",
        use_cpu=not settings["cuda"],
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        disable_dropout=True,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **GENERATION_MODES[settings["generation"]],
    )
    rows = Dataset.from_list(settings["rows"])
    model, processor = settings["policy"], None
    if settings.get("processor"):
        model, processor = model_that_sees(settings)
        rows = rows.cast_column("image", Image())
    trainer = GRPOTrainer(model, counted_reward, config, rows, processing_class=processor, callbacks=[TRLRecorder(job)])
    trainer._generate = job.timed("sample", trainer._generate)
    trainer._generate_and_score_completions = job.timed("score", trainer._generate_and_score_completions)
    trainer.train()
    job.finish(
        f"TRL {__version__}", f"micro-batches of {settings['micro_batch']} rows", f"samples by {settings['generation']}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
