"""Measures of how well the policy and the critic do."""

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.masks import select


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """Return 1 − Var(returns − values) / Var(returns), which is 1 for a perfect critic, or 0 for constant returns."""
    values, returns = select(values, mask), select(returns, mask)
    if (returns == returns[:1]).all():
        return returns.new_zeros(())
    return 1 - (returns - values).var() / returns.var()


def pass_at_k(n: Tensor, correct: Tensor, k: int) -> Tensor:
    """Return the chance that k of each problem's n samples hold a correct one: 1 − C(n − correct, k) / C(n, k).

    It is NaN for a problem with fewer than k samples.
    """
    require(k >= 1, f"k must be at least 1, not {k}.")
    left = n.unsqueeze(-1) - torch.arange(k, dtype=torch.float32, device=n.device)
    all_wrong = ((left - correct.unsqueeze(-1)).clamp(min=0) / left).prod(dim=-1)
    return (1 - all_wrong).where(n >= k, torch.nan)
