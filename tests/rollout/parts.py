"""A collector on a sampler that finishes one turn at each poll."""

from contextlib import nullcontext

from lit_rl import Observation, Sample, Sampling, StopReason
from lit_rl.envs import EpisodeLimits
from lit_rl.rewards import RewardSet, TrainerState
from lit_rl.rollout.collector import Collector
from lit_rl.samplers import Completion, Progress
from tests.support.sampling import CHAT, TOKENIZER

TURN = tuple(TOKENIZER.encode("a"))


class Engine:
    """Finishes one turn at each poll, and records which were under way."""

    def __init__(self, lockstep=False):
        self.lockstep, self.running, self.batches = lockstep, [], []

    def submit(self, request):
        self.running.append(request.episode)

    def poll(self):
        self.batches.append(tuple(self.running))
        turn = Completion(self.running.pop(0), TURN, (0.0,), None, StopReason.LENGTH, (0,))
        return Progress([turn], 1, len(self.running))

    def forget(self, episode):
        pass


def batch_of(*turns):
    return Observation.from_samples([Sample(row, "c", metadata={"turns": n}) for row, n in enumerate(turns)], CHAT)


def collector(environment, rewards=None, engine=None, size=2, options=None, **limits):
    return Collector(
        open_sampler=lambda: nullcontext(engine or Engine()),
        sampling=Sampling(1),
        group_size=size,
        key=lambda place: (place,),
        rewards={None: RewardSet(rewards)},
        state=TrainerState(0, 1, 0),
        environment=environment,
        limits=EpisodeLimits(**limits),
        **options or {},
    )


def collect(collector, *turns):
    return collector.collect(batch_of(*turns), range(len(turns)))
