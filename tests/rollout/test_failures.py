"""A failure that is the policy's doing costs at least what the worst finished episode got."""

import asyncio
import errno
import socket
from functools import partial
from itertools import count
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import Episode, EpisodeLimits, RLDataModule, Rollout, Sample, Step
from lit_rl.advantages import GDPO, GroupNormalized
from lit_rl.envs import Agent, InfrastructureError, StepResult, Tools
from lit_rl.envs.failures import is_infrastructure
from lit_rl.rewards import Reward
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.rollout.floor import floored_by_group
from lit_rl.rollout.rewarding import Rewarder
from tests.rollout.parts import collect
from tests.support.client import ask
from tests.support.runs import make_trainer, simple_module, trace
from tests.support.templates import user

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

ERRORS = {"crash": ValueError, "outage": InfrastructureError, "lost": ConnectionResetError}


class Scripted:
    """The members of a group take its row's `outcomes` in turn: a reward, or the name of an error."""

    def __init__(self, members):
        self.member = next(members)

    def reset(self, row, seed):
        self.outcome = row["outcomes"][self.member % len(row["outcomes"])]
        if self.outcome == "unopened":
            raise ValueError("no opening")

    def step(self, text):
        if self.outcome in ERRORS:
            raise ERRORS[self.outcome]("broken")
        return StepResult(None, self.outcome, done=True)


def scripted(**limits):
    return {"environment": partial(Scripted, count()), "limits": EpisodeLimits(concurrency=1, **limits)}


def rows(*groups):
    return [{"prompt": "a" * length, "outcomes": outcomes} for length, outcomes in enumerate(groups, start=1)]


def validate(val, batch_size=3, limits=None, **settings):
    module = simple_module(**{"rewards": None} | scripted(**limits or {}) | settings)
    return make_trainer().validate(module, RLDataModule(val=val, val_batch_size=batch_size), verbose=False)[0]


def test_in_training_a_failure_gets_the_lesser_of_0_and_its_own_groups_lowest():
    groups = [1, 2, "crash"], [-1, -3, "crash"], [-2, "outage", "lost"], [-2, 1, "unopened"], ["crash"] * 3, [1, 2, 3]
    data = RLDataModule(train=rows(*groups), batch_size=6, shuffle=False)
    run = trace(simple_module(rewards=None, **scripted()), data)
    totals = [episode.total_reward for episode in run.episodes]
    assert totals == [1, 2, 0, -1, -3, -3, -2, None, None, -2, 1, None, 0, 0, 0, 1, 2, 3]
    assert run.rollouts[0].advantages[[2, 5], 0].max() < 0
    shares = [run.logged(name)[0] for name in ("forfeited", "unscored", "environment_failures")]
    assert shares == pytest.approx([5 / 18, 3 / 18, 8])


def test_8_crashes_in_20_lower_every_number_of_a_validation():
    metrics = validate(rows(*[["crash"]] * 8, *[[1]] * 12), rewards={"correct": lambda prompts: [1] * len(prompts)})
    expected = {"reward": 1.2, "rewards/environment": 0.6, "rewards/correct": 0.6, "forfeited": 0.4, "episodes": 20}
    assert {name: metrics[f"val/{name}"] for name in expected} == pytest.approx(expected)


def test_a_validations_floor_is_that_of_its_whole_set_whatever_the_batches():
    val = rows(["crash"], [1], ["lost"], [2], [-4])
    first, *others = (validate(val, batch_size) for batch_size in (1, 2, 5))
    assert (first["val/reward"], first["val/unscored"]) == pytest.approx((-5 / 4, 1 / 5))
    assert others == [pytest.approx(first, rel=1e-4)] * 2


def test_a_crash_counts_as_the_worst_in_each_of_val_metrics():
    def earned(outcomes):
        return [each[0] for each in outcomes]

    val_metrics = {"solved": lambda prompts: [1] * len(prompts), "earned": earned, "cost": Reward(earned, weight=-1)}
    metrics = validate(rows(["crash"], [2], ["lost"], [2], [-4]), batch_size=1, val_metrics=val_metrics)
    assert [metrics[f"val/metrics/{name}"] for name in val_metrics] == [3 / 4, -4 / 4, 2 / 4]


def test_each_named_set_has_its_own_floor():
    metrics = validate({"easy": rows(["crash"], [1]), "hard": rows(["crash"], [-3])})
    assert [metrics[f"val/{name}"] for name in ("easy/reward", "hard/reward", "reward")] == [0.5, -3, -1.25]


def test_failure_reward_replaces_the_floor_but_not_for_an_outage():
    metrics = validate(rows(["crash"], ["outage"], [-4], [2]), limits={"failure_reward": -1})
    assert (metrics["val/reward"], metrics["val/episodes"]) == (-1, 3)


def test_a_crash_passes_no_bar_however_low():
    metrics = validate(rows(["crash", 0], [0, 0]), val_samples=2, pass_reward=-1)
    assert (metrics["val/pass_at_1"], metrics["val/pass_at_2"]) == (0.75, 1)


def test_an_agent_that_raises_at_a_limit_does_no_better_than_one_that_finishes_badly():
    def agent(row, *api):
        for _ in range(1 if next(members) == 0 else 2):
            ask(*api, [user("a")])
        return -1

    members = count()
    module = simple_module(environment=Agent(agent), rewards=None, limits=EpisodeLimits(max_turns=1, max_open=1))
    run = trace(module, RLDataModule(train=["a"], batch_size=1))  # most give up, and the run goes on
    assert [(each.forfeited, each.total_reward) for each in run.episodes] == [(False, -1), (True, -1), (True, -1)]
    assert not run.rollouts[0].advantages.any()


def episode_of(turn_rewards=(None,), **fields):
    steps = tuple(Step(place, reward=reward, action_ids=(1,)) for place, reward in enumerate(turn_rewards))
    return Episode(Sample(0, "a"), 0, "a", (1,), steps, **fields)


QUARTERS = st.integers(-8, 8).map(lambda number: number / 4)


@given(st.lists(QUARTERS, max_size=3), st.lists(st.lists(QUARTERS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_at_no_turn_does_crashing_beat_going_on_from_the_same_start(start, endings):
    episodes = [episode_of([*start, None], forfeited=True), *(episode_of([*start, *end], score=0.0) for end in endings)]
    episodes = floored_by_group(episodes, Rewarder())
    assert episodes[0].total_reward == min(0, *(sum(start + end) for end in endings))
    advantages = GroupNormalized(credit="turn")(Rollout.from_episodes(episodes))[:, : len(start) + 1]
    assert (advantages[0] <= advantages[1:]).all()


def test_a_crash_is_not_paid_for_ending_an_episode_that_had_gone_badly():
    episodes = [episode_of([-5.0, None], forfeited=True), episode_of([0.0, 1.0], score=0.0)]
    advantages = GroupNormalized(credit="turn")(Rollout.from_episodes(floored_by_group(episodes, Rewarder())))
    assert advantages[0].max() < 0


def test_under_gdpo_a_crash_is_the_worst_in_each_reward_whatever_its_weights_sign():
    weights = {"gain": 1.0, "cost": -1.0}
    rewards = RewardSet({name: Reward(len, weight) for name, weight in weights.items()})
    episodes = [episode_of(score=gain - cost, rewards={"gain": gain, "cost": cost}) for gain, cost in [(1, 2), (3, 9)]]
    episodes = floored_by_group([episode_of(forfeited=True), *episodes], Rewarder({None: rewards}))
    assert (episodes[0].total_reward, episodes[0].rewards) == (-6, {"gain": 0, "cost": 9})
    assert torch.argmin(GDPO()(Rollout.from_episodes(episodes, reward_weights=weights))) == 0


def test_where_nothing_scores_the_finished_episodes_a_failure_is_unscored_too():
    episodes = floored_by_group([episode_of(forfeited=True), episode_of()], Rewarder())
    assert [episode.total_reward for episode in episodes] == [None, None]


def with_urllib(url):
    build_opener(ProxyHandler({})).open(url)


def with_requests(url):
    from requests import Session

    with Session() as session:
        session.trust_env = False
        session.get(url)


def with_openai(url):
    from openai import DefaultHttpxClient, OpenAI

    with OpenAI(base_url=url, api_key="none", max_retries=0, http_client=DefaultHttpxClient(trust_env=False)) as client:
        client.models.list()


async def with_aiohttp_in_a_task_group(url):
    from aiohttp import ClientSession

    async with ClientSession() as session, asyncio.TaskGroup() as tasks:
        tasks.create_task(session.get(url))


@pytest.mark.parametrize(
    "call",
    [with_urllib, with_requests, pytest.param(with_openai, marks=pytest.mark.slow), with_aiohttp_in_a_task_group],
)
def test_a_real_clients_lost_connection_is_not_the_policys_doing(call):
    class Calling:
        def reset(self, row, seed):
            pass

        def step(self, text):
            return call(f"http://127.0.0.1:{deaf.getsockname()[1]}")

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # and never listens
        (episode,) = collect([1], Calling, size=1).episodes
    assert ("onnect" in episode.error, episode.forfeited, len(episode.steps)) == (True, False, 1)


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [("websockets", "ConnectionClosedError", (None, None)), ("httpx2", "RemoteProtocolError", ("hung up",))],
)
def test_nor_is_a_connection_that_drops_midway(module, name, arguments):
    assert is_infrastructure(getattr(pytest.importorskip(module), name)(*arguments))


def test_an_error_is_judged_by_what_led_to_it_unless_it_disowns_that():
    error = RuntimeError("the policy shut its sandbox down")
    assert not is_infrastructure(error)
    error.__context__ = OSError(errno.EMFILE, "Too many open files")
    error.__context__.__context__ = error
    assert is_infrastructure(error)
    error.__suppress_context__ = True  # as by `raise ... from None`
    assert not is_infrastructure(error)
    assert not is_infrastructure(FileNotFoundError(errno.ENOENT, "no such file"))


def test_the_policy_does_not_read_a_tools_infrastructure_error():
    def search():
        """Search."""
        raise InfrastructureError("the index is down")

    with pytest.raises(InfrastructureError):
        Tools([search])().step('<tool_call>{"name": "search", "arguments": {}}</tool_call>')


class Wrapping:
    def reset(self, row, seed):
        self.cause = ConnectionResetError() if row["turns"] else KeyError()

    def step(self, text):
        raise RuntimeError("broken") from self.cause


@pytest.mark.slow
def test_an_environments_own_process_tells_the_two_apart():
    episodes = collect([0, 1], Wrapping, size=1, own_process=True).episodes
    assert [(episode.forfeited, "broken" in episode.error) for episode in episodes] == [(True, True), (False, True)]
