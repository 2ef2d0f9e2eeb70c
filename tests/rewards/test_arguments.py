import copy
from dataclasses import replace
from functools import partial, wraps

import pytest

from lit_rl.errors import LitRLError
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.types import Step, StopReason
from tests.support.judging import CHAT, STATE, given_to_kwargs, judge, make_episode, make_episodes, scores, scores_of


def test_kwargs_gets_trls_keywords_and_every_column():
    seen = given_to_kwargs([make_episode("a", level=1), make_episode("bc", topic="x")])
    assert callable(seen.pop("log_metric"))
    assert callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["Q: ", "Q: "],
        "completions": ["a", "bc"],
        "completion_ids": [[97], [98, 99]],
        "trainer_state": STATE,
        "level": [1, None],
        "topic": [None, "x"],
    }


def test_environments_are_the_very_objects():
    environment = object()
    assert given_to_kwargs(make_episodes("a"), [environment])["environments"][0] is environment


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("Q: ", " more? ", "a more? b"),
        (CHAT, "more?", [("assistant", "a"), ("user", "more?"), ("assistant", "b")]),
        (CHAT, [{"role": "tool", "content": "7"}], [("assistant", "a"), ("tool", "7"), ("assistant", "b")]),
    ],
)
def test_a_multi_turn_completion_runs_from_the_opening_to_the_last_turn(prompt, reply, expected):
    first = make_episode("a", prompt=prompt)
    second = Step(1, 1, reply, "b", observation_ids=(5, 6), action_ids=(98,))
    seen = given_to_kwargs([replace(first, steps=(*first.steps, second), final_observation="bye")])
    if not isinstance(expected, str):
        expected = [{"role": role, "content": content} for role, content in expected]
    assert seen["completions"] == [expected]
    assert seen["completion_ids"] == [[97, 98]]


def test_a_function_gets_only_what_it_names():
    def reward(references, *, stop_reasons, scale=2):
        assert (references, stop_reasons) == ([["x", "y"]], ["length"])
        return [scale]

    episodes = [make_episode("a", references=("x", "y"), stop=StopReason.LENGTH, unused=1)]
    decorated = wraps(reward)(lambda *args, **kwargs: reward(*args, **kwargs))
    assert [scores(f, episodes) for f in (reward, decorated, partial(reward, scale=5))] == [[2], [2], [5]]


def test_a_references_column_wins():
    episode = make_episode("a", references=("x",))
    episode = replace(episode, sample=replace(episode.sample, metadata={"references": {"score": 4}}))
    assert scores(lambda references: [references[0]["score"]], [episode]) == [4]
    assert given_to_kwargs([episode])["references"] == [{"score": 4}]


@pytest.mark.parametrize(
    ("function", "columns", "message"),
    [
        (lambda completions, answers: [], {"answer"}, "takes 'answers'.*Did you mean 'answer'"),
        (lambda completion, **kwargs: [], set(), "Did you mean 'completions'"),
        (lambda environments: [], set(), "no environment"),
        (lambda data_source, solution_str: [], {"data_source"}, "VerlScore"),
        (lambda completions, /: [], set(), "called with keywords"),
        (lambda **kwargs: [], {"completions"}, "column 'completions'.*Rename"),
        (lambda stop_reasons: [], {"stop_reasons"}, "column 'stop_reasons'.*Rename"),
    ],
)
def test_what_cannot_be_called_is_refused_early(function, columns, message):
    with pytest.raises(LitRLError, match=f"(?=.*'mine').*{message}"):
        RewardSet({"mine": function}).check_columns(columns, has_environment=False)


def test_a_column_that_this_batch_lacks_is_none():
    rewards = RewardSet(lambda hint: [hint[0] is None])
    rewards.check_columns({"hint"}, has_environment=False)
    assert scores_of(rewards(make_episodes("a"), None, STATE)) == [1]


def test_mutation_reaches_neither_the_data_nor_another_episode_or_reward():
    def vandal(prompts, completions, tests):
        prompts[0][0]["content"] = "changed"
        prompts[0].extend(completions.pop())
        tests[0]["cases"].clear()
        return [0, len(prompts[1])]

    episodes = make_episodes("a", "b", prompt=copy.deepcopy(CHAT), tests={"cases": [1]})
    before = copy.deepcopy(episodes)
    verdicts = judge([vandal, lambda prompts: [prompt == CHAT for prompt in prompts]], episodes)
    assert episodes == before
    assert [[result.score for result in results] for results in verdicts.results.values()] == [[0, 1], [1, 1]]
