"""Whether one validation's rewards are higher than another's."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from lit_rl import intervals
from lit_rl.intervals import Estimate
from lit_rl.runs.outcomes import PromptOutcome


@dataclass(frozen=True)
class Validation:
    """What is known of one validation: its logged numbers, each prompt's outcome, or both."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    outcomes: Sequence[PromptOutcome] = ()

    @property
    def sets(self) -> list[str]:
        """The names of its sets that have a reward."""
        logged = (name.split("/")[1] for name in self.metrics if re.fullmatch("val/[^/]+/episodes", name))
        names = dict.fromkeys([*filter(None, (outcome.source for outcome in self.outcomes)), *logged])
        return [name for name in names if self.reward(name)]

    @property
    def relative(self) -> bool:
        return any(outcome.relative for outcome in self.outcomes)

    @property
    def judges(self) -> list[str]:
        """The names of its rewards."""
        logged = {name.removeprefix("val/rewards/") for name in self.metrics if name.startswith("val/rewards/")}
        return sorted({name for outcome in self.outcomes for name in outcome.judges} or logged)

    def scored(self, source: str | None = None) -> list[PromptOutcome]:
        return [outcome for outcome in self.outcomes if outcome.rewards and source in (None, outcome.source)]

    def reward(self, source: str | None = None) -> Estimate | None:
        """Return the mean reward of one set or of all, if there is one."""
        if scored := self.scored(source):
            return intervals.mean([outcome.rewards for outcome in scored])
        name = f"{prefix_of(source)}/reward"
        return self.logged(name) if name in self.metrics else None

    def logged(self, name: str) -> Estimate:
        """Return a logged mean reward or pass@k."""
        metrics = self.metrics
        if f"{name}_low" in metrics:
            return Estimate(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])
        prompts = self.logged_prompts(re.sub(r"/(reward|pass_at_\d+(/.+)?)$", "", name))
        return intervals.from_standard_error(metrics[name], metrics.get(f"{name}_se", 0.0), prompts)

    def prompts(self, source: str | None = None) -> int:
        return len(self.scored(source)) or self.logged_prompts(prefix_of(source))

    def logged_prompts(self, prefix: str) -> int:
        """Count a set's prompts by its episodes. The greatest k of pass@k is the number that each prompt had."""
        tries = (int(match[1]) for name in self.metrics if (match := re.search(r"/pass_at_(\d+)", name)))
        return max(1, round(self.metrics.get(f"{prefix}/episodes", 1) / max(tries, default=1)))


@dataclass(frozen=True)
class Difference:
    """A gain in mean reward, and how many of the prompts that were paired did better or worse.

    Attributes:
        paired: The prompts that both validations scored. With none, the gain is that of two independent means.
    """

    gain: Estimate
    paired: int = 0
    better: int = 0
    worse: int = 0

    @property
    def verdict(self) -> str:
        return "better" if self.gain.low > 0 else "worse" if self.gain.high < 0 else "could be chance"


def difference(before: Validation, after: Validation, source: str | None = None) -> Difference | None:
    """Return what `after` has gained on one set or on all, if both have a reward there."""
    old, new = _by_prompt(before.scored(source)), _by_prompt(after.scored(source))
    if shared := [key for key in old if key in new]:
        gain = intervals.paired_difference([old[key] for key in shared], [new[key] for key in shared])
        gains = [fmean(new[key]) - fmean(old[key]) for key in shared]
        return Difference(gain, len(shared), sum(each > 0 for each in gains), sum(each < 0 for each in gains))
    first, second = before.reward(source), after.reward(source)
    return Difference(intervals.unpaired_difference(first, second)) if first and second else None


def prefix_of(source: str | None) -> str:
    return f"val/{source}" if source else "val"


def _by_prompt(outcomes: Sequence[PromptOutcome]) -> dict[tuple[int, int], list[float]]:
    """Return each prompt's rewards. Rows that repeat a prompt are told apart by their order, set by set."""
    seen = Counter[int]()
    rewards = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.source or ""):
        seen[outcome.fingerprint] += 1
        rewards[outcome.fingerprint, seen[outcome.fingerprint]] = outcome.rewards
    return rewards
