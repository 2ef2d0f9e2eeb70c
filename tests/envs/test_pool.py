import asyncio
import math
import sqlite3
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest

from lit_rl.envs import EpisodeLimits, StepResult
from lit_rl.envs import pool as pool_module
from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Opening
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.errors import LitRLError, LitRLWarning
from lit_rl.runtime.background import resolve
from lit_rl.types import Step, StopReason
from tests.envs.calling import reset, step
from tests.support.judging import judge, make_episodes, scores_of
from tests.support.processes import python


@pytest.fixture(autouse=True)
def no_thread_leaks(monkeypatch):
    monkeypatch.setattr(pool_module, "GRACE_SECONDS", 0.5)
    resolve(asyncio.sleep(0))  # the loop's thread lasts
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:  # a test's hung calls are released by now
        thread.join(10)
        assert not thread.is_alive()


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


class Scripted:
    """Its step returns what `act` makes of the episode's number."""

    def __init__(self, act=lambda number: StepResult("next", number)):
        self.act, self.closes = act, 0

    def reset(self, row, seed):
        self.number = seed

    def step(self, text):
        return self.act(self.number)

    def close(self):
        self.closes += 1


def play(factory, episodes=3, poll=lambda: None, **limits):
    with EnvironmentPool(factory, EpisodeLimits(**limits), None, poll) as pool:
        openings = reset(pool, [({}, number) for number in range(episodes)])
        started = [index for index, opening in enumerate(openings) if isinstance(opening, Opening)]
        results = step(pool, {index: Step(0, action="go") for index in started})
    return [results.get(index, opening) for index, opening in enumerate(openings)], pool.environments


def test_anything_may_be_async_also_inside_a_running_loop():
    class Async:
        closed = False

        async def reset(self, row, seed):
            return "start"

        async def step(self, text):
            return StepResult(await asyncio.to_thread(str.upper, text), 1, True, "last")

        async def close(self):
            self.closed = True

    async def make():
        return Async()

    async def notebook():
        return play(make)

    results, environments = asyncio.run(notebook())
    assert results == [StepResult("GO", 1.0, True, "last")] * 3
    assert all(environment.closed for environment in environments)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_512_episodes_run_eight_at_once_and_leak_no_thread(asynchronous):
    seats = threading.Semaphore(8)
    meeting = asyncio.Barrier(8) if asynchronous else threading.Barrier(8)  # passes only if eight calls overlap

    def call(number):
        assert seats.acquire(blocking=False)
        meeting.wait(20)
        seats.release()
        return StepResult("", number)

    async def async_call(number):
        assert seats.acquire(blocking=False)
        await meeting.wait()
        await asyncio.sleep(0.005)  # time for a ninth call to show itself
        seats.release()
        return StepResult("", number)

    before = set(threading.enumerate())
    results, environments = play(partial(Scripted, async_call if asynchronous else call), 512, concurrency=8)
    assert set(threading.enumerate()) <= before
    assert results == [StepResult("", number) for number in range(512)]
    assert {environment.closes for environment in environments} == {1}


def test_a_shared_asyncio_object_works_in_later_rollouts():
    lock = asyncio.Lock()

    async def call(number):
        async with lock:
            await asyncio.sleep(0.01)
        return StepResult("")

    assert [play(partial(Scripted, call))[0] for _ in range(2)] == [[StepResult("")] * 3] * 2


def test_an_environment_keeps_its_thread():
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self, row, seed):
            self.connection.execute("create table t as select ? as x", [seed])

        def step(self, text):
            return StepResult("", *self.connection.execute("select x from t").fetchone())

        def close(self):
            self.connection.close()

    assert play(Database, 9, concurrency=2)[0] == [StepResult("", number) for number in range(9)]


def test_rows_and_messages_are_not_shared():
    class Meddler(Scripted):
        def reset(self, row, seed):
            self.messages = row["messages"]
            self.messages.append({"role": "user", "content": str(seed)})
            return self.messages

    row = {"messages": []}
    with EnvironmentPool(Meddler, EpisodeLimits(), None) as pool:
        openings = reset(pool, [(row, 7), (row, 7)])
        pool.environments[0].messages.clear()
    assert (row, openings) == ({"messages": []}, [Opening([{"role": "user", "content": "7"}])] * 2)


async def exit_later():
    sys.exit("gone")


@pytest.mark.parametrize(
    ("bad", "text"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit("gone"), "SystemExit: gone"),
        (exit_later, "SystemExit: gone"),
        (lambda: ("next", 1.0, False), "step must return lit_rl.envs.StepResult"),
        (lambda: StepResult("", math.nan), "finite number within ±1e+30, not nan"),
        (lambda: StepResult("", "1"), "not '1'"),
        (lambda: StepResult("", 1e39), "not 1e+39"),
        (lambda: StepResult(None), "observation must be text"),
        (lambda: StepResult([{"content": "no role"}]), "observation must be text"),
        (lambda: StepResult("", turn_id=[1]), "turn_id must be"),
    ],
)
def test_a_bad_step_costs_its_episode_alone(bad, text):
    results, environments = play(partial(Scripted, lambda number: bad() if number == 1 else StepResult("")))
    assert results[0] == results[2] == StepResult("")
    assert results[1].reason == StopReason.ENVIRONMENT_ERROR
    assert text in results[1].traceback
    assert [environment.closes for environment in environments] == [1, 1, 1]


class OpensWithANumber(Scripted):
    def reset(self, row, seed):
        return 5


@pytest.mark.parametrize(
    ("factory", "text"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (object, "needs reset(row, seed)"), (OpensWithANumber, "reset returns")],
)
def test_a_bad_start_is_a_failure(factory, text):
    assert text in play(factory, 1)[0][0].traceback


def test_an_instance_is_not_a_factory():
    with pytest.raises(LitRLError, match="Pass the class itself"):
        play(Scripted())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_hang_costs_its_episode_alone_and_frees_its_place(asynchronous, release):
    cleaned_up = []

    async def sleep():
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0.05)  # still under way when the pool closes
            cleaned_up.append(True)

    def hang_on_the_first(number):
        return StepResult("") if number else sleep() if asynchronous else release.wait()

    # The others queue for longer than the time-out, which must not count against them.
    results, environments = play(partial(Scripted, hang_on_the_first), concurrency=1, timeout=0.5)
    assert results[0].reason == StopReason.ENVIRONMENT_TIMEOUT
    assert results[1:] == [StepResult("")] * 2
    assert [environment.closes for environment in environments] == [1, 1, 1]
    assert cleaned_up if asynchronous else "hang_on_the_first" in results[0].traceback


def test_a_call_that_ignores_its_cancellation_gets_another_and_time_to_clean_up():
    cleaned_up = []

    async def retry():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0.05)
            cleaned_up.append(True)

    results, _ = play(partial(Scripted, lambda number: retry()), 1, timeout=0.5)
    assert results[0].reason == StopReason.ENVIRONMENT_TIMEOUT
    assert cleaned_up


def test_what_a_hung_factory_makes_later_is_closed(release):
    environment, closed = Scripted(), threading.Event()
    environment.close = closed.set
    assert isinstance(play(lambda: release.wait() and environment, 1, timeout=0.1)[0][0], Failure)
    release.set()
    assert closed.wait(10)


def test_a_raising_poll_abandons_the_rollout_and_closes_all(release):
    made, stepping = [], threading.Event()

    def make():
        made.append(environment := Scripted(lambda number: stepping.set() or release.wait()))
        return environment

    def poll():
        if stepping.is_set():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        play(make, poll=poll, concurrency=2, timeout=None)
    assert [environment.closes for environment in made] == [1, 1, 1]


def test_a_failing_close_warns_and_spares_the_rest():
    class Sticky(Scripted):
        def close(self):
            super().close()
            raise OSError("still in use")

    with pytest.warns(LitRLWarning, match="could not be closed"):
        _, environments = play(Sticky)
    assert [environment.closes for environment in environments] == [1, 1, 1]


def test_a_hung_call_does_not_keep_python_alive():
    script = """
import time
from lit_rl.envs.pool import EnvironmentPool, EpisodeLimits
from tests.envs.calling import reset
with EnvironmentPool(lambda: time.sleep(1000), EpisodeLimits(timeout=0.1), None) as pool:
    print(reset(pool, [({}, 0)])[0].reason)
"""
    done = python("-c", script, timeout=100)
    assert done.stdout == "environment_timeout\n"


def test_a_reward_can_await_what_its_environment_made():
    class Async(Scripted):
        async def reset(self, row, seed):
            self.grading = asyncio.ensure_future(asyncio.sleep(0.1, 7))

    async def reward(environments):
        return [await environments[0].grading]

    with EnvironmentPool(Async, EpisodeLimits(), None) as pool:
        reset(pool, [({}, 0)])
        assert scores_of(judge(reward, make_episodes("a"), pool.environments)) == [7]


def test_an_environment_that_blocks_the_loop_stalls_no_later_reward_or_rollout():
    script = """
import asyncio, threading
from lit_rl.runtime.background import resolve
from lit_rl.envs import pool
from tests.envs.calling import reset

async def current(): return asyncio.get_running_loop()
async def block(): release.wait()

pool.GRACE_SECONDS, release, first = 0.1, threading.Event(), resolve(current())
with pool.EnvironmentPool(block, pool.EpisodeLimits(timeout=0.1), None) as environments:
    reset(environments, [({}, 0)])
    assert resolve(current()) is not first
release.set()
while resolve(current()) is not first:  # to which users' clients are bound
    pass
"""
    python("-c", script, timeout=30)


def test_what_a_poll_raises_while_environments_close_waits_for_them():
    made, raised = [], []

    def poll():
        if any(environment.closes for environment in made) and not raised:
            raised.append(True)
            raise InterruptedError

    with pytest.raises(InterruptedError):
        play(lambda: made.append(Scripted()) or made[-1], poll=poll, concurrency=1)
    assert [environment.closes for environment in made] == [1, 1, 1]
