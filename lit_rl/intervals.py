"""95% intervals of a mean reward, and of the difference of two. A prompt's episodes are alike, so prompts are counted.

For one reward of 0 or 1 a prompt, a mean's interval is Wilson's. That widens the usual one for outcomes that a few
prompts may not have shown yet, and the same allowance is made here for any rewards and for differences.
"""

from collections.abc import Sequence
from math import hypot, inf, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)
# How far an unseen prompt is taken to lie, from the farthest one seen (0) to the bound (1), on a logarithmic scale.
CAUTION = 0.25
Groups = Sequence[Sequence[float]]  # each prompt's rewards, of which it has at least one


class Estimate(NamedTuple):
    """A value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}z.3f} [{self.low:{sign}z.3f}, {self.high:{sign}z.3f}]"


def mean(groups: Groups) -> Estimate:
    """Return the mean of all the episodes' rewards."""
    every = [reward for group in groups for reward in group]
    return _of_prompts(fmean(every), [fmean(group) for group in groups], *_bounds(every, len(groups)))


def paired_difference(before: Groups, after: Groups) -> Estimate:
    """Return the mean of what each prompt has gained. Both list the same prompts in the same order."""
    gains = [fmean(new) - fmean(old) for old, new in zip(before, after, strict=True)]
    lowest, highest = _bounds([reward for group in (*before, *after) for reward in group], len(gains))
    return _of_prompts(fmean(gains), gains, lowest - highest, highest - lowest)


def unpaired_difference(before: Estimate, after: Estimate) -> Estimate:
    """Return the difference of two independent means, by Newcombe's method."""
    gain = after.value - before.value
    down = hypot(after.value - after.low, before.high - before.value)
    up = hypot(after.high - after.value, before.value - before.low)
    return Estimate(gain, gain - down, gain + up)


def from_standard_error(value: float, error: float, prompts: int) -> Estimate:
    """Return a mean of which no more is known. Its rewards are taken to lie between 0 and 1 if they can."""
    variance = error**2 * (prompts - 1)
    rounding = 1e-6
    if 0 <= value <= 1 and variance <= value * (1 - value) + rounding:
        return _interval(value, variance, prompts, value, 1 - value)
    reach = Z * sqrt(variance) or abs(value)
    return _interval(value, variance, prompts, reach, reach)


def _bounds(rewards: Sequence[float], prompts: int) -> tuple[float, float]:
    """Guess what a reward can be at least and at most. An extreme that only one episode has reached is no bound."""
    lowest, highest = min(rewards), max(rewards)
    if lowest >= 0 and highest <= 1:
        return 0.0, 1.0
    if lowest == highest:
        return min(lowest, 0.0), max(highest, 0.0)
    gap = (highest - lowest) / prompts
    return lowest - gap * (rewards.count(lowest) == 1), highest + gap * (rewards.count(highest) == 1)


def _of_prompts(value: float, by_prompt: Sequence[float], lowest: float, highest: float) -> Estimate:
    centre = fmean(by_prompt)
    variance = fmean((each - centre) ** 2 for each in by_prompt)
    farthest = max(abs(each - centre) for each in by_prompt)
    if farthest <= 1e-9 * (highest - lowest):  # Equal prompts say nothing of how far another could lie.
        farthest = inf
    rooms = max(value - lowest, 0.0), max(highest - value, 0.0)
    down, up = (room if room <= farthest else farthest * (room / farthest) ** CAUTION for room in rooms)
    return _interval(value, variance, len(by_prompt), down, up)


def _interval(value: float, variance: float, prompts: int, down: float, up: float) -> Estimate:
    """Return Wilson's interval for this variance, where an unseen prompt may lie this far `down` or `up`."""

    def margin(ahead: float, behind: float) -> float:
        if not ahead:
            return 0.0
        # Room behind the mean shortens this side, but only as far as the variance shows that it is used.
        behind = min(behind, max(ahead, variance / ahead))
        spread = sqrt(prompts * variance + (Z * (ahead + behind) / 2) ** 2)
        return Z * (Z * (ahead - behind) / 2 + spread) / (prompts + Z**2)

    return Estimate(value, value - min(down, margin(down, up)), value + min(up, margin(up, down)))
