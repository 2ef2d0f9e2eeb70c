"""Low-rank adapters, through peft."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_rl.backends.tensors import expert_weights
from lit_rl.errors import LitRLError, import_extra, require, summarise, warn

BASE_TYPES = "float32", "bfloat16", "nf4"
ROUTERS = {"router", "gate", "shared_expert_gate"}


@dataclass(frozen=True)
class LoRA:
    """Train low-rank adapters and freeze the rest. A policy that already has an adapter goes on training that one.

    Args:
        rank: The adapters' rank.
        alpha: An adapter's output is scaled by alpha / rank.
        target_modules: The names of the layers to adapt, or "all-linear" for every linear layer and expert of the
            language model, but for its head and its routers.
        base_dtype: The type of the frozen weights. By default it is float32, but under mixed precision, matrices that
            were published in its type stay in it, which changes no result. A model object's are never widened.
            "nf4" packs the linear layers into 4 bits as they load (QLoRA), and needs the qlora extra.
    """

    rank: int = 16
    alpha: int = 32
    target_modules: str | list[str] = "all-linear"
    base_dtype: Literal["float32", "bfloat16", "nf4"] | None = None

    def __post_init__(self) -> None:
        require(self.rank >= 1 and self.alpha > 0, "LoRA's rank and alpha must be positive.")
        require(self.base_dtype in (None, *BASE_TYPES), f"LoRA's base_dtype must be one of {', '.join(BASE_TYPES)}.")


@dataclass(frozen=True)
class _PeftLoRA(LoRA):
    config: Any = None


def from_peft(given: Any) -> Any:
    """Turn a `peft.LoraConfig` into a `LoRA` that keeps all its settings. Anything else is left as it is."""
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
    """Return the transformers model, with any adapters in place."""
    return model.get_base_model() if is_adapted(model) else model


def adopt_experts(model: nn.Module) -> None:
    """Have any adapters on a mixture's experts act at low rank."""
    if is_adapted(model):
        from lit_rl.models.experts import apply_at_low_rank

        apply_at_low_rank(model)


def bypassed_layers(model: nn.Module) -> list[str]:
    """Name the linear layers whose weights Mamba's scan reads without calling them. They can't be adapted or packed."""
    mixers = ((name, part) for name, part in model.named_modules() if hasattr(part, "A_log") and hasattr(part, "D"))
    return [f"{name}.{layer}" for name, mixer in mixers for layer in ("dt_proj", "out_proj") if hasattr(mixer, layer)]


def add_adapter(model: Any, lora: LoRA, towers: Collection[str], peft_targets: bool, revision: str | None) -> Any:
    """Return the model with a new adapter. With `peft_targets`, peft decides which layers the names reach."""
    peft = import_extra("peft", "lora")
    if isinstance(lora, _PeftLoRA):
        config = deepcopy(lora.config)  # peft writes into it
        config.inference_mode = False
    else:
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules, fan_in_fan_out=transposed
        )
        if lora.target_modules == "all-linear" and not peft_targets:
            _target_all(config, model, towers)
    config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    if towers and not peft_targets:
        _exclude(config, towers)
    # Every rank must start from the same adapter, whether or not the user seeded torch. peft draws it on the default
    # device, and then moves it to its layer's.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            return peft.get_peft_model(model, config, revision=revision)
        except ValueError as error:
            asked = lora.config.target_modules if isinstance(lora, _PeftLoRA) else lora.target_modules
            raise LitRLError(f"LoRA can't adapt {asked}. Change lora.target_modules. ({error})") from None


def _target_all(config: Any, model: Any, towers: Collection[str]) -> None:
    """Target linear layers and experts. peft's "all-linear" adapts some routers, and misses some experts."""
    in_towers = tuple(f"{name}." for name in towers)
    experts = [name for name in expert_weights(model) if not name.startswith(in_towers)]
    config.target_modules = {
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not model.get_output_embeddings()
        and not name.startswith(in_towers)
        and not (experts and ROUTERS.intersection(name.split(".")))
    }.difference(bypassed_layers(model))
    if experts:
        config.target_parameters = sorted({".".join(name.split(".")[-2:]) for name in experts})
    if any(name.endswith(".gate_up_proj") for name in experts):
        # Two matrices in one get the rank of both. peft would give it to some families' as it loads the adapter.
        fused = r".*\.gate_up_proj"
        config.rank_pattern, config.alpha_pattern = {fused: 2 * config.r}, {fused: 2 * config.lora_alpha}


def _exclude(config: Any, towers: Collection[str]) -> None:
    own = config.exclude_modules or []
    patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(own)]
    config.exclude_modules = "|".join([*patterns, *(rf"{re.escape(name)}(\..*)?" for name in towers)])


def from_settings(base: Any, settings: dict[str, Any]) -> Any:
    """Add the trainable adapter that a saved config describes. Its weights are yet to be filled in."""
    peft = import_extra("peft", "lora")
    settings = settings | {"inference_mode": False, "base_model_name_or_path": None}
    return peft.get_peft_model(base, peft.PeftConfig.from_peft_type(**settings))


def read_settings(file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(settings := json.loads(file.read_bytes()), dict):
            return settings
    raise LitRLError(f"{file} holds no JSON object. Mend it, or save the model again.")


class SavedAdapter:
    """A trained adapter, in a folder or on the hub."""

    def __init__(self, name: str, revision: str | None, config_file: Path) -> None:
        self.name = name
        self._revision = revision
        config = self._settings = read_settings(config_file)
        self.base, self.base_revision = config.get("base_model_name_or_path", ""), config.get("revision")
        self.task = config.get("task_type")
        require(self.base, f"{config_file} names no base model. Set its base_model_name_or_path.")

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        try:
            weights = import_extra("peft", "lora").load_peft_weights(self.name, "cpu", revision=self._revision)
        except (OSError, ValueError, SafetensorError) as error:
            raise LitRLError(f"Can't read the weights of the adapter '{self.name}'. ({summarise(error)})") from None
        return {name: weight.shape for name, weight in weights.items()}

    def vocabulary(self, base: Any) -> int | None:
        """Return the size of the embedding or the head that is saved with the adapter, if there is one."""
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        names = "|".join(name.rpartition(".")[2] for name, layer in base.named_modules() if layer in layers)
        whole = re.compile(rf"\.({names})(\.token_adapter)?(\.base_layer)?\.weight$")
        return next((shape[0] for name, shape in self.shapes.items() if whole.search(name)), None)

    def apply(self, base: Any, strict: bool) -> Any:
        """Load the adapter onto its base. If `strict`, every weight must find a place, and every place a weight."""
        try:
            model = from_settings(base, self._settings)
            options = {"revision": self._revision, "torch_device": "cpu", "strict_adapter_check": "ignore"}
            loaded = model.load_adapter(self.name, "default", is_trainable=True, **options)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise self._misfit(base, summarise(error)) from None
        # peft saves a layer that trains whole twice, if it is also a resized embedding.
        stray = [name for name in loaded.unexpected_keys if ".modules_to_save." not in name]
        if strict and stray:
            raise self._misfit(base, f"{len(stray)} of its weights find no place, such as {stray[0]}")
        if strict and loaded.missing_keys:
            raise self._misfit(base, f"it lacks {loaded.missing_keys[0]}")
        return model

    def _misfit(self, base: Any, problem: str) -> LitRLError:
        return LitRLError(
            f"The adapter '{self.name}' doesn't fit its base '{self.base}', a {type(base).__name__}: {problem}. Check "
            "the base_model_name_or_path and target_modules in its adapter_config.json."
        )
