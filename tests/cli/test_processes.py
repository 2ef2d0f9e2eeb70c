"""Run folders under real launchers and real kills."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lit_rl.runs.folder import list_runs
from lit_rl.runs.metrics import read_history

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

FIT = ["-m", "lit_rl", "fit", "-c", "run.yaml"]
TWO_NODES = ["--trainer.num_nodes", "2", "--trainer.devices", "1", "--trainer.strategy", "ddp"]


def launch(*jobs):
    """Start each (arguments, environment) at once, and return their statuses and all that they printed."""
    with Path("log.txt").open("w") as log:
        processes = [
            subprocess.Popen([sys.executable, *arguments], env=os.environ | env, stdout=log, stderr=log)
            for arguments, env in jobs
        ]
        try:
            return [process.wait(timeout=250) for process in processes], Path("log.txt").read_text()
        finally:
            for process in processes:
                process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def lightning_jobs(port):
    return [([*FIT, "--trainer.devices", "2"], {"MASTER_PORT": port})]


def torchrun_jobs(port):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [([*torchrun, f"--node-rank={rank}", *FIT, *TWO_NODES], {}) for rank in range(2)]


def slurm_jobs(port):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_NNODES": "2", "SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [([*FIT, *TWO_NODES], job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank}) for rank in "01"]


@pytest.mark.parametrize("jobs", [lightning_jobs, torchrun_jobs, slurm_jobs])
def test_all_ranks_share_one_new_folder(jobs):
    Path("out").mkdir()
    Path("out/config.yaml").write_text("an earlier run")
    statuses, log = launch(*jobs(free_port()))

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
    first = subprocess.Popen([sys.executable, *job, "--trainer.callbacks+", "project_code.Wait"])
    try:
        while not Path("waiting").exists() and first.poll() is None:
            time.sleep(0.1)
        statuses, log = launch(([*job, "--trainer.devices", devices], {"MASTER_PORT": free_port()}))
    finally:
        first.kill()
        first.wait()
    assert statuses == [1], log
    assert "out is in use by a run" in log
    assert "Traceback" not in log

    statuses, log = launch(([*job, "--trainer.devices", devices], {"MASTER_PORT": free_port()}))
    assert statuses == [0], log
    assert list_runs(Path("out")) == [Path("out")]
    assert list(read_history(Path("out"))) == [0, 1, 2]


@pytest.mark.parametrize("devices", ["1", "2"])
def test_ctrl_c_saves_though_it_ends_tee_too(devices):
    job = [*FIT, "--trainer.max_steps", "9", "--trainer.devices", devices, "--trainer.callbacks+", "project_code.CtrlC"]
    tee = subprocess.Popen(["tee", "log.txt"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
    options = {"stdout": tee.stdin, "stderr": tee.stdin, "env": os.environ | {"MASTER_PORT": free_port()}}
    with tee, subprocess.Popen([sys.executable, *job], process_group=tee.pid, **options) as fit:
        try:
            assert (fit.wait(timeout=250), tee.wait(timeout=10)) == (130, -signal.SIGINT), Path("log.txt").read_text()
        finally:
            fit.kill()
    assert Path("out/checkpoints/last.ckpt").resolve().name == "step-000002.ckpt"
