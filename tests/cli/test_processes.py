"""Run folders under real launchers and real kills."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from lit_rl.runs.folder import list_runs
from lit_rl.runs.metrics import read_history
from tests.support.processes import by_lightning, by_slurm, by_torchrun, free_port, launch, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

FIT = ["-m", "lit_rl", "fit", "-c", "run.yaml"]


@pytest.mark.parametrize("jobs", [by_lightning, by_torchrun, partial(by_slurm, nodes=2)])
def test_all_ranks_share_one_new_folder(jobs):
    Path("out").mkdir()
    Path("out/config.yaml").write_text("an earlier run")
    statuses, log = launch(*jobs([*FIT, "--trainer.devices=1", "--trainer.strategy=ddp"]))

    assert set(statuses) == {0}, log
    assert list_runs(Path("out")) == [Path("out/run-2"), Path("out")]
    assert list(read_history(Path("out/run-2"))) == [0, 1, 2]
    assert Path("out/run-2/checkpoints/last.ckpt").exists()
    assert log.count("step 2/2") == log.count("Files are in") == 1


def test_a_killed_job_resumes_with_every_step_once():
    job = [*FIT, "--ckpt_path", "last", "--trainer.max_steps", "5", "--trainer.callbacks+", "project_code.Crash"]
    job += ["--trainer.callbacks+", "Checkpoints", "--trainer.callbacks.every_n_steps", "2"]
    job += ["--trainer.callbacks.monitor", "null"]
    assert launch((job, {"CRASH_AT": "4", "CRASH_HARD": "1"}))[0] == [-signal.SIGKILL]
    assert list(read_history(Path("out"))) == [0, 1, 2, 3]

    statuses, log = launch((job, {}))
    assert statuses == [0], log
    assert "Resuming after step 2" in log
    assert "warning" not in log.lower()
    assert [line.partition(",")[0] for line in Path("out/metrics.csv").read_text().split()] == ["step", *"012345"]


@pytest.mark.parametrize("devices", ["1", "2"])
def test_a_second_job_is_refused_on_every_rank_while_the_first_runs(devices):
    job = [*FIT, "--ckpt_path", "last", "--trainer.callbacks+", "Checkpoints", "--trainer.callbacks.every_n_steps", "1"]
    with started(*job, "--trainer.callbacks+", "project_code.Wait") as first:
        while not Path("waiting").exists() and first.poll() is None:
            time.sleep(0.1)
        statuses, log = launch(([*job, "--trainer.devices", devices], {"MASTER_PORT": str(free_port())}))
    assert statuses == [1], log
    assert "out is in use by a run" in log
    assert "Traceback" not in log

    statuses, log = launch(([*job, "--trainer.devices", devices], {"MASTER_PORT": str(free_port())}))
    assert statuses == [0], log
    assert list_runs(Path("out")) == [Path("out")]
    assert list(read_history(Path("out"))) == [0, 1, 2]


@pytest.mark.parametrize("devices", ["1", "2"])
def test_ctrl_c_saves_though_it_ends_tee_too(devices):
    job = [*FIT, "--trainer.max_steps", "9", "--trainer.devices", devices, "--trainer.callbacks+", "project_code.CtrlC"]
    tee = subprocess.Popen(["tee", "log.txt"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
    options = {"stdout": tee.stdin, "stderr": tee.stdin, "env": os.environ | {"MASTER_PORT": str(free_port())}}
    with tee, subprocess.Popen([sys.executable, *job], process_group=tee.pid, **options) as fit:
        try:
            assert (fit.wait(timeout=250), tee.wait(timeout=10)) == (130, -signal.SIGINT), Path("log.txt").read_text()
        finally:
            fit.kill()
    assert Path("out/checkpoints/last.ckpt").resolve().name == "step-000002.ckpt"
