"""Filling micro-batches with episodes, and packing each into a prefix tree."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from lit_rl.backends.tree import PrefixTree
from lit_rl.types import Episode, ModelInput


class Packed(NamedTuple):
    """Sequences as a prefix tree, and their distinct actions."""

    tree: PrefixTree  # without each sequence's last token, which predicts nothing
    places: np.ndarray  # for each action, the place in the tree that predicts it
    tokens: np.ndarray  # the actions
    fan_out: np.ndarray  # which of those each action token is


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
        turns = (step.action_ids for each in self.sequences for step in each.steps)
        return np.fromiter(chain.from_iterable(turns), np.int64)

    @cached_property
    def largest_token(self) -> int:
        steps = (step for each in self.sequences for step in each.steps)
        read = {*(each.prompt_ids for each in self.sequences), *(step.observation_ids for step in steps)}
        return max(int(self.actions.max(initial=0)), *map(max, filter(None, read)))

    @cached_property
    def padded_tokens(self) -> int:
        """How many tokens they take with a row each."""
        return len(self.sequences) * max(len(each.prompt_ids) + each.context_length for each in self.sequences)

    @cached_property
    def inputs(self) -> list[ModelInput]:
        """What a decoder reads of each sequence, which is all but its last token."""
        return [each.input.without_last() for each in self.sequences]

    @cached_property
    def packed(self) -> Packed:
        tree = PrefixTree(self.inputs)
        paths = zip(self.sequences, tree.paths, strict=True)
        places = np.concatenate([path[before_actions(each, len(each.prompt_ids))] for each, path in paths])
        pairs = places * (self.largest_token + 1) + self.actions
        _, first, fan_out = np.unique(pairs, return_index=True, return_inverse=True)
        tree.read = np.flatnonzero(np.bincount(places))
        return Packed(tree, places[first], self.actions[first], fan_out)


def before_actions(sequence: Episode, opening: int) -> np.ndarray:
    """Return the place of the token that predicts each action, in a row that opens with so many tokens."""
    lengths = [len(ids) for step in sequence.steps for ids in (step.observation_ids, step.action_ids)]
    return opening - 1 + np.flatnonzero(np.array([False, True] * len(sequence.steps), bool).repeat(lengths))


def fill_micro_batches(
    episodes: Sequence[Episode], rows: Sequence[int], budget: int, packed: bool, unit: int = 1
) -> list[list[int]]:
    """Split `rows`, in order, into micro-batches of at most `budget` tokens. A longer episode runs alone.

    A packed one will be padded to a multiple of `unit`. Any other has a padded row for each of its sequences.
    """
    if packed:
        return _fill_trees(episodes, rows, budget, unit)
    widths = {row: [len(each.prompt_ids) + each.context_length for each in episodes[row].sequences] for row in rows}
    return fill_tables(widths, budget)


def _fill_trees(episodes: Sequence[Episode], rows: Sequence[int], budget: int, unit: int) -> list[list[int]]:
    batches: list[list[int]] = []
    used = 0
    for prompt, members in groupby(rows, key=lambda row: episodes[row].prompt_input):
        lengths = {row: episodes[row].context_length for row in members}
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


def fill_tables(widths: Mapping[int, Sequence[int]], budget: int) -> list[list[int]]:
    """Split the keys, in order, so that their rows of these widths fill padded tables of at most `budget` cells."""
    tables: list[list[int]] = []
    height = width = 0
    for key, own in widths.items():
        height, width = height + len(own), max(width, *own)
        if not tables or height * width > budget:
            tables.append([])
            height, width = len(own), max(own)
        tables[-1].append(key)
    return tables
