"""What `Curriculum` and `Hints` share: the runs that they refuse, and numbers kept for each prompt."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from lit_rl.data import RLDataModule
from lit_rl.data.mixture import Name
from lit_rl.data.splits import Split
from lit_rl.data.steering import Steering
from lit_rl.errors import LitRLError, require
from lit_rl.integration.attaching import callbacks_of
from lit_rl.rewards.reward_set import RewardSet


@runtime_checkable
class Steerable(Protocol):
    settings: Any
    rewards: RewardSet


class SteeringCallback(Callback, Steering):
    """Refuses a run in which prompts are not played and rewarded."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        name = type(self).__name__
        data = getattr(trainer, "datamodule", None)
        if not isinstance(pl_module, Steerable) or not isinstance(data, RLDataModule):
            raise LitRLError(f"{name} acts on an RLDataModule's prompts. Pass one as `datamodule`, with GRPO or PPO.")
        alike = [callback for callback in callbacks_of(trainer) if isinstance(callback, type(self))]
        require(len(alike) == 1, f"The Trainer has {len(alike)} {name} callbacks. Keep one.")
        overfits = getattr(trainer, "overfit_batches", 0)
        require(not overfits, f"{name} changes the batches that overfit_batches repeats. Remove one of them.")
        settings = pl_module.settings
        own = [source.rewards for source in data.sources("train").values()]
        counts = [len((pl_module.rewards if rewards is None else RewardSet(rewards)).terms) for rewards in own]
        most_rewards = max(counts) + (settings.environment is not None)
        require(
            most_rewards and not data.recorded and not settings.imitates,
            f"{name} learns from the rewards of the episodes that a run plays, and this run trains on recorded "
            "episodes, on demonstrations or on a teacher alone. Remove the callback.",
        )
        self.check(pl_module, most_rewards)
        copy(self).start(data.splits("train"), data.batch_size)  # This trial shows bad data before any weights load.

    def check(self, module: Any, most_rewards: int) -> None:
        """Refuse a module that doesn't suit. `most_rewards` is the number that one episode can have."""


class Ledger:
    """A row of numbers for each distinct key, all 0 at first. It is saved by key, so that data may change.

    Args:
        keys: One for each row of a table. Rows with equal keys share their numbers.
        width: How many numbers each has.
    """

    def __init__(self, keys: np.ndarray, width: int) -> None:
        self.keys, self.entry_of = np.unique(keys, return_inverse=True)
        self.numbers = np.zeros((len(self.keys), width))

    def save(self) -> dict[str, torch.Tensor]:
        used = self.numbers.any(axis=1)
        return {"keys": torch.from_numpy(self.keys[used]), "numbers": torch.from_numpy(self.numbers[used])}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        _, ours, theirs = np.intersect1d(self.keys, state["keys"].cpu(), assume_unique=True, return_indices=True)
        self.numbers[:] = 0
        self.numbers[ours] = state["numbers"].cpu().numpy()[theirs]


def count_prompts(sources: Mapping[Name, Split]) -> int:
    """Count the distinct prompts that can be drawn, which leaves out any that are held out."""
    return sum(len(split.prompts.fingerprints.distinct(split.rows)) for split in sources.values())


def readers_of(sources: Mapping[Name, Split], column: str, setting: str) -> dict[Name, Callable[[int], Any]]:
    """Return a function from a row's number to its cell, for each source that has the column. One must have it."""
    readers = {name: split.prompts.samples.reader_of(column) for name, split in sources.items()}
    if not any(readers.values()):
        raise next(iter(sources.values())).prompts.samples.table.missing_column(column, setting)
    return {name: reader for name, reader in readers.items() if reader}
