"""Real jobs, each the leader of its own process group, that are signalled while users' code waits."""

import asyncio
import multiprocessing
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from lit_rl.callbacks import signals
from lit_rl.envs import EpisodeLimits, StepResult, pool
from lit_rl.rewards import Reward
from tests.checkpoints.job import last_saved, run, train
from tests.support.runs import Echo, early_letters

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


def wait_on_a_child(check=False):
    return subprocess.run(["sh", "-c", "touch waiting; exec sleep 99"], check=check).returncode


def hang():
    Path("waiting").touch()
    time.sleep(99)


def at_step_2(trouble):
    """The usual reward, or zeros if `trouble` fails."""

    def reward(completions, trainer_state):
        return [0] * len(completions) if trainer_state.global_step == 2 and trouble() else early_letters(completions)

    return reward


def in_a_thread(trouble):
    async def reward(completions, trainer_state):
        return await asyncio.to_thread(at_step_2(trouble), completions, trainer_state)

    return reward


def in_a_worker():
    def reward(completions, trainer_state):  # which names nothing that would import torch
        if trainer_state.global_step == 2:
            Path("waiting").touch()
            time.sleep(99)
        return [sum(letter in "abc" for letter in text) - 0.1 * len(text) for text in completions]

    return Reward(reward, timeout=999, on_failure=0.0)


def deaf(trouble, times=1, check=False):
    def caught():
        for _ in range(times):
            with suppress(BaseException):
                trouble()
        assert not check
        return True

    return caught


def status_after(number, root, **module):
    def job():
        os.setsid()
        train(root, module=module)

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    try:
        while not Path("waiting").exists():
            assert process.is_alive()
            time.sleep(0.01)
        os.killpg(process.pid, number)
        process.join(30)
        return process.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    train(root := tmp_path_factory.mktemp("two_steps"), steps=2)
    return last_saved(root)[1]


REWARDS = {
    "a child": at_step_2(wait_on_a_child),
    "a child, and catches all": at_step_2(deaf(wait_on_a_child)),
    "a child, catches all and fails": at_step_2(deaf(wait_on_a_child, check=True)),
    "a child, async": in_a_thread(wait_on_a_child),
    "hung": at_step_2(hang),
    "hung, and retries": at_step_2(deaf(hang, times=2)),
    "hung in a regex": at_step_2(lambda: Path("waiting").touch() or re.match("(a*)*b", "a" * 99)),
    "hung, async": in_a_thread(hang),
    "hung in a worker": in_a_worker(),
}


QUICK = {("a child, and catches all", signal.SIGINT), ("hung", signal.SIGTERM), ("hung, async", signal.SIGTERM)}
CASES = [(kind, number) for kind in REWARDS for number in (signal.SIGTERM, signal.SIGINT)]


@pytest.mark.parametrize(
    ("kind", "number"), [pytest.param(*case, marks=() if case in QUICK else slow) for case in CASES]
)
def test_a_signal_during_a_reward_saves_the_step_before(tmp_path, two_steps, kind, number):
    assert status_after(number, tmp_path, rewards=REWARDS[kind]) == 128 + number
    step, weights = last_saved(tmp_path)
    assert step == 2
    assert torch.equal(weights, two_steps)


@pytest.mark.parametrize("method", [pytest.param("step", marks=slow), "close"])
@pytest.mark.parametrize("trouble", [pytest.param(wait_on_a_child, marks=slow), hang])
def test_a_signal_during_an_environment_saves_the_step_before(tmp_path, monkeypatch, method, trouble):
    steps = []

    def reward(completions, trainer_state):
        steps.append(trainer_state.global_step)
        return early_letters(completions)

    class Troubled(Echo):
        def step(self, text):
            if method == "step" and steps[-1:] == [1]:
                trouble()
            return super().step(text)

        def close(self):
            if method == "close" and steps[-1] == 2:
                trouble()

    monkeypatch.setattr(pool, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(pool, "CLOSING_SECONDS", 0.2)
    assert status_after(signal.SIGTERM, tmp_path, rewards=reward, environment=Troubled) == 143
    assert last_saved(tmp_path)[0] == 2


@slow
def test_a_signal_kills_an_environment_that_is_frozen_in_its_own_process(tmp_path):
    class Calculator:
        def reset(self, row, seed):
            pass

        def step(self, text):
            if Path("second step").exists():
                Path(f"{os.getpid()}.pid").touch()
                Path("waiting").touch()
                eval("9**9**9**9")
            return StepResult(None, len(text), done=True)

    def reward(completions):
        Path("second step").touch()
        return early_letters(completions)

    limits = EpisodeLimits(own_process=True, timeout=None, concurrency=2)
    assert status_after(signal.SIGTERM, tmp_path, rewards=reward, environment=Calculator, limits=limits) == 143
    assert last_saved(tmp_path)[0] == 1
    assert {psutil.pid_exists(int(path.stem)) for path in Path().glob("*.pid")} == {False}


@slow
def test_a_reward_that_will_not_be_broken_off_is_named_with_the_cure(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(signals, "SECONDS_BETWEEN_PRODS", 0.01)
    assert status_after(signal.SIGTERM, tmp_path, rewards=at_step_2(deaf(hang, times=15))) == 143
    assert capfd.readouterr().err.count("Reward(function, timeout=...)") == 1


@slow
def test_a_signal_to_one_rank_breaks_off_anothers_reward(tmp_path):
    status, log = run(tmp_path, hung_rank=1, strategy="ddp", devices=2)
    assert status == 143, log
    assert last_saved(tmp_path)[0] == 2


@slow
def test_a_thread_that_an_async_reward_left_hung_does_not_delay_the_exit(tmp_path):
    status, log = run(tmp_path, hung_rank=0, asynchronous=True)
    assert status == 143, log
    assert last_saved(tmp_path)[0] == 2
