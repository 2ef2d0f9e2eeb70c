"""Keeps the libraries' tips, bars and needless warnings out of the terminal."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import huggingface_hub.utils
import transformers
from tqdm import tqdm

from lit_rl.errors import NOTES, printable

NEEDLESS_WARNINGS = (
    r".*does not have many workers",  # loading prompts costs nothing beside sampling
    r".*LeafSpec",  # torch, to Lightning
    r"\s*``instantiate_classes`` was deprecated",  # jsonargparse, to Lightning
    r"\s*Changing class_path from .* kept init_args",  # about jsonargparse 5, which Lightning doesn't allow
    r"\s*By default only one JsonargparseDeprecationWarning",
    r"Checkpoint directory .* exists and is not empty",  # a resumed run's
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"The `srun` command is available on your system",
)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty() and not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # a download can take minutes

    levels = {log: log.level for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    with warnings.catch_warnings(), _showing_notes():
        warnings.showwarning = _show_warning
        for message in NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for log in levels:
            log.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)


@contextmanager
def _showing_notes() -> Iterator[None]:
    handler, level = _Notes(), NOTES.level
    NOTES.addHandler(handler)
    NOTES.setLevel(logging.INFO)
    NOTES.propagate = False
    try:
        yield
    finally:
        NOTES.removeHandler(handler)
        NOTES.setLevel(level)
        NOTES.propagate = True


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the disk of a log may be full, and the run has yet to save
            tqdm.write(record.getMessage(), file=sys.stdout)
            sys.stdout.flush()


def _show_warning(message: Warning | str, *source: Any, **more: Any) -> None:
    tqdm.write(printable(f"warning: {message}"), file=sys.stderr)  # above the live bar
