"""Sequences packed into one row, as a prefix tree: what they open with in common is run once.

The sequences `a b c d`, `a b c e` and `a b f` become

    ids        a b c d e f
    positions  0 1 2 3 3 2
    ends       6 6 5 4 5 6

and a token sees only its ancestors: `e` sees `a b c`, and `f` sees `a b`. So a group's prompt runs once, and so do a
system prompt that all groups share and the words that completions have in common.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lit_rl.types import ModelInput


class PrefixTree:
    """A prefix tree in depth-first order. The token at place q sees the one at k if `k <= q < ends[k]`.

    Attributes:
        ids: The tokens.
        positions: Each token's depth.
        ends: For each token, the place after its last descendant.
        paths: For each sequence, the places of its tokens.
        lasts: If some tokens look ahead, the last place that each token sees, which takes the first q's part above.
        read: If set, the distinct places whose last hidden state is wanted. The others may come out wrong.
    """

    def __init__(self, sequences: Sequence[ModelInput]) -> None:
        self.ids, self.positions, self.ends = np.empty((3, sum(map(len, sequences))), np.int64)
        paths = {}
        path = previous = np.arange(0)
        length = 0
        for sequence in sorted(set(sequences), key=lambda sequence: sequence.identities):
            identities = np.array(sequence.identities, np.int64)
            shared = _shared_length(previous, identities)
            self.ends[path[shared:]] = length
            own = np.arange(length, length + len(sequence) - shared)
            self.ids[own] = sequence.ids[shared:] if sequence.media else identities[shared:]
            self.positions[own] = np.arange(shared, len(sequence))
            paths[sequence] = path = np.concatenate([path[:shared], own])
            previous = identities
            length += len(own)
        self.ends[path] = length
        self.ids, self.positions, self.ends = (row[:length].copy() for row in (self.ids, self.positions, self.ends))
        self.paths = [paths[sequence] for sequence in sequences]
        self.lasts: np.ndarray | None = None
        self.read: ArrayLike | None = None

    def look_ahead(self, runs: Sequence[Sequence[range]]) -> None:
        """Let the tokens of each sequence's runs see each other. A run lies in a picture, so no branch leaves it."""
        if any(runs):
            self.lasts = np.arange(len(self.ids))
            for path, own in zip(self.paths, runs, strict=True):
                for run in own:
                    self.lasts[path[run]] = path[run[-1]]

    def pad(self, unit: int) -> None:
        """Fill the row up to a multiple of `unit`, with tokens that see only themselves. A copy stays as it was."""
        length, spare = len(self.ids), -len(self.ids) % unit
        self.ids, self.positions = np.pad(self.ids, (0, spare)), np.pad(self.positions, (0, spare))
        self.ends = np.concatenate([self.ends, np.arange(length, length + spare) + 1])
        self.lasts = None if self.lasts is None else np.concatenate([self.lasts, self.ends[length:] - 1])


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
