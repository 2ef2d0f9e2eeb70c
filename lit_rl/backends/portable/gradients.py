"""Backward passes that add straight into `weight.grad`.

Autograd would allocate, fill and add a temporary as large as the weight in every micro-batch. Here the weight still
enters the graph, and gets `None` from it, so DDP and FSDP2 learn when its gradient is whole.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from lit_rl.backends.protocol import Backend


@contextmanager
def gradient_of(weight: Tensor, backend: Backend) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    """Yield where a backward pass should add the weight's gradient, if anywhere, and what to give autograd for it."""
    if not weight.requires_grad:
        yield None, None
    elif not _accumulates(weight):
        apart = torch.zeros_like(weight)
        yield apart, apart
    else:
        if weight.grad is None:
            weight.grad = backend.empty(weight.shape, weight).zero_()
        yield weight.grad, None
        if torch.distributed.is_initialized() and not weight.is_cpu:
            _hold_back_readers(weight)


def _hold_back_readers(weight: Tensor) -> None:
    """Have DDP's own stream wait for the gradient. Autograd has it wait for a tensor, but not for `None`."""
    writer = torch.accelerator.current_stream(weight.device)

    def wait(_: Any) -> None:  # autograd calls it on the reader's stream
        handle.remove()
        torch.accelerator.current_stream(weight.device).wait_stream(writer)

    handle = torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(wait)


def _accumulates(weight: Tensor) -> bool:
    """Return whether this pass ends in `weight.grad` with no hook on the way, unlike `torch.autograd.grad`'s."""
    hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    if hooks or not (isinstance(weight, nn.Parameter) and weight.is_contiguous()):
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:  # `torch.autograd.grad` asked for this very weight
        return False


def sparing_lookup(backend: Backend, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Run an embedding's forward so that its backward touches only the rows that were read."""
    with _Lookups(backend):
        return forward(*args, **kwargs)


class _Lookups(TorchFunctionMode):
    """Catches the lookup itself, since many models scale it in a subclass."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is embedding and not any(map(kwargs.get, ("max_norm", "scale_grad_by_freq", "sparse"))):
            return _Lookup.apply(self._backend, *args, kwargs["padding_idx"])
        return function(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.backend, ctx.ids, ctx.weight, ctx.padding = backend, ids.flatten(), weight, padding
        return embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        d_rows = grads[0].flatten(0, -2)
        if ctx.padding is not None:
            d_rows = d_rows.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        with gradient_of(ctx.weight, ctx.backend) as (total, d_weight):
            assert total is not None
            total.index_add_(0, ctx.ids, d_rows)
        return None, None, d_weight, None
