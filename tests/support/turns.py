"""Episodes whose turns are scripted."""

from lit_rl import Observation, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits
from lit_rl.samplers import Completion, Progress, Sampler
from tests.support.episodes import play_batch
from tests.support.templates import user

HI = [user("Hi")]


def add(numbers: list[int]):
    total = sum(numbers)
    numbers.clear()
    return total


class Script(Sampler):
    """A sampler that says these turns."""

    def __init__(self, turns):
        self.turns = iter(turns)

    def submit(self, request):
        self.request = request

    def poll(self):
        ids = tuple(self.request.chat.tokenizer.encode(next(self.turns)))
        return Progress([Completion(self.request.episode, ids, None, None, StopReason.STOP_TOKEN, 0)], 0, 0)

    def update_weights(self, policy, version):
        pass


def play(environment, turns, tokenizer, prompt=HI, **columns):
    chat, limits = ChatFormat(tokenizer), EpisodeLimits(max_turns=1000)
    batch = Observation.from_samples([Sample(0, list(prompt) or "", metadata=columns)], chat)
    (episode,) = play_batch(Script(turns), batch, Sampling(99), environment=environment, limits=limits)
    assert episode.error is None
    return episode
