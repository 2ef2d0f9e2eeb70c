"""Filling micro-batches with episodes."""

from collections.abc import Sequence
from itertools import groupby

from lit_rl.types import Episode


def fill_micro_batches(
    episodes: Sequence[Episode], rows: Sequence[int], budget: int, packed: bool, unit: int = 1
) -> list[list[int]]:
    """Split `rows`, in order, into micro-batches of at most `budget` tokens. A longer episode runs alone.

    A packed one will be padded to a multiple of `unit`. Any other has a padded row for each of its sequences.
    """
    return _packed(episodes, rows, budget, unit) if packed else _padded(episodes, rows, budget)


def _packed(episodes: Sequence[Episode], rows: Sequence[int], budget: int, unit: int) -> list[list[int]]:
    batches: list[list[int]] = []
    used = 0
    for prompt, members in groupby(rows, key=lambda row: episodes[row].prompt_ids):
        lengths = {row: len(episodes[row].context_ids) for row in members}
        whole = len(prompt) + sum(lengths.values())
        if budget - used < whole <= budget and -used % unit < len(prompt):
            used = budget  # start afresh rather than run this prompt twice, unless the padding would cost more
        for place, (row, length) in enumerate(lengths.items()):
            used += length if place else len(prompt) + length
            if not batches or used > budget:
                batches.append([])
                used = len(prompt) + length
            batches[-1].append(row)
    return batches


def _padded(episodes: Sequence[Episode], rows: Sequence[int], budget: int) -> list[list[int]]:
    batches: list[list[int]] = []
    widths: list[int] = []
    for row in rows:
        own = [len(each.prompt_ids) + len(each.context_ids) for each in episodes[row].sequences]
        widths += own
        if not batches or len(widths) * max(widths) > budget:
            batches.append([])
            widths = own
        batches[-1].append(row)
    return batches
