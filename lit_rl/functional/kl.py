"""Estimators of KL(policy ‖ reference) from the sampled tokens alone."""

from typing import Literal, get_args

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.masks import zero_padding

KLKind = Literal["kl", "abs", "mse", "low_var_kl", "k1", "k2", "k3"]
MAX_LOG_RATIO = 20.0  # keeps exponentials finite

_ALIASES: dict[KLKind, KLKind] = {"k1": "kl", "k2": "mse", "k3": "low_var_kl"}


def canonical_kl(kind: KLKind) -> KLKind:
    """Return the estimator's own name: `kl`, `abs`, `mse` or `low_var_kl`."""
    require(kind in get_args(KLKind), f"Unknown KL estimator {kind!r}. Choose from {', '.join(get_args(KLKind))}.")
    return _ALIASES.get(kind, kind)


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor, kind: KLKind = "kl", mask: Tensor | None = None) -> Tensor:
    """Estimate the KL at each token.

    Args:
        logprobs: The policy's log-probability of each sampled token.
        ref_logprobs: The reference's, in the same shape.
        kind: With d = logprobs − ref_logprobs: `kl` or `k1` is d, `abs` is |d|, `mse` or `k2` is d²/2, and
            `low_var_kl` or `k3` is exp(−d) + d − 1, for d clamped to ±20.
        mask: If given, the result and its gradient are 0 outside it, whatever the padding holds.

    Examples:
        >>> kl_penalty(torch.tensor([0.5, 1.0]), torch.tensor([1.0, 0.5]), "k3")
        tensor([0.1487, 0.1065])
    """
    log_ratio = zero_padding(logprobs, mask) - zero_padding(ref_logprobs, mask)
    match canonical_kl(kind):
        case "kl":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "mse":
            return log_ratio.square() / 2
        case _:
            log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return torch.expm1(-log_ratio) + log_ratio
