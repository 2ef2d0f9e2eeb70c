"""What is known of a model before its weights load: its config, tokenizer, processor and adapter."""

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
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from lit_rl.chat import Processor
from lit_rl.errors import LitRLError, require
from lit_rl.models import quantization
from lit_rl.models.classifiers import is_classifier
from lit_rl.models.lora import LoRA, SavedAdapter, is_adapted, read_settings, unwrap
from lit_rl.models.quantization import FOUR_BIT, UNPACKED, Quantization, method, quantization_of
from lit_rl.models.towers import PROCESSOR_FILES, auto_class
from lit_rl.runs import store


@dataclass(frozen=True)
class LoadingRules:
    """The choices that give a loaded model its shape. A run keeps those that it began with."""

    text_only: bool = False  # Load a model that has towers in `AutoModelForCausalLM`'s class, where it has one.
    peft_targets: bool = False  # Let peft choose the layers that LoRA adapts, routers and towers included.
    keep_embeddings: bool = True  # Save resized embeddings with an adapter.
    strict_adapter: bool = True  # Refuse a trained adapter whose weights don't match its layers one for one.
    keep_score: bool = True  # Keep the head of a reward model that is the critic.


class ModelDescription:
    """Reads the small files of a hub id or a folder, or the attributes of a model object."""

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
        return any(find_file(*place, "tokenizer_config.json") for place in {(self.name, self.revision), self.base})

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
            place = own if not self._adapter or find_file(*own, "tokenizer_config.json") else self.base
        # Where mistral-common is installed, as it is with vLLM, Mistral's tokenizers would come without a template.
        tokenizer = self._read(AutoTokenizer, *place, "tokenizer", mistral_format=False)
        # Some models keep the template that shows pictures in a file that only their processor reads.
        if "image" not in str(tokenizer.chat_template) and (file := find_file(*place, "chat_template.json")):
            tokenizer.chat_template = read_settings(file).get("chat_template", tokenizer.chat_template)
        return tokenizer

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
        file = find_file(self.name, self.revision, quantization.FILE)
        return quantization.four_bit_settings(file) if file else None

    @cached_property
    def _adapter(self) -> SavedAdapter | None:
        file = isinstance(self.given, str) and find_file(self.given, self.revision, "adapter_config.json")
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
    return {file: path.read_bytes() for file in PROCESSOR_FILES if (path := find_file(name, revision, file))}


def find_file(name: str, revision: str | None, file: str) -> Path | None:
    """Find a file in a folder or on the hub. If the name is wrong, reading the config gives the better message."""
    with suppress(OSError, ValueError):
        name = store.model_folder(name, weights=False)
        return Path(found) if name and (found := cached_file(name, file, revision=revision)) else None
    return None
