import asyncio
from dataclasses import replace

import pytest

from lit_rl.errors import LitRLError, LitRLWarning
from lit_rl.rewards import Reward, RewardError
from tests.support.judging import given_to_kwargs, judge, make_episodes, scores, scores_of


def grouped(groups, *actions, **settings):
    episodes = make_episodes(*actions, **settings)
    return [replace(episode, group=group) for episode, group in zip(episodes, groups, strict=True)]


def less_the_least(completions, group_ids):
    assert len(set(group_ids)) == 1
    return [int(text) - min(map(int, completions)) for text in completions]


async def less_the_least_later(completions, group_ids):
    return less_the_least(completions, group_ids)


EPISODES = grouped([4, 0, 4, 9, 9, 0], "10", "5", "13", "1", "x", "3")


@pytest.mark.parametrize("function", [less_the_least, less_the_least_later])
def test_each_group_has_one_call_and_fails_alone(function):
    with pytest.warns(LitRLWarning, match="the group that starts with sample 'row-3'"):
        verdicts = judge({"r": Reward(function, per_group=True, on_failure="unscored")}, EPISODES)
    assert scores_of(verdicts) == [0, 2, 3, None, None, 0]
    assert verdicts.failures == {"r": 2}
    with pytest.raises(RewardError, match="the group that starts"):
        judge(Reward(function, per_group=True), EPISODES)


def test_a_worker_gets_whole_groups():
    reward = Reward(lambda group_ids: [sum(group_ids)] * len(group_ids), per_group=True, timeout=60)
    assert scores(reward, EPISODES) == [8, 0, 8, 18, 18, 0]


def test_groups_overlap_and_time_out_one_by_one():
    meeting = asyncio.Barrier(3)

    async def reward(completions):
        await meeting.wait()
        await asyncio.sleep(999 * ("x" in completions))
        return [1, 1]

    with pytest.warns(LitRLWarning, match="timeout"):
        found = scores(Reward(reward, per_group=True, concurrency=3, timeout=0.5, on_failure=-1), EPISODES)
    assert found == [1, 1, 1, -1, -1, 1]


def test_group_ids_come_by_name_and_give_way_to_a_column():
    assert scores(lambda group_ids: group_ids, EPISODES) == [4, 0, 4, 9, 9, 0]
    assert "group_ids" not in given_to_kwargs(EPISODES)
    assert scores(lambda group_ids: group_ids, grouped([1, 2], "a", "b", group_ids=7)) == [7, 7]


def test_a_batch_is_not_both_whole_and_split():
    with pytest.raises(LitRLError, match="Remove one"):
        Reward(less_the_least, per_group=True, whole_batch=True)
