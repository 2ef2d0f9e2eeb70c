"""Choosing the checkpoint that a run restores, and reading it before the models are built."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


class LastFinder(ModelCheckpoint):
    """A callback that `ckpt_path="last"` and `"best"` ask."""

    def find_last(self, trainer: Trainer) -> Path | None:
        raise NotImplementedError

    def find_best(self, trainer: Trainer) -> Path | None:
        """Return the best checkpoint of an earlier run. Lightning knows only those of this Trainer."""
        return None

    def find_requeued(self, trainer: Trainer) -> Path | None:
        """Return a checkpoint that a fit resumes from, whatever its `ckpt_path`."""
        return None

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {str(last)} if (last := self.find_last(trainer)) else set()


def note_checkpoints(trainer: Trainer) -> None:
    """Let a `LastFinder` choose the checkpoint, and `coming_checkpoint` answer before `configure_model`."""
    vars(trainer)["_run"] = partial(_run_noting_checkpoint, trainer)
    vars(trainer._checkpoint_connector)["_parse_ckpt_path"] = partial(_parse_with_finders, trainer)


def _parse_with_finders(trainer: Any, stage: Any, ckpt_path: Any, **options: bool) -> Any:
    if ckpt_path == "best" and isinstance(trainer.checkpoint_callback, LastFinder):
        ckpt_path = str(trainer.checkpoint_callback.find_best(trainer) or ckpt_path)
    connector = trainer._checkpoint_connector
    return type(connector)._parse_ckpt_path(connector, stage, ckpt_path, **options)


def _run_noting_checkpoint(trainer: Any, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
    for finder in trainer.checkpoint_callbacks if trainer.state.fn == "fit" else ():
        ckpt_path = (isinstance(finder, LastFinder) and finder.find_requeued(trainer)) or ckpt_path
    trainer.lit_rl_checkpoint = ckpt_path, weights_only
    return type(trainer)._run(trainer, model, ckpt_path=ckpt_path, weights_only=weights_only)


def coming_checkpoint(trainer: Trainer) -> dict[str, Any] | None:
    """Read the checkpoint that this run is about to restore."""
    path, weights_only = vars(trainer).get("lit_rl_checkpoint", (None, None))
    return trainer.strategy.load_checkpoint(path, weights_only=weights_only) if path else None
