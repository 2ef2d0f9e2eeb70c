"""The parts of the policy's and the critic's losses."""

from math import log

import torch
from torch import Tensor

from lit_rl.functional.kl import MAX_LOG_RATIO
from lit_rl.functional.masks import zero_padding


def token_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return each token's new probability over its old one, and 1 outside the mask."""
    log_ratio = zero_padding(logprobs, mask) - zero_padding(old_logprobs, mask)
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return the geometric mean of each episode's token ratios, as `[episodes, 1]`."""
    total = (zero_padding(logprobs, mask) - zero_padding(old_logprobs, mask)).sum(dim=-1, keepdim=True)
    return (total / mask.sum(dim=-1, keepdim=True).clamp(min=1)).clamp(max=MAX_LOG_RATIO).exp()


def importance(
    log_ratios: Tensor, mask: Tensor, cap: float | None, max_token_ratio: float | None, max_sequence_ratio: float | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Weigh tokens that another policy drew, and say on which of them each of the rules that are set has acted.

    A weight is the ratio up to `cap`, or 1 without a cap. An unknown ratio (NaN) counts as 1. The weight is 0 where a
    token's ratio, or the geometric mean of its sequence's, is further from 1 than that factor.
    """
    log_ratios = log_ratios.nan_to_num(0.0).where(mask, 0)
    weights, acted = torch.ones_like(log_ratios), {}
    if cap:
        acted["capped_tokens"] = log_ratios > log(cap)
        weights = log_ratios.exp().clamp(max=cap)
    if max_token_ratio:
        acted["masked_tokens"] = log_ratios.abs() > log(max_token_ratio)
        weights = weights.masked_fill(acted["masked_tokens"], 0)
    if max_sequence_ratio:
        too_far = log_ratios.sum(dim=1).abs() > log(max_sequence_ratio) * mask.sum(dim=1)
        acted["masked_sequences"] = too_far[:, None] & mask
        weights = weights.masked_fill(too_far[:, None], 0)
    return weights, acted


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None, mask: Tensor | None = None
) -> Tensor:
    """Return the critic's token losses: ½·max((V − R)², (clip(V, V_old ± clip) − R)²), or ½·(V − R)² with no clip.

    With a mask, the result and its gradient are 0 outside it, whatever the padding holds.
    """
    values, old_values, returns = (zero_padding(x, mask) for x in (values, old_values, returns))
    clipped = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
