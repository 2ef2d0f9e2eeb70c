"""Health on simulated runs, healthy and sick. tests/callbacks/test_real_runs.py provokes it with real training."""

import random
import warnings
from statistics import fmean, pstdev
from types import SimpleNamespace

import pytest

from lit_rl import LitRLError, LitRLWarning
from lit_rl.callbacks import Health
from lit_rl.runs import journal
from tests.support.replay import make_episode, make_report, replay

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def ramp(step, start, end, steps):
    return start + (end - start) * min(max(step, 0) / steps, 1)


def measure(groups, **metrics):
    """A step's best reward, and its metrics."""
    rewards = [reward for group in groups for reward in group]
    metrics = {"reward": fmean(rewards), "reward_std": pstdev(rewards), "completion_length": 16, **metrics}
    if len(groups[0]) > 1:
        metrics["equal_groups"] = fmean(min(group) == max(group) for group in groups)
    return max(rewards), {f"train/{name}": value for name, value in metrics.items()}


def arithmetic(step, rng):
    """Long, wrong answers become brief ones, and most prompts end up always right or always wrong."""
    accuracy, sureness = ramp(step, 0.15, 0.75, 20), ramp(step, 3, 0.4, 20)
    chances = [rng.betavariate(accuracy * sureness, (1 - accuracy) * sureness) for _ in range(4)]
    groups = [[float(rng.random() < chance) for _ in range(8)] for chance in chances]
    policy = {"entropy": ramp(step, 1.2, 0.1, 20), "kl": ramp(step, 0, 9, 20), "logprob_gap": 0.02}
    return measure(groups, truncated=ramp(step - 5, 0.95, 0, 15), completion_length=ramp(step, 20, 3, 20), **policy)


def sentiment(step, rng):
    """PPO, always at the token limit, with a slow start for the reward and the critic."""
    groups = [[rng.gauss(ramp(step - 25, 0, 1.5, 50), 1.5)] for _ in range(32)]
    explained = rng.gauss(ramp(step - 30, -0.1, 0.4, 40), 0.1)
    return measure(groups, truncated=0.99, entropy=3.5, kl=ramp(step, 0, 5, 40), explained_variance=explained)


def three_turns(step, rng):
    """Solved so well that nearly all groups are equal."""
    chance = ramp(step, 0.4, 0.999, 12)
    groups = [[sum(rng.random() < chance for _ in range(3)) for _ in range(8)] for _ in range(4)]
    return measure(groups, truncated=0.0, entropy=ramp(step, 1, 0.01, 12))


def stuck(**metrics):
    """Rewards that differ within each group and never improve. A metric may be a function of the step."""

    def run(step, rng):
        return measure([[0.0, 1.0]], **{name: x(step) if callable(x) else x for name, x in metrics.items()})

    return run


def always(reward, size=2, **metrics):
    return lambda step, rng: measure([[reward] * size], **metrics)


def findings(run, seed=0, **settings):
    """Call the hook directly, which makes thousands of steps affordable."""
    health, rng = Health(**settings), random.Random(seed)
    for step in range(120):
        best, metrics = run(step, rng)
        outputs = {"rollout": SimpleNamespace(episodes=[SimpleNamespace(total_reward=best)]), "metrics": metrics}
        health.on_train_batch_end(SimpleNamespace(global_step=step + 1, is_global_zero=False), None, outputs, None, 0)
    return [(finding["check"], finding["step"]) for finding in health.findings]


@pytest.mark.parametrize("run", [arithmetic, sentiment, three_turns])
def test_healthy_runs_stay_quiet(run):
    assert [found for seed in range(20) for found in findings(run, seed)] == []


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (always(0.0), [("equal_groups", 10)]),
        (always(1.0), [("equal_groups", 10)]),
        (always(0.0, truncated=1.0), [("truncated", 10), ("equal_groups", 10)]),
        (always(0.0, size=1, truncated=1.0), [("truncated", 10)]),
        (stuck(truncated=1.0), [("truncated", 60)]),
        (stuck(entropy=lambda step: 2.0 if step < 15 else 0.01), [("entropy", 25)]),
        (stuck(entropy=0.01), []),
        (stuck(kl=lambda step: step), [("kl", 26)]),
        (stuck(kl=50.0, completion_length=1000), []),
        (stuck(kl=lambda step: 1e6 if step == 20 else 1.0), []),
        (stuck(logprob_gap=0.3), [("logprob_gap", 3)]),
        (stuck(logprob_gap=0.3, staleness=1.0, capped_tokens=0.01, masked_tokens=0.05, masked_sequences=0.2), []),
        (stuck(capped_tokens=0.2), [("capped_tokens", 3)]),
        (stuck(masked_tokens=0.2, masked_sequences=0.5), [("masked_tokens", 3), ("masked_sequences", 3)]),
        (stuck(explained_variance=-0.1), [("critic", 60)]),
        (stuck(unscored=1.0), [("unscored", 3)]),
        (stuck(unscored=0.5, entropy=float("nan"), kl=float("inf")), []),
    ],
)
def test_each_symptom_is_found_once_and_only_when_it_matters(run, expected):
    assert findings(run) == expected


def test_checks_are_switched_off_by_name():
    assert findings(always(0.0, truncated=1.0), ignore=["truncated"], window=4) == [("equal_groups", 4)]
    with pytest.raises(LitRLError, match=r"no check 'entrophy'.*entropy"):
        Health(ignore=["entrophy"])


SICK = [make_report([make_episode()], measure([[0.0, 0.0]], logprob_gap=0.5)[1])] * 12


def test_a_resumed_run_finds_what_the_unbroken_one_does_and_repeats_nothing(tmp_path):
    replay(SICK[:6], Health(), default_root_dir=tmp_path).save_checkpoint(tmp_path / "six.ckpt")
    replay(SICK, Health(), default_root_dir=tmp_path)
    unbroken = list(journal.read(tmp_path / "health.jsonl"))
    assert [(finding["check"], finding["step"]) for finding in unbroken] == [("logprob_gap", 3), ("equal_groups", 10)]
    assert list(journal.read(tmp_path / "health-1.jsonl")) == unbroken[:1]  # the first run's

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replay(SICK, Health(), default_root_dir=tmp_path, ckpt_path=tmp_path / "six.ckpt")
    (said,) = [str(warning.message) for warning in caught if warning.category is LitRLWarning]
    assert unbroken[1]["message"] in said
    assert list(journal.read(tmp_path / "health.jsonl")) == unbroken


def test_without_a_logger_it_warns_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(LitRLWarning, match="sampler and the trainer disagree"):
        replay(SICK[:3], Health())
    assert list(tmp_path.iterdir()) == []
