"""Mean KL from a reference."""

from typing import Any, Literal

from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.kl import KLKind, canonical_kl, kl_penalty
from lit_rl.functional.masks import select
from lit_rl.metrics.base import RunningMean


class MaskedKL(RunningMean):
    """The mean estimate of KL(policy ‖ reference) inside the mask, in nats.

    Args:
        kind: The estimator, as in `lit_rl.functional.kl_penalty`.
        per: Divide the sum by the number of tokens, or of sequences that have any.
        kwargs: The options of `torchmetrics.Metric`.

    Example:
        >>> import torch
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
