"""Aggregations turn token losses into one loss.

Each gives a weight to every token of a whole update. The loss is then a weighted sum, which is the same however the
update is split over micro-batches and devices.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.spans import Spans

__all__ = ["Aggregation", "FixedLength", "SequenceMean", "TokenMean"]


class Aggregation(ABC):
    """A module's `aggregation`."""

    @abstractmethod
    def weights(self, mask: Tensor) -> Tensor:
        """Weigh each token of the mask, which is `[episodes, action tokens]` for one whole update, and others by 0."""

    def flat_weights(self, mask: Tensor, spans: Spans) -> Tensor:
        """Return the `weights` of a flat mask."""
        return spans.flatten(self.weights(spans.pad(mask)))


class _ByLengths(Aggregation):
    """An aggregation that needs only the episodes' lengths, and so no padded table."""

    @abstractmethod
    def _divisors(self, lengths: Tensor) -> Tensor:
        """Return what to divide the token losses by: one number, or one for each episode."""

    def weights(self, mask: Tensor) -> Tensor:
        return mask.float() / self._divisors(mask.count_nonzero(dim=-1).unsqueeze(-1)).clamp(min=1)

    def flat_weights(self, mask: Tensor, spans: Spans) -> Tensor:
        if type(self).weights is not _ByLengths.weights:  # a subclass has its own
            return super().flat_weights(mask, spans)
        lengths = spans.count(mask)
        return mask.float() / spans.spread(self._divisors(lengths).clamp(min=1).expand_as(lengths))


@dataclass
class TokenMean(_ByLengths):
    """The mean over all tokens (DAPO). Every token weighs the same."""

    def _divisors(self, lengths: Tensor) -> Tensor:
        return lengths.sum()


@dataclass
class SequenceMean(_ByLengths):
    """The mean of the episodes' means (the original GRPO). Every episode weighs the same."""

    def _divisors(self, lengths: Tensor) -> Tensor:
        return lengths * lengths.count_nonzero()


@dataclass
class FixedLength(_ByLengths):
    """The sum over episodes × a fixed length (Dr. GRPO). No weight depends on how much the policy wrote.

    Args:
        length: Usually the most action tokens that an episode can have.
    """

    length: int

    def __post_init__(self) -> None:
        require(self.length >= 1, f"length must be at least 1, not {self.length}.")

    def _divisors(self, lengths: Tensor) -> Tensor:
        return self.length * lengths.count_nonzero()
