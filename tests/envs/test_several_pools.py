"""What one thread needs to drive several pools, which it may leave alone for a whole update."""

import threading
from functools import partial

import pytest

from lit_rl.envs import EpisodeLimits, StepResult
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.types import Step, StopReason
from tests.envs.calling import reset, wait_for


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


class Hanging:
    """With a seed of 1, its step waits for the event."""

    def __init__(self, event=None):
        self.event, self.stepped, self.closed = event, threading.Event(), False

    def reset(self, row, seed):
        self.hangs = seed == 1

    def step(self, text):
        self.stepped.set()
        if self.hangs:
            self.event.wait()
        return StepResult("")

    def close(self):
        self.closed = True


def test_the_timeout_measures_each_call_while_nobody_asks_for_answers(release):
    with EnvironmentPool(partial(Hanging, release), EpisodeLimits(timeout=0.5, concurrency=1), None) as pool:
        reset(pool, [({}, 0), ({}, 1), ({}, 0)])
        for place in range(3):
            pool.step(place, Step(0, action="go"))
        assert pool.exposed(2).stepped.wait(20)  # after the hung call was given up, so past the first's deadline
        answers = wait_for(pool)
        release.set()
    assert answers[0] == answers[2] == StepResult("")
    assert answers[1].reason == StopReason.ENVIRONMENT_TIMEOUT


def test_pools_share_max_open_and_the_oldest_goes_first():
    limits = EpisodeLimits(max_open=2)
    with EnvironmentPool(Hanging, limits, None) as first, EnvironmentPool(Hanging, limits, None) as second:
        assert len(reset(first, [({}, 0)] * 3)) == 2
        assert reset(second, [({}, 0)] * 3) == []
        first.close(0)
        assert list(wait_for(first)) == [2]
        assert not second.busy
        first.close(1)
        first.close(2)
        assert wait_for(first) == {}
        assert list(wait_for(second)) == [0, 1]
        assert second.exposed(2) is None


def test_a_pool_can_exit_while_hung_calls_of_another_fill_the_concurrency(release):
    limits = EpisodeLimits(timeout=0.5, concurrency=1)
    with EnvironmentPool(release.wait, limits, None) as hung:
        with EnvironmentPool(Hanging, limits, None) as pool:
            reset(pool, [({}, 0)])
            hung.open([({}, 0)])
        release.set()
    assert pool.exposed(0).closed
