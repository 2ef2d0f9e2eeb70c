"""Turning logits and uniform numbers into tokens."""

import torch
from torch import Tensor

from lit_rl.backends.protocol import Draws, LogitShape
from lit_rl.types import Sampling


def draw(logits: Tensor, shape: LogitShape, uniforms: Tensor, sampling: Sampling) -> Draws:
    log_p = shape.apply(logits.float(), sampling.temperature or 1.0).log_softmax(dim=-1)
    p = log_p.exp()
    entropy = -(p * log_p).nansum(dim=-1)  # 0 · −inf counts as 0
    if sampling.temperature == 0:
        tokens = log_p.argmax(dim=-1, keepdim=True)
    else:
        cdf = (_truncate(p, sampling) if truncates(sampling) else p).cumsum(dim=-1)
        total = cdf[:, -1:]
        # The CDF can end short of 1, and a target that rounds up to its end would pick a token beyond the last.
        targets = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cdf, targets, right=True).clamp(max=cdf.shape[1] - 1)
    return tokens[:, 0], log_p.gather(1, tokens)[:, 0], entropy


def truncates(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or sampling.top_p < 1


def _truncate(p: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k and then top-p leave out."""
    best, tokens = p.topk(min(sampling.top_k or p.shape[1], p.shape[1]), dim=-1)
    if sampling.top_p < 1:
        mass = best.cumsum(dim=-1)
        best = best.where(mass - best < sampling.top_p * mass[:, -1:], 0)
    return torch.zeros_like(p).scatter_(1, tokens, best)
