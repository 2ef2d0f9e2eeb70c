"""TRL's names for our settings, so that an error can answer one with ours. docs/reference/trl.md has them too."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from lit_rl.errors import require

Init = TypeVar("Init", bound=Callable[..., None])

# Each of TRL's names has our key in a config, and then anything that a plain renaming would get wrong.
TRL_NAMES = {
    "model": "model.policy",
    "model_name_or_path": "model.policy",
    "model_revision": "model.revision",
    "processing_class": "model.tokenizer",
    "reward_funcs": "model.rewards",
    "train_dataset": "data.train",
    "dataset_name": "data.train",
    "eval_dataset": "data.val",
    "shuffle_dataset": "data.shuffle",
    "chat_template_kwargs": "data.chat_template_kwargs",
    "num_generations": "model.group_size",
    "num_generations_eval": "model.val_samples",
    "generation_batch_size": "data.batch_size, which counts prompts and not completions",
    "per_device_train_batch_size": "model.micro_batch_tokens, which counts tokens and changes no result",
    "gradient_accumulation_steps": "model.micro_batch_tokens, as gradients accumulate by themselves over the batch",
    "steps_per_generation": "model.minibatches, which counts the updates in a pass over a rollout",
    "num_iterations": "model.epochs",
    "max_steps": "trainer.max_steps, which counts rollouts and not updates",
    "num_train_epochs": "trainer.max_epochs",
    "eval_steps": "trainer.val_check_interval",
    "max_completion_length": "model.sampling.max_new_tokens",
    "temperature": "model.sampling.temperature",
    "top_p": "model.sampling.top_p",
    "top_k": "model.sampling.top_k",
    "learning_rate": "model.lr",
    "lr_scheduler_type": "model.lr_schedule",
    "optim": "model.optimizer",
    "weight_decay": "model.optimizer, which takes it as an argument",
    "beta": "model.kl_coef",
    "sync_ref_model": "trainer.callbacks, with RefreshReference(every_n_steps)",
    "ref_model_sync_steps": "trainer.callbacks, with RefreshReference(every_n_steps)",
    "loss_type": "model.objective, together with an aggregation",
    "epsilon": "model.objective, as Clipped(epsilon)",
    "epsilon_high": "model.objective, as Clipped(epsilon_high)",
    "delta": "model.objective, as Clipped(dual_clip)",
    "importance_sampling_level": "model.objective, as GSPO()",
    "scale_rewards": "model.advantage, as GroupNormalized(scale)",
    "multi_objective_aggregation": "model.advantage, as GDPO()",
    "top_entropy_quantile": "model.top_entropy_fraction",
    "mask_truncated_completions": "model.mask_truncated",
    "tools": "model.environment, as Tools(functions)",
    "environment_factory": "model.environment, as Tools(the_class)",
    "max_tool_calling_iterations": "model.limits.max_turns, which also counts the last turn",
    "peft_config": "model.lora",
    "use_peft": "model.lora",
    "gradient_checkpointing": "model.activation_checkpointing",
    "bf16": "trainer.precision, as bf16-mixed",
    "fp16": "trainer.precision, as 16-mixed",
    "output_dir": "trainer.default_root_dir",
    "report_to": "trainer.logger",
    "resume_from_checkpoint": "ckpt_path",
    "use_vllm": "model.sampler, as VLLM() or VLLMServer(url)",
    "vllm_mode": "model.sampler, as VLLM() or VLLMServer(url)",
}
OWNERS = {"model": "the module's", "data": "RLDataModule's", "trainer": "the Trainer's"}


def in_a_config(name: str) -> str:
    """Return a sentence, with a space before it, that gives our key for one of TRL's names, or "" for any other."""
    return f" TRL's {name} is {TRL_NAMES[name]}." if name in TRL_NAMES else ""


def in_python(name: str) -> str:
    """Return a sentence that says which object takes one of TRL's arguments, and under what name."""
    section, dot, rest = TRL_NAMES[name].partition(".")
    owner, setting = (OWNERS[section], rest) if dot else ("Trainer.fit's", section)
    return f"TRL's {name} is {owner} {setting}."


def answering_trl(init: Init) -> Init:
    """Have an `__init__` answer the keywords of TRL's that it lacks with ours. Its signature stays as it is."""
    foreign = TRL_NAMES.keys() - inspect.signature(init).parameters.keys()

    @wraps(init)
    def checked(self: object, *args: Any, **kwargs: Any) -> None:
        names = [name for name in kwargs if name in foreign]
        require(not names, " ".join([f"{type(self).__name__} takes no {', '.join(names)}.", *map(in_python, names)]))
        init(self, *args, **kwargs)

    return cast(Init, checked)
