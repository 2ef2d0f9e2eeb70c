"""Where a model comes from, and what is known of it before its weights load."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from lit_rl.chat import Processor
from lit_rl.errors import LitRLError, require, warn
from lit_rl.models import quantization
from lit_rl.models.blueprint import skeleton
from lit_rl.models.classifiers import as_language_model, is_classifier
from lit_rl.models.lora import LoRA, SavedAdapter, add_adapter, adopt_experts, is_adapted, read_settings, unwrap
from lit_rl.models.precision import narrow_base, widen
from lit_rl.models.quantization import FOUR_BIT, UNPACKED, Quantization, method, quantization_of
from lit_rl.models.towers import PROCESSOR_FILES, auto_class, find_towers, with_towers, without_towers
from lit_rl.models.vision import with_vision
from lit_rl.models.vocabulary import keep_embeddings, resize, vocabulary
from lit_rl.ranks import Ranks
from lit_rl.runs import store


@dataclass(frozen=True)
class LoadingRules:
    """The choices that give a loaded model its shape. A run keeps those that it began with."""

    text_only: bool = False  # Load a model that has towers in `AutoModelForCausalLM`'s class, where it has one.
    peft_targets: bool = False  # Let peft choose the layers that LoRA adapts, routers and towers included.
    keep_embeddings: bool = True  # Save resized embeddings with an adapter.
    strict_adapter: bool = True  # Refuse a trained adapter whose weights don't match its layers one for one.
    keep_score: bool = True  # Keep the head of a reward model that is the critic.


class ModelOrigin:
    """A hub id, a folder or a model object. The first two may name a trained LoRA adapter.

    With `reads_score`, it may be a reward model, whose head then becomes the loaded model's `score`.
    """

    def __init__(
        self,
        model: str | Path | nn.Module,
        trust_remote_code: bool = False,
        role: str = "policy",
        revision: str | None = None,
        reads_score: bool = False,
    ) -> None:
        self.given: Any = str(model) if isinstance(model, Path) else model
        if isinstance(self.given, str) and store.is_remote(self.given):
            store.outline(self.given)  # It may have changed since this process last loaded it.
        self.trust_remote_code = trust_remote_code
        self.role = role
        self.revision = revision
        self.reads_score = reads_score
        self.rules = LoadingRules()
        self.processor_source: Any = None  # By default, it is the model's own.
        self.processor_kwargs: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The hub id or folder, which is empty for a model that was never saved."""
        return self.given if isinstance(self.given, str) else self.given.config.name_or_path

    @cached_property
    def config(self) -> PreTrainedConfig:
        named = isinstance(self.given, str)
        config = self._read(AutoConfig, *self.base) if named else self.given.config
        require(
            not self.reads_score
            or config.is_encoder_decoder
            or type(config) not in AutoModelForMaskedLM._model_mapping,
            f"The {self.role} '{self.name}' is a {config.model_type} encoder, whose tokens see those after them, so "
            "one pass can't score each prefix. Use a decoder, such as a reward model of the policy's family.",
        )
        require(
            not named or type(config) in auto_class(config)._model_mapping or hasattr(config, "auto_map"),
            f"The {self.role} '{self.name}' is a {config.model_type} model, which can't generate text. "
            "Name a causal or an encoder-decoder language model.",
        )
        if self._adapter and self._adapter.task == "SEQ_CLS":  # Its base may be a language model, which has no labels.
            config.num_labels = 1
        packing = method(quantization_of(config))
        require(
            packing in (None, FOUR_BIT) or (named and packing in UNPACKED),
            f"The {self.role} '{self.name}' is quantised with {packing}, which can't be trained. Name an unquantised "
            "model. To hold it in 4 bits, set lora.base_dtype to nf4.",
        )
        return config

    @property
    def dtype(self) -> Any:
        """The published weights' type, if known. Qwen3.5 names it only for its text model, and gpt-oss never."""
        unpacked = torch.bfloat16 if method(quantization_of(self.config)) == "mxfp4" else None
        return self.config.dtype or self.config.get_text_config(decoder=True).dtype or unpacked

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond these, a token's rotation depends on the rest of its batch
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return getattr(config, "max_position_embeddings", None)

    def describe_positions(self) -> str:
        declared = self.config.get_text_config().max_position_embeddings
        if self.positions == declared:
            return f"the {self.role} has {declared} positions"
        return (
            f"the {self.role} trains on {self.positions} of its {declared} positions, since beyond them LongRoPE makes "
            "a token's probability depend on the longest episode beside it"
        )

    @cached_property
    def processor(self) -> Processor | None:
        """What prepares pictures for the vision tower, if there is one. It loads at the first picture."""
        if getattr(self.config, "vision_config", None) is None or self._auto_class is not AutoModelForImageTextToText:
            require(
                self.role != "policy" or not self.processor_kwargs,
                f"processor_kwargs are for pictures, and the policy '{self.name}' has no vision tower. Remove them.",
            )
            return None
        source, revision = self._processor_place
        return Processor(source, self.processor_kwargs, revision=revision, trust_remote_code=self.trust_remote_code)

    @cached_property
    def processor_files(self) -> dict[str, bytes]:
        """The processor's files with the run's settings, for checkpoints and exports."""
        if self.config.get_text_config() is self.config:
            return {}
        source, revision = self._processor_place
        if self.processor and (self.processor_kwargs or not isinstance(source, str | dict)):
            with TemporaryDirectory() as folder:
                self.processor.hf.save_pretrained(folder)
                return _processor_files(folder, None)
        if isinstance(source, dict):
            return {name: source[name] for name in PROCESSOR_FILES if name in source}
        return _processor_files(source, revision)

    @property
    def has_adapter(self) -> bool:
        return bool(self._adapter) or is_adapted(self.given)

    @property
    def has_score(self) -> bool:
        """Whether this is a reward model whose head is kept."""
        if not (self.reads_score and self.rules.keep_score):
            return False
        if not isinstance(self.given, str):
            return type(unwrap(self.given)).__name__.endswith("ForSequenceClassification")
        return self._adapter.task == "SEQ_CLS" if self._adapter else is_classifier(self.config)

    def is_quantized(self, lora: LoRA | None) -> bool:
        """Return whether the model will load in 4 bits."""
        if lora and lora.base_dtype == "nf4":
            return True
        return method(quantization_of(self.config)) == FOUR_BIT or bool(self._adapters_quantization(lora))

    @property
    def has_tokenizer(self) -> bool:
        return any(_find(*place, "tokenizer_config.json") for place in {(self.name, self.revision), self.base})

    def load_tokenizer(self, name: str | Path | None = None) -> PreTrainedTokenizerBase:
        if name is None and hasattr(given := self.processor_source, "tokenizer"):
            tokenizer = deepcopy(given.tokenizer)
            tokenizer.chat_template = given.chat_template or tokenizer.chat_template
            return tokenizer
        if name is not None and str(name) != self.name:
            place: tuple[str, str | None] = str(name), None
        else:
            require(self.name, f"The {self.role} object names no tokenizer. Pass one as `tokenizer`.")
            own = self.name, self.revision
            place = own if not self._adapter or _find(*own, "tokenizer_config.json") else self.base
        # Where mistral-common is installed, as it is with vLLM, Mistral's tokenizers would come without a template.
        tokenizer = self._read(AutoTokenizer, *place, "tokenizer", mistral_format=False)
        # Some models keep the template that shows pictures in a file that only their processor reads.
        if "image" not in str(tokenizer.chat_template) and (file := _find(*place, "chat_template.json")):
            tokenizer.chat_template = read_settings(file).get("chat_template", tokenizer.chat_template)
        return tokenizer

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
        if self.rules.keep_embeddings and (file := _find(self.name, None, "config.json")):
            base = read_settings(file)
            if (base.get("text_config") or base).get("vocab_size", vocabulary(model)) != vocabulary(model):
                keep_embeddings(model)
        return model

    @property
    def _processor_place(self) -> tuple[Any, str | None]:
        """The processor's source and revision. An adapter may have been exported with a processor of its own."""
        if (given := self.processor_source) is not None and given != self.name:
            return str(given) if isinstance(given, Path) else given, None
        own = self.name, self.revision
        return own if self._adapter and _processor_files(*own) else self.base

    @property
    def _auto_class(self) -> Any:
        """The class that loads the model. An adapter that was trained without towers names its weights for another."""
        alone = self._adapter and not any("language_model" in name for name in self._adapter.shapes)
        causal = type(self.config) in AutoModelForCausalLM._model_mapping and not self.config.is_encoder_decoder
        return AutoModelForCausalLM if causal and (alone or self.rules.text_only) else auto_class(self.config)

    def _adapters_quantization(self, lora: LoRA | None) -> Quantization | None:
        """Return the quantisation of the base that the adapter was trained on, unless `lora` asks for another type."""
        if not self._adapter or (lora and lora.base_dtype not in (None, "nf4")):
            return None
        file = _find(self.name, self.revision, quantization.FILE)
        return quantization.four_bit_settings(file) if file else None

    @cached_property
    def _adapter(self) -> SavedAdapter | None:
        file = isinstance(self.given, str) and _find(self.given, self.revision, "adapter_config.json")
        return SavedAdapter(store.model_folder(self.given), self.revision, file) if file else None

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and revision of the model under any adapter."""
        return (self._adapter.base, self._adapter.base_revision) if self._adapter else (self.name, self.revision)

    def _read(self, auto: Any, name: str, revision: str | None, what: str | None = None, **options: Any) -> Any:
        options |= {"revision": revision} if revision else {}
        folder = store.model_folder(name, weights=auto not in (AutoConfig, AutoTokenizer))
        try:
            loaded = auto.from_pretrained(folder, trust_remote_code=self.trust_remote_code, **options)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise LitRLError(f"'{name}' runs code of its own. If you trust it, set trust_remote_code.") from None
            raise LitRLError(
                f"Can't load the {what or self.role} '{name}'{f' at revision {revision}' if revision else ''}. Give a "
                f"Hugging Face hub id or a folder written by save_pretrained. ({str(error).strip().splitlines()[0]})"
            ) from None
        if folder != name:  # Checkpoints and adapters record this name, which must hold on other machines.
            loaded.name_or_path = getattr(loaded, "config", loaded).name_or_path = store.plain_name(name)
        return loaded


def _processor_files(name: str, revision: str | None) -> dict[str, bytes]:
    return {file: path.read_bytes() for file in PROCESSOR_FILES if (path := _find(name, revision, file))}


def _find(name: str, revision: str | None, file: str) -> Path | None:
    """Find a file in a folder or on the hub. If the name is wrong, reading the config gives the better message."""
    with suppress(OSError, ValueError):
        name = store.model_folder(name, weights=False)
        return Path(found) if name and (found := cached_file(name, file, revision=revision)) else None
    return None


def _uncompiled(module: Any) -> Any:
    """Undo the user's torch.compile. It would recompile for each shape, and its wrappers rename the weights."""
    if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
        warn("torch.compile was undone on the model. lit_rl compiles it where that helps; see the setting `compile`.")
        module = module._modules.get("_orig_mod", module)
        module._compiled_call_impl = None
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _uncompiled(child)
    return module
