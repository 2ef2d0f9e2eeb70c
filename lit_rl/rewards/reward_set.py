"""A module's rewards, called together."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lit_rl.errors import LitRLError, require, warn
from lit_rl.rewards.arguments import Batch, TrainerState, choose_keywords
from lit_rl.rewards.grading import Grading, Verdicts
from lit_rl.rewards.reward import Reward, Rewards, is_finite_number
from lit_rl.rewards.runners import Runner, start_runner
from lit_rl.types import Episode


class RewardSet:
    """Named reward functions. `weights`, by name or in order, multiply the weights that they have themselves."""

    def __init__(self, rewards: Rewards | None, weights: dict[str, float] | list[float] | None = None) -> None:
        self.terms = _name_terms(rewards)
        _apply_weights(self.terms, weights)
        self._columns: set[str] = set()
        self._device = "cpu"
        self._offload = False
        self._runners: dict[str, Runner] = {}
        self._warned: set[str] = set()

    def check_columns(self, columns: Collection[str], has_environment: bool) -> None:
        """Refuse a function that takes an argument that nothing supplies."""
        for reward in self.terms.values():
            choose_keywords(reward, columns, has_environment)
        self._columns.update(columns)  # a batch may hold no row that has a given column

    def where_possible(self, columns: Collection[str], has_environment: bool) -> "RewardSet":
        """Return the rewards that these columns can feed, none of which stops at a failure, for unlabelled prompts."""
        possible = RewardSet(None)
        for name, reward in self.terms.items():
            try:
                choose_keywords(reward, columns, has_environment)
            except LitRLError:
                warn(f"The reward {name!r} is left out, as the data lacks a column that it takes.")
            else:
                possible.terms[name] = copy.copy(reward)
                possible.terms[name].on_failure = "unscored" if reward.on_failure == "stop" else reward.on_failure
        return possible

    def split(self, keyword: str) -> tuple["RewardSet", "RewardSet"]:
        """Return the rewards whose functions name this argument, and the others. Both use this set's runners."""
        naming = {name for name, term in self.terms.items() if keyword in inspect.signature(term.function).parameters}
        return self._subset(naming), self._subset(self.terms.keys() - naming)

    def setup(self, device: object, offload: bool = False) -> None:
        """Load reward models and start workers. With `offload`, the models wait on the CPU between calls."""
        self.close()
        self._device = str(device)
        self._offload = offload
        for name in self.terms:
            self._runner(name)

    def close(self) -> None:
        """End the workers, and abandon any calls in progress."""
        for name in self.terms:
            if runner := self._runners.pop(name, None):
                runner.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runners": {}}

    def __call__(
        self, episodes: Sequence[Episode], environments: Sequence[Any] | None, state: TrainerState
    ) -> Verdicts:
        """Judge the episodes. One without a turn is shown to no function, and its results are `None`."""
        verdicts = Verdicts(
            results={name: [None] * len(episodes) for name in self.terms},
            problems=[{} for _ in episodes],
            extras=[{} for _ in episodes],
        )
        rows = [row for row, episode in enumerate(episodes) if episode.steps]
        if not rows or not self.terms:
            return verdicts
        batch = Batch(episodes, environments, state)
        columns = self._columns.union(*(episode.sample.metadata for episode in episodes))
        try:
            gradings = [
                Grading(term, self._runner(name), batch, verdicts, self._warned) for name, term in self.terms.items()
            ]
            # All start before any is awaited, so that the rewards overlap.
            for grading in gradings:
                grading.start(rows, columns)
            for grading in gradings:
                grading.finish()
        except BaseException:
            self.close()
            raise
        return verdicts

    def _runner(self, name: str) -> Runner:
        if name not in self._runners:
            self._runners[name] = start_runner(self.terms[name], self._device, self._offload)
        return self._runners[name]

    def _subset(self, names: Collection[str]) -> "RewardSet":
        subset = copy.copy(self)
        subset.terms = {name: term for name, term in self.terms.items() if name in names}
        subset._runners = self._runners  # which a copy would otherwise lack, as a pickle does
        return subset


def _name_terms(rewards: Rewards | None) -> dict[str, Reward]:
    """Return a copy of each reward by its name. Where names repeat, the later ones are numbered."""
    given: list[tuple[str | None, Any]]
    if isinstance(rewards, Mapping):
        given = list(rewards.items())
    elif isinstance(rewards, list | tuple):
        given = [(None, function) for function in rewards]
    else:
        given = [] if rewards is None else [(None, rewards)]

    terms: dict[str, Reward] = {}
    for key, function in given:
        reward = copy.copy(function) if isinstance(function, Reward) else Reward(function)
        stem = reward.name = reward.name if key is None else str(key)
        repeat = 1
        while reward.name in terms:
            repeat += 1
            reward.name = f"{stem}_{repeat}"
        terms[reward.name] = reward
    return terms


def _apply_weights(terms: dict[str, Reward], weights: dict[str, float] | list[float] | None) -> None:
    if weights is None:
        return
    if not isinstance(weights, Mapping):
        require(
            len(weights) == len(terms),
            f"reward_weights has {len(weights)} weights for the rewards {list(terms)}. Give one for each.",
        )
        weights = dict(zip(terms, weights, strict=True))
    for name, weight in weights.items():
        require(name in terms, f"reward_weights names {name!r}, but the rewards are {list(terms)}. Use one of those.")
        require(is_finite_number(weight), f"The weight of {name!r} must be a finite number, not {weight!r}.")
        terms[name].weight *= weight
