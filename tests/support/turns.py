"""Episodes whose turns are scripted."""

from lit_rl import Observation, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.rollout.episodes import EpisodeLoop
from lit_rl.samplers import Completion, Progress
from tests.support.templates import user

HI = [user("Hi")]


def add(numbers: list[int]):
    total = sum(numbers)
    numbers.clear()
    return total


class Script:
    """A sampler that says these turns."""

    def __init__(self, turns):
        self.turns = iter(turns)

    def submit(self, request):
        self.request = request

    def poll(self):
        ids = tuple(self.request.chat.tokenizer.encode(next(self.turns)))
        return Progress([Completion(self.request.episode, ids, None, None, StopReason.STOP_TOKEN, 0)], 0, 0)

    def forget(self, episode):
        pass


def play(environment, turns, tokenizer, prompt=HI, **columns):
    chat, limits = ChatFormat(tokenizer), EpisodeLimits(max_turns=1000)
    batch = Observation.from_samples([Sample(0, list(prompt) or "", metadata=columns)], chat)
    with EnvironmentPool(environment, limits, chat) as pool:
        (episode,) = EpisodeLoop(Script(turns), chat, Sampling(99), 10**6, limits, pool).play(
            batch, [0], 1, lambda _: ()
        )
    assert episode.error is None
    return episode
