"""Saving a run that an exception has ended, which the other ranks may know nothing of."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rl import ranks
from lit_rl.integration.strategy import without_other_ranks

SECONDS_TO_FAIL_ALIKE = 15.0  # A rank may first spend 10 on closing its environments.
LONGEST_SAVE = timedelta(minutes=30)


def shared_store(trainer: Trainer) -> dist.Store | None:
    """Make a store that works whatever the ranks are doing, if there are several. All must call this together."""
    if trainer.world_size == 1:
        return None
    prefix = trainer.strategy.broadcast(f"lit_rl/{uuid4().hex}")
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


class Rescue:
    """Saves a run after an exception. Make it on every rank, while all is well."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._store = shared_store(trainer)

    def attempt(self, save: Callable[[], None]) -> None:
        """Save with the ranks that are at hand: the first one to fail, or all of them if each holds only a shard."""
        if self._store is None:
            save()
        elif isinstance(self._trainer.strategy, ModelParallelStrategy):
            if self._all_failed_alike(self._store):
                save()
        elif self._store.add("failures", 1) == 1:
            try:
                with without_other_ranks(self._trainer.strategy), ranks.alone():
                    save()
            finally:
                self._store.set("saved", "yes")
        else:  # A launcher kills all ranks once one has exited.
            with suppress(RuntimeError):  # The store went down with its rank.
                self._store.wait(["saved"], LONGEST_SAVE)

    def _all_failed_alike(self, store: dist.Store) -> bool:
        trainer = self._trainer
        deadline = time.monotonic() + SECONDS_TO_FAIL_ALIKE
        trained = {weight for group in trainer.optimizers[0].param_groups for weight in group["params"]}
        if not trained <= set(trainer.lightning_module.parameters()):  # A pass ended with a block gathered.
            return False
        keys = [f"{trainer.global_step}/{trainer.validating}/{rank}" for rank in range(trainer.world_size)]
        store.set(keys[trainer.global_rank], "failed")
        while not (alike := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alike
