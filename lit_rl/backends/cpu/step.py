"""A fused block's decoding step as one call, since Python between its kernels runs slowly and on one core."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.cpu.blocks import FusedBlock
from lit_rl.backends.cpu.cache import RowLayout
from lit_rl.backends.cpu.kernels import as_struct, builds, can_stream, kernel, without_gaps
from lit_rl.backends.protocol import Layout


def with_step(block: FusedBlock, most_rows: int) -> Callable[..., Tensor]:
    """Return a forward for the block that makes one call for a decoding step of at most `most_rows`."""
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
        if not (isinstance(layout, RowLayout) and tokens == 1 and rows <= most_rows):
            return block(hidden, position_embeddings=position_embeddings, layout=layout)
        cos, sin = position_embeddings
        assert hidden.dtype == cos.dtype == sin.dtype == dtype, "a block's inputs are not of its type"
        assert (features, cos.shape, sin.shape) == (width, *[(rows, 1, dim)] * 2), "a block's inputs don't fit it"
        outputs = torch.empty_like(hidden)
        cache = layout.for_kernel(attention.layer, (rows, keys, 1, dim), dtype)
        step(outputs, *map(without_gaps, (hidden, cos, sin)), weights, block.norm.epsilon, *cache)
        return outputs

    return forward
