import asyncio
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from contextlib import closing
from functools import partial

import pytest

from lit_rl.errors import LitRLError, LitRLWarning
from lit_rl.rewards import Reward, RewardError
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.runtime.background import THREADS_A_JOB
from tests.support.judging import STATE, judge, make_episodes, scores, scores_of
from tests.support.processes import assert_gone

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


async def lengths(completions):
    await asyncio.sleep(0)
    return [len(text) for text in completions]


class Lengths:
    async def __call__(self, completions):
        return await lengths(completions)


@pytest.mark.parametrize("function", [lengths, Lengths(), partial(Lengths()), lambda completions: lengths(completions)])
def test_async_functions_work_inside_a_running_loop(function):
    async def notebook_cell():
        return scores(function, make_episodes("a", "bb"))

    assert asyncio.run(notebook_cell()) == [1, 2]


def test_async_rewards_get_the_whole_batch_and_overlap_with_the_others():
    barrier, started = asyncio.Barrier(2), threading.Event()

    async def meet(completions):
        await asyncio.wait_for(barrier.wait(), 20)
        started.set()
        return [len(completions)] * len(completions)

    for _ in range(2):  # the barrier is bound to the first run's loop
        verdicts = judge([lambda: [2 * started.wait(20)] * 2, meet, meet], make_episodes("a", "b"))
        assert {result.score for results in verdicts.results.values() for result in results} == {2}


def test_concurrency_is_reached_and_not_passed():
    barrier, running, counts = asyncio.Barrier(3), set(), []

    async def reward(completions):
        running.update(completions)
        counts.append(len(running))
        await asyncio.wait_for(barrier.wait(), 20)
        await asyncio.sleep(0.01)
        running.difference_update(completions)
        return [int(completions[0])]

    assert scores(Reward(reward, concurrency=3), make_episodes(*"123456789")) == list(range(1, 10))
    assert max(counts) == 3


def test_an_async_timeout_cancels_one_call_and_spares_those_queued_behind_it():
    cancelled = []

    async def reward(completions):
        try:
            await asyncio.sleep(float(completions[0]))
        except asyncio.CancelledError:
            cancelled.extend(completions)
            raise
        return [1]

    with pytest.warns(LitRLWarning, match="row-0.*timeout of 0.5 s"):
        found = scores(Reward(reward, timeout=0.5, concurrency=1, on_failure=-1), make_episodes("999", "0"))
    assert (found, cancelled) == ([-1, 1], ["999"])


def test_stopping_cancels_the_calls_in_progress():
    started, cancelled = threading.Event(), threading.Event()

    async def endless():
        try:
            started.set()
            await asyncio.sleep(999)
        finally:
            cancelled.set()

    with pytest.raises(RewardError):
        RewardSet([lambda: started.wait(20) / 0, endless])(make_episodes("a"), None, STATE)
    assert cancelled.wait(20)


def test_an_endless_query_costs_only_itself():
    def query(completions, log_extra):
        log_extra("pid", [os.getpid()])
        return sqlite3.connect(":memory:").execute(completions[0]).fetchone()

    episodes = make_episodes("SELECT 1", "SELECT 2", ENDLESS, "SELECT 4", "nonsense")
    with pytest.warns(LitRLWarning, match="'query' failed on sample 'row-2'.*timeout"):
        verdicts = judge(Reward(query, timeout=1.5, on_failure="unscored"), episodes)
    assert scores_of(verdicts) == [1, 2, None, 4, None]
    assert verdicts.failures == {"query": 2}
    first, second, fourth = (verdicts.extras[row]["pid"] for row in (0, 1, 3))
    assert first == second != fourth
    assert_gone(first)
    assert_gone(fourth)


def test_a_worker_lasts_until_close_and_takes_its_children_with_it():
    def reward(log_metric):
        log_metric("child", subprocess.Popen(["sleep", "100"]).pid)
        log_metric("torch", "torch" in sys.modules)
        return [os.getpid()]

    threads = set(threading.enumerate())
    rewards = RewardSet(Reward(reward, timeout=60))
    for _ in range(2):
        rewards.setup("cpu")
        first, second = (rewards(make_episodes("a"), None, STATE) for _ in range(2))
        rewards.close()
        assert scores_of(first) == scores_of(second) != [os.getpid()]
        assert first.metrics["torch"] == [0]
        for pid in scores_of(first) + first.metrics["child"] + second.metrics["child"]:
            assert_gone(pid)
    assert set(threading.enumerate()) <= threads


def test_workers_run_side_by_side(tmp_path):
    def meet(completions):
        (tmp_path / completions[0]).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return [1]

    assert scores(Reward(meet, timeout=60, concurrency=2), make_episodes("a", "b")) == [1, 1]


def test_a_crash_costs_only_its_sample():
    reward = Reward(lambda completions: [completions == ["ok"] or os._exit(1)], concurrency=1, on_failure=-1)
    with pytest.warns(LitRLWarning, match="crashed"):
        assert scores(reward, make_episodes("crash", "ok")) == [-1, 1]


def test_a_workers_traceback_comes_back_and_stopping_ends_calls_in_progress():
    def reward(completions):
        time.sleep(int(completions[0]))

    with pytest.raises(RewardError, match=r"row-0.*ValueError in reward, line \d+") as caught:
        RewardSet(Reward(reward, concurrency=2))(make_episodes("x", "9999", "9999"), None, STATE)
    assert "Traceback (most recent call last)" in str(caught.value.__cause__)


def test_what_cannot_reach_a_worker_is_explained():
    class Unloadable:
        def __call__(self): ...

        def __reduce__(self):
            return int, ("x",)

    lock = threading.Lock()
    with pytest.raises(LitRLError, match="inside the function"):
        RewardSet(Reward(lambda: lock, timeout=1)).setup("cpu")
    with pytest.raises(LitRLError, match=r"can't be loaded in a worker.*ValueError"):
        RewardSet(Reward(Unloadable(), timeout=1)).setup("cpu")
    with pytest.raises(LitRLError, match="only the arguments it needs"):
        judge(Reward(lambda **kwargs: [0], timeout=1, on_failure=0), make_episodes("a"), [lock])


def test_a_set_that_is_in_use_pickles():
    rewards = RewardSet(lengths)
    rewards(make_episodes("a"), None, STATE)
    assert scores_of(pickle.loads(pickle.dumps(rewards))(make_episodes("abc"), None, STATE)) == [3]


def test_a_scripts_worker_needs_no_main_guard_or_torch_and_dies_with_the_script(tmp_path):
    script = """
        import os, re, sys
        from lit_rl.rewards import Reward
        from tests.support.judging import judge, make_episodes

        def stuck():
            print(os.getpid())
            re.match("(a*)*b", "a" * 99)  # holds the interpreter's lock

        print("torch" in sys.modules, flush=True)
        judge(Reward(stuck, timeout=100), make_episodes("a"))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline() == b"False\n"
            worker = int(trainer.stdout.readline())
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert_gone(worker)


def test_a_signal_to_the_whole_job_fails_no_reward():
    def signalled(completions):
        os.killpg(0, signal.SIGTERM)  # the worker leads a group of its own
        return [1.0]

    assert scores(Reward(signalled, timeout=20, on_failure=0.0), make_episodes("a")) == [1.0]


async def awaits_what_was_cancelled():
    (task := asyncio.ensure_future(asyncio.sleep(999))).cancel()
    await task


async def exits_in_a_task():
    async def leave():
        sys.exit()

    await asyncio.gather(leave())


@pytest.mark.parametrize("trouble", [awaits_what_was_cancelled, exits_in_a_task])
@pytest.mark.parametrize("wrapped", [False, True])
def test_whatever_an_async_reward_raises_costs_only_its_sample(trouble, wrapped):
    async def reward(completions):
        if "bad" in completions:
            await trouble()
        return [1] * len(completions)

    function = (lambda completions: reward(completions)) if wrapped else reward
    with pytest.warns(LitRLWarning, match=r"row-1.*(CancelledError|SystemExit) in \w+, line"):
        assert scores(Reward(function, on_failure=-1), make_episodes("a", "bad", "c")) == [1, -1, 1]


def test_a_call_has_a_bounded_number_of_threads():
    slots, meeting = threading.Semaphore(THREADS_A_JOB), threading.Barrier(THREADS_A_JOB)

    def score():
        assert slots.acquire(blocking=False)
        meeting.wait(20)
        time.sleep(0.02)
        slots.release()
        return 1

    async def reward(completions):
        return await asyncio.gather(*(asyncio.to_thread(score) for _ in completions))

    assert set(scores(Reward(reward, whole_batch=True), make_episodes(*"abc" * THREADS_A_JOB))) == {1}


@pytest.mark.parametrize("where", ["worker", "trainer", "loop"])
def test_a_fork_ends_with_the_function_and_moves_no_score(where):
    def reward(completions):
        if child := os.fork():
            return [10 * int(completions[0]) + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
        return {"1": lambda: [99], "2": lambda: sys.exit(7), "3": lambda: 1 / 0}[completions[0]]()

    async def async_reward(completions):
        return reward(completions)

    rewards = RewardSet(Reward(async_reward if where == "loop" else reward, timeout=5 if where == "worker" else None))
    with closing(rewards):
        assert [scores_of(rewards(make_episodes(text), None, STATE)) for text in "123"] == [[10], [27], [31]]


def test_a_fork_that_lives_on_hides_no_crash():
    def reward():
        os._exit(1) if os.fork() else time.sleep(999)

    with pytest.raises(RewardError, match="crashed"):
        judge(Reward(reward, timeout=10), make_episodes("a"))


@pytest.mark.parametrize("timeout", [1, 60])
def test_processes_that_left_a_workers_group_end_with_it(tmp_path, timeout):
    def reward():
        pids = [subprocess.Popen(["sleep", "60"], start_new_session=True).pid]
        if sys.platform == "linux":
            daemon = "sleep 60 >/dev/null & echo $!"
            pids.append(int(subprocess.check_output(daemon, shell=True, start_new_session=True)))
        (tmp_path / "pids").write_text(" ".join(map(str, pids)))
        time.sleep(99 * (timeout == 1))
        return [1]

    with warnings.catch_warnings(action="ignore"):
        assert scores(Reward(reward, timeout=timeout, on_failure=0), make_episodes("a")) == [timeout > 1]
    for pid in (tmp_path / "pids").read_text().split():
        assert_gone(pid)
