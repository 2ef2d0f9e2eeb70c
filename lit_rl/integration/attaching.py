"""The moment at which a Trainer takes a module, and the Trainer's settings that the module then changes."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.compile import to_uncompiled


class Attachable(LightningModule):
    """A module that is told when a Trainer takes it, which is before any hook and before `ckpt_path` is looked up."""

    def _attach(self, trainer: Trainer | None) -> None:
        """Take note of the module's new Trainer."""

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        self._attach(trainer)


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def undo_compile(module: LightningModule) -> bool:
    """Undo `torch.compile`, from which the Trainer has patched the module's steps, and say whether it was used."""
    return module._compiler_ctx is not None and to_uncompiled(module) is module


def callbacks_of(trainer: Any) -> list[Callback]:
    """Return the Trainer's list, an attribute that Lightning doesn't declare."""
    return trainer.callbacks


def set_callbacks(trainer: Any, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks


def take_stock_checkpoint(trainer: Trainer) -> Callback | None:
    """Return the ModelCheckpoint that the Trainer added by itself. Only a pending tip tells it from the user's."""
    connector = trainer._callback_connector
    added = getattr(connector, "_pending_litmodels_tip", False)
    connector._pending_litmodels_tip = False
    return next((each for each in trainer.checkpoint_callbacks if added and type(each) is ModelCheckpoint), None)


def keep_loaders_whole(trainer: Trainer) -> None:
    """Act as if the Trainer had been given `use_distributed_sampler=False`."""
    trainer._accelerator_connector.use_distributed_sampler = False


def set_root_dir(trainer: Any, folder: str | Path) -> None:
    trainer._default_root_dir = str(folder)
