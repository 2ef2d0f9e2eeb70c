"""Loaders. Every rank's yields the same whole batch, and the module takes its share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lit_rl.errors import LitRLError

if TYPE_CHECKING:
    from lightning import Trainer

Collate = Callable[[list[int]], Any]
MAX_REDRAWS = 1000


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
    """Full batches from an endless stream, which is one pass over the rows after another.

    The row at a position of the stream depends only on the seed. With a trainer, the position follows from its
    `global_step`, so nothing that is fetched but not trained on (a rollout that was abandoned, an epoch that Lightning
    restarts) can skip or repeat data. Without one, the loader counts the batches that it yields.

    Args:
        rows: The rows to draw from.
        collate: Makes a batch of some rows.
        fits: Whether a row may be used. One that may not gives its place to a row drawn at random.
        batch_size: Rows in a batch.
        seed: Decides each pass's order.
        shuffle: Whether passes are shuffled at all.
        trainer: A trainer that takes one step for each batch.
        overfit: If above 0, only this many of the first batches come, unshuffled, or this share of them.
    """

    def __init__(
        self,
        rows: NDArray[np.int64],
        collate: Collate,
        fits: Callable[[int], bool],
        batch_size: int,
        seed: int,
        shuffle: bool,
        trainer: Trainer | None = None,
        overfit: float = 0,
    ) -> None:
        self.rows = rows
        self.collate = collate
        self.fits = fits
        self.batch_size = batch_size
        self.seed = seed
        self.shuffle = shuffle and not overfit
        self.trainer = trainer
        batches = overfit if isinstance(overfit, int) else int(overfit * len(self))
        self._period = min(batches, len(self)) * batch_size  # of the stream, if it repeats
        self._origin = {"step": 0, "position": 0}
        self._yielded = 0
        self._resumed_at = 0
        self._shuffled = (-1, rows)

    def __len__(self) -> int:
        return ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        start, self._resumed_at = self._resumed_at, 0
        for _ in range(start, len(self)):
            position = self.state_dict()["position"]
            batch = self.collate([self._row_at(position + offset) for offset in range(self.batch_size)])
            self._yielded += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        step = self._yielded if self.trainer is None else self.trainer.global_step
        return {"step": step, "position": self._origin["position"] + (step - self._origin["step"]) * self.batch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._origin = dict(state)
        self._yielded = state["step"]
        if self.trainer is None:  # a trainer ends the interrupted epoch by its own count
            self._resumed_at = state["step"] % len(self)

    def _row_at(self, position: int) -> int:
        pass_number, place = divmod(position % self._period if self._period else position, len(self.rows))
        if self.shuffle and self._shuffled[0] != pass_number:
            self._shuffled = (pass_number, np.random.default_rng([self.seed, pass_number]).permutation(self.rows))
        row = int(self._shuffled[1][place])
        if self.fits(row):
            return row
        for row in np.random.default_rng([self.seed, pass_number, place, 1]).choice(self.rows, MAX_REDRAWS).tolist():
            if self.fits(row):
                return row
        raise LitRLError(
            "Nearly every prompt is too long. Allow more tokens, or set overlong to cut_left or cut_right."
        )
