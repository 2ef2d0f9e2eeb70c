"""Turning logits and uniform numbers into tokens."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from lit_rl.models.arena import empty
from lit_rl.models.kernels import has_kernels, kernel, without_gaps
from lit_rl.types import Sampling

Key = tuple[int, ...]


class Stream(IntEnum):
    """What random numbers are for. With the seed, it opens each key."""

    TRAINING = 0
    EVALUATION = 1
    MINIBATCHES = 2


def generator(key: Key) -> np.random.Generator:
    """Random numbers that depend on the key alone: not on the device, the split, or anything drawn before."""
    return np.random.default_rng([len(key), *key])  # the length, since numpy ignores trailing zeros


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row by inverse CDF, with its log-probability and the entropy, both before top-p and top-k."""
    greedy = sampling.temperature == 0
    if not (greedy or _truncates(sampling)) and has_kernels(logits):
        assert (logits.dtype, uniforms.dtype, len(uniforms)) == (torch.float32, torch.float32, len(logits))
        drawn = logits.new_empty(len(logits), dtype=torch.int64), *logits.new_empty(2, len(logits))
        kernel("softmax", "draw")(*drawn, without_gaps(logits), uniforms[:, None], float(sampling.temperature))
        return drawn[0], drawn[1], drawn[2]
    log_p, p, spare = empty((3, *logits.shape), logits)
    if not greedy and sampling.temperature != 1:
        logits = torch.div(logits, sampling.temperature, out=spare)
    torch.exp(torch.log_softmax(logits, dim=-1, out=log_p), out=p)
    entropy = -torch.mul(p, log_p, out=spare).nansum(dim=-1)  # 0 · −inf counts as 0
    if greedy:
        tokens = log_p.argmax(dim=-1, keepdim=True)
    else:
        cdf = _truncate(p, sampling).cumsum_(dim=-1)
        total = cdf[:, -1:]
        # The CDF can end short of 1, and a target that rounds up to its end would pick a token beyond the last.
        targets = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cdf, targets, right=True).clamp_(max=cdf.shape[1] - 1)
    return tokens[:, 0], log_p.gather(1, tokens)[:, 0], entropy


def _truncates(sampling: Sampling) -> bool:
    return bool(sampling.top_k) or sampling.top_p < 1


def _truncate(p: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k and then top-p leave out."""
    if not _truncates(sampling):
        return p
    best, tokens = p.topk(min(sampling.top_k or p.shape[1], p.shape[1]), dim=-1)
    if sampling.top_p < 1:
        mass = best.cumsum(dim=-1)
        best = best.where(mass - best < sampling.top_p * mass[:, -1:], 0)
    return torch.zeros_like(p).scatter_(1, tokens, best)
