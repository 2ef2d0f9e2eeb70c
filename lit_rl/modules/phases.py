"""The parts of a step: how long each takes, and what to lower when one runs out of memory."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from lightning import Trainer

from lit_rl.backends.protocol import Backend
from lit_rl.errors import LitRLError
from lit_rl.ranks import Ranks
from lit_rl.rollout.collection import Collection

CURES = {
    "load": "Set lora with base_dtype bfloat16, or shard with configs/fsdp2.yaml.",
    "sample": "Lower cache_gb, micro_batch_tokens or sampling.max_new_tokens.",
    "sync": "Lower cache_gb, or use a VLLMServer.",
    "wait": "Lower cache_gb, micro_batch_tokens or max_staleness.",
    "reward": "Lower the reward model's batch_size, or give it dtype bfloat16.",
    "score": "Lower micro_batch_tokens.",
    "update": "Lower micro_batch_tokens, or set activation_checkpointing or lora, or shard with configs/fsdp2.yaml.",
}
# The CPU's allocator, CUDA's driver and cuBLAS raise plain RuntimeErrors.
NO_MEMORY = re.compile("can't allocate memory|out of memory|ALLOC_FAILED")


class Phases:
    """Times the phases of one step."""

    def __init__(self, backend: Backend, trainer: Trainer) -> None:
        self._backend = backend
        self._profiler = trainer.profiler  # type: ignore[attr-defined]
        self._start = perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """A phase inside another is not counted in it."""
        start = perf_counter()
        counted = sum(self._seconds.values())
        with self._profiler.profile(f"[lit_rl]{name}"), explaining_memory(name):
            yield
            self._backend.synchronize()
        inner = sum(self._seconds.values()) - counted
        self._seconds[name] += perf_counter() - start - inner

    def metrics(self, collection: Collection, ranks: Ranks) -> dict[str, float]:
        """Return the times and the speeds of a step that trained on these episodes."""
        tokens = sum(episode.action_length for episode in collection.episodes)
        seconds = self._seconds | {"step": perf_counter() - self._start}
        metrics = {f"time/{name}": value for name, value in seconds.items()}
        metrics["perf/tokens_per_second"] = tokens / seconds["step"]
        if "sample" in seconds:
            metrics["perf/sampled_tokens_per_second"] = tokens / seconds["sample"]
        if collection.passes:
            metrics["perf/tokens_per_pass"] = collection.tokens / collection.passes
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
