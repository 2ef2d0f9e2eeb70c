"""Low-rank adapters, through peft."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers.pytorch_utils import Conv1D

from lit_rl.errors import LitRLError, import_extra, require, warn


@dataclass(frozen=True)
class LoRA:
    """Train low-rank adapters and freeze the rest. A policy that already has an adapter goes on training that one.

    Args:
        rank: The adapters' rank.
        alpha: An adapter's output is scaled by alpha / rank.
        target_modules: The names of the layers to adapt, or "all-linear" for every linear layer but the head.
        base_dtype: The type of the frozen weights. By default it is float32, but under mixed precision, matrices that
            were published in its type stay in it, which changes no result. A model object's are never widened.
    """

    rank: int = 16
    alpha: int = 32
    target_modules: str | list[str] = "all-linear"
    base_dtype: Literal["float32", "bfloat16"] | None = None

    def __post_init__(self) -> None:
        require(self.rank >= 1 and self.alpha > 0, "LoRA's rank and alpha must be positive.")
        require(self.base_dtype in (None, "float32", "bfloat16"), "LoRA's base_dtype must be float32 or bfloat16.")


@dataclass(frozen=True)
class _PeftLoRA(LoRA):
    config: Any = None


def from_peft(given: Any) -> Any:
    """A `LoRA` that keeps all of a `peft.LoraConfig`. Anything else is left as it is."""
    if not hasattr(given, "peft_type"):
        return given
    require(given.peft_type == "LORA", f"lora takes peft's LoraConfig, not its {type(given).__name__}.")
    require(
        given.init_lora_weights in (True, False, "gaussian"),
        f"init_lora_weights={given.init_lora_weights!r} needs data or rewrites the base, which no checkpoint holds. "
        "Leave it at its default.",
    )
    if given.lora_dropout:
        warn("lora_dropout has no effect: dropout is always off, so that what is sampled is what is scored.")
    return _PeftLoRA(given.r, given.lora_alpha, config=given)


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapters in place."""
    return model.get_base_model() if is_adapted(model) else model


def add_adapter(model: Any, lora: LoRA) -> Any:
    peft = import_extra("peft", "lora")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.target_modules,
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    if isinstance(lora, _PeftLoRA):
        task, config = config.task_type, deepcopy(lora.config)  # peft writes into it
        config.task_type, config.inference_mode = task, False
    # Every rank must start from the same adapter, whether or not the user seeded torch. peft draws it on the default
    # device, and then moves it to its layer's.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise LitRLError(
                f"LoRA can't adapt {config.target_modules}. Change lora.target_modules. ({error})"
            ) from None


def load_adapter(base: Any, name: str) -> Any:
    return import_extra("peft", "lora").PeftModel.from_pretrained(base, name, is_trainable=True)


def adapter_base(config_file: str) -> str:
    """The model that a saved adapter was trained on."""
    base = json.loads(Path(config_file).read_text(encoding="utf-8")).get("base_model_name_or_path")
    require(base, f"{config_file} names no base model. Set its base_model_name_or_path.")
    return base
