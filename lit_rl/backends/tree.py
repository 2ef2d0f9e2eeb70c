"""Sequences packed into one row, as a prefix tree: what they open with in common is run once.

The sequences `a b c d`, `a b c e` and `a b f` become

    ids        a b c d e f
    positions  0 1 2 3 3 2
    ends       6 6 5 4 5 6

and a token sees only its ancestors: `e` sees `a b c`, and `f` sees `a b`. So a group's prompt runs once, and so do a
system prompt that all groups share and the words that completions have in common.
"""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq


class PrefixTree:
    """A prefix tree in depth-first order. The token at place q sees the one at k if `k <= q < ends[k]`.

    Attributes:
        ids: The tokens.
        positions: Each token's depth.
        ends: For each token, the place after its last descendant.
        paths: For each sequence, the places of its tokens.
        read: If set, the distinct places whose last hidden state is wanted. The others may come out wrong.
    """

    def __init__(self, sequences: Sequence[tuple[int, ...]]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        paths: dict[tuple[int, ...], list[int]] = {(): []}
        previous: tuple[int, ...] = ()
        for sequence in sorted(set(sequences)):
            shared, first = sum(takewhile(bool, map(eq, previous, sequence))), len(self.ids)
            paths[sequence] = [*paths[previous][:shared], *range(first, first + len(sequence) - shared)]
            self.ids += sequence[shared:]
            self.positions += range(shared, len(sequence))
            previous = sequence
        self.paths = [paths[sequence] for sequence in sequences]
        self.ends = _subtree_ends(self.positions)
        self.read: list[int] | None = None

    def pad(self, unit: int) -> None:
        """Fill the row up to a multiple of `unit`, with tokens that see only themselves."""
        length, spare = len(self.ids), -len(self.ids) % unit
        self.ids += [0] * spare
        self.positions += [0] * spare
        self.ends += range(length + 1, length + spare + 1)


def _subtree_ends(depths: list[int]) -> list[int]:
    ends, path = [len(depths)] * len(depths), list[int]()
    for place, depth in enumerate(depths):
        while len(path) > depth:
            ends[path.pop()] = place
        path.append(place)
    return ends
