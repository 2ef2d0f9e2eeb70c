"""Objectives turn each token's log-probability and advantage into its loss.

Below, r is a token's new probability over its old one, and A is its advantage.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.losses import sequence_ratio, token_ratio
from lit_rl.functional.masks import zero_padding

__all__ = ["CISPO", "DPPO", "GSPO", "SAPO", "Clipped", "Objective"]

USUAL_DELTAS = {"tv": 0.15, "kl": 0.05}


class Objective(ABC):
    """A module's `objective`. It gets one micro-batch of whole episodes at a time, as `[episodes, action tokens]`.

    Attributes:
        sequence_level: Whether an episode's tokens share one gradient, which erases per-turn and per-token credit.
        against_sampler: Whether `old_logprobs` are those that each token was drawn with, where they are known, and not
            the policy's at the step's start. Its ratio then corrects for the sampler, so no importance weight does.
    """

    sequence_level: bool = False
    against_sampler: bool = False

    @abstractmethod
    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        """Return each token's loss, and 0 outside the mask. Only `logprobs` has a gradient."""

    def clipped(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        """Say which tokens count towards `train/clip_fraction`."""
        return torch.zeros_like(mask, dtype=torch.bool)


@dataclass
class Clipped(Objective):
    """PPO's surrogate: −min(r·A, clip(r, 1 − epsilon, 1 + epsilon_high)·A).

    Args:
        epsilon: A token with a negative advantage loses its gradient once r is below 1 − epsilon.
        epsilon_high: One with a positive advantage loses it once r is above 1 + epsilon_high. None takes epsilon.
        dual_clip: One with a negative advantage also loses it once r is above this. None is off.
    """

    epsilon: float = 0.2
    epsilon_high: float | None = None
    dual_clip: float | None = None

    def __post_init__(self) -> None:
        require(0 < self.epsilon <= 1, f"epsilon must be above 0 and at most 1, not {self.epsilon}.")
        require(
            self.epsilon_high is None or self.epsilon_high > 0,
            f"epsilon_high must be above 0, or None to take epsilon, not {self.epsilon_high}.",
        )
        require(
            self.dual_clip is None or self.dual_clip > 1,
            f"dual_clip must be above 1, or None (off), not {self.dual_clip}.",
        )

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        advantages = zero_padding(advantages, mask)
        return -self._clip(self._ratio(logprobs, old_logprobs, mask), advantages) * advantages

    def clipped(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        advantages = zero_padding(advantages, mask)
        ratio = self._ratio(logprobs, old_logprobs, mask)
        return (self._clip(ratio, advantages) != ratio) & (advantages != 0)

    def _ratio(self, logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
        return (sequence_ratio if self.sequence_level else token_ratio)(logprobs, old_logprobs, mask)

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return the ratio that the formula's `min` picks, which depends only on the advantage's sign."""
        highest = 1 + (self.epsilon_high or self.epsilon)
        return torch.where(advantages > 0, ratio.clamp(max=highest), ratio.clamp(1 - self.epsilon, self.dual_clip))


@dataclass
class GSPO(Clipped):
    """The clipped surrogate with one r for a whole episode: the geometric mean of its tokens' ratios.

    Args:
        epsilon: An episode with a negative advantage loses its gradient once r is below 1 − epsilon. A mean strays far
            less than a token's ratio does, so the bounds are far tighter.
        epsilon_high: One with a positive advantage loses it once r is above 1 + epsilon_high. None takes epsilon.
        dual_clip: One with a negative advantage also loses it once r is above this. None is off.
    """

    epsilon: float = 3e-4

    sequence_level = True


@dataclass
class CISPO(Objective):
    """−min(r, cap)·A·logprob, with no gradient through r. Clipping bounds a token's weight, and never drops it.

    Args:
        cap: The most that r may weigh a token by.
    """

    cap: float = 5.0

    def __post_init__(self) -> None:
        require(self.cap >= 1, f"cap bounds the ratio itself, so it must be at least 1, not {self.cap}.")

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        weight = token_ratio(logprobs, old_logprobs, mask).detach().clamp(max=self.cap)
        return -weight * zero_padding(advantages, mask) * zero_padding(logprobs, mask)

    def clipped(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        return (token_ratio(logprobs, old_logprobs, mask) > self.cap) & (zero_padding(advantages, mask) != 0)


@dataclass
class SAPO(Objective):
    """−(4/τ)·sigmoid(τ·(r − 1))·A: a smooth gate in place of clipping. A larger τ closes it sooner as r leaves 1.

    Args:
        tau_positive: τ where the advantage is positive.
        tau_negative: τ elsewhere.
    """

    tau_positive: float = 1.0
    tau_negative: float = 1.05

    def __post_init__(self) -> None:
        require(self.tau_positive > 0, f"tau_positive must be above 0, not {self.tau_positive}.")
        require(self.tau_negative > 0, f"tau_negative must be above 0, not {self.tau_negative}.")

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        advantages = zero_padding(advantages, mask)
        ratio = token_ratio(logprobs, old_logprobs, mask)
        tau = torch.full_like(ratio, self.tau_negative).masked_fill(advantages > 0, self.tau_positive)
        return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages


@dataclass
class DPPO(Objective):
    """−min(r, cap)·A·logprob with no gradient through r, or 0 once a token's probability has moved too far A's way.

    Both r and the move are measured from the policy that drew the token, so they include a stale or rounded sampler.

    It therefore acts even with one update a step. `cap` takes the place of `importance_cap`, which is refused, and so
    is vLLM with top-p or top-k. `train/clip_fraction` counts the dropped tokens. See arXiv 2602.04879.

    Args:
        delta: How far a token with a negative advantage may fall. None takes 0.15 for "tv" and 0.05 for "kl".
        delta_high: How far one with a positive advantage may rise. None takes delta.
        divergence: Measure the move as the change of probability, or as the KL divergence of "this token or another".
        cap: The most that r may weigh a token by, since a rare token's ratio can be huge inside the region.
    """

    delta: float | None = None
    delta_high: float | None = None
    divergence: Literal["tv", "kl"] = "tv"
    cap: float = 20.0

    against_sampler = True

    def __post_init__(self) -> None:
        require(self.divergence in USUAL_DELTAS, f"divergence must be tv or kl, not {self.divergence!r}.")
        for name, delta in (("delta", self.delta), ("delta_high", self.delta_high)):
            require(delta is None or delta > 0, f"{name} must be above 0, or None for its default, not {delta}.")
        require(self.cap >= 1, f"cap bounds the ratio itself, so it must be at least 1, not {self.cap}.")

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        dropped = self.clipped(logprobs.detach(), old_logprobs, advantages, mask)
        return CISPO(self.cap)(logprobs, old_logprobs, advantages.masked_fill(dropped, 0), mask)

    def clipped(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        new, old, advantages = (zero_padding(each, mask) for each in (logprobs, old_logprobs, advantages))
        moved = (new.exp() - old.exp()).abs() if self.divergence == "tv" else _binary_kl(old, new)
        delta = self.delta or USUAL_DELTAS[self.divergence]
        too_far = torch.where(advantages > 0, moved > (self.delta_high or delta), moved > delta)
        return too_far & (advantages.sign() * (new - old) > 0)


def _binary_kl(old: Tensor, new: Tensor) -> Tensor:
    """Return KL(old ‖ new) between drawing the token and drawing any other, from the token's log-probabilities."""
    old_rest, new_rest = ((-each.expm1()).clamp(min=1e-8) for each in (old, new))  # A probability can round to 1.
    return old.exp() * (old - new) + old_rest * (old_rest / new_rest).log()
