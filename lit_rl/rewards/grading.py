"""One reward's work on one batch: its calls, the search for a completion that made one fail, and the results."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from lit_rl.errors import warn
from lit_rl.rewards.arguments import Batch, choose_keywords
from lit_rl.rewards.call import Outcome, Reply, RewardCall, RewardFailure
from lit_rl.rewards.reward import Reward, RewardError
from lit_rl.rewards.runners import Runner
from lit_rl.types import EvaluateResult


@dataclass
class Verdicts:
    """What the rewards made of some episodes.

    Attributes:
        results: For each reward, an unweighted result for each episode. `None` is a dropped term.
        problems: For each episode, what went wrong with each reward that failed on it.
        metrics: The values given to `log_metric`, by name.
        extras: For each episode, the values given to `log_extra`.
    """

    results: dict[str, list[EvaluateResult | None]]
    problems: list[dict[str, str]]
    extras: list[dict[str, Any]]
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @property
    def failures(self) -> dict[str, int]:
        """For each reward, how many episodes it failed on."""
        return {name: sum(name in problems for problems in self.problems) for name in self.results}


@dataclass
class Grading:
    """Writes one reward's results for a batch into `verdicts`: `start` submits the calls, and `finish` awaits them."""

    reward: Reward
    runner: Runner
    batch: Batch
    verdicts: Verdicts
    warned: set[str]  # the rewards whose first failure the user has been told of

    def start(self, rows: list[int], columns: Collection[str]) -> None:
        self._keywords = choose_keywords(self.reward, columns, self.batch.environments is not None)
        self._calls = [(part, self._submit(part)) for part in self._split(rows)]

    def finish(self) -> None:
        for rows, wait in self._calls:
            self._take(rows, wait())

    def _split(self, rows: list[int]) -> list[list[int]]:
        """Return the rows of each call."""
        if self.reward.per_group:
            groups: dict[int, list[int]] = {}
            for row in rows:
                groups.setdefault(self.batch.episodes[row].group, []).append(row)
            return list(groups.values())
        return [[row] for row in rows] if self.reward.is_bounded and not self.reward.whole_batch else [rows]

    def _submit(self, rows: list[int]) -> Callable[[], Outcome]:
        return self.runner.submit(RewardCall(self.batch.arguments(self._keywords, rows), len(rows)))

    def _take(self, rows: list[int], outcome: Outcome) -> None:
        if isinstance(outcome, Reply):
            self._record(rows, outcome)
        elif len(rows) == 1:
            self._record(rows, Reply([outcome]))
        elif self.reward.whole_batch or self.reward.per_group:
            whole = "group" if self.reward.per_group else "batch"
            self._report(outcome, f"the {whole} that starts with {self._describe(rows[0])}")
            self._record(rows, Reply([outcome] * len(rows)))
        else:
            # Trying each completion alone finds the ones at fault, and saves the others' scores.
            waits = [self._submit([row]) for row in rows]
            for row, wait in zip(rows, waits, strict=True):
                self._take([row], wait())
            self._report(outcome, f"no single completion, but on the batch that starts with {self._describe(rows[0])}")

    def _record(self, rows: list[int], reply: Reply) -> None:
        name, on_failure = self.reward.name, self.reward.on_failure
        for row, result in zip(rows, reply.results, strict=True):
            if isinstance(result, RewardFailure):
                self._report(result, self._describe(row))
                self.verdicts.problems[row][name] = result.problem
                result = None if isinstance(on_failure, str) else EvaluateResult(float(on_failure))
            self.verdicts.results[name][row] = result
            if result and result.reason:
                self.verdicts.extras[row][f"{name}/reason"] = result.reason
        for metric, value in reply.metrics:
            self.verdicts.metrics.setdefault(metric, []).append(value)
        for column, values in reply.extras.items():
            for row, extra in zip(rows, values, strict=True):
                self.verdicts.extras[row][column] = extra

    def _report(self, failure: RewardFailure, where: str) -> None:
        """Stop the run, or warn of the reward's first failure."""
        name, on_failure = self.reward.name, self.reward.on_failure
        message = f"The reward {name!r} failed on {where}: it {failure.problem.rstrip('.')}."
        if on_failure == "stop":
            cure = 'Mend it, or carry on past failures with Reward(function, on_failure="unscored" or a score).'
            raise RewardError(f"{message} {cure}") from failure.cause
        if name not in self.warned:
            self.warned.add(name)
            warn(f"{message} The run goes on (on_failure={on_failure!r}), counting in train/reward_failures/{name}.")

    def _describe(self, row: int) -> str:
        episode = self.batch.episodes[row]
        action = episode.steps[-1].action
        return f"sample {episode.sample.id!r} (completion {action if len(action) <= 80 else '…' + action[-80:]!r})"
