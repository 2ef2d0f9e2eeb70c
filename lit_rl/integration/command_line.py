"""What Lightning's own `LightningCLI` reads from a checkpoint, and what it writes to a run's folder."""

from zipfile import is_zipfile

import torch
from lightning import Trainer
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback

from lit_rl.credentials import hide
from lit_rl.integration.attaching import callbacks_of


def let_flags_win() -> None:
    """Keep LightningCLI from laying the `hyper_parameters` of a lit_rl checkpoint over its flags."""
    overlay = LightningCLI._parse_ckpt_path

    def unless_ours(cli: LightningCLI) -> None:
        path = cli.config.get(f"{cli.config.get('subcommand')}.ckpt_path")
        if not (path and is_zipfile(path) and "lit_rl" in torch.load(path, "cpu", weights_only=True, mmap=True)):
            overlay(cli)

    LightningCLI._parse_ckpt_path = unless_ours  # type: ignore[method-assign, assignment]


def hide_saved_keys(trainer: Trainer) -> None:
    """Keep API keys out of the `config.yaml` that LightningCLI saves."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, SaveConfigCallback):
            callback.config = hide(callback.config)
