"""Linear layers for decoding on a CPU, where a few rows meet weights that no cache can hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from lit_rl.backends.cpu import arena, matmul
from lit_rl.backends.cpu.blocks import fused_block
from lit_rl.backends.cpu.kernels import can_stream, kernel
from lit_rl.backends.cpu.layers import Linear
from lit_rl.backends.cpu.step import with_step
from lit_rl.backends.protocol import Backend, Forwards

Product = Callable[[Tensor], Tensor]

MANY_ROWS = 128  # from here on, as in a prefill, a product for large matrices is as fast


def streamed_forwards(module: Any, backend: Backend, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
    """Return a forward for each linear layer, or for the whole of one of `blocks`."""
    if "forward" in vars(module):  # The user has replaced it.
        return {}
    if may_copy and module in blocks and (block := fused_block(module, backend, linear=_StreamedLinear)):
        return {module: with_step(block, MANY_ROWS - 1)}
    if type(module) is nn.Linear:
        return {module: _streamed(module.weight, module.bias)}
    if type(module) is Conv1D and may_copy:
        return {module: _streamed(module.weight.T.contiguous(), module.bias)}
    below = (streamed_forwards(child, backend, blocks, may_copy) for child in module.children())
    return {part: forward for forwards in below for part, forward in forwards.items()}


class _StreamedLinear(Linear):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._joined = super().joined(layers[0].weight.dtype)
        self._product = _streamed(*self._joined)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)

    def joined(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self._joined


def _streamed(weight: Tensor, bias: Tensor | None) -> Product:
    """Return a function that multiplies by the weight where it lies, without copying it."""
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
