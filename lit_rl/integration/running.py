"""The moments just before and after a Trainer's run, which no hook reaches, and moving a logger's files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import fsspec
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class Bracket(Protocol):
    def open(self, ckpt_path: Any) -> Any:
        """Prepare before any logger has made a file, and return the checkpoint to restore."""

    def wind_down(self) -> None:
        """Act while signals are still caught. After an exception this is the last call, and follows every hook."""

    def close(self) -> None:
        """Finish a run that went well, after every hook."""


def bracket_runs(trainer: Any, bracket: Bracket) -> None:
    vars(trainer)["_run"] = partial(_run_within, bracket, trainer._run)
    vars(trainer)["_teardown"] = partial(_teardown_within, bracket, trainer)


def _run_within(bracket: Bracket, run: Callable[..., Any], model: Any, ckpt_path: Any = None, **options: Any) -> Any:
    results = run(model, ckpt_path=bracket.open(ckpt_path), **options)
    bracket.close()
    return results


def _teardown_within(bracket: Bracket, trainer: Any) -> None:
    try:
        bracket.wind_down()
    finally:
        type(trainer)._teardown(trainer)


def file_loggers(trainer: Trainer) -> list[CSVLogger | TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]


def move_logger(logger: Any, folder: Path) -> None:
    """Give a logger that has written nothing yet a local `save_dir`."""
    if isinstance(logger, CSVLogger):
        logger._save_dir = str(folder)
    logger._root_dir, logger._fs = str(folder), fsspec.filesystem("file")
