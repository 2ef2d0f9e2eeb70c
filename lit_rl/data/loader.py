"""Loaders. Every rank's yields the same whole batch, and the module takes its share."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

import numpy as np
from lightning import Trainer
from numpy.typing import NDArray

from lit_rl.data.order import PromptOrder

Collate = Callable[[list[Any]], Any]


class EvaluationLoader:
    """Yields each row once, in order."""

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
    """Yields the batch that its order chooses for each step.

    With a trainer, the step is its `global_step`, so nothing that is fetched but not trained on (a rollout that was
    abandoned, an epoch that Lightning restarts) can skip or repeat data. Without one, the loader counts the batches
    that it yields.

    Args:
        order: Chooses the rows.
        collate: Makes a batch of them.
        batches: How many make an epoch.
        trainer: A trainer that takes one step for each batch.
    """

    def __init__(self, order: PromptOrder, collate: Collate, batches: int, trainer: Trainer | None = None) -> None:
        self.order = order
        self.collate = collate
        self.trainer = trainer
        self._batches = batches
        self._yielded = 0
        self._resumed_at = 0

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        start, self._resumed_at = self._resumed_at, 0
        for _ in range(start, len(self)):
            batch = self.peek()
            self._yielded += 1
            yield batch

    def peek(self, steps: int = 0) -> Any:
        """Return the batch that comes so many steps after the present one."""
        return self.collate(self.order.next(self._step + steps))

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step} | self.order.state_dict(self._step)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._yielded = state["step"]
        self.order.load_state_dict(state)
        if self.trainer is None:  # A trainer ends the interrupted epoch by its own count.
            self._resumed_at = state["step"] % len(self)

    @property
    def _step(self) -> int:
        return self._yielded if self.trainer is None else self.trainer.global_step
