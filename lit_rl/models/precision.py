"""Which weights are in 16 bits under mixed precision."""

import re
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rl.backends.protocol import Forwards
from lit_rl.models.lora import unwrap


def weight_types(model: Any, dtype: torch.dtype | None) -> Callable[[str], torch.dtype | None]:
    """Return a function from a weight's name to its type in a copy of the model in `dtype`.

    That is fp32 for the weights that the model says would overflow or drift, and `None`, for no cast, for packed ones.
    """
    packed = {name for name, weight in model.named_parameters() if not weight.is_floating_point()}
    patterns = [name.replace("*", ".*") for name in unwrap(model)._get_dtype_plan(dtype)]
    return lambda name: (
        None if name in packed else torch.float32 if any(re.search(x, name) for x in patterns) else dtype
    )


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    type_of = weight_types(model, dtype)
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(dtype=type_of(name))


def fp32_layers(model: Any, autocast: torch.dtype | None) -> Forwards:
    """Return forwards that keep autocast out of the linear layers that the model wants in fp32."""
    if not model._get_dtype_plan(autocast):
        return {}
    type_of = weight_types(model, autocast)
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    wide = [layer for name, layer in layers.items() if type_of(f"{name}.weight") != autocast]
    return {layer: MethodType(_in_fp32, layer) for layer in wide}  # each new partial would compile its block again


def _in_fp32(layer: nn.Linear, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(inputs.float(), layer.weight.float(), bias)


def narrow_base(model: Any, autocast: torch.dtype) -> None:
    """Widen a base that was loaded in autocast's type to fp32, except for the weights that autocast rounds anyway."""
    embedding = unwrap(model).get_input_embeddings().weight  # Its type is that of the residual stream.
    products = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)} - {embedding}
    for weight in model.parameters():
        if weight not in products and weight.ndim < 3:  # a mixture's experts have three dimensions
            weight.data = weight.data.float()
    model.narrowed_for = autocast


def widen_base(model: Any, autocast: torch.dtype | None) -> None:
    """Undo `narrow_base` if the precision has changed since."""
    if vars(model).get("narrowed_for", autocast) != autocast:
        widen(model)
        del model.narrowed_for


def widen(model: nn.Module) -> None:
    nn.Module.float(model)  # This spares packed weights. transformers' own refuses a model that has any.
