"""Where a model comes from, and how its weights load."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from transformers import (
    AutoModelForSequenceClassification,
)

from lit_rl.errors import LitRLError, require, warn
from lit_rl.models import quantization
from lit_rl.models.blueprint import skeleton
from lit_rl.models.classifiers import as_language_model
from lit_rl.models.description import ModelDescription, find_file
from lit_rl.models.lora import LoRA, add_adapter, adopt_experts, is_adapted, read_settings
from lit_rl.models.precision import narrow_base, widen
from lit_rl.models.quantization import FOUR_BIT, UNPACKED, Quantization, method, quantization_of
from lit_rl.models.towers import auto_class, find_towers, with_towers, without_towers
from lit_rl.models.vision import with_vision
from lit_rl.models.vocabulary import keep_embeddings, resize, vocabulary
from lit_rl.ranks import Ranks


class ModelOrigin(ModelDescription):
    """A hub id, a folder or a model object. The first two may name a trained LoRA adapter.

    With `reads_score`, it may be a reward model, whose head then becomes the loaded model's `score`.
    """

    def load(self, lora: LoRA | None = None, autocast: torch.dtype | None = None, frozen: bool = False) -> Any:
        """Load the model without its towers, and in fp32 wherever it trains. A model object is changed in place."""
        with torch.device("cpu"):  # Lightning makes its device the default, and there transformers needs accelerate
            return self._load(lora, autocast, self.read, frozen)

    def load_on_first_rank(
        self, lora: LoRA | None, autocast: torch.dtype | None, ranks: Ranks, frozen: bool = False
    ) -> Any:
        """Load the model, but read a named one's weights only on rank 0. Other ranks get them on the meta device."""
        if ranks.size == 1 or not isinstance(self.given, str):
            return self.load(lora, autocast, frozen)
        with ranks.failing_together():
            model = self.load(lora, autocast, frozen) if ranks.rank == 0 else None
        shared = ranks.gather(None if model is None else skeleton(with_towers(model)))[0]
        return self._set_towers_aside(shared) if model is None else model

    def load_frozen(self, autocast: torch.dtype | None, ranks: Ranks) -> Any:
        """Load a model that only scores. An object keeps its weights as they are, to be copied."""
        if isinstance(self.given, str):
            return self.load_on_first_rank(None, autocast, ranks, frozen=True)
        if self.is_quantized(None):
            quantization.adopt(self.given)
        adopt_experts(self.given)
        return self._set_towers_aside(self.given)

    def outline(self, lora: LoRA | None, autocast: torch.dtype | None) -> Any:
        """Return what `load` would, on the meta device. This reads no weights but a trained adapter's."""
        with torch.device("meta"):
            return self._load(lora, autocast, self._empty)

    def read(self, auto: Any, dtype: torch.dtype, packing: Quantization | None) -> Any:
        """Have transformers load the model, without any adapter. `packing` is for one that isn't quantised yet."""
        published = quantization_of(self.config)
        require(
            not (packing and method(published) in UNPACKED),
            f"The {self.role} '{self.name}' is quantised with {method(published)}, and can't be packed again. Unset "
            "lora.base_dtype, and it is unpacked as it loads.",
        )
        options = quantization.loading_options(published, packing)
        options |= {"num_labels": self.config.num_labels} if self.has_score else {}
        model = self._read(auto, *self.base, dtype=dtype, **options)
        if quantization.is_quantized(model):
            quantization.adopt(model)
        return model

    def _empty(self, auto: Any, dtype: torch.dtype, packing: Quantization | None) -> Any:
        config = deepcopy(self.config)
        published = quantization_of(self.config)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)
        if packing := published if method(published) == FOUR_BIT else packing:
            quantization.imitate(model, packing)
        return model

    def _load(
        self, lora: LoRA | None, autocast: torch.dtype | None, make: Callable[..., Any], frozen: bool = False
    ) -> Any:
        named = isinstance(self.given, str)
        asked = lora.base_dtype if lora else None
        # A frozen model or base that was published in autocast's type may stay in it.
        may_stay = named and (frozen or lora or self._adapter) and asked in (None, "nf4")
        narrow = autocast if may_stay and autocast == self.dtype else None
        model = _uncompiled(self._by_name(lora, bool(narrow), make) if named else self._as_object(asked))
        if self.has_score:
            empty = self._empty(auto_class(self.config), torch.float32, None)
            model = as_language_model(model, empty, f"The {self.role} '{self.name}'")
        if is_adapted(model) and model.active_peft_config.is_prompt_learning:
            raise LitRLError(f"The {self.role}'s adapter learns a prompt, which is not supported. Use a LoRA adapter.")
        if lora and not is_adapted(model):
            model = add_adapter(model, lora, find_towers(model), self.rules.peft_targets, self.revision)
        adopt_experts(model)
        require(
            any(parameter.requires_grad for parameter in model.parameters()),
            f"Every weight of the {self.role} is frozen. Unfreeze some (load an adapter with is_trainable=True).",
        )
        for parameter in () if frozen else model.parameters():
            if parameter.is_floating_point() and (parameter.requires_grad or not is_adapted(model)):
                parameter.data = parameter.data.float()
        if narrow and not frozen:
            narrow_base(model, narrow)
        if "flash" in (model.config._attn_implementation or ""):  # which takes no fp32
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        return self._set_towers_aside(model.eval())

    def _set_towers_aside(self, model: Any) -> Any:
        return with_vision(without_towers(model), self.processor)

    def _by_name(self, lora: LoRA | None, narrow: bool, make: Callable[..., Any]) -> Any:
        """Make a named model, with its trained adapter if it has one."""
        auto = AutoModelForSequenceClassification if self.has_score else self._auto_class
        asked = lora and lora.base_dtype
        packing = self._adapters_quantization(lora)
        if asked == "nf4" and not packing:
            packing = quantization.nf4(self._empty(auto, torch.float32, None))
        if asked == "bfloat16":
            model = make(auto, torch.bfloat16, packing)
        else:
            as_published = narrow or self.is_quantized(lora)  # packed from that type, it is the same at any precision
            model = make(auto, (as_published and self.dtype) or torch.float32, packing)
            if not narrow:
                widen(model)
        if not self._adapter:
            return model
        if size := self._adapter.vocabulary(model):
            resize(model, size)
            if self.rules.keep_embeddings:
                keep_embeddings(model)
        return self._adapter.apply(model, strict=self.rules.strict_adapter)

    def _as_object(self, base_dtype: str | None) -> Any:
        model = deepcopy(self.given) if self.has_score else self.given  # It may also be the one that gives the rewards.
        if method(quantization_of(self.config)):
            quantization.adopt(model)
        else:
            require(
                base_dtype != "nf4",
                f"base_dtype nf4 packs a model as it loads, and the {self.role} is loaded already. Give its name, or "
                "load it with BitsAndBytesConfig(load_in_4bit=True).",
            )
        for parameter in model.parameters() if base_dtype == "bfloat16" else ():
            if parameter.is_floating_point() and not (is_adapted(model) and parameter.requires_grad):
                parameter.data = parameter.data.bfloat16()
        if self.rules.keep_embeddings and (file := find_file(self.name, None, "config.json")):
            base = read_settings(file)
            if (base.get("text_config") or base).get("vocab_size", vocabulary(model)) != vocabulary(model):
                keep_embeddings(model)
        return model


def _uncompiled(module: Any) -> Any:
    """Undo the user's torch.compile. It would recompile for each shape, and its wrappers rename the weights."""
    if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
        warn("torch.compile was undone on the model. lit_rl compiles it where that helps; see the setting `compile`.")
        module = module._modules.get("_orig_mod", module)
        module._compiled_call_impl = None
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _uncompiled(child)
    return module
