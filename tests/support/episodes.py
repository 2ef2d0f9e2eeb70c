"""Episodes that a tiny model plays."""

from lit_rl import Observation, Sample, Sampling
from lit_rl.envs import EpisodeLimits
from lit_rl.ranks import Ranks
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.scheduler import Scheduler
from tests.support.networks import build
from tests.support.sampling import CHAT, Echo, make_sampler

TEXT = ["abc def gh", "c", "dd ee"]


def play_batch(sampler, batch, sampling, **plan):
    """The episodes that the scheduler makes of a batch, with no reward function."""
    policy = getattr(sampler, "_policy", None)  # `make_sampler` has given it one, at version 7
    plan = RolloutPlan(batch, (0,), sampling, state=TrainerState(7, 0, 0), **plan)
    return Scheduler(sampler, lambda: policy, Ranks()).collect(plan, plan.places).episodes


def play(environment=Echo, model=None, prompts=TEXT, size=4, limits=EpisodeLimits(), max_tokens=500, **options):
    batch = Observation.from_samples([Sample(row, prompt) for row, prompt in enumerate(prompts)], CHAT)
    sampler = make_sampler(model or build("llama"), **options)
    plan = {"group_size": size, "environment": environment, "limits": limits, "positions": max_tokens}
    return play_batch(sampler, batch, Sampling(5), **plan)


def replying(*replies):
    class Scripted:
        def reset(self, row, seed):
            self.replies = iter(replies)

        def step(self, text):
            return next(self.replies)

    return Scripted
