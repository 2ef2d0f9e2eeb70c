"""What validation may claim from several rewards, and from a judge that only ranks."""

from itertools import cycle
from pathlib import Path

import pytest

from lit_rl import LitRLError, LitRLWarning, RLDataModule
from lit_rl.callbacks import Checkpoints
from lit_rl.envs import StepResult
from lit_rl.rewards import Reward
from tests.support.runs import ROWS, simple_module, trace, validate


def giving(*scores):
    """A reward that gives a group's episodes these scores in turn."""
    return lambda completions: [score for score, _ in zip(cycle(scores), completions)]


def passes(**settings):
    metrics = validate(simple_module(val_samples=2, **settings), RLDataModule(val=ROWS))
    return {
        name.removeprefix("val/pass_at_"): x for name, x in metrics.items() if "pass" in name and name[-3:] != "_se"
    }


class Paying:
    reward = None

    def reset(self, row, seed):
        pass

    def step(self, text):
        return StepResult(None, self.reward, done=True)


class PayingNothing(Paying):
    reward = 0.0


SEVERAL = {"correct": giving(0), "format": giving(1), "half": giving(0.5, 1)}
NEVER_SOLVED = {"1/environment": 0, "2/environment": 0, "1/format": 1, "2/format": 1}
EACH = {"1/correct": 0, "2/correct": 0, "1/format": 1, "2/format": 1, "1/half": 0.5, "2/half": 1}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rewards": SEVERAL}, EACH),
        ({"rewards": SEVERAL, "pass_reward": 2}, EACH | {"1": 0.5, "2": 1}),
        ({"rewards": SEVERAL, "pass_reward": {"half": 0.5}}, EACH | {"1/half": 1}),
        ({"rewards": giving(0, 1)}, {"1": 0.5, "2": 1}),
        ({"rewards": {"format": giving(1)}, "environment": Paying}, NEVER_SOLVED),
        ({"rewards": {"format": giving(1)}, "environment": PayingNothing}, NEVER_SOLVED),
    ],
    ids=["several", "a total", "by name", "one", "a silent environment", "an environment that rewards"],
)
def test_several_rewards_each_have_a_pass_at_k_and_their_total_only_if_asked(settings, expected):
    assert passes(**settings) == pytest.approx(expected)


def test_a_bar_for_a_reward_that_does_not_exist_is_refused():
    with pytest.raises(LitRLError, match=r"pass_reward names 'corect'.*'correct'"):
        passes(rewards=SEVERAL, pass_reward={"corect": 1})


def rank(completions, trainer_state):
    """Ties, as a policy's answers grow alike, lower a group's mean rank after the first step."""
    return [place if trainer_state.global_step < 2 else 0 for place in range(len(completions))]


def falling(prompts, trainer_state):
    return [len(prompt) - trainer_state.global_step for prompt in prompts]


def best_of(monitor="val/reward", **settings):
    checkpoints, data = Checkpoints(monitor=monitor), RLDataModule(train=ROWS[:1], val=ROWS[:2], batch_size=1)
    trace(simple_module(**settings), data, checkpoints, max_steps=2, enable_checkpointing=True, val_check_interval=1)
    best = Path("checkpoints/best.ckpt")
    return best.resolve().name if best.exists() else None


@pytest.mark.parametrize(
    "settings",
    [
        {"rewards": [Reward(rank, per_group=True), falling]},
        {"rewards": Reward(rank, per_group=True), "val_samples": 3},
        {"rewards": Reward(rank, whole_batch=True)},
    ],
    ids=["groups of one beside another reward", "larger groups", "a whole batch"],
)
def test_a_judge_that_ranks_chooses_no_checkpoint(settings):
    with pytest.warns(LitRLWarning, match="keeps no best.*per_group"):
        assert best_of(**settings) is None


@pytest.mark.parametrize(
    "settings",
    [
        {"rewards": Reward(falling, per_group=True)},
        {"rewards": [Reward(rank, per_group=True, weight=0), falling]},
        {"rewards": Reward(rank, per_group=True), "val_metrics": falling, "monitor": "val/metrics/falling"},
    ],
    ids=["a group judge that grades", "a judge without weight", "a metric"],
)
def test_a_score_that_compares_policies_still_chooses(settings):
    assert best_of(**settings) == "step-000001.ckpt"
