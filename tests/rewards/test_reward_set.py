import asyncio
import pickle
import sys
from dataclasses import replace
from functools import partial
from math import inf, nan
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lit_rl.errors import LitRLError, LitRLWarning
from lit_rl.rewards import RegexFormat, Reward, RewardError, exact_match
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.types import EvaluateResult, StepOutput
from tests.support.judging import judge, make_episodes, scores, scores_of


def test_names():
    rewards = [exact_match, partial(exact_match), lambda: 0, RegexFormat("a"), Reward(exact_match, name="mine")]
    assert list(RewardSet(rewards).terms) == ["exact_match", "exact_match_2", "reward", "regex_format", "mine"]
    assert list(RewardSet({"key": rewards[-1]}).terms) == ["key"]
    assert RewardSet(None).terms == {}


@pytest.mark.parametrize("weights", [[3, 1], {"a": 3}])
def test_weights_multiply_and_leave_the_users_object_alone(weights):
    mine = Reward(exact_match, weight=2, score_weight=0)
    terms = RewardSet({"a": mine, "b": exact_match}, weights).terms
    assert [(term.weight, term.score_weight) for term in terms.values()] == [(6, 0), (1, 1)]
    assert (mine.weight, mine.name) == (2, "exact_match")
    assert mine(["x"], answer=["x"]) == [1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RewardSet(exact_match, [1, 2]), "2 weights"),
        (lambda: RewardSet(exact_match, {"exact": 1}), "names 'exact'"),
        (lambda: RewardSet(exact_match, [nan]), "finite"),
        (lambda: RewardSet("some/model"), "Classifier"),
        (lambda: RewardSet([3]), "must be a function"),
        (lambda: RewardSet(RegexFormat), "Pass an instance"),
        (lambda: Reward(Reward(exact_match)), "another Reward"),
        (lambda: Reward(exact_match, weight=inf), "finite"),
        (lambda: Reward(exact_match, timeout=0), "above 0"),
        (lambda: Reward(exact_match, on_failure="skip"), "unscored"),
        (lambda: Reward(exact_match, concurrency=0), "at least 1"),
        (lambda: Reward(exact_match, concurrency=2, whole_batch=True), "Remove one"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(LitRLError, match=message):
        build()


@pytest.mark.parametrize(
    "returned",
    [
        [1.0, 0],
        (True, False),
        (value for value in [1, 0]),
        np.array([1, 0]),
        [np.True_, np.float16(0)],
        torch.tensor([[1.0], [0.0]], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1.0), torch.zeros(1)],
        [EvaluateResult(np.float32(1)), {"score": 0}],
    ],
)
def test_numbers_of_any_kind_become_floats(returned):
    found = scores(lambda: returned, make_episodes("a", "b"))
    assert found == [1, 0]
    assert {type(score) for score in found} == {float}


def test_records_and_none():
    output = SimpleNamespace(step_index=np.int64(0), base_reward=torch.tensor(0.25), reason="why", terminated=False)
    valid = SimpleNamespace(score=0.5, is_score_valid=True, step_outputs=[output])
    invalid = SimpleNamespace(score=nan, is_score_valid=False)
    verdicts = judge({"r": lambda: [valid, invalid, None]}, make_episodes("a", "b", "c"))
    assert repr(verdicts.results["r"]) == repr([EvaluateResult(0.5, [StepOutput(0, 0.25, "why")]), None, None])
    assert verdicts.failures == {"r": 0}


@pytest.mark.parametrize("false", [False, np.False_, torch.tensor(False), 0])
def test_a_false_of_any_kind_marks_a_score_invalid(false):
    records = [{"score": 1, "is_score_valid": valid} for valid in (false, np.True_, None)]
    assert scores(lambda: records, make_episodes("a", "b", "c")) == [None, 1, 1]


@pytest.mark.parametrize("returned", [{1.0, 0.0}, frozenset([1, 0]), {1: 0, 0: 1}.keys(), b"10"])
def test_what_has_no_place_for_each_completion_is_refused(returned):
    with pytest.raises(RewardError, match="in place of a list"):
        judge(lambda: returned, make_episodes("a", "b"))


def cancelled():
    raise asyncio.CancelledError


FAULTS = {
    "nan in place": lambda: [nan],
    "-inf in place": lambda: [-inf],
    "'1' in place": lambda: ["1"],
    "step 0 inf": lambda: [EvaluateResult(1.0, [StepOutput(0, inf)])],
    "a list of 0": list,
    r"ZeroDivisionError in <lambda>, line \d+": lambda: 1 / 0,
    "SystemExit": sys.exit,
    "CancelledError": cancelled,
    r"1e\+39 in place": lambda: [1e39],
    "the same step_index": lambda: [EvaluateResult(1.0, [StepOutput(0, 1.0)] * 2)],
    "not the text 'false'": lambda: [{"score": 1, "is_score_valid": "false"}],
}


def failing_on_bad(fault):
    return lambda completions: [x for text in completions for x in (fault() if text == "bad" else [len(text)])]


@pytest.mark.parametrize("problem", FAULTS)
def test_a_failure_names_the_function_and_the_sample(problem):
    with pytest.raises(RewardError, match=f"'mine' failed on sample 'row-1' .*'bad'.*{problem}"):
        judge({"mine": failing_on_bad(FAULTS[problem])}, make_episodes("a", "bad", "bb"))


@pytest.mark.parametrize("problem", FAULTS)
@pytest.mark.parametrize(("on_failure", "expected"), [("unscored", None), (0, 0.0), (-2.5, -2.5)])
def test_a_failure_costs_only_its_sample(problem, on_failure, expected):
    reward = Reward(failing_on_bad(FAULTS[problem]), on_failure=on_failure)
    with pytest.warns(LitRLWarning, match="row-1") as warnings:
        verdicts = judge(reward, make_episodes("a", "bad", "bb", "bad"))
    assert scores_of(verdicts) == [1, expected, 2, expected]
    assert verdicts.failures == {"reward": 2}
    assert len(warnings) == 1


def test_the_cause_is_chained():
    with pytest.raises(RewardError) as caught:
        judge(lambda: {}["key"], make_episodes("a", "b"))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("returned", "message"),
    [([1.0], "no single completion.*a list of 1 for a batch of 2"), (1.0, "in place of a list"), (None, "None in")],
)
def test_one_result_for_a_whole_batch_is_refused(returned, message):
    with pytest.raises(RewardError, match=message):
        judge(lambda: returned, make_episodes("a", "b"))


def test_a_whole_batch_is_never_split():
    sizes = []
    reward = Reward(lambda completions: sizes.append(len(completions)) or 1 / 0, on_failure=-1, whole_batch=True)
    with pytest.warns(LitRLWarning, match="the batch that starts with sample 'row-0'"):
        assert scores(reward, make_episodes("a", "b")) == [-1, -1]
    assert sizes == [2]


def test_logs_come_from_successful_calls_alone():
    def reward(completions, log_metric, log_extra):
        log_metric("size", np.int64(len(completions)))
        log_extra("length", torch.tensor([len(text) for text in completions]))
        return [int(text) for text in completions]

    with pytest.warns(LitRLWarning):
        verdicts = judge(Reward(reward, on_failure=0), make_episodes("1", "x", "22"))
    assert verdicts.metrics == {"size": [1, 1]}
    assert verdicts.extras == [{"length": 1}, {}, {"length": 2}]
    assert pickle.loads(pickle.dumps(verdicts)) == verdicts


def test_log_extra_needs_a_value_for_each_completion():
    with pytest.raises(RewardError, match=r"log_extra\('note'\) a list of 0"):
        judge(lambda log_extra: log_extra("note", []) or [0], make_episodes("a"))
    with pytest.raises(RewardError, match="A set has no order"):
        judge(lambda log_extra: log_extra("note", {1, 2}) or [0, 0], make_episodes("a", "b"))


def test_an_episode_without_turns_is_not_shown():
    empty, played = make_episodes("", "a")
    verdicts = judge(lambda environments: environments, [replace(empty, steps=()), played], [5, 7])
    assert scores_of(verdicts) == [None, 7]
    assert scores(lambda: 1 / 0, []) == []
