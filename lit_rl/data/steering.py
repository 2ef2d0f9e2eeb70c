"""Steering: callbacks that change each step's prompts by how the earlier ones went."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any
from zlib import crc32

import numpy as np

from lit_rl.data.mixture import Name
from lit_rl.data.order import Draw, PromptOrder
from lit_rl.data.splits import Split
from lit_rl.keys import Stream, generator
from lit_rl.types import Episode

PLAIN_SHARE = 0.1  # of the prompts, which stay as they were drawn
FEWEST_PLAIN = 16  # prompts in the comparable reward, however small a batch is
Groups = Sequence[tuple[Draw, Sequence[Episode]]]  # each prompt of a step, with its episodes that have a reward


class Steering(ABC):
    """A callback of this kind is found by the `RLDataModule`, which also saves its state. All ranks run it alike.

    Attributes:
        stage: Those with a lower one act first.
    """

    stage = 0

    @abstractmethod
    def start(self, sources: Mapping[Name, Split], batch_size: int) -> None:
        """Take the training data, and forget any earlier run."""

    @abstractmethod
    def steer(self, step: int, draws: list[Draw], places: Sequence[int], rng: np.random.Generator) -> None:
        """Change a step's draws at these places. Each must keep its source."""

    @abstractmethod
    def learn(self, step: int, groups: Groups) -> dict[str, float]:
        """Take a step's results, and return numbers to log."""

    def outdates(self, draw: Draw) -> bool:
        """Whether this prompt will get more help than it had, so that earlier stages should not judge it yet."""
        return False

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """Return all that it has learned, in a form that outlasts changes to the data."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any]) -> None:
        """Take back what `save` returned."""


class SteeredOrder:
    """A `PromptOrder` in which callbacks change what another order drew.

    They leave a random share of the prompts alone. So every prompt is still tried now and then without help, and those
    tries give a reward that can be compared over time.
    """

    def __init__(
        self, order: PromptOrder, callbacks: Sequence[Steering], sources: Mapping[Name, Split], size: int, seed: int
    ) -> None:
        self._order = order
        self._size = size  # of a batch
        self._seed = seed
        self._callbacks = {type(each).__name__: each for each in sorted(callbacks, key=lambda each: each.stage)}
        self._drawn: dict[int, list[Draw]] = {}  # for the steps that have been asked for, and not yet observed
        self._plain_rewards: list[float] = []
        # Saved draws name rows by their numbers, and so hold only while all this stays the same.
        rows = (np.stack([each.rows, each.prompts.fingerprints.rows[each.rows]]) for each in sources.values())
        self._signature = [*sources, *(crc32(each.tobytes()) for each in rows), size, *self._callbacks]
        for callback in callbacks:
            callback.start(sources, size)

    def next(self, step: int) -> list[Draw]:
        if step not in self._drawn:
            draws = self._order.next(step)
            rng = generator((self._seed, Stream.STEERING, step, 1))
            places = np.flatnonzero(~self._plain(step)).tolist()
            for callback in self._callbacks.values():
                callback.steer(step, draws, places, rng)
            self._drawn[step] = draws
        return self._drawn[step]

    def observe(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        draws = self._drawn.pop(step)
        scored = defaultdict(list)
        for episode in episodes:
            if episode.total_reward is not None:
                scored[episode.group].append(episode)
        metrics = self._order.observe(step, episodes)
        groups = [(draws[place], group) for place, group in sorted(scored.items())]
        for callback in reversed(self._callbacks.values()):
            metrics |= callback.learn(step, groups)
            groups = [(draw, group) for draw, group in groups if not callback.outdates(draw)]
        for place in filter(scored.__contains__, np.flatnonzero(self._plain(step)).tolist()):
            self._plain_rewards.append(fmean(episode.total_reward or 0.0 for episode in scored[place]))
        # A batch's worth is as noisy as one step's reward without steering.
        del self._plain_rewards[: -max(len(draws), FEWEST_PLAIN)]
        return metrics | ({"comparable_reward": fmean(self._plain_rewards)} if self._plain_rewards else {})

    def state_dict(self, step: int) -> dict[str, Any]:
        steering = {
            "signature": self._signature,
            "drawn": {later: [*map(tuple, draws)] for later, draws in self._drawn.items()},
            "plain_rewards": list(self._plain_rewards),
            "callbacks": {name: callback.save() for name, callback in self._callbacks.items()},
        }
        return self._order.state_dict(step) | {"steering": steering}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._order.load_state_dict(state)
        if saved := state.get("steering"):
            drawn = saved["drawn"] if saved["signature"] == self._signature else {}
            self._drawn = {step: [Draw(*draw) for draw in draws] for step, draws in drawn.items()}
            self._plain_rewards = list(saved["plain_rewards"])
            for name in self._callbacks.keys() & saved["callbacks"].keys():
                self._callbacks[name].restore(saved["callbacks"][name])

    def _plain(self, step: int) -> np.ndarray:
        return generator((self._seed, Stream.STEERING, step, 0)).random(self._size) < PLAIN_SHARE
