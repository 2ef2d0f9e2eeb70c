"""Which prompts come next in training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from lit_rl.errors import LitRLError
from lit_rl.types import Episode

MAX_REDRAWS = 1000
PERIOD = 10_080  # of the sources' turns, to which weights are rounded. Many small numbers divide it


class Draw(NamedTuple):
    """A prompt for a step: its source's name, its row's number there, and any tokens that start its first turn."""

    source: str | None
    row: int
    hint: tuple[int, ...] = ()


class PromptOrder(Protocol):
    """Chooses each step's prompts. Every rank has its own, is told the same, and must choose the same."""

    def next(self, step: int) -> list[Draw]:
        """Return a step's prompts. It is asked up to `max_staleness` steps early, and must answer alike each time."""

    def observe(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        """Take all that a step played, and return numbers to log. An episode's `group` is its place in `next(step)`."""

    def state_dict(self, step: int) -> dict[str, Any]:
        """Return what a checkpoint must hold for a run to go on at this step."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint's state, whose "step" is the one that it was made for."""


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


class Interleaving:
    """The sources' rows in one endless sequence. They take turns by weight, so every batch has nearly their shares."""

    def __init__(self, sources: list[Passes], weights: list[float]) -> None:
        self.sources = sources
        counts = np.maximum(1, np.round(np.array(weights) / sum(weights) * PERIOD)).astype(int)
        counts //= np.gcd.reduce(counts)
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        self._turns = np.repeat(np.arange(len(counts)), counts)[np.argsort(times, kind="stable")]
        self._places = [np.flatnonzero(self._turns == source) for source in range(len(counts))]
        self._ahead = [0] * len(sources)

    def __getitem__(self, position: int) -> Draw:
        source = self._turns[position % len(self._turns)]
        return Draw(self.sources[source].name, self.sources[source][self._drawn(source, position)])

    def batch(self, positions: list[int]) -> list[Draw]:
        """Return these rows with the sources mixed at random, or the spares could always be from one source."""
        items = [self[position] for position in positions]
        own = {each.name: iter([item for item in items if item.source == each.name]) for each in self.sources}
        order = np.random.default_rng([self.sources[0].seed, positions[0], 0, 2]).permutation(len(items))
        return [next(own[items[place].source]) for place in order]

    def drawn(self, position: int) -> dict[str, int]:
        """Count the rows that each named source has given before this position."""
        return {each.name: self._drawn(place, position) for place, each in enumerate(self.sources) if each.name}

    def go_on_from(self, position: int, drawn: Mapping[str, int]) -> None:
        """Have each source go on after the rows that it gave, even if the weights or the other sources have changed."""
        self._ahead = [0] * len(self.sources)
        usual = self.drawn(position)
        self._ahead = [drawn.get(each.name, 0) - usual[each.name] if each.name else 0 for each in self.sources]

    def _drawn(self, source: int, position: int) -> int:
        periods, place = divmod(position, len(self._turns))
        return self._ahead[source] + periods * len(self._places[source]) + int(self._places[source].searchsorted(place))


class FixedOrder:
    """The default `PromptOrder`. A step's prompts follow from the seed and the weights, whatever the results are.

    Args:
        rows: The endless sequence that it takes the batches from.
        batch_size: The prompts of a step.
        period: If above 0, only so many of the first rows come, over and over.
    """

    def __init__(self, rows: Interleaving, batch_size: int, period: int = 0) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self._period = period
        self._first_position = 0  # where step 0 would have begun, had the batch size always been this one

    def next(self, step: int) -> list[Draw]:
        positions = range(self._position(step), self._position(step + 1))
        return self.rows.batch([position % self._period if self._period else position for position in positions])

    def observe(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        return {}

    def state_dict(self, step: int) -> dict[str, Any]:
        position = self._position(step)
        drawn = self.rows.drawn(position)
        return {"position": position} | ({"sources": drawn} if drawn else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_position = state["position"] - state["step"] * self.batch_size
        self.rows.go_on_from(state["position"], state.get("sources", {}))

    def _position(self, step: int) -> int:
        return self._first_position + step * self.batch_size
