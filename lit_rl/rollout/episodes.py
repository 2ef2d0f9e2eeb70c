"""The episode loop: sample a turn, let the environment answer, and go on until each episode ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.keys import Key, generator
from lit_rl.observation import Observation
from lit_rl.rollout.play import Play
from lit_rl.samplers import Sampler
from lit_rl.types import Episode, Sampling


@dataclass
class EpisodeLoop:
    """Plays episodes side by side. Without a pool of environments, each is a single turn.

    Attributes:
        max_tokens: The most tokens in an episode, with its prompt.
        on_progress: Told often how many more tokens were drawn, and how many more episodes have ended. It may raise.
    """

    sampler: Sampler
    chat: ChatFormat
    sampling: Sampling
    max_tokens: float = inf
    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    pool: EnvironmentPool | None = None
    on_progress: Callable[[int, int], None] = lambda tokens, finished: None

    def play(self, batch: Observation, groups: Sequence[int], size: int, key: Callable[[int], Key]) -> list[Episode]:
        """`size` episodes of each of these prompts of the batch. `key` names a group's random numbers."""
        plays: list[Play] = []
        for group in groups:
            sample = batch.samples[group]
            start = Episode(sample, group, sample.prompt, batch.prompt_tokens(group))
            for member in range(size):
                plays.append(Play((*key(group), member), start, self.chat, self.sampling, self.max_tokens, self.limits))
        if self.pool is not None:
            self._open(self.pool, plays)
        sampling = self._submit(range(len(plays)), plays)
        acted: list[int] = []
        while sampling:
            progress = self.sampler.poll()
            self.on_progress(progress.tokens, 0)
            for completion in progress.completions:
                acted.append(sampling.pop(completion.episode))
                plays[acted[-1]].act(completion)
            # Environments answer together once the sampler has run dry, so that no clock decides what shares a batch.
            if acted and (self.pool is None or not (progress.running and sampling)):
                sampling |= self._answer(sorted(acted), plays)
                acted = []
        return [play.result() for play in plays]

    def _submit(self, places: Sequence[int], plays: list[Play]) -> dict[Key, int]:
        going = {plays[place].key: place for place in places if not plays[place].over}
        for place in going.values():
            self.sampler.submit(plays[place].request())
        return going

    def _answer(self, acted: list[int], plays: list[Play]) -> dict[Key, int]:
        if self.pool is not None:
            for place, reply in self.pool.step({place: plays[place].episode.steps[-1] for place in acted}).items():
                plays[place].observe(reply)
        over = [plays[place] for place in acted if plays[place].over]
        for play in over:
            self.sampler.forget(play.key)
        self.on_progress(0, len(over))
        return self._submit(acted, plays)

    def _open(self, pool: EnvironmentPool, plays: list[Play]) -> None:
        requests = []
        for play in plays:
            sample = play.episode.sample
            row = {**sample.metadata, "prompt": sample.prompt} if sample.prompt else dict(sample.metadata)
            requests.append((row, int(generator(play.key[:-1]).integers(2**31))))  # the group's key, so one seed
        for play, opening in zip(plays, pool.reset(requests), strict=True):
            play.begin(opening)
