"""Pace, `max_open` and last rewards, through the scheduler."""

import asyncio
import random
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest

from lit_rl import LitRLError, LitRLWarning, StopReason
from lit_rl.envs import StepResult, Tools
from lit_rl.errors import RolloutAbandoned
from lit_rl.ranks import Ranks
from lit_rl.rewards import Reward
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers import RemoteSampler
from tests.rollout.parts import Engine, collect, plan_of


class Remote(Engine, RemoteSampler):
    def session(self):
        return Remote()


class Server:
    """Counts the connections to it. A connection plays as many turns as its row says."""

    def __init__(self):
        self.alive, self.most, self.made = set(), 0, 0

    def __call__(self):
        self.alive.add(connection := Connection(self))
        self.most, self.made = max(self.most, len(self.alive)), self.made + 1
        return connection


class Connection:
    def __init__(self, server):
        self.server = server

    def reset(self, row, seed):
        self.turns = self.left = row["turns"]
        time.sleep(random.random() / 500)

    def step(self, text):
        time.sleep(random.random() / 500)
        self.left -= 1
        return StepResult("c", 1.0, done=not self.left)

    def close(self):
        time.sleep(random.random() / 500)
        self.server.alive.remove(self)


@pytest.mark.parametrize("slow", ["reset", "step", "reward_at_limit", "close"])
@pytest.mark.parametrize("why", ["sampler", "class", "factory"])
def test_a_slow_environment_holds_up_no_other(why, slow):
    last_closed, waits = threading.Event(), []

    class Game:
        lockstep = why != "class"

        def wait(self, method):
            if (self.turns, method) == (3, "close"):
                last_closed.set()
            elif (self.turns, method) == (1, slow):
                waits.append(last_closed.wait(10))

        def reset(self, row, seed):
            self.turns = row["turns"]
            self.wait("reset")

        def step(self, text):
            self.wait("step")
            return StepResult("c", 1.0)

        def reward_at_limit(self, reason):
            self.wait("reward_at_limit")

        def close(self):
            self.wait("close")

    factory = partial(Game)
    factory.lockstep = why != "factory"
    episodes = collect([1, 2, 3], factory, None, Engine(why != "sampler"), 1, max_turns=3, max_open=2).episodes
    assert [episode.total_reward for episode in episodes] == [3.0] * 3
    assert set(waits) == {True}


def test_waiting_for_an_environment_does_not_spin():
    class Slow(Connection):
        def step(self, text):
            time.sleep(0.2)
            return StepResult(None, done=True)

        def close(self):
            pass

    polls, start = [], time.monotonic()
    collect([1], partial(Slow, None), poll=lambda: polls.append(1))
    assert 3 < len(polls) < 30 + (time.monotonic() - start) / 0.005


@pytest.mark.parametrize("max_open", [None, 3])
def test_in_lockstep_no_clock_decides_what_shares_a_batch(max_open):
    def batches(concurrency):
        engine = Engine(lockstep=True)
        collect([3, 1, 2, 4, 1], Server(), None, engine, max_open=max_open, concurrency=concurrency)
        return engine.batches

    expected = batches(1)
    assert max(map(len, expected)) == (max_open or 10)
    assert [batches(16) for _ in range(4)] == [expected] * 4


@pytest.mark.parametrize("lockstep", [False, True])
def test_max_open_changes_no_reward_and_those_that_name_environments_see_them_alive(lockstep):
    def looking(environments, log_extra, log_metric, **others):
        assert set(environments) <= server.alive
        log_extra("turns", [each.turns for each in environments])
        for _ in environments:
            log_metric("looked", 1)
        return [10.0 * each.turns if each.turns < 4 else None for each in environments]

    def blind(completions, log_extra, **others):
        assert len(completions) == 8
        log_extra("place", range(8))
        return [0.5] * 8

    def seen(environments):
        return [float(each in server.alive) for each in environments]

    collections = []
    for max_open in (None, 3):
        server, rewards = Server(), [Reward(looking, weight=2), blind]
        collections.append(collect([3, 1, 4, 2], server, rewards, Engine(lockstep), measures=seen, max_open=max_open))
        assert (server.made, server.alive) == (8, set())
    assert server.most == 3
    assert collections[0] == collections[1]
    assert [episode.total_reward for episode in collections[1].episodes[::2]] == [63.5, 21.5, 4.5, 42.5]
    assert collections[1].metrics == {"looked": [1.0] * 8, "seen": [1.0] * 8}


@pytest.mark.parametrize(("option", "needed"), [("per_group", 3), ("whole_batch", 9)])
def test_a_reward_that_compares_environments_sees_them_alive_together(option, needed):
    def judge(environments):
        return [len(server.alive.intersection(environments))] * len(environments)

    server, reward = Server(), Reward(judge, **{option: True})
    episodes = collect([3, 1, 2], server, reward, size=3, max_open=needed + 1).episodes
    assert [episode.rewards["judge"] for episode in episodes] == [needed] * 9
    with pytest.raises(LitRLError, match=f"has {option}, so it needs {needed} of them alive"):
        collect([3, 1, 2], server, reward, size=3, max_open=needed - 1)


def test_the_limits_hold_over_rollouts_ahead_none_of_which_is_collected_yet():
    one_call, one_reward, threads = threading.Lock(), threading.Lock(), set()

    def alone(lock):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)
        lock.release()

    def make():
        alone(one_call)
        return server()

    def looking(environments):
        alone(one_reward)
        return [float(each in server.alive) for each in environments]

    def blind(completions):
        threads.add(threading.current_thread())
        return [0.0] * len(completions)

    server, scheduler = Server(), Scheduler(Remote(), lambda: None, Ranks())
    plan = plan_of([2, 1, 3], make, [Reward(looking, per_group=True), blind], max_open=3, concurrency=1)
    plans = [replace(plan, key=(step,), overlaps=True) for step in range(4)]
    for step, plan in enumerate(plans):
        episodes = scheduler.rollout(plan, plans[step + 1 :], "episode", lambda _: nullcontext()).episodes
        assert [episode.total_reward for episode in episodes] == [3, 3, 2, 2, 4, 4]
        scheduler.prepare_evaluation(0)
        assert server.made == 24
    scheduler.abandon()
    assert (server.most, server.made, server.alive, threads) == (3, 24, set(), {threading.current_thread()})


def test_an_abandoned_rollout_makes_no_more_environments_and_leaves_its_room():
    def poll():
        if server.made >= 3:
            raise RolloutAbandoned

    server = Server()
    with pytest.raises(RolloutAbandoned):
        collect([2] * 9, server, poll=poll, max_open=2)
    assert (server.alive, server.made <= 4) == (set(), True)
    assert len(collect([1], server, max_open=1).episodes) == 2


@pytest.mark.parametrize("sampler", [Engine, Remote])
def test_the_rollouts_ahead_are_closed_though_the_present_ones_calls_take_all_the_concurrency(sampler, monkeypatch):
    monkeypatch.setattr("lit_rl.envs.pool.CLOSING_SECONDS", 3)
    stepping, server = threading.Event(), Server()

    async def hang(self, text):
        stepping.set()
        await asyncio.Event().wait()

    def poll():
        if stepping.is_set():
            raise RolloutAbandoned

    monkeypatch.setattr(Connection, "step", hang)
    now, later = (replace(plan_of([1], server, concurrency=1), key=(step,), overlaps=True) for step in range(2))
    with pytest.raises(RolloutAbandoned):
        Scheduler(sampler(), lambda: None, Ranks(), poll).rollout(now, [later], "episode", lambda _: nullcontext())
    assert (server.made, server.alive) == (4, set())


def test_an_environment_that_cannot_start_its_process_says_why():
    with pytest.raises(LitRLError, match="can't be sent to a process"):
        collect([1], partial(Connection, threading.Lock()), own_process=True)


def test_a_signal_while_the_environments_process_starts_abandons_the_rollout():
    def poll():
        raise RolloutAbandoned

    with pytest.raises(RolloutAbandoned):
        collect([1], Server(), poll=poll, own_process=True)


def test_a_hung_environment_is_closed_before_its_room_is_given_to_the_next(monkeypatch):
    monkeypatch.setattr("lit_rl.envs.pool.GRACE_SECONDS", 0.05)

    def make():
        connection = server()
        if server.made == 1:
            connection.step = lambda text: release.wait()
        return connection

    server, release = Server(), threading.Event()
    with pytest.warns(LitRLWarning, match="environment failed"):
        episodes = collect([1, 1], make, size=1, max_open=1, timeout=0.5).episodes
    release.set()
    assert [episode.stop_reason for episode in episodes] == [StopReason.ENVIRONMENT_TIMEOUT, StopReason.DONE]
    assert (server.most, server.alive) == (1, set())


class PartialCredit:
    def __init__(self, reply=None, last=0.25):
        self.reply, self.last, self.reasons = reply or StepResult("c", 1.0), last, []

    def reset(self, row, seed):
        pass

    def step(self, text):
        return self.reply

    async def reward_at_limit(self, reason):
        self.reasons.append(reason)
        return self.last


@pytest.mark.parametrize(
    ("game", "limits", "reason", "rewards"),
    [
        (PartialCredit(), {"max_turns": 2}, StopReason.MAX_TURNS, [1.0, 1.25]),
        (PartialCredit(StepResult("c")), {"max_tokens": 5}, StopReason.MAX_TOKENS, [None, 0.25]),
        (
            PartialCredit(StepResult("cc", 1, turn_id="x")),
            {"max_observation_tokens": 1},
            "observation_too_long",
            [1.25],
        ),
        (PartialCredit(last=None), {"max_turns": 1}, StopReason.MAX_TURNS, [1.0]),
        (PartialCredit(StepResult("c", 1.0, done=True)), {"max_turns": 1}, StopReason.DONE, [1.0]),
    ],
)
def test_a_limit_asks_for_a_last_reward(game, limits, reason, rewards):
    (episode,) = collect([0], lambda: game, size=1, **limits).episodes
    assert (episode.stop_reason, [step.reward for step in episode.steps]) == (reason, rewards)
    assert episode.rewards["environment"] == sum(filter(None, rewards))
    assert game.reasons == ([] if reason == StopReason.DONE else [reason])


def test_a_last_reward_that_is_no_number_fails_its_episode():
    with pytest.warns(LitRLWarning, match="environment failed"):
        (episode,) = collect([0], partial(PartialCredit, last="much"), size=1, max_turns=1).episodes
    assert (episode.total_reward, "What reward_at_limit returns must be" in episode.error) == (None, True)


def test_a_last_reward_is_no_tool():
    class Desk:
        def look(self):
            """Look around."""

        def reward_at_limit(self, reason):
            return 1.0

    assert [schema["function"]["name"] for schema in Tools(Desk).schemas] == ["look"]
