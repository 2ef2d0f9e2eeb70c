"""A trained policy as a Hugging Face folder, in the class that it came in."""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from lit_rl.chat import ChatFormat
from lit_rl.errors import import_extra, require
from lit_rl.models import quantization
from lit_rl.models.classifiers import as_classifier, is_reward_model
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.precision import cast_weights
from lit_rl.models.towers import PROCESSOR_FILES
from lit_rl.models.vocabulary import end_tokens, kept_embeddings

GENERATION_CONFIG = "generation_config.json"
ADAPTER = "adapter"  # the subfolder of a merged model


def publish(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, adapter: bool, dtype: torch.dtype) -> None:
    """Write the weights and their configs. The model must have its towers, and can't be used afterwards."""
    for name, weight in model.named_parameters():
        finite = weight.is_meta or weight.isfinite().all()
        require(finite, f"The policy's {name} is not finite, so nothing is written. Export an earlier checkpoint.")
    if is_reward_model(model):
        require(not adapter, "A reward model is written whole, with its adapter merged. Don't ask for the adapter.")
        cast_weights(model, dtype)
        classifier = as_classifier(_merged(model) if is_adapted(model) else model, ChatFormat(tokenizer).pad_id)
        classifier.save_pretrained(folder)
        return
    generation = deepcopy(unwrap(model).generation_config)
    ends = list(dict.fromkeys([*end_tokens(unwrap(model)), *sorted(ChatFormat(tokenizer).turn_end_ids)]))
    generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    if adapter:
        _write_adapter(model, generation, folder)
        return
    if is_adapted(model):  # Served in 16 bits, the merged weights can lose most of a small change.
        _write_adapter(model, generation, folder / ADAPTER)
        tokenizer.save_pretrained(folder / ADAPTER)
    cast_weights(model, dtype)
    (_merged(model) if is_adapted(model) else model).save_pretrained(folder)
    generation.to_json_file(folder / GENERATION_CONFIG)


def write_processor(files: Mapping[str, bytes], folder: Path) -> None:
    """Write the processor's files among these beside a published model, and beside any adapter inside it."""
    for place in filter(Path.is_dir, (folder, folder / ADAPTER)):
        for name in files.keys() & PROCESSOR_FILES:
            (place / name).write_bytes(files[name])


def _write_adapter(model: Any, generation: GenerationConfig, folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=bool(kept_embeddings(model)))
    generation.to_json_file(folder / GENERATION_CONFIG)
    if quantization.is_quantized(model):
        settings = quantization.quantization_of(model.config)
        (folder / quantization.FILE).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _merged(model: Any) -> Any:
    if quantization.is_quantized(model):  # merged into 4 bits, the adapter would be rounded away
        peft = import_extra("peft", "lora")
        config = model.active_peft_config
        trained = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        base = model.unload()
        quantization.dequantize(base)
        model = peft.get_peft_model(base, config)
        peft.set_peft_model_state_dict(model, trained)
    inner = unwrap(model)
    embedding, head = inner.get_input_embeddings(), inner.get_output_embeddings()
    if any(hasattr(layer, "lora_A") for layer in (embedding, head)):  # an adapter on one must not reach the other
        head = getattr(head, "base_layer", head)
        head.weight = nn.Parameter(head.weight.detach().clone())
    model = model.merge_and_unload()
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    return model
