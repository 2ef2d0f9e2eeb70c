"""Quantised checkpoints. Adapters train on bitsandbytes' 4 bits (QLoRA), and two other formats are unpacked."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoQuantizationConfig
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from lit_rl.backends.tensors import expert_weights
from lit_rl.errors import LitRLError, import_extra, warn
from lit_rl.models.lora import bypassed_layers, read_settings
from lit_rl.models.towers import find_towers

Quantization = dict[str, Any]  # as in a model's config.json

FOUR_BIT = "bitsandbytes' 4 bits"
UNPACKED = "mxfp4", "fp8"  # Nothing trains these formats, but gpt-oss and others are published in them.
FILE = "quantization_config.json"  # beside an adapter, it says how its base was quantised


def quantization_of(config: PreTrainedConfig) -> Quantization | None:
    """Return a config's quantisation, or else its text model's, as transformers does."""
    parts = config, config.get_text_config(decoder=True)
    found: Any = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    return found.to_dict() if hasattr(found, "to_dict") else found


def method(quantization: Quantization | None) -> str | None:
    if not quantization:
        return None
    name = quantization.get("quant_method", "bitsandbytes")
    if name == "bitsandbytes":
        return FOUR_BIT if quantization.get("load_in_4bit") else "bitsandbytes' 8 bits"
    return getattr(name, "value", name)


def is_quantized(model: Any) -> bool:
    return method(quantization_of(model.config)) == FOUR_BIT


def nf4(outline: Any) -> Quantization:
    """Return QLoRA's settings for a model, which needs no weights. They leave its head and towers unpacked."""
    skipped = sorted({*get_keys_to_not_convert(outline), *find_towers(outline), *bypassed_layers(outline)})
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": skipped}
    return BitsAndBytesConfig(load_in_4bit=True, **settings).to_dict()


def four_bit_settings(file: Path) -> Quantization:
    settings = read_settings(file)
    with suppress(TypeError, ValueError):
        if method(settings) == FOUR_BIT and BitsAndBytesConfig.from_dict(dict(settings)):
            return settings
    raise LitRLError(f"{file} doesn't describe {FOUR_BIT}. Mend it, or delete it.")


def loading_options(published: Quantization | None, wanted: Quantization | None) -> dict[str, Any]:
    """Return the options with which `from_pretrained` unpacks the published weights, or packs them as wanted."""
    if method(published) in UNPACKED:
        return {"quantization_config": AutoQuantizationConfig.from_dict({**(published or {}), "dequantize": True})}
    if not (published or wanted):
        return {}
    import_extra("bitsandbytes", "qlora")
    # Weights are packed on the host, so that every machine rounds alike.
    return {"device_map": "cpu"} | ({} if published else {"quantization_config": BitsAndBytesConfig.from_dict(wanted)})


def adopt(model: Any) -> None:
    """Make a quantised model's layers fit for training and sampling alike."""
    bitsandbytes = import_extra("bitsandbytes", "qlora")
    from lit_rl.models.four_bit import Linear4bit

    for layer in model.modules():
        vars(layer).pop("hf_device_map", None)  # With it, peft would spread the model over all devices.
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            Linear4bit.adopt(layer)
    if expert_weights(model):
        warn("bitsandbytes packs only linear layers, so this mixture's experts, most of its weights, stay unpacked.")


def imitate(outline: Any, quantization: Quantization) -> None:
    """Give the linear layers of a model without weights the size that they would have."""
    skipped = quantization.get("llm_int8_skip_modules") or get_keys_to_not_convert(outline)
    for name, layer in outline.named_modules():
        if type(layer) is nn.Linear and should_convert_module(name, skipped):
            layer.weight = nn.Parameter(layer.weight.new_empty(layer.weight.numel() // 2, 1, dtype=torch.uint8), False)


def packed_shapes(model: nn.Module) -> list[tuple[int, int]]:
    """Return the shapes of the matrices that the model's packed weights stand for."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return [(layer.out_features, layer.in_features) for layer in layers if not layer.weight.is_floating_point()]


def dequantize(model: Any) -> None:
    """Put the layers of a transformers model back as they were published, in fp32 and with the rounded values."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "quant_state"):
            transposed = getattr(layer, "source_cls", None) is Conv1D
            sizes = layer.in_features, layer.out_features
            with torch.device("meta"):
                plain: Any = Conv1D(*sizes[::-1]) if transposed else nn.Linear(*sizes)
            weight = layer.unpacked()
            plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if transposed else weight), layer.bias
            model.set_submodule(name, plain)
    for owner in (model, model.config, model.config.get_text_config(decoder=True)):
        for name in ("hf_quantizer", "is_quantized", "is_loaded_in_4bit", "quantization_method", "quantization_config"):
            vars(owner).pop(name, None)
    model._weight_conversions = None  # Those left from loading would look for packed weights in a save.
