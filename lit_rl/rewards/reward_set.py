"""A module's rewards, called together."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_rl.errors import LitRLError, require, warn
from lit_rl.rewards.arguments import Batch, TrainerState, choose_keywords
from lit_rl.rewards.call import Call, Failure, Outcome, Reply
from lit_rl.rewards.reward import Reward, RewardError, Rewards, is_finite_number
from lit_rl.rewards.runners import Runner, start_runner
from lit_rl.types import Episode, EvaluateResult


@dataclass
class Verdicts:
    """What the rewards made of some episodes.

    Attributes:
        results: For each reward, an unweighted result for each episode. `None` is a dropped term.
        failures: For each reward, how many episodes it failed on.
        metrics: The values given to `log_metric`, by name.
        extras: For each episode, the values given to `log_extra`.
    """

    results: dict[str, list[EvaluateResult | None]]
    failures: dict[str, int]
    extras: list[dict[str, Any]]
    metrics: dict[str, list[float]] = field(default_factory=dict)


class RewardSet:
    """Named reward functions. `weights`, by name or in order, multiply the weights that they have themselves."""

    def __init__(self, rewards: Rewards | None, weights: dict[str, float] | list[float] | None = None) -> None:
        self.terms = _name_terms(rewards)
        _apply_weights(self.terms, weights)
        self._columns: set[str] = set()
        self._device, self._offload = "cpu", False
        self._runners: dict[str, Runner] = {}
        self._warned: set[str] = set()

    def check_columns(self, columns: Collection[str], has_environment: bool) -> None:
        """Refuse a function that takes an argument that nothing supplies."""
        for reward in self.terms.values():
            choose_keywords(reward, columns, has_environment)
        self._columns.update(columns)  # a batch may hold no row that has a given column

    def where_possible(self, columns: Collection[str], has_environment: bool) -> "RewardSet":
        """The rewards that these columns can feed, none of which stops at a failure. New prompts may have no labels."""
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
        """The rewards whose functions name this argument, and the others. Both use this set's workers and models."""
        naming, others = parts = copy.copy(self), copy.copy(self)
        for part in parts:
            part.terms, part._runners = {}, self._runners
        for name, reward in self.terms.items():
            (naming if keyword in inspect.signature(reward.function).parameters else others).terms[name] = reward
        return parts

    def setup(self, device: Any, offload: bool = False) -> None:
        """Load reward models and start workers. With `offload`, the models wait on the CPU between calls."""
        self.close()
        self._device, self._offload = str(device), offload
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
            failures=dict.fromkeys(self.terms, 0),
            extras=[{} for _ in episodes],
        )
        batch = Batch(episodes, environments, state)
        rows = [row for row, episode in enumerate(episodes) if episode.steps]
        if not rows:
            return verdicts
        try:
            # Everything is submitted before anything is awaited, so that the rewards overlap.
            pending = {
                name: self._submit(name, batch, _split(term, episodes, rows)) for name, term in self.terms.items()
            }
            for name, calls in pending.items():
                for part, reply in self._replies(name, batch, calls):
                    self._record(verdicts, name, batch, part, reply)
        except BaseException:
            self.close()
            raise
        return verdicts

    def _runner(self, name: str) -> Runner:
        if name not in self._runners:
            self._runners[name] = start_runner(self.terms[name], self._device, self._offload)
        return self._runners[name]

    def _submit(self, name: str, batch: Batch, parts: list[list[int]]) -> list[tuple[list[int], Callable[[], Outcome]]]:
        columns = self._columns.union(*(episode.sample.metadata for episode in batch.episodes))
        keywords = choose_keywords(self.terms[name], columns, batch.environments is not None)
        return [(rows, self._runner(name).submit(Call(batch.arguments(keywords, rows), len(rows)))) for rows in parts]

    def _replies(
        self, name: str, batch: Batch, calls: list[tuple[list[int], Callable[[], Outcome]]]
    ) -> Iterator[tuple[list[int], Reply]]:
        for rows, wait in calls:
            outcome = wait()
            if isinstance(outcome, Reply):
                yield rows, outcome
            elif len(rows) == 1:
                yield rows, Reply([outcome])
            elif self.terms[name].whole_batch or self.terms[name].per_group:
                whole = "group" if self.terms[name].per_group else "batch"
                self._report(name, outcome, f"the {whole} that starts with {_describe(batch.episodes[rows[0]])}")
                yield rows, Reply([outcome] * len(rows))
            else:
                # Trying each completion alone finds the ones at fault, and saves the others' scores.
                yield from self._replies(name, batch, self._submit(name, batch, [[row] for row in rows]))
                first = _describe(batch.episodes[rows[0]])
                self._report(name, outcome, f"no single completion, but on the batch that starts with {first}")

    def _record(self, verdicts: Verdicts, name: str, batch: Batch, rows: list[int], reply: Reply) -> None:
        on_failure = self.terms[name].on_failure
        for row, result in zip(rows, reply.results, strict=True):
            if isinstance(result, Failure):
                self._report(name, result, _describe(batch.episodes[row]))
                verdicts.failures[name] += 1
                result = None if isinstance(on_failure, str) else EvaluateResult(float(on_failure))
            verdicts.results[name][row] = result
        for metric, value in reply.metrics:
            verdicts.metrics.setdefault(metric, []).append(value)
        for column, values in reply.extras.items():
            for row, extra in zip(rows, values, strict=True):
                verdicts.extras[row][column] = extra

    def _report(self, name: str, failure: Failure, where: str) -> None:
        """Stop the run, or warn of a reward's first failure."""
        on_failure = self.terms[name].on_failure
        message = f"The reward {name!r} failed on {where}: it {failure.problem.rstrip('.')}."
        if on_failure == "stop":
            cure = 'Mend it, or carry on past failures with Reward(function, on_failure="unscored" or a score).'
            raise RewardError(f"{message} {cure}") from failure.cause
        if name not in self._warned:
            self._warned.add(name)
            warn(f"{message} The run goes on (on_failure={on_failure!r}), counting in train/reward_failures/{name}.")


def _split(reward: Reward, episodes: Sequence[Episode], rows: list[int]) -> list[list[int]]:
    """The rows of each call."""
    if reward.per_group:
        groups: dict[int, list[int]] = {}
        for row in rows:
            groups.setdefault(episodes[row].group, []).append(row)
        return list(groups.values())
    singly = (reward.timeout is not None or reward.concurrency is not None) and not reward.whole_batch
    return [[row] for row in rows] if singly else [rows]


def _describe(episode: Episode) -> str:
    action = episode.steps[-1].action
    return f"sample {episode.sample.id!r} (completion {action if len(action) <= 80 else '…' + action[-80:]!r})"


def _name_terms(rewards: Rewards | None) -> dict[str, Reward]:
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
