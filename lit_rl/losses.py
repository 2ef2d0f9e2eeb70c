"""The loss is a list of terms. Each gives a loss for every token, and the module's `aggregation` weighs them alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.backends.tensors import to_device
from lit_rl.errors import LitRLError, require
from lit_rl.functional.kl import KLKind, kl_penalty
from lit_rl.functional.losses import importance, token_ratio, value_loss
from lit_rl.functional.spans import Spans
from lit_rl.objectives import Objective
from lit_rl.types import REFERENCE
from lit_rl.types.rollout import Rollout, padding_result

__all__ = ["DPO", "Distillation", "LossTerm", "MicroBatch", "PairLoss", "RouterBalance", "Supervised"]


@dataclass(frozen=True)
class MicroBatch:
    """Some whole episodes of an update. Its tensors are `[episodes, action tokens]`, and 0 outside `mask`.

    Attributes:
        rollout: All the step's episodes.
        rows: The places of these among them.
        spans: Where their tokens lie in `rollout.flat`.
        scores: The policy's present `logprobs`, and its other scores that a term needs, with gradients.
    """

    rollout: Rollout
    rows: list[int]
    spans: Spans
    scores: Mapping[str, Tensor]

    @cached_property
    def mask(self) -> Tensor:
        """The tokens that count."""
        inside = torch.arange(self.spans.width, device=self._places.device) < self.spans.lengths[:, None]
        return inside & self.rollout.flat.mask[self._places]

    def take(self, table: Tensor | None) -> Tensor:
        """Return these episodes' rows of a rollout's table. Unlike indexing by `rows`, it never waits for a GPU."""
        return _needed(table)[to_device(self.rows, self.mask.device), : self.spans.width].where(self.mask, 0)

    def take_flat(self, flat: Tensor | None) -> Tensor:
        """Return what `take` does, but from a tensor of `rollout.flat`, so that the rollout makes no table."""
        return _needed(flat)[self._places].where(self.mask, 0)

    @property
    def logprobs(self) -> Tensor:
        return self.scores["logprobs"]

    @property
    def entropy(self) -> Tensor:
        return _needed(self.scores.get("entropy"), "'entropy'")

    @property
    def values(self) -> Tensor:
        return _needed(self.scores.get("values"), "'values'")

    @property
    def router_balance(self) -> Tensor:
        """At each token, the balance loss of its episode."""
        return _needed(self.scores.get("router_balance"), "'router_balance'")

    @property
    def old_logprobs(self) -> Tensor:
        """The policy's log-probabilities at the step's start."""
        old = self.rollout.flat.old_logprobs
        return self.logprobs.detach() if old is None else self.take_flat(old)

    @property
    def advantages(self) -> Tensor:
        return self.take_flat(self.rollout.flat.advantages)

    def frozen(self, name: str) -> Tensor:
        """Return the log-probabilities under the "reference", or under one of a term's `models`."""
        return self.take_flat(_needed(self.rollout.flat.frozen_logprobs.get(name), repr(name)))

    @cached_property
    def _places(self) -> Tensor:
        """The place of each cell in `rollout.flat`. Those of the padding are any that exist."""
        starts = self.spans.starts[:, None]
        return (starts + torch.arange(self.spans.width, device=starts.device)).clamp(max=self.rollout.spans.total - 1)


def _needed(tensor: Tensor | None, name: str = "a tensor of the rollout") -> Tensor:
    if tensor is None:
        raise LitRLError(f"A loss term reads {name}, which was not computed. Name it in the term's `needs`.")
    return tensor


class LossTerm(ABC):
    """One of a module's `losses`. Passes that no term needs are skipped.

    Attributes:
        weight: Multiplies the term. It is read at each step, and at 0 the term is left out.
        needs: Any of "entropy", "values" (PPO's), "router_balance" and "reference", beside the log-probabilities.
        models: Frozen models that score the policy's tokens, by name. Each is a hub id, a folder or a model object.
        teaches: Whether it can train a policy by itself. A run then needs no reward, and validation logs the term.
    """

    weight: float = 1.0
    needs: Collection[str] = ()
    models: Mapping[str, Any] = MappingProxyType({})
    teaches: bool = False

    @property
    def name(self) -> str:
        """The term is logged, before its weight, as `train/losses/<name>`."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abstractmethod
    def __call__(self, batch: MicroBatch) -> Tensor | tuple[Tensor, Mapping[str, Tensor]]:
        """Return each token's loss, and perhaps more numbers for each token, whose means are logged."""

    @padding_result
    def reaches(self, rollout: Rollout) -> Tensor:
        """Return the tokens at which the term can have a gradient. Episodes that no term reaches are never run."""
        return rollout.flat.mask


@dataclass
class Policy(LossTerm):
    """The objective, on the tokens of highest entropy, and corrected for whatever drew them."""

    objective: Objective
    cap: float | None
    max_token_ratio: float | None = None
    max_sequence_ratio: float | None = None

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        rollout, old, advantages, mask = batch.rollout, batch.old_logprobs, batch.advantages, batch.mask
        sampled = batch.take_flat(rollout.flat.sampler_logprobs)
        weights, shares = importance(old - sampled, mask, self.cap, self.max_token_ratio, self.max_sequence_ratio)
        anchor = sampled.where(~sampled.isnan(), old) if self.objective.against_sampler else old
        losses = self.objective(batch.logprobs, anchor, advantages, mask) * weights
        if rollout.entropy_threshold is not None:
            losses = losses.where(batch.take_flat(rollout.flat.entropy) >= rollout.entropy_threshold, 0)
        present = batch.logprobs.detach()
        clipped = self.objective.clipped(present, anchor, advantages, mask)
        return losses, {"clip_fraction": clipped, "policy_kl": kl_penalty(old, present, "low_var_kl"), **shares}

    @padding_result
    def reaches(self, rollout: Rollout) -> Tensor:
        return _needed(rollout.flat.advantages) != 0


@dataclass
class KL(LossTerm):
    weight: float
    estimator: KLKind = "low_var_kl"
    needs = (REFERENCE,)

    def __call__(self, batch: MicroBatch) -> Tensor:
        return kl_penalty(batch.logprobs, batch.frozen(REFERENCE), self.estimator)


@dataclass
class Entropy(LossTerm):
    weight: float
    needs = ("entropy",)

    def __call__(self, batch: MicroBatch) -> Tensor:
        return -batch.entropy


@dataclass
class RouterBalance(LossTerm):
    """Has a mixture of experts spread each episode's tokens, its prompt's too, evenly over the experts.

    For one episode it is transformers' `aux_loss`, which an even spread makes equal to the number of experts a token.
    It is taken for each episode, where transformers pools a batch, so that micro-batches change nothing. For
    DeepSeek-V3 it uses the router's sigmoids, scaled to sum to 1. Under LoRA it acts through the layers below the
    frozen routers.

    Args:
        weight: What transformers calls `router_aux_loss_coef`.
    """

    weight: float = 0.001
    needs = ("router_balance",)

    def __call__(self, batch: MicroBatch) -> Tensor:
        return batch.router_balance


@dataclass
class Distillation(LossTerm):
    """On-policy distillation: KL(policy ‖ teacher) at each of the policy's own tokens, alone or beside rewards.

    With d the policy's log-probability less the teacher's, and r the token's new probability over its old one, the loss
    is r·d, with no gradient through d. `train/losses/distillation` is that estimate, in nats a token. Only sampled
    episodes estimate the KL, so a greedy validation plays each prompt a second time, with `sampling`.

    The teacher reads the policy's very tokens, so a tokenizer that gives any id another token is refused. If the two
    models end their text with different tokens, stopping counts as one action, at the cost of one more pass of the
    policy. With `max_staleness`, this term is not corrected for older weights.

    Args:
        teacher: A model with the policy's tokenizer: a hub id, a folder or a model object.
        weight: Multiplies the term.
    """

    teacher: str | Path | nn.Module
    weight: float = 1.0
    teaches = True

    def __post_init__(self) -> None:
        self.models = {"teacher": self.teacher}

    def __call__(self, batch: MicroBatch) -> Tensor:
        gap = batch.logprobs - batch.frozen("teacher")
        # The gap's own gradient is 0 in expectation. The KL's comes from how likely the token is to be drawn.
        return token_ratio(batch.logprobs, batch.old_logprobs, batch.mask) * gap.detach()


@dataclass
class Supervised(LossTerm):
    """Cross-entropy on the assistant's turns. The training rows are then demonstrations, and nothing is sampled.

    Args:
        weight: Multiplies the term.
    """

    weight: float = 1.0
    teaches = True

    def __call__(self, batch: MicroBatch) -> Tensor:
        return -batch.logprobs


class PairLoss(LossTerm):
    """A loss on preference pairs. The training rows are then `chosen` and `rejected` replies, and nothing is sampled.

    A micro-batch holds whole pairs, each with its chosen episode first. The term gives a loss for each pair, and every
    pair weighs the same, whatever the `aggregation`. Training and validation log the `chosen_reward`, the
    `rejected_reward`, the `margin` between them, and the `accuracy`, in which a tie counts as half.
    """

    teaches = True

    @abstractmethod
    def rewards(self, batch: MicroBatch) -> Tensor:
        """Return the model's present reward for each episode."""

    def loss(self, chosen: Tensor, rejected: Tensor, batch: MicroBatch) -> Tensor:
        """Return each pair's loss, given the rewards of its two sides."""
        return -nn.functional.logsigmoid(chosen - rejected)

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = self.rewards(batch).view(-1, 2).unbind(dim=1)
        margin = chosen - rejected
        accuracy = (1 + margin.detach().round(decimals=5).sign()) / 2  # A smaller margin is only rounding.
        numbers = {"accuracy": accuracy, "margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
        return self.loss(chosen, rejected, batch), numbers


@dataclass
class DPO(PairLoss):
    """Direct preference optimisation: a reply's reward is `beta` times its log-probability less the reference's.

    Only the assistant's tokens count, and a row's `margin` plays no part. If the module has rewards, validation plays
    the held-out prompts. Otherwise it scores the held-out pairs, and the best checkpoint is that of `val/accuracy`.

    Args:
        beta: A higher one keeps the policy nearer the reference.
        weight: Multiplies the term.
    """

    beta: float = 0.1
    weight: float = 1.0
    needs = (REFERENCE,)

    def __post_init__(self) -> None:
        require(self.beta > 0, f"beta must be above 0, not {self.beta}.")

    def rewards(self, batch: MicroBatch) -> Tensor:
        return self.beta * (batch.logprobs - batch.frozen(REFERENCE)).sum(dim=1)


@dataclass
class BradleyTerry(PairLoss):
    """A reward model's loss, in which the chosen side must win by the row's `margin`."""

    centering: float = 0.0

    def __post_init__(self) -> None:
        require(self.centering >= 0, f"centering must be 0 or more, not {self.centering}.")

    def rewards(self, batch: MicroBatch) -> Tensor:
        return batch.values.gather(1, batch.spans.lengths[:, None] - 1)[:, 0]

    def loss(self, chosen: Tensor, rejected: Tensor, batch: MicroBatch) -> Tensor:
        margins = torch.tensor([batch.rollout.episodes[row].extras["margin"] for row in batch.rows[::2]], device="cpu")
        rival = rejected + margins.to(rejected.device, non_blocking=True)
        return super().loss(chosen, rival, batch) + self.centering * (chosen + rejected).square()


@dataclass
class Value(LossTerm):
    weight: float
    clip: float | None = None
    needs = ("values",)

    def __call__(self, batch: MicroBatch) -> Tensor:
        flat = batch.rollout.flat
        return value_loss(batch.values, batch.take_flat(flat.values), batch.take_flat(flat.returns), self.clip)
