"""From a batch to scored episodes: each rank plays and rewards its share, and then all hold the whole."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from lit_rl.data import RecordedBatch
from lit_rl.data.alignment import add_reward
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.errors import LitRLError, RolloutAbandoned, require, warn
from lit_rl.keys import Key
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rewards import RewardSet, TrainerState
from lit_rl.rewards.reward_set import Verdicts
from lit_rl.rollout.agent_play import AGENT
from lit_rl.rollout.episodes import EpisodeLoop
from lit_rl.rollout.floor import finished
from lit_rl.runtime.interrupts import call_interruptibly
from lit_rl.samplers import Sampler
from lit_rl.types import Episode, Sample, Sampling

_REWARDING_EARLY = threading.Lock()  # plays run on several threads, and reward functions needn't be thread-safe


@dataclass
class Collection:
    """Episodes, and the numbers that their rewards asked to have logged."""

    episodes: list[Episode] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)  # of the environments, also in episodes that were dropped since
    tokens: int = 0  # that the sampler drew
    passes: int = 0  # that it took for them, as in `Progress`

    def add(self, other: "Collection") -> None:
        self.episodes += other.episodes
        self.errors += other.errors
        self.tokens += other.tokens
        self.passes += other.passes
        for name, values in other.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        for name, count in other.failures.items():
            self.failures[name] = self.failures.get(name, 0) + count

    def require_mostly_sound(self, played: int) -> None:
        if 2 * len(self.errors) > played:
            count = f"{len(self.errors)} of {played}"
            raise LitRLError(f"The environment failed in {count} episodes. First:\n{self.errors[0]}")


@dataclass
class Played:
    """A rank's episodes before their rewards, which may look into the environments.

    Attributes:
        closing: Closes the environments.
        early: The sampler's counts, and the numbers from the rewards that `max_open` made run during play.
    """

    episodes: list[Episode]
    environments: Sequence[Any] | None = None
    closing: ExitStack = field(default_factory=ExitStack)
    early: Collection = field(default_factory=Collection)


@dataclass
class Collector:
    """Collects episodes under one set of settings.

    Attributes:
        open_sampler: Gives the sampler the current weights, and releases it afterwards. Every rank calls it.
        key: Names the random numbers of the prompt at a place in the batch.
        rewards: Those of each source of data, and under `None` those of any other.
        positions: The model's limit on an episode's tokens.
        measures: Functions that are only logged.
        phase: Times a named part of the step.
        poll: Called often while sampling or waiting. It may raise `RolloutAbandoned`.
        on_progress: Told the tokens sampled, the episodes finished and the episodes in all, on this rank.
    """

    open_sampler: Callable[[], AbstractContextManager[Sampler]]
    sampling: Sampling
    group_size: int
    key: Callable[[int], Key]
    rewards: Mapping[str | None, RewardSet]
    state: TrainerState
    environment: EnvironmentFactory | None = None
    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    positions: int | None = None
    measures: RewardSet | None = None
    ranks: Ranks = field(default_factory=Ranks)
    phase: Callable[[str], AbstractContextManager] = lambda name: nullcontext()
    poll: Callable[[], None] = lambda: None
    on_progress: Callable[[int, int, int], None] = lambda tokens, finished, total: None

    def collect(
        self, batch: Observation | RecordedBatch, groups: Sequence[int], ahead: Callable[[], Played] | None = None
    ) -> Collection:
        """The episodes of these prompts of the batch, in order, the same on every rank.

        `ahead` waits for a `play` of them that began earlier.
        """
        share: Collection | Exception
        try:
            played = ahead() if ahead else self.play(batch, groups)
            with played.closing, self.phase("reward"):
                share = self._reward(played.episodes, played.environments)
            share.add(played.early)
        except (LitRLError, RolloutAbandoned) as error:
            share = error  # every rank raises it, so that together they can still save a checkpoint
        try:
            self.poll()  # a signal may have killed the processes behind these scores, or behind that error
        except (LitRLError, RolloutAbandoned) as error:
            share = error
        shares = self.ranks.gather(share if isinstance(share, Exception) else _without_rows(share))
        shares[self.ranks.rank] = share  # a copy has lost its cause
        whole = Collection()
        for share in shares:
            if isinstance(share, Exception):
                raise share
            whole.add(share)
        whole.episodes.sort(key=lambda episode: episode.group)
        whole.episodes = _with_rows(whole.episodes, batch, groups)
        whole.errors = [episode.error for episode in whole.episodes if episode.error is not None]
        if whole.errors:
            warn(
                "The environment failed in an episode. If the policy had acted, the episode is forfeited and gets the "
                "lowest reward, unless the error is a lit_rl.envs.InfrastructureError or a lost connection. "
                f"train/environment_failures counts these.\n{whole.errors[0]}",
                topic="environment failure",
            )
        return whole

    def play(self, batch: Observation | RecordedBatch, groups: Sequence[int]) -> Played:
        """This rank's share of these prompts. It may run on a thread, beside other plays."""
        groups = groups[self.ranks.rank :: self.ranks.size]
        if isinstance(batch, RecordedBatch):
            for episode in batch.episodes:
                tokens = len(episode.prompt_ids) + len(episode.context_ids)
                require(
                    tokens <= (self.positions or inf),
                    f"The recorded episode {episode.sample.id!r} has {tokens} tokens, but the model has only "
                    f"{self.positions} positions. Remove or shorten it.",
                )
            return Played([episode for episode in batch.episodes if episode.group in groups])
        with ExitStack() as closing:
            pool, early = None, Collection()
            if self.environment is not None:
                pool = EnvironmentPool(self.environment, self.limits, batch.chat, self.poll, self.positions)
                closing.enter_context(pool)
            with self.phase("sample"):
                episodes = self._play(batch, groups, pool, early)
            return Played(episodes, None if pool is None else pool.environments, closing.pop_all(), early)

    def _play(
        self, batch: Observation, groups: Sequence[int], pool: EnvironmentPool | None, early: Collection
    ) -> list[Episode]:
        tokens = ended = 0

        def count(more_tokens: int, more_ended: int) -> None:
            nonlocal tokens, ended
            tokens, ended = tokens + more_tokens, ended + more_ended
            self.poll()
            self.on_progress(tokens, ended, len(groups) * self.group_size)

        def reward_early(episodes: list[Episode], environments: Sequence[Any]) -> list[Episode]:
            rewarded = self._reward(episodes, environments, early=True)
            early.add(replace(rewarded, episodes=[]))
            return rewarded.episodes

        max_tokens = min(self.limits.max_tokens or inf, self.positions or inf)
        together = 1 if pool is None else self._seen_together([batch.samples[group] for group in groups])
        with self.open_sampler() as sampler:
            loop = EpisodeLoop(
                sampler, batch.chat, self.sampling, max_tokens, self.limits, pool, count, reward_early, together
            )
            episodes = loop.play(batch, groups, self.group_size, self.key)
        early.add(Collection(tokens=loop.tokens, passes=loop.passes))
        return episodes

    def _rewards_of(self, sample: Sample) -> RewardSet:
        return self.rewards.get(sample.source, self.rewards[None])

    def _due(self, rewards: RewardSet, early: bool) -> RewardSet:
        """Under `max_open`, those that name `environments` run early, as episodes end. All others run in `collect`."""
        if self.limits.max_open and self.environment is not None:
            return rewards.split("environments")[0 if early else 1]
        return RewardSet(None) if early else rewards

    def _seen_together(self, samples: list[Sample]) -> int:
        """How many environments the early rewards must see alive at once."""
        most = 1
        for rewards in filter(None, {*map(self._rewards_of, samples), self.measures}):
            for name, term in self._due(rewards, early=True).terms.items():
                if term.whole_batch or term.per_group:
                    option, groups = ("whole_batch", len(samples)) if term.whole_batch else ("per_group", 1)
                    most = max(most, groups * self.group_size)
                    require(
                        most <= (self.limits.max_open or inf),
                        f"The reward {name!r} names `environments` and has {option}, so it needs {most} of them alive "
                        f"at once, but limits.max_open is {self.limits.max_open}. Raise that, or remove {option}.",
                    )
        return most

    def _reward(self, episodes: list[Episode], environments: Sequence[Any] | None, early: bool = False) -> Collection:
        whole, wanted = Collection(list(episodes)), [self._rewards_of(episode.sample) for episode in episodes]
        for rewards in dict.fromkeys(wanted):
            rows = [row for row, each in enumerate(wanted) if each is rewards and finished(episodes[row])]
            verdicts = self._call(rewards, episodes, environments, rows, early)
            for place, row in enumerate(rows):
                episode = replace(episodes[row], extras={**episodes[row].extras, **verdicts.extras[place]})
                for name, results in verdicts.results.items():
                    weight, score_weight = rewards.terms[name].weight, rewards.terms[name].score_weight
                    episode = add_reward(episode, name, results[place], weight=weight, score_weight=score_weight)
                if environments is not None and not early and _lost_every_reward(episode, rewards):
                    episode = replace(episode, score=None)
                whole.episodes[row] = episode
            whole.add(Collection([], verdicts.metrics, verdicts.failures))
            if self.measures is not None:
                verdicts = self._call(self.measures, episodes, environments, rows, early)
                whole.add(_measured([episodes[row] for row in rows], verdicts))
        return whole

    def _call(
        self, rewards: RewardSet, episodes: list[Episode], environments: Any, rows: list[int], early: bool
    ) -> Verdicts:
        due, judged = self._due(rewards, early), [episodes[row] for row in rows]
        theirs = None if environments is None else [environments[row] for row in rows]

        def call() -> Verdicts:
            with _REWARDING_EARLY if early and due.terms else nullcontext():
                return due(judged, theirs, self.state)

        return call_interruptibly(call, self.poll)


def _measured(episodes: list[Episode], verdicts: Verdicts) -> Collection:
    """What functions that are only logged made of the episodes."""
    for name, results in verdicts.results.items():
        totals = (add_reward(e, name, result).rewards[name] for e, result in zip(episodes, results, strict=True))
        verdicts.metrics[name] = [total for total in totals if total is not None]
    return Collection([], verdicts.metrics, verdicts.failures)


def _without_rows(share: Collection) -> Collection:
    """Every rank has the batch, so its columns needn't travel."""
    return replace(share, episodes=[replace(episode, sample=Sample(0, "")) for episode in share.episodes])


def _with_rows(episodes: list[Episode], batch: Observation | RecordedBatch, groups: Sequence[int]) -> list[Episode]:
    if isinstance(batch, RecordedBatch):
        samples = [episode.sample for episode in batch.episodes if episode.group in groups]
    else:
        samples = [batch.samples[episode.group] for episode in episodes]
    return [replace(episode, sample=sample) for episode, sample in zip(episodes, samples, strict=True)]


def _lost_every_reward(episode: Episode, rewards: RewardSet) -> bool:
    """Whether every reward function, and any agent, dropped its term, and no turn has a reward either."""
    terms = [reward for name, reward in episode.rewards.items() if name == AGENT or name in rewards.terms]
    return bool(terms) and all(reward is None for reward in [*terms, *(step.reward for step in episode.steps)])
