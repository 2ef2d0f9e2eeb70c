"""Environments in processes of their own."""

import os
import pickle
import random
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from jsonargparse import ArgumentParser

from lit_rl.chat import ChatFormat
from lit_rl.envs import EnvironmentFactory, EpisodeLimits, StepResult, Tools
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.errors import LitRLError
from lit_rl.runtime.background import resolve
from lit_rl.types import Step, StopReason
from tests.envs.apart import Apart
from tests.envs.calling import reset, step, wait_for
from tests.support.processes import assert_gone
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.skipif(os.name != "posix", reason="forks")


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = psutil.Process().children(recursive=True)
    yield
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def pool_of(factory, poll=lambda: None, **limits):
    return EnvironmentPool(factory, EpisodeLimits(own_process=True, **limits), None, poll)


def shell():
    """A class that travels by value, as a script's does. Its step runs the turn as Python."""

    class Shell:
        def reset(self, row, seed):
            self.row, self.database = row, sqlite3.connect(":memory:")
            return f"{os.getpid()}"

        def step(self, text):
            return StepResult(str(eval(text, {"os": os, "random": random, "subprocess": subprocess, "time": time})))

        def query(self, sql, *, row=0):
            return self.database.execute(sql).fetchall()[row]

        async def double(self, number):
            return 2 * number

        def sleep(self):
            time.sleep(1000)

        def reward_at_limit(self, reason):
            return len(reason)

        def close(self):
            if "folder" in self.row:
                (self.row["folder"] / str(os.getpid())).touch()

    return Shell


def run(pool, *turns):
    return list(step(pool, {place: Step(0, action=turn) for place, turn in enumerate(turns)}).values())


DAEMON = "subprocess.Popen(['sleep', '1000'], start_new_session=True).pid"


def test_a_hang_or_a_crash_costs_its_episode_alone_and_leaves_nothing_running(tmp_path):
    with pool_of(shell(), timeout=2) as pool:
        pids = [opening.prompt for opening in reset(pool, [({"folder": tmp_path}, 0)] * 4)]
        daemons = [result.observation for result in run(pool, *[DAEMON] * 4)]
        hung, crashed, raised, fine = run(pool, "9**9**9**9", "os._exit(3)", "1 / 0", "6 * 7")
        assert_gone(pids[0], daemons[0])
        pool.reward_at_limit(3, StopReason.MAX_TURNS)
        assert wait_for(pool) == {3: len("max_turns")}
    assert_gone(*pids, *daemons)
    assert (hung.reason, crashed.reason) == (StopReason.ENVIRONMENT_TIMEOUT, StopReason.ENVIRONMENT_ERROR)
    assert "process has ended" in crashed.traceback
    assert raised.traceback.endswith("ZeroDivisionError: division by zero\n")
    assert fine == StepResult("42")
    assert {path.name for path in tmp_path.iterdir()} == set(pids[2:])


def test_global_randomness_and_the_order_of_sets_follow_from_the_seed():
    def draws():
        with pool_of(shell()) as pool:
            reset(pool, [({}, 1), ({}, 1), ({}, 2)])
            return [result.observation for result in run(pool, *["random.random(), set('abcdefghij')"] * 3)]

    first, same, other = once = draws()
    assert first == same != other
    assert first.startswith(f"({random.Random(1).random()}")
    assert draws() == once


@pytest.mark.slow
def test_a_reward_reads_attributes_and_calls_methods():
    with pool_of(shell(), timeout=2) as pool:
        reset(pool, [({"level": 3}, 0)])
        (environment,) = pool.environments
        assert environment.row == {"level": 3}
        assert environment.query("select 1 union select 2", row=1) == (2,)
        assert resolve(environment.double(4)) == 8
        assert not hasattr(environment, "missing")
        with pytest.raises(sqlite3.OperationalError, match="syntax error"):
            environment.query("nonsense")
        with pytest.raises(LitRLError, match=r"'database' can't be copied.*a method"):
            environment.database  # noqa: B018
        with pytest.raises(LitRLError, match="did not answer"):
            environment.sleep()
    with pytest.raises(LitRLError, match="has closed"):
        environment.row  # noqa: B018


def test_tools_run_there_too_and_a_worker_gets_a_copy_of_their_object():
    class Counter:
        count = 0

        def add(self, amount: int):
            """Add to the count."""
            self.count += amount
            return os.getpid()

    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"amount": 2}}}
    with EnvironmentPool(
        tools := Tools(Counter), EpisodeLimits(own_process=True), ChatFormat(make_tokenizer())
    ) as pool:
        assert reset(pool, [({}, 0)])[0].tools == tools.schemas
        (message,) = step(pool, {0: Step(0, message={"content": "", "tool_calls": [call]})})[0].observation
        assert int(message["content"]) != os.getpid()
        assert vars(pickle.loads(pickle.dumps(pool.environments[0]))) == {"count": 2}


def from_a_config(cls):
    def module(environment: EnvironmentFactory): ...

    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(module)
    setting = {"class_path": f"{cls.__module__}.{cls.__name__}", "init_args": {"size": 2}}
    return parser.instantiate(parser.parse_object({"environment": setting})).environment


@pytest.mark.parametrize(
    "wrap",
    [lambda cls: cls, lambda cls: partial(cls, size=2), from_a_config, Tools],
    ids=["bare", "partial", "config", "tools"],
)
def test_a_class_gets_the_process_that_it_asks_for_however_it_is_given(wrap):
    with EnvironmentPool(wrap(Apart), EpisodeLimits(), None) as pool:
        assert int(reset(pool, [({}, 0)])[0].prompt) != os.getpid()


def test_a_class_that_asks_from_behind_a_function_is_never_played_in_the_trainer():
    with EnvironmentPool(lambda: Apart(), EpisodeLimits(), None) as pool:
        assert "Set limits.own_process" in reset(pool, [({}, 0)])[0].traceback
    with pool_of(lambda: Apart()) as pool:
        assert int(reset(pool, [({}, 0)])[0].prompt) != os.getpid()


def test_an_abandoned_rollout_kills_what_hangs_and_closes_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("lit_rl.envs.pool.GRACE_SECONDS", 0.1)
    with pool_of(shell(), timeout=None) as pool:
        hung, idle = (opening.prompt for opening in reset(pool, [({"folder": tmp_path}, 0)] * 2))
        pool.step(0, Step(0, action="9**9**9**9"))
    assert_gone(hung, idle)
    assert [path.name for path in tmp_path.iterdir()] == [idle]


@pytest.mark.slow
def test_nothing_outlives_a_trainer_that_is_killed():
    script = f"""
import os, subprocess
from lit_rl.envs.pool import EnvironmentPool, EpisodeLimits
from tests.envs.calling import reset

def make():
    print(os.getppid(), os.getpid(), {DAEMON})
    eval("9**9**9**9")

reset(EnvironmentPool(make, EpisodeLimits(own_process=True), None).__enter__(), [({{}}, 0)])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as trainer:
        pids = trainer.stdout.readline().split()
        trainer.kill()
    assert len(pids) == 3
    assert_gone(*pids)


class Unloadable:
    def __init__(self, load, argument):
        self.recipe = load, (argument,)

    def __reduce__(self):
        return self.recipe

    def __call__(self): ...


@pytest.mark.parametrize(
    ("factory", "text"),
    [
        (partial(print, threading.Lock()), "can't be sent.*lock"),
        (Unloadable(__import__, "no_such_module"), "(?s)can't be loaded.*no_such_module"),
        (Unloadable(os._exit, 1), "(?s)can't be loaded.*crashed"),
    ],
)
def test_a_factory_that_cannot_travel_is_refused(factory, text):
    with pytest.raises(LitRLError, match=text), pool_of(factory):
        pass


def test_a_slow_import_can_be_abandoned():
    def poll():
        raise InterruptedError

    with pytest.raises(InterruptedError), pool_of(Unloadable(time.sleep, 1000), poll):
        pass
