"""Drawing prompts by how likely their groups are to teach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from zlib import crc32

import numpy as np

from lit_rl.callbacks.steering import Ledger, SteeringCallback, count_prompts, readers_of
from lit_rl.data.mixture import Name
from lit_rl.data.order import Draw
from lit_rl.data.splits import Split
from lit_rl.data.steering import Groups
from lit_rl.errors import inform, require
from lit_rl.runs.outcomes import PromptOutcome, read_outcomes

CANDIDATES = 64  # for each prompt that is wanted, so that a draw costs the same for any size of data
SHARPNESS = 2  # the power of its chance to teach by which a prompt is weighed
SHARED_HALF_LIFE = 20  # steps, for the evidence of a source or of a value of `by`
OWN_HALF_LIFE = 3  # passes over the data, for a prompt's own evidence
OWN_MEMORY = 0.7  # the share of a prompt's evidence that outlasts its next group
SHARED_MEMORY = 0.99  # likewise, so that a large survey weighs no more than its last hundred groups


class Curriculum(SteeringCallback):
    """Draws prompts by how likely their group is to have unequal rewards, which it learns from the run's rollouts.

    A prompt is drawn in proportion to the square of that chance, and each source keeps its share of the batch. Old
    evidence fades. A reward with a continuous part, such as a length penalty, makes every group unequal, so the draw
    then stays about uniform. It needs a `group_size` of 2 or more. A checkpoint's evidence takes the place of `start`.

    Args:
        by: A column, such as a level or a topic. Rows with the same value share evidence, which helps before a prompt
            has been seen.
        start: A file from `lit-rl validate --output` on the training prompts, whose results are the first evidence.
    """

    def __init__(self, by: str | None = None, start: str | Path | None = None) -> None:
        self.by = by
        self.survey = start
        self._outcomes: list[PromptOutcome] = []

    def check(self, module: Any, most_rewards: int) -> None:
        require(
            module.settings.group_size > 1,
            "Curriculum looks for prompts whose episodes differ in reward, and a group of 1 never does. Set group_size "
            "to 2 or more.",
        )
        self._outcomes = read_outcomes(self.survey) if self.survey else []
        require(
            not self.survey or any(len(outcome.rewards) > 1 for outcome in self._outcomes),
            f"{self.survey} has one episode for each prompt, which can't show whether a group teaches. Make it with "
            "--model.val_samples 8.",
        )

    def start(self, sources: Mapping[Name, Split], batch_size: int) -> None:
        readers = readers_of(sources, self.by, "Curriculum's `by`") if self.by else {}
        steps_a_pass = sum(len(split.rows) for split in sources.values()) / batch_size
        half_life = max(SHARED_HALF_LIFE, OWN_HALF_LIFE * steps_a_pass)
        self._pools = {name: _Pool(split, readers.get(name), half_life) for name, split in sources.items()}
        self._prompts = count_prompts(sources)
        self._surveyed = list(self._match_survey()) if self.survey else []
        require(
            self._surveyed or not self.survey,
            f"{self.survey} has none of the training prompts. Make it with those as --data.val.",
        )

    def steer(self, step: int, draws: list[Draw], places: Sequence[int], rng: np.random.Generator) -> None:
        # A survey dates from the first step that is steered, and a checkpoint's evidence already includes it.
        if self._surveyed and not self._seen():
            for pool, row, teaches in self._surveyed:
                pool.add(row, teaches, step)
            inform(f"Curriculum starts from {len(self._surveyed):,} prompts of {self.survey}.")
        self._surveyed = []
        free = set(places)
        for name, pool in self._pools.items():
            own = [place for place, draw in enumerate(draws) if draw.source == name]
            wanted = [place for place in own if place in free]
            kept = [draws[place].row for place in own if place not in free]
            # Where the data has too few prompts, the last places stay as they are.
            for place, row in zip(wanted, pool.choose(step, len(wanted), kept, rng), strict=False):
                draws[place] = Draw(name, row)

    def learn(self, step: int, groups: Groups) -> dict[str, float]:
        judged = [(draw, episodes) for draw, episodes in groups if len(episodes) > 1]
        expected = [self._pools[draw.source].chances(np.array([draw.row]), step).item() for draw, _ in judged]
        for draw, episodes in judged:
            self._pools[draw.source].add(draw.row, len({each.total_reward for each in episodes}) > 1, step)
        metrics = {"curriculum/seen": self._seen() / self._prompts}
        return metrics | ({"curriculum/chance": fmean(expected)} if expected else {})

    def save(self) -> dict[str, Any]:
        return {name or "": [each.save() for each in pool.evidence] for name, pool in self._pools.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, pool in self._pools.items():
            for evidence, saved in zip(pool.evidence, state.get(name or "", ()), strict=False):
                evidence.restore(saved)

    def _seen(self) -> int:
        return sum(int(np.count_nonzero(pool.own.numbers[:, 1])) for pool in self._pools.values())

    def _match_survey(self) -> Iterator[tuple["_Pool", int, bool]]:
        """Yield a row for each training prompt that the survey has, with whether its group taught."""
        taught = {each.fingerprint: len(set(each.rewards)) > 1 for each in self._outcomes if len(each.rewards) > 1}
        for pool in self._pools.values():
            fingerprints = pool.split.prompts.fingerprints
            rows = fingerprints.distinct(pool.split.rows)
            for row in rows[np.isin(fingerprints.prompts[rows], list(taught))].tolist():
                yield pool, row, taught[fingerprints.prompts[row]]


class _Evidence(Ledger):
    """For each key: how many groups taught, how many there were, and the step at which those two last faded."""

    def __init__(self, keys: np.ndarray, half_life: float, memory: float) -> None:
        super().__init__(keys, 3)
        self._half_life = half_life
        self._memory = memory

    def chances(self, rows: np.ndarray, prior: np.ndarray | float, step: int) -> np.ndarray:
        """Return the mean of each row's Beta posterior, in which the prior counts as one group."""
        taught, groups = self._counts(self.entry_of[rows], step)
        return (taught + prior) / (groups + 1)

    def add(self, row: int, teaches: bool, step: int, weight: float) -> float:
        """Count a group with this weight, and return the share that the prior had in the row's chance before."""
        taught, groups = self._counts(self.entry_of[row], step)
        left = self._memory**weight
        self.numbers[self.entry_of[row]] = left * taught + weight * teaches, left * groups + weight, step
        return 1 / (float(groups) + 1)

    def _counts(self, entries: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        taught, groups, when = self.numbers[entries].T
        left = 0.5 ** ((step - when) / self._half_life)
        return taught * left, groups * left


class _Pool:
    """One source's prompts. The evidence of the source is the prior of each value of `by`, and that of its prompts."""

    def __init__(self, split: Split, reader: Callable[[int], Any] | None, half_life: float) -> None:
        self.split = split
        prompts = split.prompts.fingerprints.prompts
        self.own = _Evidence(prompts, half_life, OWN_MEMORY)
        self.evidence = [self.own]  # from the narrowest to the widest
        if reader:
            values = np.array([crc32(str(reader(row)).encode(errors="replace")) for row in range(len(prompts))])
            self.evidence.append(_Evidence(values, SHARED_HALF_LIFE, SHARED_MEMORY))
        self.evidence.append(_Evidence(np.zeros_like(prompts), SHARED_HALF_LIFE, SHARED_MEMORY))

    def chances(self, rows: np.ndarray, step: int) -> np.ndarray:
        chances: np.ndarray | float = 0.5
        for shared in self.evidence[:0:-1]:
            chances = shared.chances(rows, chances, step)
        return self.own.chances(rows, chances, step)

    def add(self, row: int, teaches: bool, step: int) -> None:
        """A group counts towards a prior only as far as it was drawn for that, or favourites would inflate it."""
        weight = 1.0
        for evidence in self.evidence:
            weight *= evidence.add(row, teaches, step, weight)

    def choose(self, step: int, count: int, kept: list[int], rng: np.random.Generator) -> Iterator[int]:
        """Yield rows by their weights, none with the prompt of another or of a kept one."""
        rows = rng.choice(self.split.rows, min(len(self.split.rows), CANDIDATES * count), replace=False)
        # Sorting by exponential noise over the weights draws without replacement.
        order = np.argsort(rng.exponential(size=len(rows)) / self.chances(rows, step) ** SHARPNESS)
        taken = {self.own.entry_of[row] for row in kept}
        for row in rows[order].tolist():
            if self.own.entry_of[row] not in taken and self.split.prompts.fits(row):
                taken.add(self.own.entry_of[row])
                yield row
