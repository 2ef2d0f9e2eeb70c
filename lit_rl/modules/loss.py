"""The loss of one update, a micro-batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.losses import LossTerm, MicroBatch, Policy
from lit_rl.models.scorer import Scores
from lit_rl.modules.settings import Settings
from lit_rl.modules.split import Part
from lit_rl.types import Rollout

SHORT_NAMES = {
    **{f"losses/policy/{name}": name for name in ("clip_fraction", "policy_kl", *Policy.SHARES)},
    "losses/value": "value_loss",
}


@dataclass(frozen=True)
class UpdateLoss:
    """The loss on one minibatch, an `[episodes]` mask. Its weights come from all of it, whatever the split."""

    rollout: Rollout
    minibatch: Tensor
    terms: Sequence[LossTerm]
    settings: Settings

    @cached_property
    def mask(self) -> Tensor:
        """The tokens that count, in the loss and in its denominator."""
        counts = self.minibatch
        if self.settings.mask_truncated:
            counts = counts & counts.new_tensor([not episode.truncated for episode in self.rollout.episodes])
        return self.rollout.mask & counts[:, None]

    @cached_property
    def useful(self) -> Tensor:
        """`[episodes]`, which can have a gradient. The others are never run, but stay in the denominator."""
        return torch.stack([(self.mask & term.reaches(self.rollout)).any(dim=1) for term in self.terms]).any(dim=0)

    @property
    def names(self) -> list[str]:
        """What is logged even if no episode is run."""
        names = ["loss", "clip_fraction", "policy_kl", *(f"losses/{term.name}" for term in self.terms)]
        return [SHORT_NAMES.get(name, name) for name in names]

    def __call__(self, part: Part, scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The micro-batch's share of the loss, and of each number to log. The shares add up, over ranks too."""
        given = {name: flat for name, flat in scores._asdict().items() if flat is not None}
        loss = torch.cat([flat[:0] for flat in given.values()]).sum()  # 0, and reaches every weight, as DDP needs
        numbers: dict[str, Tensor] = {}
        if not part.rows:
            return loss, numbers
        mask, weights = self.mask[part.index], self._weights[part.index]
        laid_out = {name: part.spread(flat).where(mask, 0) for name, flat in given.items()}
        batch = MicroBatch(self.rollout, part.rows, mask, laid_out)
        for term in self.terms:
            (losses, others), name = token_losses(term, batch), f"losses/{term.name}"
            share = (weights * losses.where(mask, 0)).sum()
            loss, numbers[name] = loss + term.weight * share, share
            numbers |= {f"{name}/{key}": x.float().where(mask, 0).sum() / self._tokens for key, x in others.items()}
        return loss, {SHORT_NAMES.get(name, name): x.detach() for name, x in (numbers | {"loss": loss}).items()}

    @cached_property
    def _weights(self) -> Tensor:
        return self.settings.aggregation.weights(self.mask)

    @cached_property
    def _tokens(self) -> Tensor:
        return (self.mask & self.useful[:, None]).sum()


def token_losses(term: LossTerm, batch: MicroBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
    """The term's losses, and its other numbers."""
    result = term(batch)
    losses, others = result if isinstance(result, tuple) else (result, {})
    require(
        all(getattr(each, "shape", None) == batch.mask.shape for each in (losses, *others.values())),
        f"The loss term {term.name!r} must give tensors shaped like batch.mask, with a number for each token.",
    )
    return losses, others
