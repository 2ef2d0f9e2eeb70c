"""Advantage estimators turn a rollout's rewards into how hard to push each token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import isfinite, nan
from typing import Any, Literal, cast

import torch
from torch import Tensor

from lit_rl.errors import LitRLError, require
from lit_rl.functional.groups import group_advantages, group_statistics
from lit_rl.functional.masks import masked_mean, masked_whiten, zero_padding
from lit_rl.functional.returns import flat_gae, token_returns, turn_returns
from lit_rl.types.rollout import Rollout, padding_result

__all__ = ["GAE", "GDPO", "RLOO", "Advantage", "GroupNormalized", "MaxRL", "ReinforcePlusPlus"]

Credit = Literal["episode", "turn", "token"]


class Advantage(ABC):
    """A module's `advantage`. It gets the whole rollout, from all devices, once a step.

    The attributes let a module refuse a combination that makes no sense.

    Attributes:
        credit: The smallest part of an episode that can have an advantage of its own.
        needs_groups: Whether it compares the episodes of a group, which takes two or more.
        needs_values: Whether it reads `rollout.values`, which takes a critic.
        uses_token_rewards: Whether it reads `rollout.rewards`. If not, a KL penalty in the reward would be lost.
    """

    credit: Credit = "episode"
    needs_groups: bool = False
    needs_values: bool = False
    uses_token_rewards: bool = True

    @abstractmethod
    def __call__(self, rollout: Rollout) -> Tensor:
        """Return `[episodes, action tokens]` advantages, which are 0 outside `rollout.mask`."""

    @padding_result
    def value_targets(self, rollout: Rollout) -> Tensor:
        """Return what a critic should predict before each token: by default, the undiscounted return from there on."""
        return zero_padding(_token_returns(rollout), rollout.flat.mask)


@dataclass
class GroupNormalized(Advantage):
    """GRPO's estimator: a return less its group's mean, over a standard deviation.

    Args:
        scale: Divide by the std of the group's returns, by that of the whole rollout's, or by nothing. With several
            turns, the largest of the turns' stds serves them all.
        credit: Judge each turn by its own reward and all later ones, or every turn by the episode's total.
        epsilon: Added to the std.
    """

    scale: Literal["group", "batch", "none"] = "group"
    credit: Literal["turn", "episode"] = "turn"
    epsilon: float = 1e-6

    needs_groups = True

    def __post_init__(self) -> None:
        _require_choice("scale", self.scale, "group", "batch", "none")
        _require_choice("credit", self.credit, "turn", "episode")
        require(self.epsilon > 0, f"epsilon must be above 0, not {self.epsilon}.")

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        returns = _returns(rollout, self.credit)
        advantages = group_statistics(returns, rollout.group_ids).centered
        if self.scale != "none":
            peers = rollout.group_ids if self.scale == "group" else torch.zeros_like(rollout.group_ids)
            std = group_statistics(returns, peers).std.amax(dim=1) + self.epsilon
            advantages = advantages / std.masked_fill(_only_penalties_differ(rollout, peers, self.credit), 1)[:, None]
        return _spread(advantages, rollout, self.credit)


@dataclass
class RLOO(Advantage):
    """Leave one out: a return less the mean of the others in its group. Its expected gradient is the true one.

    Args:
        credit: Judge each turn by its own reward and all later ones, or every turn by the episode's total.
    """

    credit: Literal["turn", "episode"] = "turn"

    needs_groups = True

    def __post_init__(self) -> None:
        _require_choice("credit", self.credit, "turn", "episode")

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        groups = group_statistics(_returns(rollout, self.credit), rollout.group_ids)
        return _spread(groups.centered * groups.size / (groups.size - 1).clamp(min=1), rollout, self.credit)


@dataclass
class MaxRL(Advantage):
    """An episode's total less its group's mean, over that mean, so that a rare success counts for most.

    It climbs the logarithm of each prompt's expected reward. A KL penalty in the reward is centred, but not divided.

    The reward's scale plays no part, so a small reward for form counts as a success where nothing else is earned. A
    group with no success gets exactly 0. Every turn is judged by the episode's total. See arXiv 2602.02710.

    Args:
        lowest: The least that an episode can earn, from which rewards are measured. A lower total is refused.
    """

    lowest: float = 0.0

    needs_groups = True

    def __post_init__(self) -> None:
        require(isfinite(self.lowest), f"lowest must be a finite number, not {self.lowest}.")

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        flat = rollout.flat
        earned = flat.rewards if flat.unpenalised_rewards is None else flat.unpenalised_rewards
        gains = self._gains(rollout.with_flat(rewards=earned))
        centered = group_statistics(gains, rollout.group_ids).centered
        advantages = (centered / (gains - centered)).where(centered != 0, 0)  # The divisor is the group's mean.
        penalties = _returns(rollout.with_flat(rewards=flat.rewards - earned), self.credit)
        return _spread(advantages + group_statistics(penalties, rollout.group_ids).centered, rollout, self.credit)

    def _gains(self, rollout: Rollout) -> Tensor:
        """Return how far each episode's total is above `lowest`."""
        gains = _returns(rollout, self.credit) - self.lowest
        # Turn rewards that cancel, as a forfeit's do, leave a rounding error, which would pass for a rare success.
        sizes = _returns(rollout.with_flat(rewards=rollout.flat.rewards.abs()), self.credit)
        gains = gains.masked_fill(gains.abs() <= 4 * torch.finfo(gains.dtype).eps * sizes, 0)
        if (gains < 0).any():
            episode = rollout.episodes[int(gains.nan_to_num().argmin())]
            raise LitRLError(
                f"MaxRL needs totals of at least {self.lowest:g}, but an episode of sample {episode.sample.id!r} has "
                f"{episode.total_reward:g}, from {dict(episode.rewards)}. Remove the penalty, set MaxRL(lowest=...) to "
                "the least that an episode can earn, or use GroupNormalized."
            )
        return gains


@dataclass
class ReinforcePlusPlus(Advantage):
    """REINFORCE++: the return from each token on, whitened over all the rollout's tokens. It needs no groups.

    Args:
        baseline: Whiten each episode's total less its group's mean instead, as "REINFORCE++ with baseline" does.
    """

    baseline: bool = False

    def __post_init__(self) -> None:
        self.credit = "episode" if self.baseline else "token"
        self.needs_groups = self.baseline

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        if self.baseline:
            centered = group_statistics(_returns(rollout, self.credit), rollout.group_ids).centered
            return _whiten(_spread(centered, rollout, self.credit), rollout, rollout.group_ids, self.credit)
        return _whiten(_token_returns(rollout), rollout, torch.zeros_like(rollout.group_ids), self.credit)


@dataclass
class GDPO(Advantage):
    """Normalise each reward within its group, add them up by weight, and normalise the sums over the rollout.

    A reward's own scale then no longer decides how much it counts. Credit is by episode.

    It never sees a KL penalty in the reward, so it needs `kl_in="loss"`. See arXiv 2601.05242.

    Args:
        epsilon: Added to each std.
    """

    epsilon: float = 1e-6

    needs_groups = True
    uses_token_rewards = False

    def __post_init__(self) -> None:
        require(self.epsilon > 0, f"epsilon must be above 0, not {self.epsilon}.")

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        names = sorted({name for episode in rollout.episodes for name in episode.rewards})
        require(
            names or not rollout.scored.any(),
            "GDPO normalises each named reward, but these episodes have none. Use GroupNormalized instead.",
        )
        rows = [[episode.rewards.get(name) for name in names] for episode in rollout.episodes]
        terms = rollout.flat.rewards.new_tensor([[nan if term is None else term for term in row] for row in rows])
        terms = terms.view(len(rows), len(names)).where(rollout.scored.unsqueeze(1), nan)
        weights = terms.new_tensor([rollout.reward_weights.get(name, 1.0) for name in names])
        sums = (group_advantages(terms, rollout.group_ids, self.epsilon) * weights).sum(dim=1)
        # The sums' mean is 0 already. Subtracting its rounding error would move the equal groups off exactly 0.
        std = group_statistics(sums.where(rollout.scored, nan), torch.zeros_like(rollout.group_ids)).std
        return _spread((sums / (std + self.epsilon)).unsqueeze(1), rollout, self.credit)


LAMBDAS: dict[str, Any] = {"lam": 1.0, "critic_lam": 1.0, "length_alpha": 0.05}  # `GAE`'s defaults in a new run


class _Inherited:
    """A field whose default is None, and which then reads as the entry in its object's `defaults`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, gae: Any, owner: type | None = None) -> Any:
        given = None if gae is None else vars(gae).get(self._name)
        return given if gae is None or given is not None else gae.defaults[self._name]

    def __set__(self, gae: Any, value: Any) -> None:
        vars(gae)[self._name] = value


@dataclass
class GAE(Advantage):
    """Generalised advantage estimation over action tokens, from a critic's values.

    In a resumed run, a `lam`, `critic_lam` or `length_alpha` that is not set keeps the value that it had.

    Args:
        gamma: The discount from one action token to the next.
        lam: The advantages' λ, from 0 (trust the critic after one token) to 1 (use the whole return), which is the
            default. With "adaptive", an episode of n action tokens takes 1 − 1/(α·n), as in VAPO, and 0 where that
            is negative. Below 1, a reward reaches tokens long before it only through the critic, which must be good.
        whiten: Give the rollout's advantages a mean of 0 and a variance of 1.
        critic_lam: The λ of the critic's targets. By default 1, so that the last token's reward reaches the first
            token's value at once, however long the episode.
        length_alpha: The α of an adaptive `lam`. By default 0.05, which gives λ = 0 to episodes of up to 20 tokens.
    """

    gamma: float = 1.0
    lam: float | Literal["adaptive"] | None = cast(None, _Inherited())
    whiten: bool = True
    critic_lam: float | None = cast(None, _Inherited())
    length_alpha: float | None = cast(None, _Inherited())

    credit = "token"
    needs_values = True
    defaults = LAMBDAS  # A module that resumes puts its run's here. There, a `critic_lam` of None follows `lam`.

    def __post_init__(self) -> None:
        lam, critic_lam, alpha = (getattr(self, name) for name in LAMBDAS)
        require(0 <= self.gamma <= 1, f"gamma must be from 0 to 1, not {self.gamma}.")
        valid = lam == "adaptive" if isinstance(lam, str) else 0 <= lam <= 1
        require(valid, f"lam must be from 0 to 1, or 'adaptive', not {lam!r}.")
        require(0 <= critic_lam <= 1, f"critic_lam must be from 0 to 1, not {critic_lam}.")
        require(alpha > 0, f"length_alpha must be above 0, not {alpha}.")
        require(lam == "adaptive" or alpha == LAMBDAS["length_alpha"], "length_alpha needs lam to be 'adaptive'.")

    @padding_result
    def __call__(self, rollout: Rollout) -> Tensor:
        advantages, _ = self._estimate(rollout, self.lam)
        everyone = torch.zeros_like(rollout.group_ids)
        return _whiten(advantages, rollout, everyone, self.credit) if self.whiten else advantages

    @padding_result
    def value_targets(self, rollout: Rollout) -> Tensor:
        _, returns = self._estimate(rollout, self.lam if self.critic_lam is None else self.critic_lam)
        return returns

    def _estimate(self, rollout: Rollout, lam: Any) -> tuple[Tensor, Tensor]:
        flat = rollout.flat
        if flat.values is None:
            raise LitRLError("GAE needs a critic's values. Use PPO, or another advantage estimator.")
        lengths = rollout.spans.count(flat.mask)
        if lam == "adaptive":
            lam = (1 - 1 / (cast(float, self.length_alpha) * lengths)).clamp(min=0)
        return flat_gae(flat.rewards, flat.values, flat.mask, lengths, self.gamma, lam)


def equal_groups(rollout: Rollout, credit: Credit) -> Tensor:
    """Say of each episode whether its group has nothing to teach, as no return differs from the group's mean."""
    return (group_statistics(_returns(rollout, credit), rollout.group_ids).std == 0).all(dim=1)


def _only_penalties_differ(rollout: Rollout, peers: Tensor, credit: Credit) -> Tensor:
    """Say of each episode whether its peers have equal rewards but for a KL penalty.

    Dividing by their std would scale that penalty up to ±1, however small it is, and even its rounding error.
    """
    if rollout.flat.unpenalised_rewards is None:
        return torch.zeros_like(rollout.scored)
    return equal_groups(replace(rollout, group_ids=peers).with_flat(rewards=rollout.flat.unpenalised_rewards), credit)


def _whiten(advantages: Tensor, rollout: Rollout, peers: Tensor, credit: Credit) -> Tensor:
    """Whiten over all tokens, or only centre if every episode's peers have equal rewards but for a KL penalty."""
    mask = rollout.flat.mask
    if _only_penalties_differ(rollout, peers, credit).all():
        return zero_padding(advantages - masked_mean(advantages, mask), mask)
    return masked_whiten(advantages, mask)


def _turns(rollout: Rollout, credit: Credit) -> Tensor:
    """Return each token's turn. Credit by episode is credit by turn with the whole episode as one turn."""
    return torch.zeros_like(rollout.flat.turns) if credit == "episode" else rollout.flat.turns


def _token_returns(rollout: Rollout) -> Tensor:
    return token_returns(rollout.flat.rewards, rollout.flat.mask, rollout.spans)


def _returns(rollout: Rollout, credit: Credit) -> Tensor:
    """Return the `[episodes, turns]` returns, which are NaN for an episode that doesn't count."""
    returns = turn_returns(rollout.flat.rewards, _turns(rollout, credit), rollout.flat.mask, rollout.spans)
    return returns.where(rollout.scored[:, None], nan)


def _spread(advantages: Tensor, rollout: Rollout, credit: Credit) -> Tensor:
    """Give each of the `[episodes, turns]` advantages to its turn's tokens."""
    rows = rollout.spans.spread(torch.arange(len(advantages), device=advantages.device))
    return zero_padding(advantages[rows, _turns(rollout, credit)], rollout.flat.mask)


def _require_choice(name: str, value: str, *choices: str) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}.")
