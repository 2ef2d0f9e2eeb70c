"""Loaders. Every rank's yields the same whole batch, and the module takes its share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lit_rl.data.stream import Stream

if TYPE_CHECKING:
    from lightning import Trainer

Collate = Callable[[list[Any]], Any]


class EvaluationLoader:
    """Each row once, in order."""

    def __init__(self, rows: NDArray[np.int64], collate: Collate, batch_size: int) -> None:
        self.rows = rows
        self.collate = collate
        self.batch_size = batch_size

    def __len__(self) -> int:
        return ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self.rows), self.batch_size):
            yield self.collate(self.rows[start : start + self.batch_size].tolist())


class TrainingLoader:
    """Full batches from an endless stream.

    With a trainer, the position follows from its `global_step`, so nothing that is fetched but not trained on (a
    rollout that was abandoned, an epoch that Lightning restarts) can skip or repeat data. Without one, the loader
    counts the batches that it yields.

    Args:
        stream: The order of the rows.
        collate: Makes a batch of some of its items.
        batch_size: Rows in a batch.
        trainer: A trainer that takes one step for each batch.
        overfit: If above 0, only this many of the first batches come, or this share of them.
    """

    def __init__(
        self, stream: Stream, collate: Collate, batch_size: int, trainer: Trainer | None = None, overfit: float = 0
    ) -> None:
        self.stream = stream
        self.collate = collate
        self.batch_size = batch_size
        self.trainer = trainer
        batches = overfit if isinstance(overfit, int) else int(overfit * len(self))
        self._period = min(batches, len(self)) * batch_size  # of the stream, if it repeats
        self._origin: dict[str, Any] = {"step": 0, "position": 0}
        self._yielded = 0
        self._resumed_at = 0

    def __len__(self) -> int:
        return ceil(sum(len(source.rows) for source in self.stream.sources) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        start, self._resumed_at = self._resumed_at, 0
        for _ in range(start, len(self)):
            batch = self.peek()
            self._yielded += 1
            yield batch

    def peek(self, steps: int = 0) -> Any:
        """The batch that comes so many steps after the present one."""
        first = self.state_dict()["position"] + steps * self.batch_size
        positions = [x % self._period if self._period else x for x in range(first, first + self.batch_size)]
        return self.collate(self.stream.batch(positions))

    def state_dict(self) -> dict[str, Any]:
        step = self._yielded if self.trainer is None else self.trainer.global_step
        position = self._origin["position"] + (step - self._origin["step"]) * self.batch_size
        drawn = self.stream.drawn(position)
        return {"step": step, "position": position} | ({"sources": drawn} if drawn else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._origin = dict(state)
        self._yielded = state["step"]
        self.stream.go_on_from(state["position"], state.get("sources", {}))
        if self.trainer is None:  # a trainer ends the interrupted epoch by its own count
            self._resumed_at = state["step"] % len(self)
