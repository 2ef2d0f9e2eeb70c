"""Correcting for tokens that another policy drew."""

from math import inf, log
from typing import NamedTuple

import torch
from torch import Tensor


class Importance(NamedTuple):
    """Each token's weight, and the tokens on which each of the three rules has acted."""

    weights: Tensor
    capped: Tensor
    masked_tokens: Tensor
    masked_sequences: Tensor


def importance(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    mask: Tensor,
    cap: float | None,
    max_token_ratio: float | None,
    max_sequence_ratio: float | None,
) -> Importance:
    """The ratio of the two probabilities up to `cap`, or 1 without a cap. An unknown ratio (NaN) counts as 1.

    The weight is 0 where a token's ratio, or the geometric mean of its sequence's, is further from 1 than that factor.
    """
    log_ratios = (logprobs - sampler_logprobs).nan_to_num(0.0).where(mask, 0)
    tokens = log_ratios.abs() > log(max_token_ratio or inf)
    sequences = log_ratios.sum(dim=1, keepdim=True).abs() > log(max_sequence_ratio or inf) * mask.sum(
        dim=1, keepdim=True
    )
    weights = torch.ones_like(log_ratios) if cap is None else log_ratios.exp().clamp(max=cap)
    return Importance(weights.where(~tokens & ~sequences, 0), log_ratios > log(cap or inf), tokens, sequences & mask)
