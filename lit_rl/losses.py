"""The loss is a list of terms. Each gives a loss for every token, and the module's `aggregation` weighs them alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from lit_rl.backends.transfer import to_device
from lit_rl.errors import LitRLError
from lit_rl.functional import KLKind, kl_penalty, value_loss
from lit_rl.functional.importance import importance
from lit_rl.functional.losses import token_ratio
from lit_rl.objectives import Objective
from lit_rl.types import REFERENCE, Rollout

__all__ = ["Distillation", "LossTerm", "MicroBatch", "RouterBalance", "Supervised"]


@dataclass(frozen=True)
class MicroBatch:
    """Some whole episodes of an update. Its tensors are `[episodes, action tokens]`, and 0 outside `mask`.

    Attributes:
        rollout: All the step's episodes.
        rows: The places of these among them.
        mask: The tokens that count.
        scores: The policy's present `logprobs`, and its other scores that a term needs, with gradients.
    """

    rollout: Rollout
    rows: list[int]
    mask: Tensor
    scores: Mapping[str, Tensor]

    def take(self, table: Tensor | None) -> Tensor:
        """These episodes' rows of one of the rollout's tensors. Unlike indexing by `rows`, it never waits for a GPU."""
        if table is None:
            raise LitRLError("A loss term took a tensor that this run's rollouts lack. Name it in the term's `needs`.")
        return table[self._index].where(self.mask, 0)

    @property
    def logprobs(self) -> Tensor:
        return self.scores["logprobs"]

    @property
    def entropy(self) -> Tensor:
        return self._needed(self.scores, "entropy")

    @property
    def values(self) -> Tensor:
        return self._needed(self.scores, "values")

    @property
    def router_balance(self) -> Tensor:
        """At each token, the balance loss of its episode."""
        return self._needed(self.scores, "router_balance")

    @property
    def old_logprobs(self) -> Tensor:
        """The policy's at the step's start."""
        old = self.rollout.old_logprobs
        return self.logprobs.detach() if old is None else self.take(old)

    @property
    def advantages(self) -> Tensor:
        return self.take(self.rollout.advantages)

    def frozen(self, name: str) -> Tensor:
        """The log-probabilities under the "reference", or under one of a term's `models`."""
        return self.take(self._needed(self.rollout.frozen_logprobs, name))

    @cached_property
    def _index(self) -> Tensor:
        return to_device(self.rows, self.mask.device)

    @staticmethod
    def _needed(tensors: Mapping[str, Tensor], name: str) -> Tensor:
        if name not in tensors:
            raise LitRLError(f"A loss term reads {name!r}, which was not computed. Name it in the term's `needs`.")
        return tensors[name]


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
        """Each token's loss, and perhaps more numbers for each token, whose means are logged under the term's name."""

    def reaches(self, rollout: Rollout) -> Tensor:
        """The tokens at which it can have a gradient. Episodes that no term reaches are never run."""
        return rollout.mask


@dataclass
class Policy(LossTerm):
    """The objective, on the tokens of highest entropy, and corrected for whatever drew them."""

    SHARES = "capped_tokens", "masked_tokens", "masked_sequences"

    objective: Objective
    cap: float | None
    max_token_ratio: float | None = None
    max_sequence_ratio: float | None = None

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        rollout, old, present = batch.rollout, batch.old_logprobs, batch.logprobs.detach()
        losses = self.objective(batch.logprobs, old, batch.advantages, batch.mask)
        rules = self.cap, self.max_token_ratio, self.max_sequence_ratio
        weights, *acted = importance(old, batch.take(rollout.sampler_logprobs), batch.mask, *rules)
        shares = {name: tokens for name, tokens, rule in zip(self.SHARES, acted, rules, strict=True) if rule}
        losses = losses * weights
        if rollout.entropy_threshold is not None:
            losses = losses.where(batch.take(rollout.entropy) >= rollout.entropy_threshold, 0)
        clipped = self.objective.clipped(present, old, batch.advantages, batch.mask)
        return losses, {"clip_fraction": clipped, "policy_kl": kl_penalty(old, present, "low_var_kl"), **shares}

    def reaches(self, rollout: Rollout) -> Tensor:
        assert rollout.advantages is not None
        return rollout.advantages != 0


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


@dataclass
class Value(LossTerm):
    weight: float
    clip: float | None = None
    needs = ("values",)

    def __call__(self, batch: MicroBatch) -> Tensor:
        return value_loss(batch.values, batch.take(batch.rollout.values), batch.take(batch.rollout.returns), self.clip)
