"""A workload's sampling alone, on transformers' continuous batching."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks.measure import Job


@torch.inference_mode()
def main():
    job = Job()
    settings, batch = job.settings, job.settings["prompts"]
    dtype = torch.bfloat16 if "bf16" in settings["precision"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(settings["policy"], dtype=dtype)
    model.to("cuda" if settings["cuda"] else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(settings["policy"])
    generation = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=settings["new_tokens"],
        num_return_sequences=settings["group_size"],  # so that a group shares its prompt
        eos_token_id=tokenizer.eos_token_id,
    )
    # Its defaults take most of the memory, and flash attention and CUDA graphs where it can use them.
    batching = ContinuousBatchingConfig() if settings["cuda"] else ContinuousBatchingConfig(max_memory_percent=0.05)
    generate = job.timed("sample", model.generate_batch)
    job.start()
    for step in range(settings["steps"]):
        prompts = tokenizer([row["prompt"] for row in settings["rows"][step * batch : (step + 1) * batch]]).input_ids
        # A persistent manager keeps its cache and graphs from step to step.
        outputs = generate(prompts, generation, batching, persistent_manager=True).values()
        if errors := [output.error for output in outputs if output.error]:  # which it only logs
            raise RuntimeError(errors[0])
        job.add("tokens", sum(len(output.generated_tokens) for output in outputs))
        job.end_step()
    manager = model.init_continuous_batching()
    graphs = "on" if any(manager.continuous_batching_config.cuda_graph_booleans) else "off"
    job.finish(f"{model.config._attn_implementation} attention", f"CUDA graphs {graphs}", "not compiled")


if __name__ == "__main__":
    main()
