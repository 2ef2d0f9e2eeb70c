"""The loss of one update, a micro-batch at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.losses import LossTerm, MicroBatch, PairLoss, Policy
from lit_rl.models.scorer import Scores
from lit_rl.modules.settings import Settings
from lit_rl.modules.split import PackedRows
from lit_rl.types.rollout import Rollout, flat_result


def _short(name: str) -> str:
    """Return the name under which a term's number is logged."""
    return "value_loss" if name == "losses/value" else name.removeprefix("losses/policy/")


@dataclass(frozen=True)
class UpdateLoss:
    """The loss on one minibatch, an `[episodes]` mask. Its weights come from all of it, whatever the split."""

    rollout: Rollout
    minibatch: Tensor
    terms: Sequence[LossTerm]
    settings: Settings

    @cached_property
    def mask(self) -> Tensor:
        """The flat tokens that count, in the loss and in its denominator."""
        counts = self.minibatch
        if self.settings.mask_truncated:
            counts = counts & counts.new_tensor([not episode.truncated for episode in self.rollout.episodes])
        return self.rollout.flat.mask & self.rollout.spans.spread(counts)

    @cached_property
    def useful(self) -> Tensor:
        """`[episodes]`, which can have a gradient. The others are never run, but stay in the denominator."""
        reached = torch.stack([flat_result(term, "reaches", self.rollout) for term in self.terms]).any(dim=0)
        return self.rollout.spans.count(self.mask & reached) > 0

    @cached_property
    def seen(self) -> Tensor:
        """The flat tokens that count and are run."""
        return self.mask & self.rollout.spans.spread(self.useful)

    @property
    def names(self) -> list[str]:
        """What is logged even if no episode is run."""
        of_policy = ["clip_fraction", "policy_kl"] * any(isinstance(term, Policy) for term in self.terms)
        return ["loss", *of_policy, *(_short(f"losses/{term.name}") for term in self.terms)]

    def __call__(self, part: PackedRows, scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the micro-batch's share of the loss, and of each number to log. The shares add up, over ranks too."""
        loss = torch.cat([flat[:0] for flat in scores if flat is not None]).sum()  # 0, but DDP needs every weight in it
        numbers: defaultdict[str, Any] = defaultdict(float)
        for batch in laid_out(self.rollout, part, scores, self.terms):
            weights = batch.take_flat(self.weights)
            for term in self.terms:
                shares = self._shares(term, batch, weights)
                loss = loss + term.weight * shares[f"losses/{term.name}"]
                for name, share in shares.items():
                    numbers[name] += share
        return loss, {_short(name): x.detach() for name, x in (numbers | {"loss": loss}).items()}

    def _shares(self, term: LossTerm, batch: MicroBatch, weights: Tensor) -> dict[str, Tensor]:
        if isinstance(term, PairLoss):
            return {name: values.sum() / self._pairs for name, values in pair_numbers(term, batch).items()}
        losses, others = token_losses(term, batch)
        name = f"losses/{term.name}"
        means = {f"{name}/{key}": x.float().where(batch.mask, 0).sum() / self._tokens for key, x in others.items()}
        return {name: (weights * losses.where(batch.mask, 0)).sum(), **means}

    @cached_property
    def _pairs(self) -> Tensor:
        return self.minibatch.sum() / 2

    @cached_property
    def weights(self) -> Tensor:
        return self.settings.aggregation.flat_weights(self.mask, self.rollout.spans)

    @cached_property
    def _tokens(self) -> Tensor:
        return self.seen.sum()


def laid_out(rollout: Rollout, part: PackedRows, scores: Scores, terms: Sequence[LossTerm]) -> Iterator[MicroBatch]:
    """Pad a micro-batch's scores into the tables that the terms read."""
    tables, start = part.tables, 0
    # A user's term may combine them with the rollout's own tables, so it gets their width.
    if tables and any(type(term).__module__ != LossTerm.__module__ for term in terms):
        tables = [(part.rows, replace(part.spans, width=rollout.spans.width))]
    elif tables and any(isinstance(term, PairLoss) for term in terms):  # A cut could fall inside a pair.
        tables = [(part.rows, part.spans)]
    for rows, spans in tables:
        own = {name: flat[start : start + spans.total] for name, flat in scores._asdict().items() if flat is not None}
        yield MicroBatch(rollout, rows, spans, {name: spans.pad(flat) for name, flat in own.items()})
        start += spans.total


def token_losses(term: LossTerm, batch: MicroBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
    """Return the term's losses, and its other numbers."""
    result = term(batch)
    losses, others = result if isinstance(result, tuple) else (result, {})
    require(
        all(getattr(each, "shape", None) == batch.mask.shape for each in (losses, *others.values())),
        f"The loss term {term.name!r} must give tensors shaped like batch.mask, with a number for each token.",
    )
    return losses, others


def pair_numbers(term: PairLoss, batch: MicroBatch) -> dict[str, Tensor]:
    """Return each pair's loss and other numbers, under their logged names."""
    losses, others = term(batch)
    require(losses.shape == (len(batch.rows) // 2,), f"The loss term {term.name!r} must give one loss for each pair.")
    return {f"losses/{term.name}": losses, **others}
