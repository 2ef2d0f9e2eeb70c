"""The private state of Lightning's `WeightAveraging`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from lit_rl.integration.attaching import callbacks_of


def averagers(trainer: Trainer) -> list[WeightAveraging]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, WeightAveraging)]


def averaged_modules(trainer: Trainer) -> list[nn.Module]:
    """Return the copies that WeightAveraging swaps in for each validation, even after its fit."""
    return [each._average_model.module for each in averagers(trainer) if each._average_model is not None]


def spare_unchanged_weights(callback: WeightAveraging) -> None:
    """Don't average a weight with itself. The mean is rounded, and in 16 bits that would wear a frozen base down."""
    average = callback._kwargs.get("avg_fn")
    if average and getattr(average, "func", None) is not _average_changed:
        callback._kwargs["avg_fn"] = partial(_average_changed, average)


def _average_changed(average: Callable[..., Tensor], old: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return torch.where(old == new, old, average(old, new, count))


def note_swaps(callback: WeightAveraging) -> None:
    """Let `swap_back` tell whether the module holds the average, as it does during a validation."""
    vars(callback).update(_swap_models=partial(_swap_and_note, callback), lit_rl_swapped=False)


def _swap_and_note(callback: Any, module: LightningModule) -> None:
    type(callback)._swap_models(callback, module)
    callback.lit_rl_swapped = not callback.lit_rl_swapped


def swap_back(callback: WeightAveraging, module: LightningModule) -> None:
    if vars(callback).get("lit_rl_swapped"):
        callback._swap_models(module)
