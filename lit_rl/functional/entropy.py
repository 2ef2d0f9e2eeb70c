"""Entropy, and the choice of tokens by it."""

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.masks import at_least_fp32, masked_quantile


def entropy_from_logits(logits: Tensor) -> Tensor:
    """Return the entropy in nats of each distribution. Value and gradient stay finite where some logits are −inf.

    Args:
        logits: `[..., vocabulary]`, already divided by any temperature. The result is `[...]`.

    Examples:
        >>> entropy_from_logits(torch.tensor([2.0, 1.0, -torch.inf]))
        tensor(0.5822)
    """
    logprobs = torch.log_softmax(at_least_fp32(logits), dim=-1)
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(dim=-1)


def top_entropy_mask(entropy: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Say which tokens of the mask have an entropy at or above its (1 − fraction) quantile.

    Args:
        entropy: Any shape.
        mask: The same shape.
        fraction: The share of tokens to keep. Ties at the threshold are all kept.

    Examples:
        >>> top_entropy_mask(torch.tensor([1.0, 2.0, 99.0]), torch.tensor([1, 1, 0]), 0.5)
        tensor([False,  True, False])
    """
    require(0 <= fraction <= 1, f"fraction must be from 0 to 1 (every token), not {fraction}.")
    return mask.bool() & (at_least_fp32(entropy) >= masked_quantile(entropy, mask, 1 - fraction))
