"""Objectives turn each token's log-probability and advantage into its loss.

Below, r is a token's new probability over its old one, and A is its advantage.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.losses import sequence_ratio, token_ratio
from lit_rl.functional.masks import zero_padding

__all__ = ["CISPO", "GSPO", "SAPO", "Clipped", "Objective"]


class Objective(ABC):
    """A module's `objective`. It gets one micro-batch of whole episodes at a time, as `[episodes, action tokens]`.

    Attributes:
        sequence_level: Whether an episode's tokens share one gradient, which erases per-turn and per-token credit.
    """

    sequence_level: bool = False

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
