"""Real processes that are signalled, killed, or fail on one rank."""

import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch

from lit_rl.checkpoints import find_last_checkpoint
from tests.checkpoints.job import last_saved, run, train

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    train(root)
    return last_saved(root)[1]


def forked(root, prepare=lambda: None, **settings):
    """A job that spares the seconds of importing torch."""
    job = lambda: (prepare(), train(root, **settings))  # noqa: E731
    process = multiprocessing.get_context("fork").Process(target=job, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), pytest.param("SIGHUP", 129, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("during", "saved"), [("sampling", 2), ("update", 3)])
def test_a_signal_abandons_sampling_but_lets_an_update_finish(tmp_path, unbroken, name, status, during, saved):
    assert status_of(forked(tmp_path, mishap=[name, 2, during])) == status
    assert last_saved(tmp_path)[0] == saved
    train(tmp_path)
    assert torch.equal(last_saved(tmp_path)[1], unbroken)


def test_an_ignored_signal_stays_ignored(tmp_path):
    def nohup():
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)

    assert status_of(forked(tmp_path, nohup, mishap=["SIGHUP SIGINT", 2, "sampling"])) == 0
    assert last_saved(tmp_path)[0] == 4


@pytest.mark.parametrize(
    ("connect", "mishap", "status", "saved"),
    [
        (os.pipe, ["SIGINT", 0, "update"], 130, 1),  # Ctrl-C has also ended `tee`
        pytest.param(os.pipe, ["", 0, "update"], 141, 1, marks=pytest.mark.slow),
        (os.openpty, ["SIGHUP", 0, "update"], 129, 1),  # the terminal has closed
    ],
)
def test_a_run_whose_output_nobody_reads_finishes_its_step_and_saves(tmp_path, connect, mishap, status, saved):
    def lose_the_reader():
        reader, writer = connect()
        os.close(reader)
        sys.stdout = sys.stderr = os.fdopen(writer, "w")

    assert status_of(forked(tmp_path, lose_the_reader, mishap=mishap)) == status
    assert last_saved(tmp_path)[0] == saved


def test_a_second_ctrl_c_exits_without_saving(tmp_path):
    assert status_of(forked(tmp_path, mishap=["SIGINT SIGINT", 2, "update"])) == 130
    assert find_last_checkpoint(tmp_path) is None


@pytest.mark.parametrize(("signals", "requeues"), [("SIGUSR1 SIGUSR1", ["requeue 7"]), ("SIGTERM", [])])
def test_only_slurms_signal_requeues_and_only_once_after_saving(tmp_path, monkeypatch, signals, requeues):
    calls, scontrol = tmp_path / "calls.txt", tmp_path / "scontrol"
    calls.touch()
    scontrol.write_text(f'#!/bin/sh\ntest -f "{tmp_path}/checkpoints/last.ckpt" && echo "$@" >> "{calls}"\n')
    scontrol.chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NAME": "rl", "NTASKS": 1, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    assert status_of(forked(tmp_path, mishap=[signals, 2, "sampling"])) == 143
    assert calls.read_text().splitlines() == requeues
    assert last_saved(tmp_path)[0] == 2


@pytest.mark.parametrize(
    ("strategy", "rank"),
    [("fsdp2", 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("ddp", 0), ("ddp", 1), ("fsdp2", 0)])],
)
def test_sigterm_to_either_rank_saves_a_run_that_one_device_finishes(tmp_path, unbroken, strategy, rank):
    status, log = run(tmp_path, mishap=["SIGTERM", 2, "sampling", rank], strategy=strategy, devices=2)
    assert status == 143, log
    assert last_saved(tmp_path)[0] == 2
    assert find_last_checkpoint(tmp_path).is_dir() == (strategy == "fsdp2")
    train(tmp_path)
    torch.testing.assert_close(last_saved(tmp_path)[1], unbroken, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_resume_bit_for_bit_and_take_over_from_one(tmp_path, unbroken, strategy):
    two = {"strategy": strategy, "devices": 2}
    assert run(tmp_path / "unbroken", **two)[0] == 0
    assert run(tmp_path / "stopped", mishap=["SIGTERM", 1, "update"], **two)[0] == 143
    assert run(tmp_path / "stopped", **two)[0] == 0
    assert torch.equal(last_saved(tmp_path / "stopped")[1], last_saved(tmp_path / "unbroken")[1])

    train(tmp_path / "grown", steps=2)
    assert run(tmp_path / "grown", **two)[0] == 0
    torch.testing.assert_close(last_saved(tmp_path / "grown")[1], unbroken, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("rank", "during"),
    [(1, "update"), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, "update"), (1, "sampling")])],
)
def test_an_exception_on_one_rank_ends_all_and_saves(tmp_path, unbroken, rank, during):
    status, log = run(tmp_path, mishap=["error", 1, during, rank], strategy="ddp", devices=2)
    assert status != 0
    assert "a bug on one rank" in log
    assert last_saved(tmp_path)[0] == 1
    train(tmp_path)
    torch.testing.assert_close(last_saved(tmp_path)[1], unbroken, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_an_exception_on_every_rank_saves(tmp_path, unbroken, strategy):
    status, log = run(tmp_path, mishap=["error", 2, "start", None], strategy=strategy, devices=2)
    assert status != 0
    assert last_saved(tmp_path)[0] == 2, log
    train(tmp_path)
    torch.testing.assert_close(last_saved(tmp_path)[1], unbroken, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(tmp_path):
    def saving():
        return any((root / "checkpoints").glob(".step-*.partial"))

    root, rng, steps, mid_save = tmp_path / "killed", random.Random(0), [0], 0
    for kill in range(20):
        before, process = find_last_checkpoint(root), forked(root, every=1, steps=10**6)
        while find_last_checkpoint(root) == before:
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.2))
        while kill % 2 and not saving():
            assert process.is_alive()
        process.kill()
        process.join()
        mid_save += saving()
        steps.append(last_saved(root)[0])
    assert mid_save >= 3
    assert steps == sorted(set(steps))

    for folder in (root, tmp_path / "unbroken"):
        train(folder, every=10**6, steps=steps[-1] + 1)
    assert torch.equal(last_saved(root)[1], last_saved(tmp_path / "unbroken")[1])
    assert not saving()
