"""Where a model comes from, and what is known of it before its weights load."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
from transformers.utils import find_adapter_config_file

from lit_rl.errors import LitRLError, require, warn
from lit_rl.models.blueprint import skeleton
from lit_rl.models.lora import LoRA, adapter_base, add_adapter, is_adapted, load_adapter
from lit_rl.models.precision import narrow_base
from lit_rl.ranks import Ranks


class ModelSource:
    """A hub id, a folder or a model object. The first two may name a trained LoRA adapter."""

    def __init__(self, model: str | Path | nn.Module, trust_remote_code: bool = False, role: str = "policy") -> None:
        self.given: Any = str(model) if isinstance(model, Path) else model
        self.trust_remote_code = trust_remote_code
        self.role = role

    @property
    def name(self) -> str:
        """The hub id or folder, which is empty for a model that was never saved."""
        return self.given if isinstance(self.given, str) else self.given.config.name_or_path

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not isinstance(self.given, str):
            return self.given.config
        config = self._read(AutoConfig, self._base_name)
        known = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if config.is_encoder_decoder else MODEL_FOR_CAUSAL_LM_MAPPING
        require(
            type(config) in known or hasattr(config, "auto_map"),
            f"The {self.role} '{self.name}' is a {config.model_type} model, which can't generate text. "
            "Name a causal or an encoder-decoder language model.",
        )
        return config

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond these, a token's rotation depends on the rest of its batch
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return getattr(config, "max_position_embeddings", None)

    def load_tokenizer(self, name: str | Path | None = None) -> Any:
        if name is None:
            require(self.name, f"The {self.role} object names no tokenizer. Pass one as `tokenizer`.")
            has_own = self._base_name == self.name or (Path(self.name) / "tokenizer_config.json").exists()
            name = self.name if has_own else self._base_name
        return self._read(AutoTokenizer, str(name), "tokenizer")

    def load(self, lora: LoRA | None = None, autocast: torch.dtype | None = None) -> Any:
        """The model, with fp32 weights wherever it trains. A model object is changed in place."""
        with torch.device("cpu"):  # Lightning makes its device the default, and there transformers needs accelerate
            return self._load(lora, autocast, lambda auto, dtype: self._read(auto, self._base_name, dtype=dtype))

    def load_on_first_rank(self, lora: LoRA | None, autocast: torch.dtype | None, ranks: Ranks) -> Any:
        """As `load`, but by name only rank 0 reads the weights. On the others they are on the meta device."""
        if ranks.size == 1 or not isinstance(self.given, str):
            return self.load(lora, autocast)
        model = shared = None
        if ranks.rank == 0:
            try:
                model = self.load(lora, autocast)
                shared = skeleton(model)
            except LitRLError as error:
                shared = error
        shared = ranks.gather(shared)[0]
        if isinstance(shared, LitRLError):
            raise shared
        return shared if model is None else model

    def outline(self, lora: LoRA | None, autocast: torch.dtype | None) -> Any:
        """What `load` would give, on the meta device. It reads no weights but a trained adapter's."""
        options = {"trust_remote_code": self.trust_remote_code}
        with torch.device("meta"):
            return self._load(lora, autocast, lambda auto, dtype: auto.from_config(self.config, dtype=dtype, **options))

    def _load(self, lora: LoRA | None, autocast: torch.dtype | None, make: Callable[[Any, torch.dtype], Any]) -> Any:
        model, narrow = self.given, None
        if isinstance(model, str):
            auto = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else AutoModelForCausalLM
            asked, frozen = lora and lora.base_dtype, lora or self._base_name != self.name
            narrow = autocast if frozen and not asked and autocast == self.config.dtype else None
            model = make(auto, narrow or getattr(torch, asked or "float32"))
            if self._base_name != self.name:
                model = load_adapter(model, self.name)
        elif lora and lora.base_dtype == "bfloat16":
            for parameter in model.parameters():
                if not (is_adapted(model) and parameter.requires_grad):
                    parameter.data = parameter.data.bfloat16()
        model = _uncompiled(model)
        require(
            not (is_adapted(model) and model.active_peft_config.is_prompt_learning),
            f"The {self.role}'s adapter learns a prompt, which is not supported. Use a LoRA adapter.",
        )
        if lora and not is_adapted(model):
            model = add_adapter(model, lora)
        require(
            any(parameter.requires_grad for parameter in model.parameters()),
            f"Every weight of the {self.role} is frozen. Unfreeze some (load an adapter with is_trainable=True).",
        )
        for parameter in model.parameters():
            if parameter.requires_grad or not is_adapted(model):
                parameter.data = parameter.data.float()
        if narrow:
            narrow_base(model, narrow)
        if "flash" in (model.config._attn_implementation or ""):  # which takes no fp32
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        return model.eval()

    @cached_property
    def _base_name(self) -> str:
        try:
            adapter = isinstance(self.given, str) and find_adapter_config_file(self.given)
        except (OSError, ValueError):
            adapter = None  # reading the config gives the better message
        return adapter_base(adapter) if adapter else self.name

    def _read(self, auto: Any, name: str, what: str | None = None, **options: Any) -> Any:
        try:
            return auto.from_pretrained(name, trust_remote_code=self.trust_remote_code, **options)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise LitRLError(f"'{name}' runs code of its own. If you trust it, set trust_remote_code.") from None
            raise LitRLError(
                f"Can't load the {what or self.role} '{name}'. Give a Hugging Face hub id or a folder written by "
                f"save_pretrained. ({str(error).strip().splitlines()[0]})"
            ) from None


def _uncompiled(module: Any) -> Any:
    """Undo the user's torch.compile. It would recompile for each shape, and its wrappers rename the weights."""
    if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
        warn("torch.compile was undone on the model. lit_rl compiles it where that helps; see the setting `compile`.")
        module = module._modules.get("_orig_mod", module)
        module._compiled_call_impl = None
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _uncompiled(child)
    return module
