"""Attention over a prefix tree by the CPU kernels, on `[tokens, heads, dim]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rl.models.arena import empty
from lit_rl.models.attention import Layer
from lit_rl.models.kernels import NO_WINDOW, kernel, without_gaps


@dataclass(frozen=True)
class Tree:
    """Who may see whom in a packed row.

    Attributes:
        blocks: `[blocks, 3]`: where a block's part of `keys` starts, its length, and how many of its last are queries.
        keys: The places in the row that each block may see, in order.
        positions: Each token's depth.
        ends: For each token, the place after its last descendant.
    """

    blocks: Tensor
    keys: Tensor
    positions: Tensor
    ends: Tensor

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attend.apply(self, layer, query, key, value)

    def forward(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = empty(query.shape, query)
        self._run("attend", layer, outputs, query, key, value)
        return outputs

    def backward(self, layer: Layer, d_inputs: Sequence[Tensor], d_outputs: Tensor, inputs: Sequence[Tensor]) -> None:
        """Fill in `d_inputs`. Both they and `inputs` are for the queries, keys and values."""
        shape = inputs[1].shape
        d_gathered = empty((2, len(self.keys), *shape[1:]), d_outputs, torch.float32)
        self._run("attend_backward", layer, d_inputs[0], d_gathered, d_outputs, *inputs)
        for total, parts in zip(d_inputs[1:], d_gathered, strict=True):
            total.copy_(empty(shape, parts).zero_().index_add_(0, self.keys, parts))

    def _run(self, name: str, layer: Layer, *tensors: Tensor) -> None:
        assert len(tensors[0]) == len(self.ends), "attention has other tokens than the model was given"
        run = kernel("tree", name, OPERAND=tensors[0].dtype, DIM=tensors[0].shape[-1])
        tree = self.blocks, self.keys, self.positions, self.ends
        run(*map(without_gaps, tensors), *tree, layer.window or NO_WINDOW, float(layer.scale))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Tree, layer: Layer, *inputs: Tensor) -> Tensor:
        ctx.tree, ctx.layer = tree, layer
        ctx.save_for_backward(*inputs)
        return tree.forward(layer, *inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        d_inputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
        ctx.tree.backward(ctx.layer, d_inputs, grads[0], inputs)
        return None, None, *d_inputs
