"""Turning logits and uniform numbers into tokens."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_rl.backends.protocol import Drawing, Draws, LogitShape

SPAN = 512  # a span is drawn, then a token in it: torch 2.11 can't compile a cumulative sum of a whole vocabulary


def draw(logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
    log_p = shape.apply(logits.float(), drawing.temperature or 1.0).log_softmax(dim=-1)
    p = log_p.exp()
    entropy = -(p * log_p).nansum(dim=-1)  # 0 · −inf counts as 0
    if drawing.temperature == 0:
        tokens = log_p[:, : drawing.words].argmax(dim=-1, keepdim=True)
    else:
        p = p[:, : drawing.words]
        kept = _truncate(p, drawing) if drawing.truncates else p
        spans = pad(kept, (0, -p.shape[1] % SPAN)).unflatten(1, (-1, SPAN))
        span, rest = _invert(spans.sum(dim=-1), uniforms[:, None])
        place, _ = _invert(spans.gather(1, span[..., None].expand(-1, 1, SPAN))[:, 0], rest)
        tokens = (span * SPAN + place).clamp(max=p.shape[1] - 1)
    return tokens[:, 0], log_p.gather(1, tokens)[:, 0], entropy


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which each row's CDF passes its uniform number, and how far into the entry that is."""
    cdf = masses.cumsum(dim=-1)
    total = cdf[:, -1:]
    # The CDF can end short of 1, and a target that rounds up to its end would pick an entry beyond the last.
    targets = torch.minimum(uniforms * total, total.nextafter(torch.zeros_like(total)))
    places = torch.searchsorted(cdf, targets, right=True).clamp(max=cdf.shape[1] - 1)
    return places, (1 + (targets - cdf.gather(1, places)) / masses.gather(1, places)).clamp(min=0)


def _truncate(p: Tensor, drawing: Drawing) -> Tensor:
    """Zero what top-k and then top-p leave out."""
    if not 0 < drawing.top_k < p.shape[1]:
        return _nucleus(p, drawing.top_p) if drawing.top_p < 1 else p
    best, tokens = p.topk(drawing.top_k, dim=-1)
    if drawing.top_p < 1:
        mass = best.cumsum(dim=-1)
        best = best.where(mass - best < drawing.top_p * mass[:, -1:], 0)
    return torch.zeros_like(p).scatter_(1, tokens, best)


def _nucleus(p: Tensor, share: float) -> Tensor:
    """Keep what reaches the highest threshold that leaves this share of the mass. Equally likely tokens stay together.

    Positive floats are ordered as their bits are, so the threshold is found exactly, two bits a pass, without a sort.
    """

    def reaching(bits: Tensor) -> Tensor:
        return p.where(p >= bits.view(torch.float32), 0)

    wanted = share * p.sum(dim=-1, keepdim=True)
    found = torch.zeros_like(p[:, :1], dtype=torch.int32)
    for shift in range(28, -1, -2):  # a probability's two highest bits are 0
        enough = [reaching(found + (digit << shift)).sum(dim=-1, keepdim=True) >= wanted for digit in (1, 2, 3)]
        found = found + torch.stack(enough).sum(dim=0, dtype=torch.int32) * (1 << shift)
    return reaching(found)
