"""Rewarding: which functions score which episodes, and how their verdicts become an episode's rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, Literal

from lit_rl.data import RLDataModule
from lit_rl.data.alignment import add_reward
from lit_rl.data.datamodule import Stage
from lit_rl.data.mixture import Name
from lit_rl.errors import require
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rewards.reward_set import RewardSet, Verdicts
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.episode import AGENT, finished
from lit_rl.runtime.interrupts import call_interruptibly
from lit_rl.types import Episode, Sample

# Under `limits.max_open`, the rewards that name `environments` run early, as episodes end, and the others run late.
Due = Literal["all", "early", "late"]


@dataclass(frozen=True)
class Rewarder:
    """The reward functions of one split of the data.

    Attributes:
        by_source: The rewards of each source of data. Those under `None` are for all other rows.
        measures: The functions that are only logged.
    """

    by_source: Mapping[Name, RewardSet] = field(default_factory=lambda: {None: RewardSet(None)})
    measures: RewardSet = field(default_factory=lambda: RewardSet(None))

    @property
    def weights(self) -> dict[str, float]:
        return {name: term.weight for rewards in self.by_source.values() for name, term in rewards.terms.items()}

    @property
    def reward_sets(self) -> list[RewardSet]:
        return [*self.by_source.values(), self.measures]

    def rewards_of(self, sample: Sample) -> RewardSet:
        return self.by_source.get(sample.source, self.by_source[None])

    def reward(
        self,
        episodes: Sequence[Episode],
        environments: Sequence[Any] | None,
        state: TrainerState,
        poll: Callable[[], None],
        due: Due = "all",
    ) -> Collection:
        """Return the episodes with their rewards. One that did not finish is shown to no function."""
        whole = Collection(list(episodes))
        wanted = [self.rewards_of(episode.sample) for episode in episodes]
        for rewards in dict.fromkeys(wanted):
            rows = [row for row, each in enumerate(wanted) if each is rewards and finished(episodes[row])]
            judged = [episodes[row] for row in rows]
            seen = None if environments is None else [environments[row] for row in rows]
            verdicts = call_interruptibly(partial(_part(rewards, due), judged, seen, state), poll)
            for place, row in enumerate(rows):
                episode = _with_verdicts(episodes[row], rewards, verdicts, place)
                if environments is not None and due != "early" and _lost_every_reward(episode, rewards):
                    episode = replace(episode, score=None)
                whole.episodes[row] = episode
            whole.add(Collection(metrics=verdicts.metrics, failures=verdicts.failures))
            if self.measures.terms:
                verdicts = call_interruptibly(partial(_part(self.measures, due), judged, seen, state), poll)
                whole.add(_measured(judged, verdicts))
                for row, problems in zip(rows, verdicts.problems, strict=True):
                    whole.episodes[row] = _with_problems(whole.episodes[row], problems)
        return whole

    def seen_together(self, samples: Sequence[Sample], group_size: int, max_open: int | None) -> int:
        """Return how many of these prompts' environments the early rewards must see alive at once."""
        most = 1
        for rewards in {*map(self.rewards_of, samples), self.measures}:
            for name, term in _part(rewards, "early").terms.items():
                if term.whole_batch or term.per_group:
                    option, groups = ("whole_batch", len(samples)) if term.whole_batch else ("per_group", 1)
                    most = max(most, groups * group_size)
                    require(
                        most <= (max_open or inf),
                        f"The reward {name!r} names `environments` and has {option}, so it needs {most} of them alive "
                        f"at once, but limits.max_open is {max_open}. Raise that, or remove {option}.",
                    )
        return most


def rewarders_for(
    splits: Sequence[Stage], usual: RewardSet, measures: RewardSet, data: RLDataModule | None, has_environment: bool
) -> dict[Stage, Rewarder]:
    """Give each source of each split its own rewards or the usual ones, and check them against its columns."""
    rewarders = {}
    made: dict[tuple[int, int], RewardSet] = {}  # Splits share these, with their workers and reward models.
    for split in splits:
        unlabelled = split == "predict" and data is not None
        logged = RewardSet(None) if split == "train" or unlabelled else measures
        by_source: dict[Name, RewardSet] = {}
        for name, source in data.sources(split).items() if data else ():
            assert data is not None
            rewards = usual
            if source.rewards is not None:
                key = id(source.rewards), id(source.reward_weights)
                rewards = made.setdefault(key, RewardSet(source.rewards, source.reward_weights))
            columns = data.columns(split, name)
            by_source[name] = rewards.where_possible(columns, has_environment) if unlabelled else rewards
            by_source[name].check_columns(columns, has_environment)
            logged.check_columns(columns, has_environment)
        by_source.setdefault(None, RewardSet(None) if unlabelled and by_source else usual)
        rewarders[split] = Rewarder(by_source, logged)
    return rewarders


def counted(episodes: Sequence[Episode], teaching: bool) -> list[bool]:
    """Say which episodes count: the scored ones, and under a term that teaches, groups that nothing means to reward.

    An episode whose reward failed stays out, and so does an unscored one that would lower its group's baseline.
    """
    scored = {episode.group for episode in episodes if episode.score is not None}

    def taught(episode: Episode) -> bool:
        return episode.group not in scored and episode.error is None and episode.rewards.keys() <= {AGENT}

    return [episode.score is not None or (teaching and taught(episode)) for episode in episodes]


def _part(rewards: RewardSet, due: Due) -> RewardSet:
    return rewards if due == "all" else rewards.split("environments")[0 if due == "early" else 1]


def _with_verdicts(episode: Episode, rewards: RewardSet, verdicts: Verdicts, place: int) -> Episode:
    if verdicts.extras[place]:
        episode = replace(episode, extras={**episode.extras, **verdicts.extras[place]})
    episode = _with_problems(episode, verdicts.problems[place])
    for name, results in verdicts.results.items():
        term = rewards.terms[name]
        episode = add_reward(episode, name, results[place], weight=term.weight, score_weight=term.score_weight)
    return episode


def _with_problems(episode: Episode, problems: dict[str, str]) -> Episode:
    return replace(episode, reward_failures={**episode.reward_failures, **problems}) if problems else episode


def _measured(episodes: list[Episode], verdicts: Verdicts) -> Collection:
    """Return the values that functions which are only logged gave the episodes."""
    for name, results in verdicts.results.items():
        totals = (add_reward(e, name, result).rewards[name] for e, result in zip(episodes, results, strict=True))
        verdicts.metrics[name] = [total for total in totals if total is not None]
    return Collection(metrics=verdicts.metrics, failures=verdicts.failures)


def _lost_every_reward(episode: Episode, rewards: RewardSet) -> bool:
    """Whether every reward function, and any agent, dropped its term, and no turn has a reward either."""
    terms = [reward for name, reward in episode.rewards.items() if name == AGENT or name in rewards.terms]
    return bool(terms) and all(reward is None for reward in [*terms, *(step.reward for step in episode.steps)])
