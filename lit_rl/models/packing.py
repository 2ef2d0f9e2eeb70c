"""Filling micro-batches with episodes, and packing each into a prefix tree."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lit_rl.backends.tree import PrefixTree
from lit_rl.types import Episode


class Packed(NamedTuple):
    """Sequences as a prefix tree, and their distinct actions.

    Attributes:
        tree: It lacks each sequence's last token, which predicts nothing.
        places: For each action, the place in the tree that predicts it.
        tokens: The actions.
        fan_out: Which of those each action token is.
    """

    tree: PrefixTree
    places: np.ndarray
    tokens: np.ndarray
    fan_out: np.ndarray


class Pack:
    """The episodes of one forward pass. They are packed once, however many models and epochs then run them."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.sequences = [sequence for episode in episodes for sequence in episode.sequences]

    @classmethod
    def of(cls, episodes: "Sequence[Episode] | Pack") -> "Pack":
        return episodes if isinstance(episodes, Pack) else cls(episodes)

    @cached_property
    def actions(self) -> np.ndarray:
        """All their action tokens, in order."""
        return np.array([token for each in self.sequences for token in each.action_ids], np.int64)

    @cached_property
    def largest_token(self) -> int:
        return max(max(each.prompt_ids + each.context_ids) for each in self.sequences)

    @cached_property
    def padded_tokens(self) -> int:
        """How many tokens they take with a row each."""
        return len(self.sequences) * max(len(each.prompt_ids) + len(each.context_ids) for each in self.sequences)

    @cached_property
    def packed(self) -> Packed:
        tree = PrefixTree([each.prompt_ids + each.context_ids[:-1] for each in self.sequences])
        paths = zip(self.sequences, tree.paths, strict=True)
        places = np.concatenate([path[len(e.prompt_ids) - 1 :][np.flatnonzero(e.action_mask)] for e, path in paths])
        pairs = places * (self.largest_token + 1) + self.actions
        _, first, fan_out = np.unique(pairs, return_index=True, return_inverse=True)
        tree.read = np.unique(places)
        return Packed(tree, places[first], self.actions[first], fan_out)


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
