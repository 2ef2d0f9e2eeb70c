"""Where rollouts come from: the policy as it is now, the sampler, the environment and the rewards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

from lightning import Trainer

from lit_rl.data import RecordedBatch
from lit_rl.data.loader import TrainingLoader
from lit_rl.errors import LitRLError, warn
from lit_rl.keys import Key, Stream
from lit_rl.models.networks import Networks
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.modules.phases import Phases
from lit_rl.modules.rates import last_step
from lit_rl.modules.settings import Settings
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rewards import RewardSet, TrainerState
from lit_rl.rollout.ahead import Ahead
from lit_rl.rollout.collector import Collection, Collector, Played
from lit_rl.rollout.dynamic import collect_with_spares
from lit_rl.rollout.episodes import EpisodeLoop
from lit_rl.rollout.floor import floored_by_group
from lit_rl.samplers import LocalSampler, RemoteSampler, Sampler
from lit_rl.types import Episode, Sampling

BySource = Mapping[str | None, RewardSet]
Timer = Callable[[str], AbstractContextManager]


@dataclass
class RolloutSource:
    """Lasts one run.

    Attributes:
        positions: The models' limit on an episode's tokens.
        cache_bytes: The sampler's memory, unless the settings name it.
        poll: Called often while sampling. One may raise `RolloutAbandoned`.
        on_progress: Told the tokens sampled, the episodes finished and the episodes in all.
    """

    settings: Settings
    networks: Networks
    positions: int | None
    cache_bytes: float
    poll: list[Callable[[], None]] = field(default_factory=list)
    on_progress: list[Callable[[int, int, int], None]] = field(default_factory=list)
    policy: PolicyCopy | None = None
    _ahead: dict[int, Ahead] = field(default_factory=dict)  # by the rollout's number
    _synced: bool = False  # whether a remote sampler has the weights as they are now

    def rollout(
        self, number: int, batch: Observation | RecordedBatch, rewards: BySource, trainer: Trainer, phase: Phases
    ) -> Collection:
        """The episodes to train on. Their random numbers follow from the rollout's number."""
        settings, self._synced = self.settings, False
        settings.check_sampler()  # a callback may have changed the sampling

        def collector(number: int) -> Collector:
            stream = Stream.TRAINING, number
            return self.collector(trainer, rewards, settings.sampling, settings.group_size, stream, phase=phase)

        def wait() -> Played:
            with phase("wait"):
                self._ahead[number].wait()
                return self._ahead.pop(number).result()

        def collect(groups: Sequence[int]) -> Collection:
            collection = collector(number).collect(batch, groups, wait if number in self._ahead else None)
            return replace(collection, episodes=floored_by_group(collection.episodes, rewards))

        if settings.max_staleness and isinstance(batch, Observation):
            self._sync(settings.sampler, trainer.global_step, phase)
            self._play_ahead(number, batch, collector, trainer)
        collection = collect_with_spares(collect, len(batch), settings.spare_prompts, settings.advantage.credit)
        if collection.passes:
            phase.tokens_per_pass = collection.tokens / collection.passes
        return collection

    def prepare_evaluation(self) -> None:
        """It may be of other weights, such as an average, from which no training episode may be drawn."""
        self._synced = False
        for ahead in self._ahead.values():
            ahead.wait()

    def collector(
        self,
        trainer: Trainer,
        rewards: BySource,
        sampling: Sampling,
        group_size: int,
        stream: Key,
        first: int = 0,
        phase: Phases | None = None,
    ) -> Collector:
        phase = phase or Phases(self.networks.backend, trainer)
        return Collector(
            open_sampler=partial(self._open, self.settings.sampler, trainer.global_step, phase),
            sampling=sampling,
            group_size=group_size,
            key=lambda place: (self.settings.seed, *stream, first + place),
            rewards=rewards,
            state=TrainerState(trainer.global_step, trainer.max_steps, trainer.current_epoch),
            environment=self.settings.environment,
            limits=self.settings.limits,
            positions=self.positions,
            ranks=Ranks(trainer.global_rank, trainer.world_size),
            phase=phase,
            poll=self.tell_waiting,
            on_progress=partial(_tell, self.on_progress),
        )

    def complete(self, batch: Observation, sampling: Sampling, version: int, key: Key) -> list[Episode]:
        """One turn for each prompt, with no environment or reward. It is on this rank alone, so with no engine."""
        given = self.settings.sampler
        local = given if isinstance(given, LocalSampler) else LocalSampler()
        with self.networks.backend.running(), self._open(local, version, lambda name: nullcontext()) as sampler:
            loop = EpisodeLoop(sampler, batch.chat, sampling, self.positions or inf)
            return loop.play(batch, range(len(batch)), 1, lambda place: (*key, place))

    def tell_waiting(self) -> None:
        _tell(self.poll)

    def close(self) -> None:
        for ahead in self._ahead.values():
            ahead.abandon()
        while self._ahead:
            self._ahead.popitem()[1].close()
        self.settings.sampler.teardown()

    def _play_ahead(
        self, number: int, batch: Observation, collector: Callable[[int], Collector], trainer: Trainer
    ) -> None:
        """Begin this rollout and those after it that may be under way, unless they are already."""
        sampler: Any = self.settings.sampler
        loader, groups = trainer.train_dataloader, range(len(batch) - self.settings.spare_prompts)
        if not isinstance(loader, TrainingLoader) or loader.trainer is None:
            raise LitRLError(
                "max_staleness reads batches ahead, which only an RLDataModule can give back after a resume. Pass one "
                "as `datamodule`, or set max_staleness to 0."
            )
        if number in self._ahead and not self._ahead[number].plays(collector(number), batch, groups):
            warn("A batch or its group size changed after its rollout had begun ahead, so it is sampled again.")
            self._ahead.pop(number).close()
        for later in range(number, number + self.settings.max_staleness + 1):
            if number < later == last_step(trainer):
                break
            if later not in self._ahead:
                try:
                    its_batch = loader.peek(later - number) if later > number else batch
                except LitRLError:  # which the loader raises again, once the steps before it are done
                    break
                apart = replace(collector(later), open_sampler=partial(_released, sampler.session()))
                self._ahead[later] = Ahead(apart, its_batch, groups)

    @contextmanager
    def _open(self, sampler: Sampler, version: int, phase: Timer) -> Iterator[Sampler]:
        with _released(sampler):
            self._sync(sampler, version, phase)
            yield sampler

    def _sync(self, sampler: Sampler, version: int, phase: Timer) -> None:
        networks, asked, remote = self.networks, self.settings.cache_gb, isinstance(sampler, RemoteSampler)
        if remote and self._synced:
            return
        self.policy = self.policy or PolicyCopy(
            networks.blueprint, networks.backend, networks.autocast, networks.policy.tuned, self.cache_bytes
        )
        self.policy.cache_bytes = self.cache_bytes if asked is None else asked * 1e9  # a callback may have changed it
        with phase("sync"):
            sampler.update_weights(self.policy, version)
        self._synced |= remote


@contextmanager
def _released(sampler: Sampler) -> Iterator[Sampler]:
    try:
        yield sampler
    finally:
        sampler.release()


def _tell(listeners: list[Callable[..., None]], *news: int) -> None:
    for listener in listeners:
        listener(*news)
