"""Plans for a scheduler on a sampler that finishes one turn at each poll."""

from lit_rl import Observation, Sample, Sampling, StopReason
from lit_rl.envs import EpisodeLimits
from lit_rl.ranks import Ranks
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers import Completion, Progress, Sampler
from tests.support.runs import TOKENIZER
from tests.support.sampling import CHAT

TURN = tuple(TOKENIZER.encode("a"))


class Engine(Sampler):
    """Finishes one turn at each poll, and records which were under way."""

    def __init__(self, lockstep=False):
        self.lockstep, self.running, self.batches = lockstep, [], []

    def submit(self, request):
        self.running.append(request.episode)

    def poll(self):
        self.batches.append(tuple(self.running))
        turn = Completion(self.running.pop(0), TURN, (0.0,), None, StopReason.LENGTH, (0,))
        return Progress([turn], 1, len(self.running))

    def update_weights(self, policy, version):
        pass


def batch_of(*turns):
    return Observation.from_samples([Sample(row, "c", metadata={"turns": n}) for row, n in enumerate(turns)], CHAT)


def plan_of(turns, environment, rewards=None, size=2, measures=None, **limits):
    rewarder = Rewarder({None: RewardSet(rewards)}, RewardSet(measures))
    limits = EpisodeLimits(**limits)
    return RolloutPlan(batch_of(*turns), (), Sampling(1), size, rewarder, environment=environment, limits=limits)


def collect(turns, environment, rewards=None, engine=None, size=2, poll=lambda: None, **options):
    """Play a prompt for each number of turns."""
    plan = plan_of(turns, environment, rewards, size, **options)
    return Scheduler(engine or Engine(), lambda: None, Ranks(), poll).collect(plan, plan.places)
