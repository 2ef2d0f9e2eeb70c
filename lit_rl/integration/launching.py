"""The processes of a run: their cluster, their launcher and their signals."""

from collections.abc import Callable
from subprocess import Popen
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher


def set_signal_connector(trainer: Any, connector: object) -> None:
    """Replace the object whose `register_signal_handlers` and `teardown` the Trainer calls around a run."""
    trainer._signal_connector = connector


def cluster_of(trainer: Trainer) -> ClusterEnvironment:
    """Return the cluster's environment, which a strategy for one device doesn't know."""
    return trainer._accelerator_connector.cluster_environment


def launched_processes(trainer: Trainer) -> list[Popen]:
    """Return the other ranks, if this one started them. The launcher watches this very list."""
    return getattr(trainer.strategy.launcher, "procs", [])


def after_spawned_runs(callback: Callable[[Trainer], None]) -> None:
    """Under `ddp_spawn` or in a notebook, call back in the parent process once the ranks' weights have come back."""
    update = _MultiProcessingLauncher.update_main_process_results

    def update_and_call(launcher: _MultiProcessingLauncher, trainer: Trainer, extra: dict[str, Any]) -> None:
        update(launcher, trainer, extra)
        callback(trainer)

    _MultiProcessingLauncher.update_main_process_results = update_and_call  # type: ignore[method-assign, assignment]
