"""Filling micro-batches with episodes."""

from collections.abc import Sequence
from itertools import groupby

from lit_rl.types import Episode


def fill_micro_batches(
    episodes: Sequence[Episode], rows: Sequence[int], budget: int, packed: bool, unit: int = 1
) -> list[list[int]]:
    """Split `rows`, in order, into micro-batches of at most `budget` tokens. A longer episode runs alone.

    A packed one will be padded to a multiple of `unit`.
    """
    batches: list[list[int]] = []
    used = widest = 0
    for prompt, members in groupby(rows, key=lambda row: episodes[row].prompt_ids):
        lengths = {row: len(episodes[row].context_ids) for row in members}
        whole = len(prompt) + sum(lengths.values())
        if packed and budget - used < whole <= budget and -used % unit < len(prompt):
            used = budget  # start afresh rather than run this prompt twice, unless the padding would cost more
        for place, (row, length) in enumerate(lengths.items()):
            alone = len(prompt) + length
            widest = max(widest, alone)
            if batches:
                used = used + (length if place else alone) if packed else widest * (len(batches[-1]) + 1)
            if not batches or used > budget:
                batches.append([])
                used = widest = alone
            batches[-1].append(row)
    return batches
