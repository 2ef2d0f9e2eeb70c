"""Ending a run in good order when a signal asks for it."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_rl.callbacks.outputs import outliving_readers
from lit_rl.callbacks.rescue import shared_store
from lit_rl.callbacks.signals import Listener
from lit_rl.errors import RolloutAbandoned, inform, warn
from lit_rl.integration import launching
from lit_rl.ranks import Ranks

# A hangup and the end of a job's CPU time end a process, unless it has a use of its own for them.
FATAL = [getattr(signal, name) for name in ("SIGHUP", "SIGXCPU") if hasattr(signal, name)]
BROKEN_PIPE = getattr(signal, "SIGPIPE", signal.SIGTERM)


class Polling(Protocol):
    poll: list[Callable[[], None]]  # The module calls each of these often while it samples.


class Preempted(SystemExit, RolloutAbandoned):
    """Abandons the rollout on every rank, and then ends the program with a status."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)
        self.code = 128 + number if self.signal.name in ("SIGINT", "SIGHUP", "SIGPIPE") else 143


class Preemption(Callback):
    """On SIGTERM, Ctrl-C, a hangup or a broken pipe on any rank, abandons the rollout, and exits once it is saved.

    A second Ctrl-C exits at once. SLURM's requeue signal acts like SIGTERM, and then requeues the job. A signal that
    is ignored, as under nohup, stays so.

    Args:
        requeue: Whether SLURM's signal requeues the job, after saving.
    """

    def __init__(self, requeue: bool = True) -> None:
        self.requeue = requeue

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._handlers = Handlers(trainer, cast(Polling, pl_module), self.requeue)
        # Lightning's own handlers save in mid-update, can hang DDP, and exit with 0.
        launching.set_signal_connector(trainer, self._handlers)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Make the ranks agree on a signal between rollouts, where no scheduler does."""
        heard = Ranks(trainer.global_rank, trainer.world_size).gather(self._handlers.heard)
        if number := next(filter(None, heard), None):
            raise Preempted(number)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start
    on_train_end = on_train_batch_start

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Preempted):
            inform(f"\nStopping on {exception.signal.name}.")
            self._handlers.stopped_by = exception.signal


class Handlers:
    """Takes the place of the Trainer's signal connector, which it sets up just before a run and tears down after."""

    received_sigterm = False  # Lightning's loops would otherwise raise on one rank alone.

    def __init__(self, trainer: Trainer, module: Polling, requeue: bool) -> None:
        self._trainer, self._module, self._requeue = trainer, module, requeue
        self._listener: Listener | None = None
        self._requeue_signals: list[int] = []
        self._outputs = ExitStack()
        self.stopped_by: int | None = None

    @property
    def heard(self) -> int | None:
        return self._listener.heard if self._listener else None

    def register_signal_handlers(self) -> None:
        store = shared_store(self._trainer)
        if threading.current_thread() is threading.main_thread():
            self._requeue_signals = self._slurm_signals()
            fatal = [number for number in FATAL if signal.getsignal(number) == signal.SIG_DFL]
            wanted = [signal.SIGTERM, signal.SIGINT, *fatal, *self._requeue_signals]
            heeded = [number for number in wanted if signal.getsignal(number) != signal.SIG_IGN]
            self._listener = Listener(heeded, store, self._kill_children)
            self._module.poll.append(self._poll)
            self._outputs.enter_context(outliving_readers(partial(self._listener.hear, BROKEN_PIPE)))

    def teardown(self) -> None:
        try:
            if self.stopped_by:
                self._leave_together()
        finally:
            if self._listener:
                self._module.poll.remove(self._poll)
                self._listener.close(failed=self._trainer.interrupted and not self.stopped_by)
            self._listener = self.stopped_by = None
            self._outputs.close()

    def _poll(self) -> None:
        if self.heard:
            raise Preempted(self.heard)

    def _slurm_signals(self) -> list[int]:
        cluster = launching.cluster_of(self._trainer)
        if not (isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal):
            return []
        handled_already = callable(signal.getsignal(cluster.requeue_signal))  # submitit does this, for one.
        return [] if handled_already else [cluster.requeue_signal]

    def _leave_together(self) -> None:
        """Wait for rank 0, since a launcher kills all ranks once one has exited with a status."""
        asked = self.stopped_by in self._requeue_signals and self.stopped_by not in (signal.SIGTERM, signal.SIGINT)
        if asked and self._requeue and self._trainer.is_global_zero:
            _requeue_job()
        launching.launched_processes(self._trainer).clear()  # Its watch would otherwise kill this process.
        self._trainer.strategy.barrier()

    def _kill_children(self) -> None:
        for child in launching.launched_processes(self._trainer):
            child.kill()


def _requeue_job() -> None:
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ.get("SLURM_JOB_ID", "")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"Can't requeue SLURM job {job}: {error} Submit it again, resuming with ckpt_path 'last'.")
    else:
        inform(f"Requeued SLURM job {job}.")
