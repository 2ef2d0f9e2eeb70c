"""Backward passes that add straight into `weight.grad`.

Autograd would allocate, fill and add a temporary for every weight in every micro-batch. Here the weights still enter
the graph, and get `None` from it, so DDP and FSDP2 learn when each gradient is whole. `torch.autograd.grad` can't work.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lit_rl.models.arena import empty


def adds_in_place(weight: Tensor) -> bool:
    """Whether the weight's gradient may bypass autograd, which also serves hooks and orders a GPU's streams."""
    hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return isinstance(weight, nn.Parameter) and weight.is_cpu and weight.is_contiguous() and not hooked


def start_gradients(weights: Sequence[Tensor]) -> None:
    """Give zeros to the trainable weights that have no gradient yet."""
    for weight in weights:
        if weight.requires_grad and weight.grad is None:
            weight.grad = empty(weight.shape, weight).zero_()


class Differentiable(Protocol):
    @property
    def weights(self) -> list[Tensor]: ...

    def forward(self, inputs: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and if told to keep it, what backward needs."""

    def backward(self, d_outputs: Tensor, kept: Sequence[Tensor]) -> Tensor | None:
        """Add to the weights' gradients, and give that of the inputs."""


def run(layer: Differentiable, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return layer.forward(inputs, keep=False)[0]
    return _OwnBackward.apply(layer, inputs, *layer.weights)


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Differentiable, inputs: Tensor, *weights: Tensor) -> Tensor:
        outputs, kept = layer.forward(inputs, keep=True)
        ctx.layer, ctx.weights = layer, weights
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        start_gradients(ctx.weights)
        return None, ctx.layer.backward(grads[0], ctx.saved_tensors), *[None] * len(ctx.weights)
