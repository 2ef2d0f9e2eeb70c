"""Linear layers for decoding on a CPU, where a few rows meet weights that no cache can hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from lit_rl.models import arena, matmul
from lit_rl.models.blocks import fused_block
from lit_rl.models.kernels import can_stream, kernel
from lit_rl.models.layers import Linear
from lit_rl.models.step import with_step

Product = Callable[[Tensor], Tensor]

MANY_ROWS = 128  # from here on, as in a prefill, a product for large matrices is as fast


def speed_up_products(model: Any, tuned: bool, may_copy: bool) -> None:
    """Replace the forward of each linear layer, or of its whole block, where this machine has a faster one."""
    weight = model.get_output_embeddings().weight
    if can_stream(weight):
        _replace(model, _streamed, _streamed_block if tuned and may_copy else None, may_copy)
    elif may_copy and _can_pack(weight):
        arena.release()  # oneDNN's copies lie on the heap
        _replace(model, _packed, partial(fused_block, linear=_PackedLinear) if tuned else None, may_copy)


def _replace(module: Any, make: Callable[..., Product], fuse: Callable[[Any], Any] | None, may_copy: bool) -> None:
    kind = type(module)
    if fused := fuse and fuse(module):
        module.forward = fused
    elif kind is nn.Linear:
        module.forward = make(module.weight, module.bias)
    elif kind is Conv1D and may_copy:
        module.forward = make(module.weight.T.contiguous(), module.bias)
    else:
        for child in module.children():
            _replace(child, make, fuse, may_copy)


def _streamed_block(module: Any) -> Callable[..., Tensor] | None:
    block = fused_block(module, _StreamedLinear)
    return block and with_step(block, MANY_ROWS - 1)


class _StreamedLinear(Linear):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._joined = super().joined(layers[0].weight.dtype)
        self._product = _streamed(*self._joined)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)

    def joined(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self._joined


class _PackedLinear(Linear):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._product = _packed(*self.joined(layers[0].weight.dtype))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


def _streamed(weight: Tensor, bias: Tensor | None) -> Product:
    """The product with the weight where it lies."""
    width, depth = weight.shape
    suits = can_stream(weight)

    def product(inputs: Tensor) -> Tensor:
        if not (suits and inputs.dtype == weight.dtype and inputs.shape[-1] == depth):
            return linear(inputs, weight, bias)
        flat = inputs.dim() == 2
        rows = (inputs if flat else inputs.reshape(-1, depth)).contiguous()
        if 0 < rows.shape[0] < MANY_ROWS:
            outputs = arena.empty((rows.shape[0], width), rows)
            kernel("product", "product", OPERAND=rows.dtype)(outputs, rows, weight)
        else:
            outputs = matmul.product(rows, weight.T)
        if bias is not None:
            outputs += bias
        return outputs if flat else outputs.view(*inputs.shape[:-1], width)

    return product


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    """oneDNN's product with a copy of the weight in its own layout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
