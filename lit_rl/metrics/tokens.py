"""Statistics of the tokens inside a mask."""

from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.entropy import entropy_from_logits
from lit_rl.functional.kl import KLKind, canonical_kl, kl_penalty
from lit_rl.functional.masks import quantile, select
from lit_rl.metrics.base import Float32Metric


class RunningMean(Float32Metric):
    """A total over a count, or 0 while the count is.

    Args:
        quantity: Names the total's state. A `MetricCollection` merges for good any metrics whose states have the same
            names and values after the first update, and every KL estimator starts a run at 0.
    """

    count: Tensor

    def __init__(self, quantity: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._total_name = f"total_{quantity}"
        self.add_state(self._total_name, torch.zeros((), dtype=self.dtype, device=self.device), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.long, device=self.device), dist_reduce_fx="sum")

    def _add(self, values: Tensor, count: Tensor | int) -> None:
        getattr(self, self._total_name).add_(values.detach().sum())
        self.count += count

    def compute(self) -> Tensor:
        return getattr(self, self._total_name) / self.count.clamp(min=1)


class MaskedEntropy(RunningMean):
    """The mean entropy of the tokens inside the mask, in nats.

    Args:
        kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> MaskedEntropy()(torch.tensor([[[2.0, 1.0, 0.1], [0.0, 0.0, 0.0]]]), torch.tensor([[1, 0]]))
        tensor(0.8467)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("entropy", **kwargs)

    def update(self, logits_or_entropy: Tensor, mask: Tensor) -> None:
        """Take entropies in the mask's shape, or logits with one more dimension for the vocabulary."""
        if logits_or_entropy.shape[:-1] == mask.shape:
            entropy = entropy_from_logits(logits_or_entropy.detach()[mask.bool()])
        else:
            entropy = select(logits_or_entropy, mask)
        self._add(entropy, len(entropy))


class MaskedKL(RunningMean):
    """The mean estimate of KL(policy ‖ reference) inside the mask, in nats.

    Args:
        kind: The estimator, as in `lit_rl.functional.kl_penalty`.
        per: Divide the sum by the number of tokens, or of sequences that have any.
        kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> MaskedKL("mse", per="sequence")(torch.tensor([[0.5, 1.0]]), torch.tensor([[1.0, 0.5]]), torch.ones(1, 2))
        tensor(0.2500)
    """

    higher_is_better = False

    def __init__(self, kind: KLKind = "kl", per: Literal["token", "sequence"] = "token", **kwargs: Any) -> None:
        require(per in ("token", "sequence"), f"per must be 'token' or 'sequence', not {per!r}.")
        super().__init__(f"{canonical_kl(kind)}_per_{per}", **kwargs)
        self.kind = kind
        self.per = per

    def update(self, logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor, sequences: Tensor | None = None) -> None:
        """Take three tensors of `[sequences, tokens]`, or flat ones and how many `sequences` have a token inside."""
        estimates = kl_penalty(select(logprobs, mask), select(ref_logprobs, mask), self.kind)
        sequences = mask.bool().any(dim=-1).sum() if sequences is None else sequences
        self._add(estimates, len(estimates) if self.per == "token" else sequences)


class QuantileThreshold(Float32Metric):
    """The exact, linearly interpolated quantile of the values inside the mask, or NaN if there are none.

    It keeps every value, in fp32, until `reset`.

    Args:
        q: From 0 (the least value) to 1 (the greatest). `top_entropy_mask` keeps what is at or above q = 1 − fraction.
        kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> QuantileThreshold(0.5)(torch.tensor([1.0, 2.0, 99.0]), torch.tensor([1, 1, 0]))
        tensor(1.5000)
    """

    seen: list[Tensor]

    def __init__(self, q: float, **kwargs: Any) -> None:
        require(0 <= q <= 1, f"q must be from 0 to 1, not {q}.")
        super().__init__(**kwargs)
        self.q = q
        self.add_state("seen", [], dist_reduce_fx="cat")

    def update(self, values: Tensor, mask: Tensor) -> None:
        """Take two tensors of the same shape."""
        self.seen.append(select(values.detach(), mask).to(self.dtype))

    def compute(self) -> Tensor:
        return quantile(self._seen("seen"), self.q)
