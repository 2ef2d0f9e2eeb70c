"""Two jobs that run at once never write to one folder."""

import errno
import fcntl
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest
from lightning import Callback

from lit_rl import LitRLError
from lit_rl.callbacks import Checkpoints
from lit_rl.errors import LitRLWarning
from lit_rl.runs.checkpoints import CheckpointFolder
from lit_rl.runs.lock import FolderLock
from tests.checkpoints import job
from tests.support.locks import FORK, held_by_another_process
from tests.support.runs import fit, make_data, make_module

SAVING = {"enable_checkpointing": True, "default_root_dir": ".", "ckpt_path": "last"}
FOLDER = Path("checkpoints")


def is_free():
    process = FORK.Process(target=lambda: sys.exit(not FolderLock().take(FOLDER)))
    process.start()
    process.join()
    return process.exitcode == 0


def test_a_run_holds_its_folder_from_its_first_save_or_its_resume_to_its_end():
    free = []

    class Probe(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise RuntimeError("a bug")
            free.append(is_free())

    fit(make_module(), make_data(), Probe(), Checkpoints(every_n_steps=1), max_steps=2, **SAVING)
    assert is_free()
    with pytest.raises(RuntimeError, match="a bug"):
        fit(make_module(), make_data(), Probe(), max_steps=4, **SAVING)
    assert is_free()
    assert free == [True, False, False]


def test_a_held_folder_is_passed_over_by_a_fresh_run_and_refuses_a_resume():
    with held_by_another_process(FOLDER):
        fit(make_module(), max_steps=1, **SAVING)
    with held_by_another_process("checkpoints-2"), pytest.raises(LitRLError, match="checkpoints-2 is in use"):
        fit(make_module(), max_steps=2, **SAVING)
    fit(make_module(), max_steps=2, **SAVING)
    assert [folder.steps() for folder in CheckpointFolder(FOLDER).versions()] == [[1, 2], []]


def test_a_worker_that_outlives_a_killed_run_does_not_hold_its_folder():
    worker = FORK.Value("i")

    def run():
        lock = FolderLock()
        lock.take(FOLDER)
        started = FORK.Event()
        if not (pid := os.fork()):
            started.set()
            signal.pause()
        worker.value = pid
        started.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=run)
    process.start()
    process.join()
    try:
        assert process.exitcode == -signal.SIGKILL
        assert is_free()
    finally:
        if worker.value:
            os.kill(worker.value, signal.SIGKILL)


def test_a_process_takes_over_from_its_own_run_that_never_released_the_folder():
    abandoned, lock = FolderLock(), FolderLock()
    assert abandoned.take(FOLDER)
    pickle.loads(pickle.dumps(abandoned)).release()
    assert not is_free()
    assert lock.take(FOLDER)
    assert not is_free()
    lock.release()
    assert is_free()


def test_a_file_system_without_locks_gets_a_warning(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(LitRLWarning, match="Can't lock .*checkpoints"):
        fit(make_module(), max_steps=1, **SAVING)
    assert {path.name for path in FOLDER.iterdir()} == {"step-000001.ckpt", "last.ckpt"}


@pytest.mark.slow
def test_two_ranks_are_refused_together_and_then_resume(tmp_path):
    job.train(tmp_path, steps=1)
    with held_by_another_process(tmp_path / FOLDER):
        status, log = job.run(tmp_path, devices=2, strategy="ddp")
    assert (status, "is in use" in log) == (1, True), log
    status, log = job.run(tmp_path, devices=2, strategy="ddp")
    assert (status, job.last_saved(tmp_path)[0]) == (0, 4), log
