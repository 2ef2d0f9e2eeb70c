"""Keeps the libraries' tips, bars and needless warnings out of the terminal."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import huggingface_hub.utils
import transformers
from tqdm import tqdm

from lit_rl.errors import NOTES, printable

NEEDLESS_WARNINGS = (
    r".*does not have many workers",  # loading prompts costs nothing beside sampling
    r".*LeafSpec",  # torch's warning to Lightning
    r"\s*``instantiate_classes`` was deprecated",  # jsonargparse's warning to Lightning
    r"\s*Changing class_path from .* kept init_args",  # about jsonargparse 5, which Lightning doesn't allow
    r"\s*By default only one JsonargparseDeprecationWarning",
    r"Checkpoint directory .* exists and is not empty",  # it never is for a resumed run
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"The `srun` command is available on your system",
)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty() and not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # a download can take minutes

    levels = dict.fromkeys(map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")), logging.WARNING)
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.showwarning = _show_warning
        for message in NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for log, level in (levels | {NOTES: logging.INFO}).items():
            undo.callback(log.setLevel, log.level)
            log.setLevel(level)
        NOTES.addHandler(handler := _Notes())
        undo.callback(NOTES.removeHandler, handler)
        NOTES.propagate = False
        undo.callback(setattr, NOTES, "propagate", True)
        yield


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the disk of a log may be full, and the run has yet to save
            tqdm.write(record.getMessage(), file=sys.stdout)
            sys.stdout.flush()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(printable(f"warning: {message}"), file=sys.stderr)  # above the live bar
