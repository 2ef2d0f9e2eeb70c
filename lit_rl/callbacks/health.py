"""Saying why a run isn't learning.

Most symptoms also show in healthy runs: a solved task has equal groups and little entropy, and a text continuation
always runs to its limit. So a check looks at a window of steps, and at what the reward has done.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf, isfinite, nan, sqrt
from statistics import correlation, fmean, median
from typing import Any, Literal, get_args

from lightning import Callback, LightningModule, Trainer

from lit_rl.errors import require, warn
from lit_rl.runs import journal
from lit_rl.runs.folder import RunFolder

Check = Literal[
    "unscored",
    "truncated",
    "equal_groups",
    "entropy",
    "kl",
    "logprob_gap",
    "critic",
    "capped_tokens",
    "masked_tokens",
    "masked_sequences",
]

# Most checks watch the training metric of their own name.
WATCHED = *get_args(Check), "reward", "reward_std", "completion_length", "explained_variance", "staleness"
MOST_CORRECTED = {"capped_tokens": 0.05, "masked_tokens": 0.1, "masked_sequences": 0.3}
OF_REWARDS = "truncated", "entropy", "kl"  # these checks judge a symptom by what the reward has done
FEW_STEPS = 3  # enough for a symptom that no healthy run shows


@dataclass
class Trends:
    """The watched metrics of every step so far. What can't be judged yet is NaN, which fails every comparison."""

    window: int
    rows: list[dict[str, float]] = field(default_factory=list)
    best_reward: float = -inf

    def values(self, name: str, steps: slice) -> list[float]:
        return [row[name] for row in self.rows[steps] if name in row]

    def recent(self, name: str, steps: int | None = None, average: Callable[[list[float]], float] = fmean) -> float:
        """Return the average over the last `steps` steps, which by default are one window."""
        steps = steps or self.window
        values = self.values(name, slice(-steps, None))
        return average(values) if values and len(self.rows) >= steps else nan

    def high(self) -> bool:
        """Whether the reward has come at least half way from where it began to the best episode's."""
        opening = fmean(self.values("reward", slice(FEW_STEPS)) or [nan])
        return self.best_reward - opening > 1e-6 and self.recent("reward") >= (opening + self.best_reward) / 2

    def rising(self, steps: int) -> bool:
        """Whether the reward's trend over the last `steps` steps is upward by more than two standard errors."""
        rewards = self.values("reward", slice(-steps, None))
        if len(rewards) < FEW_STEPS or max(rewards) - min(rewards) < 1e-6:
            return False
        return correlation(list(range(len(rewards))), rewards) > 2 / sqrt(len(rewards) + 2)

    def learning(self) -> bool:
        return self.high() or self.rising(3 * self.window)


def _unscored(run: Trends) -> str | None:
    if (share := run.recent("unscored", FEW_STEPS)) >= 0.95:
        return (
            f"{share:.0%} of episodes were unscored, so there is nothing to train on. Either every reward function "
            "returned None or failed, or the environment failed: see train/reward_failures and "
            'train/environment_failures. A reward\'s on_failure="stop" shows its error.'
        )
    return None


def _truncated(run: Trends) -> str | None:
    share = run.recent("truncated")
    if not share >= 0.9 or run.high():
        return None
    no_signal = run.recent("equal_groups") >= 0.8 or run.recent("reward_std", average=median) < 1e-6
    stalled = len(run.rows) >= 6 * run.window and not run.rising(len(run.rows)) and not run.learning()
    if no_signal or stalled:
        return (
            f"{share:.0%} of completions were cut off, at about {run.recent('completion_length'):.0f} tokens, and the "
            "reward isn't improving. Raise sampling.max_new_tokens (and limits.max_tokens, if set), or ask for a "
            "shorter answer in the prompt."
        )
    return None


def _equal_groups(run: Trends) -> str | None:
    if (share := run.recent("equal_groups")) >= 0.95 and not run.high():
        return (
            f"In {share:.0%} of groups every episode got the same reward (the mean is {run.recent('reward'):.3g}), and "
            "such a group teaches nothing. The task is too hard or too easy, or the reward misreads the completions: "
            "read a few. Give partial credit, or raise group_size, sampling.temperature or spare_prompts. The "
            "Curriculum callback draws the prompts that do teach, and Hints helps with those that always fail."
        )
    return None


def _entropy(run: Trends) -> str | None:
    opening = max(run.values("entropy", slice(run.window)), default=nan)
    if (entropy := run.recent("entropy")) < 0.05 * opening and not run.learning():
        return (
            f"Entropy has collapsed from {opening:.2g} to {entropy:.2g} nats a token while the reward is still low, "
            "so the policy has stopped exploring. Lower lr, or raise entropy_coef or kl_coef."
        )
    return None


def _kl(run: Trends) -> str | None:
    # Both bounds must be passed: long completions add up many nats, and a brief new answer has many a token.
    kl = run.recent("kl", average=median)
    if kl > 20 and kl > 0.5 * run.recent("completion_length"):
        return (
            f"KL from the reference has run away to {kl:.0f} nats a sequence. Read some completions, since the "
            "policy may be exploiting the reward or losing its language. Raise kl_coef, lower lr, or add an "
            "AdaptiveKLController."
        )
    return None


def _logprob_gap(run: Trends) -> str | None:
    if (gap := run.recent("logprob_gap", FEW_STEPS, median)) > 0.1 and not run.recent("staleness", FEW_STEPS) > 0:
        return (
            f"The sampler and the trainer disagree by {gap:.2g} nats a token, which is more than rounding explains, so "
            'the gradient is biased. Try the trainer\'s precision="32-true" or plain=True. If the episodes were '
            "recorded from another policy, a gap is expected, and importance_cap bounds its correction."
        )
    return None


def _off_policy(name: str, what: str, setting: str, run: Trends) -> str | None:
    if (share := run.recent(name, FEW_STEPS, median)) > MOST_CORRECTED[name]:
        return (
            f"{share:.0%} of tokens {what}, so the gradient is far from the policy's own. The sampler's weights are "
            f"too far from the trainer's: lower max_staleness or lr, or raise {setting}."
        )
    return None


def _critic(run: Trends) -> str | None:
    explained = run.recent("explained_variance", 3 * run.window, median)
    if len(run.rows) >= 6 * run.window and explained < 0.02 and not run.learning():
        return (
            f"After {len(run.rows)} steps the critic explains nothing (explained variance {explained:.2f}), so it only "
            "adds noise to the advantages. Raise value_head_lr, critic_lr (for a separate critic) or critic_warmup; "
            "lower those rates if train/value_loss grows. Or use GRPO, which needs no critic."
        )
    return None


CHECKS: dict[Check, Callable[[Trends], str | None]] = {
    "unscored": _unscored,
    "truncated": _truncated,
    "equal_groups": _equal_groups,
    "entropy": _entropy,
    "kl": _kl,
    "logprob_gap": _logprob_gap,
    "critic": _critic,
    "capped_tokens": partial(_off_policy, "capped_tokens", "have their importance weight capped", "importance_cap"),
    "masked_tokens": partial(_off_policy, "masked_tokens", "are masked", "max_token_ratio"),
    "masked_sequences": partial(_off_policy, "masked_sequences", "lie in masked episodes", "max_sequence_ratio"),
}


class Health(Callback):
    """Say once what keeps a run from learning and which setting to change, as a warning and in `health.jsonl`.

    It never stops or changes a run. Its checks are rules of thumb, and a policy that exploits a flawed reward looks
    healthy to them. They fail when:

    - `unscored`: nearly every episode has no score.
    - `truncated`: nearly every completion is cut off, and the reward isn't improving.
    - `equal_groups`: nearly every group has equal rewards, and the reward is low.
    - `entropy`: entropy has collapsed while the reward is low.
    - `kl`: the policy has run far from the reference.
    - `logprob_gap`: the sampler and the trainer disagree by more than rounding explains.
    - `capped_tokens`, `masked_tokens`, `masked_sequences`: that correction acts on over 5%, 10% or 30% of tokens.
    - `critic`: the critic explains nothing, and the reward isn't improving.

    Args:
        ignore: The checks to switch off.
        window: How many steps a symptom is averaged over. The critic is given six windows to learn.

    Attributes:
        findings: What has been found so far: a `step`, a `check` and a `message` each.
    """

    def __init__(self, ignore: list[Check] | None = None, window: int = 10) -> None:
        for name in ignore or ():
            require(name in CHECKS, f"Health has no check {name!r}. Give ignore a list of: {', '.join(CHECKS)}.")
        require(window >= 1, f"Health's window must be at least 1, not {window}.")
        self.ignore = list(ignore or ())
        self.findings: list[dict[str, Any]] = []
        self._trends = Trends(window)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.findings = []
            self._trends = Trends(self._trends.window)
            if trainer.is_global_zero and (folder := RunFolder.of_trainer(trainer)):
                journal.set_aside(folder.health)
        self._write(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        trends = self._trends
        row = {name: float(outputs["metrics"].get(f"train/{name}", nan)) for name in WATCHED}
        row["reward"] = outputs["metrics"].get("train/comparable_reward", row["reward"])
        trends.rows.append({name: value for name, value in row.items() if isfinite(value)})
        rewards = [episode.total_reward for episode in outputs["rollout"].episodes]
        trends.best_reward = max([trends.best_reward, *(float(reward) for reward in rewards if reward is not None)])

        settled = {*self.ignore, *(finding["check"] for finding in self.findings)}
        if getattr(pl_module, "taught", False):  # by a teacher or by demonstrations, which equal groups don't hinder
            rewarded = any(row.get("reward") for row in trends.rows)
            settled |= {"equal_groups", *(() if rewarded else OF_REWARDS)}
        for name, check in CHECKS.items():
            if name not in settled and (message := check(trends)):
                self.findings.append({"step": trainer.global_step, "check": name, "message": message})
                self._write(trainer)
                if trainer.is_global_zero:
                    warn(f"Health check {name!r}, step {trainer.global_step}: {message}")

    def state_dict(self) -> dict[str, Any]:
        trends = self._trends
        return {"findings": list(self.findings), "rows": list(trends.rows), "best_reward": trends.best_reward}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.findings = list(state_dict["findings"])
        self._trends = Trends(self._trends.window, list(state_dict["rows"]), state_dict["best_reward"])

    def _write(self, trainer: Trainer) -> None:
        """Make the file hold the findings and no more. An empty file says that the run was watched."""
        if trainer.is_global_zero and (folder := RunFolder.of_trainer(trainer)):
            journal.rewrite(folder.health, self.findings)
