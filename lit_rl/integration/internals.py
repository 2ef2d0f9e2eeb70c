"""Every use of Lightning's private names, where it has no public way. tests/test_lightning.py has a contract for each.

They can change in any minor release, which is why pyproject.toml bounds that.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.compile import to_uncompiled
from torch import Tensor


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def undo_compile(module: LightningModule) -> bool:
    """Whether it came through `torch.compile`, from which the Trainer has patched its steps."""
    return module._compiler_ctx is not None and to_uncompiled(module) is module


def has_static_graph(trainer: Trainer) -> bool:
    return bool(getattr(trainer.strategy, "_ddp_kwargs", {}).get("static_graph"))


def note_checkpoints(trainer: Trainer) -> None:
    """Let a `LastFinder` choose a fit's checkpoint, and `coming_checkpoint` answer before `configure_model`."""
    vars(trainer)["_run"] = partial(_run_noting_checkpoint, trainer)


def _run_noting_checkpoint(trainer: Any, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
    for finder in trainer.checkpoint_callbacks if trainer.state.fn == "fit" else ():
        ckpt_path = (isinstance(finder, LastFinder) and finder.find_requeued(trainer)) or ckpt_path
    trainer.lit_rl_checkpoint = ckpt_path, weights_only
    return type(trainer)._run(trainer, model, ckpt_path=ckpt_path, weights_only=weights_only)


def coming_checkpoint(trainer: Trainer) -> dict[str, Any] | None:
    """What this run is about to restore."""
    path, weights_only = vars(trainer).get("lit_rl_checkpoint", (None, None))
    return trainer.strategy.load_checkpoint(path, weights_only=weights_only) if path else None


def saves_shards(strategy: Any) -> bool:
    return getattr(strategy, "_save_distributed_checkpoint", False)


def cluster_of(trainer: Trainer) -> Any:
    """A strategy for one device doesn't know it."""
    return trainer._accelerator_connector.cluster_environment


def launched_processes(trainer: Trainer) -> list[Any]:
    """The other ranks, if this one started them. The launcher watches the list itself."""
    return getattr(trainer.strategy.launcher, "procs", [])


def after_spawned_run(trainer: Trainer, callback: Callable[[Trainer], None]) -> None:
    """Under `ddp_spawn` or in a notebook, call it in the parent process once the ranks' weights have come back."""
    if hasattr(launcher := trainer.strategy.launcher, "update_main_process_results"):
        vars(launcher)["update_main_process_results"] = partial(_update_and_call, launcher, callback)


def _update_and_call(launcher: Any, callback: Callable[[Trainer], None], trainer: Trainer, extra: Any) -> None:
    type(launcher).update_main_process_results(launcher, trainer, extra)
    callback(trainer)


def let_flags_win() -> None:
    """Keep LightningCLI from laying the `hyper_parameters` of lit_rl's earlier checkpoints over its flags."""
    overlay = LightningCLI._parse_ckpt_path

    def unless_ours(cli: LightningCLI) -> None:
        path = cli.config.get(f"{cli.config.get('subcommand')}.ckpt_path")
        if not (path and is_zipfile(path) and "lit_rl" in torch.load(path, "cpu", weights_only=True, mmap=True)):
            overlay(cli)

    LightningCLI._parse_ckpt_path = unless_ours  # type: ignore[method-assign, assignment]


def set_signal_connector(trainer: Any, connector: Any) -> None:
    """It needs `register_signal_handlers`, `teardown` and `received_sigterm`."""
    trainer._signal_connector = connector


def set_root_dir(trainer: Any, folder: Path) -> None:
    trainer._default_root_dir = str(folder)


def keep_loaders_whole(trainer: Trainer) -> None:
    """As `Trainer(use_distributed_sampler=False)`."""
    trainer._accelerator_connector.use_distributed_sampler = False


def take_stock_checkpoint(trainer: Trainer) -> Callback | None:
    """The ModelCheckpoint that the Trainer added by itself. Only a pending tip tells it from one of the user's."""
    connector = trainer._callback_connector
    added, connector._pending_litmodels_tip = getattr(connector, "_pending_litmodels_tip", False), False
    return next((each for each in trainer.checkpoint_callbacks if added and type(each) is ModelCheckpoint), None)


def set_log_step(trainer: Trainer, step: int) -> None:
    """The x of `self.log`, and of Lightning's monitors. Lightning adds 1 after each batch and its validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def set_log_batch_size(trainer: Any, size: int) -> None:
    """For this batch's `self.log`, which otherwise looks for it in a tensor."""
    trainer._results.batch_size = size


def spare_unchanged_weights(callback: WeightAveraging) -> None:
    """A weighted mean of a number and itself is rounded, and in 16 bits that would wear a frozen base down."""
    if average := callback._kwargs.get("avg_fn"):
        callback._kwargs["avg_fn"] = average if isinstance(average, _Sparing) else _Sparing(average)


def note_swaps(callback: WeightAveraging) -> None:
    """Let `swap_back` tell whether the module holds the average, as it does during a validation."""
    vars(callback).update(_swap_models=partial(_swap_and_note, callback), lit_rl_swapped=False)


def _swap_and_note(callback: Any, module: LightningModule) -> None:
    type(callback)._swap_models(callback, module)
    callback.lit_rl_swapped = not callback.lit_rl_swapped


def swap_back(callback: WeightAveraging, module: LightningModule) -> None:
    if vars(callback).get("lit_rl_swapped"):
        callback._swap_models(module)


def averaged_modules(trainer: Any) -> list[Any]:
    """The copies that WeightAveraging swaps in for each validation, even after its fit."""
    averages = (each._average_model for each in trainer.callbacks if isinstance(each, WeightAveraging))
    return [average.module for average in averages if average is not None]


class _Sparing:
    def __init__(self, average: Any) -> None:
        self._average = average

    def __call__(self, old: Tensor, new: Tensor, count: Tensor) -> Tensor:
        return torch.where(old == new, old, self._average(old, new, count))


class LastFinder(ModelCheckpoint):
    """A callback that `ckpt_path="last"` asks."""

    def find_last(self, trainer: Trainer) -> Path | None:
        raise NotImplementedError

    def find_requeued(self, trainer: Trainer) -> Path | None:
        """A checkpoint that a fit resumes from, whatever its `ckpt_path`."""
        return None

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {str(last)} if (last := self.find_last(trainer)) else set()


class LazyTensorBoard(TensorBoardLogger):
    """Shows whether its writer exists yet, and the options that it will get."""

    @property
    def opened(self) -> bool:
        return self._experiment is not None

    @property
    def writer_options(self) -> dict[str, Any]:
        return self._kwargs


def finished(trainer: Trainer) -> tuple[int, int]:
    """The finished epochs, and the finished batches of the next, whichever hook asks."""
    loop: Any = trainer.fit_loop
    epochs, batch = loop.epoch_progress.total, loop.epoch_loop.batch_progress.current.processed
    epoch = epochs.started - 1 if batch else epochs.processed
    return (epoch + 1, 0) if batch and batch >= trainer.num_training_batches else (epoch, batch)


def validation_due(trainer: Trainer) -> bool:
    """Whether a validation follows this step and has not finished."""
    loop: Any = trainer.fit_loop.epoch_loop
    if trainer.validating and trainer.state.fn == "fit":
        progress = loop.val_loop.batch_progress
        return not (progress.is_last_batch and progress.current.ready == progress.current.completed)
    in_batch_end_hooks = loop.batch_progress.total.processed > loop.batch_progress.total.completed
    if not (in_batch_end_hooks and loop._should_check_val_fx(trainer.fit_loop._data_fetcher)):
        return False
    loop.val_loop.setup_data()  # only then does Lightning know whether there is any validation data
    return not loop.val_loop.skip


def set_position(checkpoint: dict[str, Any], step: int, epoch: int, batch: int) -> None:
    """Rewrite the fit loop's saved state, so that its next act is the batch after these."""

    def counters(count: int) -> dict[str, int]:
        return dict.fromkeys(("ready", "started", "processed", "completed"), count)

    epochs = counters(epoch) | {"ready": epoch + 1, "started": epoch + bool(batch)}
    batches = {"total": counters(step), "current": counters(batch), "is_last_batch": False}
    checkpoint["loops"]["fit_loop"] |= {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": batches,
        "epoch_loop.val_loop.batch_progress": batches | {"total": counters(0), "current": counters(0)},
    }


def recount_log_step(trainer: Trainer) -> None:
    """A resumed fit may begin with an advance that has no batch, which Lightning counts too."""
    loop: Any = trainer.fit_loop.epoch_loop

    def on_advance_end(fetcher: Any) -> None:
        del loop.on_advance_end
        loop.on_advance_end(fetcher)
        set_log_step(trainer, trainer.global_step + 1)

    loop.on_advance_end = on_advance_end


def validate_first(trainer: Trainer, ended_epoch: bool) -> None:
    """Make a resumed fit begin with the validation that it owes, even if it has no step left to take."""
    loop: Any = trainer.fit_loop

    def run() -> None:
        del loop.run
        loop.setup_data()
        if loop.skip:
            loop.reset()
            loop.on_run_start()
            loop.on_run_end()
        else:
            loop.run()

    def on_run_start() -> None:
        del loop.on_run_start
        loop.on_run_start()
        loop.epoch_progress.current.increment_by(-ended_epoch)  # then the validation belongs to the epoch before
        set_log_step(trainer, trainer.global_step)
        trainer.validating = True
        loop.epoch_loop.val_loop.run()
        trainer.training = True
        set_log_step(trainer, trainer.global_step + 1)
        loop.epoch_progress.current.increment_by(+ended_epoch)

    loop.run, loop.on_run_start = run, on_run_start
