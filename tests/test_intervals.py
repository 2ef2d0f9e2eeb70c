"""The 95% intervals, against textbook values and by simulation."""

from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import WORLDS, coverage
from lit_rl.intervals import from_standard_error, mean, paired_difference, unpaired_difference


def solving(solved, prompts):
    return [[float(place < solved)] for place in range(prompts)]


# The first four are the examples in Newcombe's "Two-sided confidence intervals for the single proportion".
@pytest.mark.parametrize(
    ("solved", "prompts", "low", "high"),
    [
        (81, 263, 0.2553, 0.3662),
        (15, 148, 0.0624, 0.1605),
        (0, 20, 0, 0.1611),
        (1, 29, 0.0061, 0.1718),
        (12, 12, 0.7575, 1),
    ],
)
def test_one_try_a_prompt_has_wilsons_interval_also_from_its_standard_error(solved, prompts, low, high):
    groups = solving(solved, prompts)
    error = stdev(group[0] for group in groups) / prompts**0.5
    for found in (mean(groups), from_standard_error(solved / prompts, error, prompts)):
        assert found == pytest.approx((solved / prompts, low, high), abs=1e-4)


def test_an_unpaired_difference_is_newcombes():
    found = unpaired_difference(mean(solving(48, 80)), mean(solving(56, 70)))
    assert found == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_copies_of_an_episode_are_no_more_evidence():
    once = solving(3, 12)
    assert mean([group * 8 for group in once]) == pytest.approx(mean(once))


def test_pairing_finds_a_gain_that_two_means_hide():
    before, after = solving(50, 100), solving(58, 100)
    assert unpaired_difference(mean(before), mean(after)).low < 0 < paired_difference(before, after).low


@pytest.mark.parametrize("gained", [0, 1, 2, 3])
def test_a_few_changed_prompts_could_be_chance(gained):
    found = paired_difference(solving(4, 12), solving(4 + gained, 12))
    assert found.low < 0 < found.high


@pytest.mark.parametrize("reward", [0.0, 0.3, 1.0, 4.0, -2.0])
def test_equal_rewards_are_never_certain(reward):
    groups = [[reward]] * 12
    for found in (mean(groups), paired_difference(groups, groups), from_standard_error(reward, 0.0, 12)):
        assert found.high - found.low > 0.2


def test_a_reward_that_stops_at_3_has_no_interval_beyond_that():
    assert mean([[3.0]] * 11 + [[0.0]]).high <= 3


@given(st.lists(st.lists(st.floats(-1e30, 1e30, width=64), min_size=1, max_size=3), min_size=1, max_size=6))
def test_any_rewards_have_an_interval_around_their_mean(groups):
    for found in (mean(groups), paired_difference(groups, groups[::-1])):
        assert -1e32 < found.low <= found.value <= found.high < 1e32


@pytest.mark.parametrize(("prompts", "trials"), [(12, 400), (50, 300), pytest.param(500, 1000, marks=pytest.mark.slow)])
def test_the_intervals_hold_the_truth_about_95_times_in_100(prompts, trials):
    for shares in zip(*(coverage(world, prompts, trials) for world in WORLDS.values()), strict=True):
        assert min(shares) > 0.88
        assert 0.94 < fmean(shares) < 0.985
