"""The head's work on a chunk of fp32 logits, `[tokens, words]`. Each function may overwrite them."""

import torch
from torch import Tensor

from lit_rl.models.kernels import has_kernels, kernel


def summarise_(logits: Tensor, masses: Tensor, entropies: Tensor, with_entropy: bool) -> None:
    """Fill in each token's log-sum-exp, and on request its entropy within the chunk. Both are `[tokens, 1]`."""
    if has_kernels(logits):
        kernel("softmax", "summarise")(masses, entropies, logits)
        return
    peak = logits.amax(dim=1, keepdim=True)
    logits -= peak
    odds = logits.exp() if with_entropy else logits.exp_()
    total = odds.sum(dim=1, keepdim=True)
    masses.copy_(peak + total.log())
    if with_entropy:
        entropies.copy_(total.log() - odds.mul_(logits).sum(dim=1, keepdim=True) / total)


def pull_(logits: Tensor, normaliser: Tensor, intercept: Tensor, slope: Tensor | None) -> Tensor:
    """`−p · (intercept + slope · log p)`, where `log p = logits − normaliser`. The last three are `[tokens, 1]`."""
    if has_kernels(logits):
        kernel("softmax", "pull")(
            logits, normaliser, intercept, torch.zeros_like(intercept) if slope is None else slope
        )
        return logits
    log_p = logits.sub_(normaliser)
    pull = -intercept if slope is None else torch.addcmul(-intercept, log_p, -slope)
    return log_p.exp_().mul_(pull)
