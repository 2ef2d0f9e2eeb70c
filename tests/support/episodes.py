"""Episodes that a tiny model plays."""

from lit_rl import Observation, Sample, Sampling
from lit_rl.envs import EpisodeLimits
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.rollout.episodes import EpisodeLoop
from tests.support.networks import build
from tests.support.sampling import CHAT, Echo, make_sampler

TEXT = ["abc def gh", "c", "dd ee"]


def play(environment=Echo, model=None, prompts=TEXT, size=4, limits=EpisodeLimits(), max_tokens=500, **options):
    batch = Observation.from_samples([Sample(row, prompt) for row, prompt in enumerate(prompts)], CHAT)
    with EnvironmentPool(environment, limits, CHAT) as pool:
        loop = EpisodeLoop(
            make_sampler(model or build("llama"), **options), CHAT, Sampling(5), max_tokens, limits, pool
        )
        return loop.play(batch, range(len(prompts)), size, lambda group: (0, group))


def replying(*replies):
    class Scripted:
        def reset(self, row, seed):
            self.replies = iter(replies)

        def step(self, text):
            return next(self.replies)

    return Scripted
