"""The episodes of one step, with their numbers as tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import chain, repeat
from math import nan
from typing import Any, NotRequired, Self, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.returns import token_returns
from lit_rl.functional.spans import Spans
from lit_rl.types.episode import Episode, Step


@dataclass(frozen=True)
class FlatTokens:
    """A rollout's numbers for each action token, one episode's after another's. Those outside `mask` mean nothing.

    Attributes:
        mask: True on the tokens of the episodes that count: the scored ones, and any that need no reward.
        turns: The `system_index` of each token's turn.
        rewards: Rewards on their tokens. Advantage estimators see them less any KL penalty.
        sampler_logprobs: The sampler's log-probabilities, NaN where unknown.
        entropy: The entropy at each token when it was sampled.
        old_logprobs: The trainer's own log-probabilities at the rollout's start.
        ref_logprobs: The reference's, if there is one.
        values: The critic's estimates at the rollout's start, if there is one.
        returns: The critic's targets.
        advantages: What the objective pushes each token by.
        unpenalised_rewards: The rewards before the KL penalty, where one has been subtracted from `rewards`.
        frozen_logprobs: Each frozen model's log-probabilities by name, the reference's among them.
    """

    mask: Tensor
    turns: Tensor
    rewards: Tensor
    sampler_logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    advantages: Tensor | None = None
    unpenalised_rewards: Tensor | None = None
    frozen_logprobs: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def logprobs(self) -> Tensor:
        """The trainer's log-probabilities, or the sampler's on episodes that no pass needed."""
        old = self.old_logprobs
        return self.sampler_logprobs if old is None else old.where(~old.isnan(), self.sampler_logprobs)


def _apply(function: Callable[[Tensor], Tensor], tensors: Any) -> Any:
    """Apply a function to a tensor, or to each in a mapping. `None` stays `None`."""
    if isinstance(tensors, Mapping):
        return {name: _apply(function, each) for name, each in tensors.items()}
    return None if tensors is None else function(tensors)


def _padded(name: str) -> Any:
    return cached_property(lambda rollout: _apply(rollout.spans.pad, getattr(rollout.flat, name)))


@dataclass(frozen=True, init=False)
class Rollout:
    """All the episodes of one step, from all devices, with their numbers as tensors.

    Each field of `FlatTokens` is also an attribute here, as an `[episodes, tokens]` table that is made when it is first
    read. Row i holds episode i's *action* tokens from the left. Prompts and observations have no column, so nothing can
    land on them. `dataclasses.replace` takes such tables too.

    Attributes:
        episodes: The episodes, in batch order.
        group_ids: `[episodes]`, each episode's group.
        spans: Where each episode's tokens lie in `flat`.
        flat: The numbers for each token, without padding.
        reward_weights: The weight of each name in `Episode.rewards`, or 1 if it has none here.
        entropy_threshold: Tokens at or above it keep their policy term.
    """

    episodes: tuple[Episode, ...]
    group_ids: Tensor
    spans: Spans
    flat: FlatTokens
    reward_weights: Mapping[str, float]
    entropy_threshold: float | None = None

    mask = _padded("mask")
    turns = _padded("turns")
    rewards = _padded("rewards")
    sampler_logprobs = _padded("sampler_logprobs")
    entropy = _padded("entropy")
    old_logprobs = _padded("old_logprobs")
    ref_logprobs = _padded("ref_logprobs")
    values = _padded("values")
    returns = _padded("returns")
    advantages = _padded("advantages")
    unpenalised_rewards = _padded("unpenalised_rewards")
    frozen_logprobs = _padded("frozen_logprobs")

    def __init__(
        self,
        episodes: tuple[Episode, ...],
        group_ids: Tensor,
        spans: Spans,
        flat: FlatTokens,
        reward_weights: Mapping[str, float],
        entropy_threshold: float | None = None,
        **tables: Any,
    ) -> None:
        vars(self).update(episodes=episodes, group_ids=group_ids, spans=spans, reward_weights=reward_weights)
        vars(self).update(flat=replace(flat, **_apply(spans.flatten, tables)), entropy_threshold=entropy_threshold)

    @classmethod
    def from_episodes(
        cls,
        episodes: Sequence[Episode],
        device: torch.device | str = "cpu",
        reward_weights: Mapping[str, float] | None = None,
        counted: Sequence[bool] | None = None,
    ) -> Self:
        """Gather the episodes' numbers. `counted` says which lie inside the mask: by default, the scored ones."""
        counted = counted or [episode.score is not None for episode in episodes]
        spans = Spans.of([episode.action_length for episode in episodes], device)
        steps = [step for episode in episodes for step in episode.steps]
        turns = Spans.of([len(step.action_ids) for step in steps], device)

        def tensor(numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
            return torch.tensor(numbers, dtype=dtype, device=device)

        def sampled(name: str) -> Tensor:
            numbers = chain.from_iterable(getattr(step, name) or repeat(nan, len(step.action_ids)) for step in steps)
            return torch.from_numpy(np.fromiter(numbers, np.float32, spans.total)).to(device)

        rewards = tensor([reward for episode in episodes for reward in episode.turn_rewards], torch.float32)
        flat = FlatTokens(
            mask=spans.spread(tensor(counted, torch.bool)),
            turns=turns.spread(tensor([step.system_index for step in steps], torch.long)),
            rewards=turns.spread(rewards).where(turns.remaining() == 0, 0),
            sampler_logprobs=sampled("logprobs"),
            entropy=sampled("entropies"),
        )
        group_ids = tensor([episode.group for episode in episodes], torch.long)
        return cls(tuple(episodes), group_ids, spans, flat, dict(reward_weights or {}))

    @cached_property
    def scored(self) -> Tensor:
        """`[episodes]`, which episodes count."""
        return self.spans.count(self.flat.mask) > 0

    @cached_property
    def scores(self) -> Tensor:
        """`[episodes]`, the sum of each episode's rewards, NaN if it is unscored."""
        returns = token_returns(self.flat.rewards, self.flat.mask, self.spans)
        return torch.nn.functional.pad(returns, (0, 1))[self.spans.starts].where(self.scored, nan)

    def with_flat(self, **tensors: Any) -> Self:
        """Return a copy that has these fields of `flat`."""
        return replace(self, flat=replace(self.flat, **tensors))

    def select(self, rows: Sequence[int]) -> Self:
        """Return a rollout of only these episodes."""
        chosen = self.spans.select(rows)
        places = chosen.places()
        return replace(
            self,
            episodes=tuple(self.episodes[row] for row in rows),
            group_ids=self.group_ids[list(rows)],
            spans=Spans.of(chosen.sizes, places.device),
            flat=FlatTokens(**_apply(lambda flat: flat[places], vars(self.flat))),
        )

    def steps(self, index: int) -> list[Step]:
        """Return one episode's steps, with their value and advantage filled in where the rollout has them."""
        flat, records = self.select([index]).flat, []
        for step in self.episodes[index].steps:
            tokens = flat.mask & (flat.turns == step.system_index)
            if flat.values is not None and tokens.any():
                step = replace(step, value=flat.values[tokens][0].item())
            if flat.advantages is not None and tokens.any():
                step = replace(step, advantage=flat.advantages[tokens].mean().item())
            records.append(step)
        return records


class StepReport(TypedDict):
    """What a module's `training_step`, `validation_step` and `test_step` return, the same on every rank."""

    rollout: Rollout
    metrics: dict[str, float]
    dropped: NotRequired[list[Episode]]  # those whose groups gave way to spare prompts, in training


Owner = TypeVar("Owner")
_FLAT_METHODS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {}


def padding_result(method: Callable[[Owner, Rollout], Tensor]) -> Callable[[Owner, Rollout], Tensor]:
    """Decorate a method that computes a flat tensor from a rollout, so that its callers get the padded table."""

    @wraps(method)
    def padded(self: Owner, rollout: Rollout) -> Tensor:
        return rollout.spans.pad(method(self, rollout))

    _FLAT_METHODS[padded] = method
    return padded


def flat_result(part: Any, method: str, rollout: Rollout) -> Tensor:
    """Call a part's method for a flat tensor. Only one that lacks `padding_result`, as a user's does, makes a table."""
    bound = getattr(part, method)
    if flat := _FLAT_METHODS.get(getattr(bound, "__func__", bound)):
        return flat(part, rollout)
    table, shape = bound(rollout), (len(rollout.episodes), rollout.spans.width)
    require(
        table.shape == shape or (table.dtype == torch.bool and table.shape == (shape[0], 1)),
        f"{type(part).__name__}.{method} gave a tensor of shape {tuple(table.shape)}. Give a number for each place in "
        f"rollout.mask, {shape}.",
    )
    return rollout.spans.flatten(table)
