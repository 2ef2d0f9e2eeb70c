"""Attention over a prefix tree by the CPU kernels, on `[tokens, heads, dim]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rl.models.arena import empty
from lit_rl.models.attention import Layer
from lit_rl.models.kernels import NO_WINDOW, kernel, without_gaps

MOST_LANES = 16  # in a vector of the kernels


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

    def forward(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and two numbers for each query that save backward from finding its softmax again."""
        results = empty(query.shape, query), empty((*query.shape[:2], 2), query, torch.float32)
        self._run("attend", layer, *results, query, key, value)
        return results

    def backward(
        self,
        layer: Layer,
        d_inputs: Sequence[Tensor],
        d_outputs: Tensor,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> None:
        """Fill in `d_inputs`. Both they and `inputs` are for the queries, keys and values. `forward` gave `results`."""
        _, heads, dim = inputs[1].shape
        room = empty((2 * heads * len(self.keys), dim + -dim % MOST_LANES), d_outputs, torch.float32)
        self._run("attend_backward", layer, *d_inputs, room, d_outputs, *results, *inputs)

    def _run(self, name: str, layer: Layer, *tensors: Tensor) -> None:
        assert len(tensors[0]) == len(self.ends), "attention has other tokens than the model was given"
        run = kernel("tree", name, OPERAND=tensors[0].dtype, DIM=tensors[0].shape[-1])
        tree = self.blocks, self.keys, self.positions, self.ends
        run(*map(without_gaps, tensors), *tree, layer.window or NO_WINDOW, float(layer.scale))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Tree, layer: Layer, *inputs: Tensor) -> Tensor:
        ctx.tree, ctx.layer = tree, layer
        results = tree.forward(layer, *inputs)
        ctx.save_for_backward(*results, *inputs)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        outputs, softmax, *inputs = ctx.saved_tensors
        d_inputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
        ctx.tree.backward(ctx.layer, d_inputs, grads[0], (outputs, softmax), inputs)
        return None, None, *d_inputs
