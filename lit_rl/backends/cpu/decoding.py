"""Forwards for decoding on a CPU, where a few rows meet weights that no cache can hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from lit_rl.backends.cpu import arena, matmul
from lit_rl.backends.cpu.blocks import FusedBlock, fused_block
from lit_rl.backends.cpu.cache import RowLayout
from lit_rl.backends.cpu.kernels import as_struct, builds, can_stream, kernel, without_gaps
from lit_rl.backends.cpu.layers import Linear
from lit_rl.backends.protocol import Backend, Forwards, Layout

Product = Callable[[Tensor], Tensor]

MANY_ROWS = 128  # from here on, as in a prefill, a product for large matrices is as fast


def streamed_forwards(module: Any, backend: Backend, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
    """Return a forward for each linear layer, or for the whole of one of `blocks`."""
    if "forward" in vars(module):  # The user has replaced it.
        return {}
    if may_copy and module in blocks and (block := fused_block(module, backend, linear=_StreamedLinear)):
        return {module: _with_step(block)}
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


def _with_step(block: FusedBlock) -> Callable[..., Tensor]:
    """Return a forward whose decoding step is one call, since Python between kernels runs slowly and on one core."""
    attention, mlp = block.attention, block.mlp
    nothing = block.norm.weight.new_empty(0)
    dtype = nothing.dtype
    linears = [linear.joined(dtype) for linear in (block.qkv, block.out, mlp.gate, mlp.up, mlp.down)]
    norms = [block.norm, mlp.norm, *attention.norms]
    tensors = [nothing if tensor is None else tensor for linear in linears for tensor in linear]
    tensors += [norm.weight for norm in norms] + [nothing] * (4 - len(norms))
    (queries, keys, _), dim = attention.heads, attention.dim
    width, inner = len(block.norm.weight), len(linears[2][0])
    shapes = [((queries + 2 * keys) * dim, width), (width, queries * dim), (inner, width), (inner, width)]
    macros = {"STREAM": dtype, "OPERAND": dtype, "DIM": dim, "GROUP": queries // keys}
    if not (
        [weight.shape for weight, _ in linears] == [*shapes, (width, inner)]
        and all(bias is None or bias.shape == weight.shape[:1] for weight, bias in linears)
        and [norm.weight.shape for norm in norms] == [(width,), (width,), (dim,), (dim,)][: len(norms)]
        and all(norm.epsilon == block.norm.epsilon for norm in norms)
        and all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in (*block.weights, *tensors))
        and all(can_stream(weight) for weight, _ in linears)
        and queries % keys == 0
        and builds("step", **macros)
    ):
        return block
    step = kernel("step", "step", **macros)
    weights = as_struct(tensors)  # the block keeps them alive

    def forward(hidden: Tensor, *, position_embeddings: Sequence[Tensor], layout: Layout, **_: Any) -> Tensor:
        rows, tokens, features = hidden.shape
        if not (isinstance(layout, RowLayout) and tokens == 1 and rows < MANY_ROWS):
            return block(hidden, position_embeddings=position_embeddings, layout=layout)
        cos, sin = position_embeddings
        assert hidden.dtype == cos.dtype == sin.dtype == dtype, "a block's inputs are not of its type"
        assert (features, cos.shape, sin.shape) == (width, *[(rows, 1, dim)] * 2), "a block's inputs don't fit it"
        outputs = torch.empty_like(hidden)
        cache = layout.for_kernel(attention.layer, (rows, keys, 1, dim), dtype)
        step(outputs, *map(without_gaps, (hidden, cos, sin)), weights, block.norm.epsilon, *cache)
        return outputs

    return forward
