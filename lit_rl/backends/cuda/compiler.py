"""torch.compile, as a fast path that gives itself up when it fails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from lit_rl.backends.protocol import Backend
from lit_rl.errors import summarise

SETTINGS = {
    # One function serves every length, batch size, kind of layer and model.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 1024,
    "optimize_ddp": False,  # it would split a block at DDP's buckets
    "skip_fsdp_guards": False,  # blocks that differ must not pass for each other
    "specialize_float": True,  # where shapes vary, a model's constants still don't
}

_in_pieces: set[Callable[..., Any]] = set()


def in_pieces(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a function compiled for any shape, and around whatever can't be traced. Others are one graph a shape."""
    _in_pieces.add(function)
    return function


@dataclass(frozen=True)
class Compiler:
    """Runs functions compiled, for one of a back end's fast paths."""

    backend: Backend
    path: str

    def __call__(
        self, function: Callable[..., Any], *args: Any, fallback: Callable[..., Any] | None = None, **kwargs: Any
    ) -> Any:
        """Run the function compiled. If the path is off or compiling fails, run `fallback` or the plain function."""
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if self.path in self.backend.off:
            return (fallback or function)(*args, **kwargs)
        try:
            return _compiled(function, self.backend.device.type)(*args, **kwargs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            reason = f"compiling raised {summarise(error)}"
        paths_off = len(self.backend.off)
        results = (fallback or function)(*args, **kwargs)
        if len(self.backend.off) == paths_off:  # else a part of it has failed by itself, and takes the blame
            self.backend.turn_off(self.path, reason)
        return results


@cache
def _compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    # On a CPU, Inductor has neither flex's backward nor its log-sum-exp.
    backend = "inductor" if device == "cuda" else "aot_eager"
    pieces = function in _in_pieces
    compiled = torch.compile(function, backend=backend, fullgraph=not pieces, dynamic=pieces)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Backward compiles now too, while a failure can still fall back.
        with torch._dynamo.config.patch(SETTINGS), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return compiled(*args, **kwargs)

    return call
