"""When `self.log` writes, and at which x."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger


def log_every_step(trainer: Trainer) -> None:
    """Act as if the Trainer had been given `log_every_n_steps=1`, unless 0 has turned logging off."""
    trainer.log_every_n_steps = min(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]


def set_log_step(trainer: Trainer, step: int) -> None:
    """Set the x of `self.log`, and of Lightning's monitors. Lightning adds 1 after each batch and its validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def set_log_batch_size(trainer: Any, size: int) -> None:
    """Tell `self.log` this batch's size, which it otherwise looks for in a tensor."""
    trainer._results.batch_size = size


class LazyTensorBoard(TensorBoardLogger):
    """A logger that shows whether its writer exists yet, and the options that it will get."""

    @property
    def opened(self) -> bool:
        return self._experiment is not None

    @property
    def writer_options(self) -> dict[str, Any]:
        return self._kwargs
