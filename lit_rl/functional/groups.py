"""Comparison of each episode with the others of its group."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.masks import at_least_fp32, unit_for_squares


class GroupStatistics(NamedTuple):
    """For each score: itself less its group's mean (0 if NaN), and the group's unbiased std and number of scores."""

    centered: Tensor
    std: Tensor
    size: Tensor


def group_statistics(scores: Tensor, group_ids: Tensor) -> GroupStatistics:
    """Compare `[episodes, ...]` scores within groups, each column by itself. NaN scores are left out."""
    require(
        group_ids.shape == scores.shape[:1],
        f"group_ids has shape {tuple(group_ids.shape)} and the scores {tuple(scores.shape)}. Give one id an episode.",
    )
    scores = at_least_fp32(scores)

    # A table with a row for each group. Adding into one sum a group would be shorter, but isn't repeatable on a GPU.
    _, group, sizes = group_ids.unique(return_inverse=True, return_counts=True)
    place = group.argsort(stable=True).argsort() - (sizes.cumsum(dim=0) - sizes)[group]
    table = scores.new_full((len(sizes), max(sizes.tolist(), default=1), *scores.shape[1:]), torch.nan)
    table[group, place] = scores

    scored = ~table.isnan()
    count = scored.sum(dim=1)
    # The mean of equal scores can round away from them, and dividing by their std would magnify that. Zeros are safe.
    best = table.where(scored, -torch.inf).amax(dim=1, keepdim=True)
    shifted = table - best
    # So can sums of turn rewards: 10.1 + 20.2 is not 30.3.
    differ = (shifted.abs() > 4 * torch.finfo(table.dtype).eps * best.abs()).any(dim=1, keepdim=True)
    centered = (shifted - shifted.nanmean(dim=1, keepdim=True)).where(scored & differ, 0)
    unit = unit_for_squares(centered.abs().amax(dim=1))
    std = ((centered / unit.unsqueeze(1)).square().sum(dim=1) / (count - 1).clamp(min=1)).sqrt() * unit
    return GroupStatistics(centered[group, place], std[group], count[group])


def group_advantages(scores: Tensor, group_ids: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Return (score − group mean) / (the group's unbiased std + epsilon).

    The result is exactly 0 for an unscored episode, and in a group with equal scores or fewer than two.

    Args:
        scores: `[episodes]`, NaN where unscored. Any further dimensions hold separate scores.
        group_ids: `[episodes]`, any integers in any order.
        epsilon: Keeps the division finite.

    Examples:
        >>> group_advantages(torch.tensor([1.0, 5.0, 2.0, torch.nan]), torch.tensor([7, -1, 7, 7]))
        tensor([-0.7071,  0.0000,  0.7071,  0.0000])
    """
    require(epsilon > 0, f"epsilon must be above 0, not {epsilon}.")
    groups = group_statistics(scores, group_ids)
    return groups.centered / (groups.std + epsilon)
