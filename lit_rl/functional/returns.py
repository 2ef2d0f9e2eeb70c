"""Returns and advantages along an episode."""

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.masks import at_least_fp32, select, zero_padding
from lit_rl.functional.spans import Spans


def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Estimate generalised advantages. Positions outside the mask are stepped over, with no discount.

    Args:
        rewards: `[..., tokens]`.
        values: The critic's estimate before each token, in the same shape.
        mask: The same shape.
        gamma: The discount from one action token to the next.
        lam: From 0 (trust the critic after one token) to 1 (use the whole return).

    Returns:
        Unwhitened advantages, and returns (advantages plus values). Both are 0 outside the mask and have no gradient.

    Example:
        >>> gae(torch.tensor([0.0, 9.0, 1.0]), torch.zeros(3), torch.tensor([1, 0, 1]), gamma=0.5, lam=1.0)[0]
        tensor([0.5000, 0.0000, 1.0000])
    """
    require(0 <= gamma <= 1 and 0 <= lam <= 1, f"gamma and lam must be from 0 to 1, not {gamma} and {lam}.")
    return flat_gae(rewards, values, mask, mask.count_nonzero(dim=-1).flatten(), gamma, lam)


def flat_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, lengths: Tensor, gamma: float, lam: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `gae` on tensors of any shape, whose entries inside the mask are episodes of these `lengths` in turn.

    `lam` may have an entry for each episode.
    """
    spans = Spans.of(lengths.tolist(), mask.device)
    rewards, values = select(rewards.detach(), mask), select(values.detach(), mask)
    next_values = values.roll(-1).where(spans.remaining() > 0, 0)
    decay = gamma * (spans.spread(lam) if isinstance(lam, Tensor) else lam)
    advantages = _discounted_sums(rewards + gamma * next_values - values, spans, decay)
    zeros = advantages.new_zeros(mask.shape)
    return zeros.masked_scatter(mask.bool(), advantages), zeros.masked_scatter(mask.bool(), advantages + values)


def token_returns(rewards: Tensor, mask: Tensor, spans: Spans) -> Tensor:
    """Sum the flat rewards inside the mask from each token to its episode's end."""
    return _discounted_sums(zero_padding(rewards, mask), spans, 1.0)


def turn_returns(rewards: Tensor, turns: Tensor, mask: Tensor, spans: Spans) -> Tensor:
    """Sum the flat rewards inside the mask from each turn on, as `[episodes, turns]`. A turn never reached has 0."""
    count = int(turns.max()) + 1 if spans.total else 1
    paid = mask & (rewards != 0)  # which is usually one token a turn, and the others add nothing
    rewards, turns, spans = rewards[paid], turns[paid], Spans.of(spans.count(paid).tolist(), mask.device)
    cells = torch.arange(len(spans.sizes) * count, device=mask.device).view(-1, count)
    first_tokens = torch.searchsorted(spans.spread(cells[:, 0]) + turns, cells)
    returns = torch.nn.functional.pad(_discounted_sums(at_least_fp32(rewards), spans, 1.0), (0, 1))
    return returns[first_tokens].where(first_tokens < (spans.starts + spans.lengths)[:, None], 0)


def _discounted_sums(flat: Tensor, spans: Spans, discount: float | Tensor) -> Tensor:
    """Add to each number the later ones of its episode, discounted. Each pass doubles how far the sums reach."""
    # The order of the additions depends on an episode's length. In fp64, equal rewards still give equal returns.
    sums = flat.to(flat.dtype if flat.is_mps else torch.float64, copy=True)
    discounts = torch.as_tensor(discount, dtype=sums.dtype, device=sums.device).expand_as(sums)
    remaining, reach = spans.remaining(), 1
    while reach < spans.width:
        sums[:-reach].addcmul_(sums[reach:].where(remaining[:-reach] >= reach, 0), discounts[reach:] ** reach)
        reach *= 2
    return sums.to(flat.dtype)
