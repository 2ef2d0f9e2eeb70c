"""The endless order of training rows. What stands at a position depends only on the seed and the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from lit_rl.errors import LitRLError

MAX_REDRAWS = 1000
PERIOD = 10_080  # of the sources' turns, to which weights are rounded. Many small numbers divide it


@dataclass
class Passes:
    """One pass over a source's rows after another.

    Attributes:
        fits: Whether a row may be used. One that may not gives its place to a row drawn at random.
    """

    name: str | None
    rows: NDArray[np.int64]
    fits: Callable[[int], bool]
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        self._key = [self.seed] if self.name is None else [self.seed, crc32(self.name.encode())]
        self._shuffled = (-1, self.rows)

    def __getitem__(self, position: int) -> int:
        number, place = divmod(position, len(self.rows))
        if self.shuffle and self._shuffled[0] != number:
            self._shuffled = (number, np.random.default_rng([*self._key, number]).permutation(self.rows))
        row = int(self._shuffled[1][place])
        if self.fits(row):
            return row
        for row in np.random.default_rng([*self._key, number, place, 1]).choice(self.rows, MAX_REDRAWS).tolist():
            if self.fits(row):
                return row
        raise LitRLError(
            "Nearly every prompt is too long. Allow more tokens, or set overlong to cut_left or cut_right."
        )


class Stream:
    """Sources take turns by their weights, spread evenly, so that every batch has nearly their shares."""

    def __init__(self, sources: list[Passes], weights: list[float]) -> None:
        self.sources = sources
        counts = np.maximum(1, np.round(np.array(weights) / sum(weights) * PERIOD)).astype(int)
        counts //= np.gcd.reduce(counts)
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        self._turns = np.repeat(np.arange(len(counts)), counts)[np.argsort(times, kind="stable")]
        self._places = [np.flatnonzero(self._turns == source) for source in range(len(counts))]
        self._ahead = [0] * len(sources)

    def __getitem__(self, position: int) -> tuple[str | None, int]:
        """A source's name, and its row."""
        source = self._turns[position % len(self._turns)]
        return self.sources[source].name, self.sources[source][self._drawn(source, position)]

    def batch(self, positions: list[int]) -> list[tuple[str | None, int]]:
        """The sources take its places at random, or the last ones, which may be spares, could always be one's own."""
        items = [self[position] for position in positions]
        rows = {each.name: iter([row for name, row in items if name == each.name]) for each in self.sources}
        order = np.random.default_rng([self.sources[0].seed, positions[0], 0, 2]).permutation(len(items))
        return [(items[place][0], next(rows[items[place][0]])) for place in order]

    def drawn(self, position: int) -> dict[str, int]:
        """How many rows each named source has given before this position."""
        return {each.name: self._drawn(place, position) for place, each in enumerate(self.sources) if each.name}

    def go_on_from(self, position: int, drawn: Mapping[str, int]) -> None:
        """So that a source skips and repeats nothing, even if the weights or the other sources have changed."""
        self._ahead = [0] * len(self.sources)
        usual = self.drawn(position)
        self._ahead = [drawn.get(each.name, 0) - usual[each.name] if each.name else 0 for each in self.sources]

    def _drawn(self, source: int, position: int) -> int:
        periods, place = divmod(position, len(self._turns))
        return self._ahead[source] + periods * len(self._places[source]) + int(self._places[source].searchsorted(place))
