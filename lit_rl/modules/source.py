"""Where rollouts come from: the policy as it is now, the sampler, the environment and the rewards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from lightning import Trainer

from lit_rl.data import RecordedBatch
from lit_rl.keys import Key, Stream
from lit_rl.models.networks import Networks
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.modules.phases import Phases
from lit_rl.modules.settings import Settings
from lit_rl.observation import Observation
from lit_rl.ranks import Ranks
from lit_rl.rewards import RewardSet, TrainerState
from lit_rl.rollout.collector import Collection, Collector
from lit_rl.rollout.dynamic import collect_with_spares
from lit_rl.rollout.episodes import EpisodeLoop
from lit_rl.samplers import Sampler
from lit_rl.types import Episode, Sampling

BySource = Mapping[str | None, RewardSet]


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

    def rollout(
        self, number: int, batch: Observation | RecordedBatch, rewards: BySource, trainer: Trainer, phase: Phases
    ) -> Collection:
        """The episodes to train on. Their random numbers follow from the rollout's number."""
        settings = self.settings
        collector = self.collector(trainer, rewards, settings.sampling, settings.group_size, (Stream.TRAINING, number))
        collect = partial(replace(collector, phase=phase).collect, batch)
        return collect_with_spares(collect, len(batch), settings.spare_prompts, settings.advantage.credit)

    def collector(
        self, trainer: Trainer, rewards: BySource, sampling: Sampling, group_size: int, stream: Key, first: int = 0
    ) -> Collector:
        return Collector(
            open_sampler=partial(self.open_sampler, trainer.global_step),
            sampling=sampling,
            group_size=group_size,
            key=lambda place: (self.settings.seed, *stream, first + place),
            rewards=rewards,
            state=TrainerState(trainer.global_step, trainer.max_steps, trainer.current_epoch),
            environment=self.settings.environment,
            limits=self.settings.limits,
            positions=self.positions,
            ranks=Ranks(trainer.global_rank, trainer.world_size),
            phase=Phases(self.networks.backend, trainer),
            poll=partial(_tell, self.poll),
            on_progress=partial(_tell, self.on_progress),
        )

    def complete(self, batch: Observation, sampling: Sampling, version: int, key: Key) -> list[Episode]:
        """One turn for each prompt, on this rank alone, with no environment or reward."""
        with self.networks.backend.running(), self.open_sampler(version) as sampler:
            loop = EpisodeLoop(sampler, batch.chat, sampling, self.positions or inf)
            return loop.play(batch, range(len(batch)), 1, lambda place: (*key, place))

    @contextmanager
    def open_sampler(self, version: int) -> Iterator[Sampler]:
        networks, sampler, asked = self.networks, self.settings.sampler, self.settings.cache_gb
        self.policy = self.policy or PolicyCopy(
            networks.blueprint, networks.backend, networks.autocast, networks.policy.tuned, self.cache_bytes
        )
        self.policy.cache_bytes = self.cache_bytes if asked is None else asked * 1e9  # a callback may have changed it
        try:
            sampler.update_weights(self.policy, version)
            yield sampler
        finally:
            sampler.release()


def _tell(listeners: list[Callable[..., None]], *news: int) -> None:
    for listener in listeners:
        listener(*news)
