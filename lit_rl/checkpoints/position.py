"""Where a run stands.

Lightning's own record depends on the hook that saved it, and resuming from it can lose a validation, repeat one, or
move the epoch's end. So a checkpoint holds four plain values, and Lightning's counters are rebuilt from those.
"""

from dataclasses import dataclass
from typing import Any

from lightning import Trainer

from lit_rl.integration import fit_loop


@dataclass(frozen=True)
class Position:
    """A point between two rollouts."""

    step: int  # finished rollouts
    epoch: int  # finished epochs
    batch: int  # finished rollouts of the next epoch
    validation_due: bool  # whether a validation follows this step and has not finished

    @classmethod
    def of(cls, trainer: Trainer) -> "Position":
        return cls(trainer.global_step, *fit_loop.finished(trainer), fit_loop.validation_due(trainer))

    def resume(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Make the Trainer go on from here once it has read the checkpoint."""
        fit_loop.set_position(checkpoint, self.step, self.epoch, self.batch)
        fit_loop.recount_log_step(trainer)
        if self.validation_due and trainer.enable_validation:
            fit_loop.validate_first(trainer, ended_epoch=not self.batch)
