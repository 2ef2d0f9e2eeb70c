import pytest

from lit_rl.modules.difficulty import difficulty
from tests.support.replay import make_episode
from tests.support.runs import fit, make_data, simple_module

GROUPS = [0, 0, 0, 0], [0, 0, 0, None], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, None], [None] * 4
SHARES = {"solved_never": 0.4, "solved_seldom": 0.2, "solved_mostly": 0.2, "solved_always": 0.2}


@pytest.mark.parametrize(
    ("low", "high", "pass_reward"), [(0, 1, None), (-300, -100, -150), (0, 0.01, {"correct": 0.01})]
)
def test_prompts_are_divided_by_pass_rate_at_any_scale(low, high, pass_reward):
    scores = {0: low, 1: high, None: None}
    episodes = [make_episode(score=scores[each], group=group) for group, passes in enumerate(GROUPS) for each in passes]
    percentiles = {f"prompt_reward_p{n}": low + (high - low) * x for n, x in {10: 0, 50: 0.25, 90: 0.8}.items()}
    assert difficulty(episodes, pass_reward) == pytest.approx(SHARES | percentiles)


def test_with_several_rewards_only_the_user_can_say_what_passes():
    episodes = [make_episode(score=1.0, rewards={"correct": 0.0, "format": 1.0})]
    assert "solved_never" not in difficulty(episodes, None)
    assert difficulty(episodes, {"correct": 1})["solved_never"] == 1


def test_a_total_that_only_rounding_keeps_below_the_bar_passes_as_it_does_for_pass_at_k():
    assert difficulty([make_episode(score=0.7 + 0.2 + 0.1)], 1)["solved_always"] == 1


def test_a_reward_that_abstains_fails_no_episode():
    rewards = {"maths": 1.0, "code": None}, {"maths": None, "code": None, "format": 1.0}
    episodes = [make_episode(score=1.0, rewards=each, group=group) for group, each in enumerate(rewards)]
    assert difficulty(episodes, {"maths": 1, "code": 1})["solved_always"] == 1


def test_groups_that_gave_way_to_spare_prompts_count():
    def judge(prompts):
        return [float(prompt == "ab" and place % 3 == 0) for place, prompt in enumerate(prompts)]

    run = fit(
        simple_module(rewards=judge, spare_prompts=1), make_data(["g", "ab"], batch_size=2, shuffle=False), max_steps=1
    )
    assert {episode.sample.prompt for episode in run.episodes} == {"ab"}
    assert (run.logged("solved_never"), run.logged("solved_seldom")) == ([0.5], [0.5])
