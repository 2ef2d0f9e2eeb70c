"""A decoding step as a CUDA graph, which launches its hundreds of kernels in one call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.protocol import Backend, Drawing, Draws
from lit_rl.errors import summarise


class Graphs:
    """Captures a step for each shape and way of drawing. Drop it with the cache, whose addresses it holds."""

    def __init__(self, step: Callable[..., Draws], backend: Backend, path: str) -> None:
        self._step = step
        self._backend = backend
        self._path = path
        self._graphs: dict[tuple[Any, ...], tuple[Sequence[Tensor], Callable[[], Draws]]] = {}
        self._pool: Any = None  # one for all the graphs, as they never run at once

    def __call__(self, drawing: Drawing, *tensors: Tensor) -> Draws:
        if self._path in self._backend.off:
            return self._step(drawing, *tensors)
        key = drawing, *(tensor.shape for tensor in tensors)
        if key in self._graphs:
            inputs, replay = self._graphs[key]
            for fixed, tensor in zip(inputs, tensors, strict=True):
                fixed.copy_(tensor)
            tokens, logprobs, entropies = replay()
            return tokens.clone(), logprobs.clone(), entropies.clone()
        inputs = [tensor.clone() for tensor in tensors]
        draws = self._step(drawing, *inputs)  # first for real, since nothing may compile or load in a capture
        try:
            self._graphs[key] = inputs, self._capture(partial(self._step, drawing, *inputs))
        except RuntimeError as error:
            self._graphs.clear()  # This frees their pool.
            self._backend.turn_off(self._path, f"capturing raised {summarise(error)}")
        return draws

    def _capture(self, run: Callable[[], Draws]) -> Callable[[], Draws]:
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.current_stream()):  # A failed capture would not restore the stream.
            try:
                with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # NCCL has its own threads
                    outputs = run()
            except RuntimeError:
                _release(graph, self._pool)
                raise

        def replay() -> Draws:
            graph.replay()
            return outputs

        return replay


def _release(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Free the pool of a capture that could not end. Before 2.14, torch keeps it, and may then free no other memory."""
    with suppress(RuntimeError):
        graph.pool()  # this raises unless the capture has ended, in which case torch releases the pool itself
        return
    if torch.__version__ < "2.14":
        with suppress(RuntimeError):  # some releases have done this much
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
