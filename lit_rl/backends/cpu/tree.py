"""Attention over a prefix tree by the CPU kernels, on `[tokens, heads, dim]`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rl.backends.cpu.arena import empty
from lit_rl.backends.cpu.kernels import NO_WINDOW, builds, has_kernels, kernel, without_gaps
from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.protocol import Layer
from lit_rl.backends.tree import PrefixTree

MOST_LANES = 16  # in a vector of the kernels


def suits_kernels(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether the kernels for attention can take the tensors, which have their heads in dimension 1."""
    ours, theirs = query.shape, key.shape
    fit = theirs == value.shape and ours[0] == theirs[0] and ours[1] % theirs[1] == 0 and ours[2:] == theirs[2:]
    return fit and layer.ordinary and has_kernels(value)


class KernelTree(TreeLayout):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        _, keys, queries = self.blocks
        # Where a block's part of the keys starts, its length, and how many of its last are queries.
        self._spans = self.ends.new_tensor(list(zip(accumulate(keys, initial=0), keys, queries, strict=False)))
        self.read = None if tree.read is None else self.ends.new_tensor(tree.read)

    @torch.compiler.disable  # for blocks that the user has compiled
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not (suits_kernels(layer, query, key, value) and builds("tree", OPERAND=key.dtype, DIM=key.shape[3])):
            return super().attend(layer, query, key, value)
        inputs = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # their order in memory
        return _Attend.apply(self, layer, *inputs)[None]

    def forward(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and two numbers for each query that save backward from finding its softmax again."""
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
        room = empty((2 * heads * len(self.blocks.keys), dim + -dim % MOST_LANES), d_outputs, torch.float32)
        self._run("attend_backward", layer, *d_inputs, room, d_outputs, *results, *inputs)

    def _run(self, name: str, layer: Layer, *tensors: Tensor) -> None:
        assert len(tensors[0]) == len(self.ends), "attention has other tokens than the model was given"
        run = kernel("tree", name, OPERAND=tensors[0].dtype, DIM=tensors[0].shape[-1])
        tree = self._spans, self.blocks.keys, self.positions[0], self.ends
        run(*map(without_gaps, tensors), *tree, layer.window or NO_WINDOW, float(layer.scale))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: KernelTree, layer: Layer, *inputs: Tensor) -> Tensor:
        ctx.tree, ctx.layer = tree, layer
        results = tree.forward(layer, *inputs)
        ctx.save_for_backward(*results, *inputs)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        outputs, softmax, *inputs = ctx.saved_tensors
        d_inputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
        ctx.tree.backward(ctx.layer, d_inputs, grads[0], (outputs, softmax), inputs)
        return None, None, *d_inputs
