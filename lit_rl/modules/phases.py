"""The parts of a step: how long each takes, and what to lower when one runs out of memory."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from lit_rl.backends.protocol import Backend
from lit_rl.errors import LitRLError
from lit_rl.ranks import Ranks

CURES = {
    "load": "Set lora with base_dtype bfloat16, or shard with configs/fsdp2.yaml.",
    "sample": "Lower cache_gb, micro_batch_tokens or sampling.max_new_tokens.",
    "sync": "Lower cache_gb, or use a VLLMServer.",
    "wait": "Lower max_staleness.",
    "reward": "Lower the reward model's batch_size, or give it dtype bfloat16.",
    "score": "Lower micro_batch_tokens.",
    "update": "Lower micro_batch_tokens, or set activation_checkpointing or lora, or shard with configs/fsdp2.yaml.",
}
# The CPU's allocator, CUDA's driver and cuBLAS raise plain RuntimeErrors.
NO_MEMORY = re.compile("can't allocate memory|out of memory|ALLOC_FAILED")


class Phases:
    def __init__(self, backend: Backend, trainer: Any) -> None:
        self._backend, self._profiler = backend, trainer.profiler
        self._start = perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self.tokens_per_pass: float | None = None  # of the sampler, if it counts its passes

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """A phase inside another is not counted in it."""
        start, counted = perf_counter(), sum(self._seconds.values())
        with self._profiler.profile(f"[lit_rl]{name}"), explaining_memory(name):
            yield
            self._backend.synchronize()
        inner = sum(self._seconds.values()) - counted
        self._seconds[name] += perf_counter() - start - inner

    def metrics(self, tokens: int, ranks: Ranks) -> dict[str, float]:
        """For a step that has this many action tokens on all ranks."""
        seconds = self._seconds | {"step": perf_counter() - self._start}
        metrics = {f"time/{name}": value for name, value in seconds.items()}
        metrics["perf/tokens_per_second"] = tokens / seconds["step"]
        if "sample" in seconds:
            metrics["perf/sampled_tokens_per_second"] = tokens / seconds["sample"]
        if self.tokens_per_pass is not None:
            metrics["perf/tokens_per_pass"] = self.tokens_per_pass
        if peak := max(ranks.gather(self._backend.peak_memory() or 0)):
            metrics["perf/peak_memory_gb"] = peak / 1e9
        return metrics


@contextmanager
def explaining_memory(phase: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _ran_out(error) or _ran_out(error.__cause__):  # a reward's failure comes wrapped
            raise LitRLError(f"Out of memory in the {phase} phase. {CURES[phase]}") from error
        raise


def _ran_out(error: BaseException | None) -> bool:
    plain = isinstance(error, RuntimeError) and NO_MEMORY.search(str(error)) is not None
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)
