"""The scheduler: it passes each episode between the sampler and its environment, until all have ended."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits
from lit_rl.envs.instance import Opening
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.keys import Key, generator
from lit_rl.observation import Observation
from lit_rl.rollout.agent_play import AgentPlay
from lit_rl.rollout.play import Play
from lit_rl.runtime.open_files import allow_open_files
from lit_rl.samplers import Completion, Sampler
from lit_rl.types import Episode, Sampling


@dataclass
class EpisodeLoop:
    """Plays episodes side by side. Without a pool of environments, each is a single turn.

    Attributes:
        max_tokens: The most tokens in an episode, with its prompt.
        on_progress: Told often how many more tokens were drawn, and how many more episodes have ended. It may raise.
        before_closing: Under `limits.max_open`, environments close as their episodes end. This gets both first, and
            gives the episodes back.
        together: It gets episodes in whole runs of this many, which must fit in `limits.max_open`.
        tokens: How many the sampler has drawn so far.
        passes: The forward passes that it took for them, summed over rows, or 0 if it doesn't say.
    """

    sampler: Sampler
    chat: ChatFormat
    sampling: Sampling
    max_tokens: float = inf
    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    pool: EnvironmentPool | None = None
    on_progress: Callable[[int, int], None] = lambda tokens, finished: None
    before_closing: Callable[[list[Episode], list[Any]], list[Episode]] = lambda episodes, environments: episodes
    together: int = 1
    tokens: int = field(default=0, init=False)
    passes: int = field(default=0, init=False)

    def play(self, batch: Observation, groups: Sequence[int], size: int, key: Callable[[int], Key]) -> list[Episode]:
        """`size` episodes of each of these prompts of the batch. `key` names a group's random numbers."""
        allow_open_files()
        plays: list[Play] = []
        kind = AgentPlay if self.pool is not None and self.pool.holds_agents else Play
        limits = replace(self.limits, max_turns=self.limits.turns_for(self.pool.factory if self.pool else None))
        for group in groups:
            sample = batch.samples[group]
            start = Episode(sample, group, sample.prompt, batch.prompt_tokens(group))
            for member in range(size):
                plays.append(kind((*key(group), member), start, self.chat, self.sampling, self.max_tokens, limits))
        return _Scheduler(self, plays).run()


class _Scheduler:
    """One call of `EpisodeLoop.play`.

    Each episode advances at its own pace, unless the sampler asks for lockstep. Then the sampler runs dry, all
    environments answer, and the answers are taken in the episodes' order, so that no clock decides what shares a batch.
    """

    def __init__(self, loop: EpisodeLoop, plays: list[Play]) -> None:
        self._loop, self._sampler, self._pool, self._plays = loop, loop.sampler, loop.pool, plays
        self._lockstep = loop.pool is not None and getattr(loop.sampler, "lockstep", False)
        self._going = {place: self._episode(place, play) for place, play in enumerate(plays)}
        self._sampling: dict[Key, int] = {}
        self._ended: dict[int, Episode] = {}
        self._unclosed: defaultdict[int, list[int]] = defaultdict(list)  # ended episodes, by their run of `together`

    def run(self) -> list[Episode]:
        self._resume(dict.fromkeys(self._going))
        if self._pool is not None:
            self._pool.open([_row_and_seed(play) for play in self._plays])
        while self._going or (self._pool is not None and self._pool.busy):
            if self._sampling:
                self._resume(self._completions())
            if self._pool is not None:
                self._resume(self._answers(self._pool))
                while self._lockstep and self._pool.busy:
                    self._resume(self._answers(self._pool))
        return [self._ended[place] for place in range(len(self._plays))]

    def _episode(self, place: int, play: Play) -> Generator[None, Any, None]:
        """An episode's course. Each `yield` waits for the answer to what was asked just before."""
        pool = self._pool
        if pool is not None:
            play.begin((yield))
        while not play.over:
            request = replace(play.request(), group=play.episode.group)
            self._sampling[request.episode] = place
            self._sampler.submit(request)
            if not play.act((yield)):
                continue
            if pool is not None:
                pool.step(place, play.episode.steps[-1])
                play.observe((yield))
            if play.over or play.key != request.episode:
                self._sampler.forget(request.episode)
        if pool is not None and play.at_limit:
            pool.reward_at_limit(place, play.episode.stop_reason)
            play.add_last_reward((yield))

    def _completions(self) -> dict[int, Completion]:
        completions: dict[int, Completion] = {}
        while True:
            progress = self._sampler.poll()
            self._loop.tokens += progress.tokens
            self._loop.passes += progress.passes
            self._loop.on_progress(progress.tokens, 0)
            completions |= {self._sampling.pop(each.episode): each for each in progress.completions}
            if not (self._lockstep and progress.running and self._sampling):
                return completions

    def _answers(self, pool: EnvironmentPool) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        while True:
            new = pool.answers(wait=not self._sampling or (self._lockstep and pool.busy))
            answers |= new
            if any(isinstance(each, Opening) and not each.lockstep for each in new.values()):
                self._lockstep = False
            if not (self._lockstep and pool.busy):
                return answers

    def _resume(self, answers: Mapping[int, Any]) -> None:
        ended = []
        for place in sorted(answers):
            try:
                self._going[place].send(answers[place])
            except StopIteration:
                del self._going[place]
                self._ended[place] = self._plays[place].result()
                ended.append(place)
        if ended:
            self._loop.on_progress(0, len(ended))
            if self._pool is not None and self._loop.limits.max_open:
                self._close(self._pool, ended)
            elif self._pool is not None and self._pool.holds_agents:  # which leave nothing for a reward to look into
                for place in ended:
                    self._pool.close(place)

    def _close(self, pool: EnvironmentPool, ended: list[int]) -> None:
        places, together = [], self._loop.together
        for place in ended:
            self._unclosed[place // together].append(place)
            if len(self._unclosed[place // together]) == together:
                places += sorted(self._unclosed.pop(place // together))
        episodes = self._loop.before_closing(
            [self._ended[place] for place in places], [pool.exposed(p) for p in places]
        )
        for place, episode in zip(places, episodes, strict=True):
            self._ended[place] = episode
            pool.close(place)


def _row_and_seed(play: Play) -> tuple[dict, int]:
    sample = play.episode.sample
    row = {**sample.metadata, "prompt": sample.prompt} if sample.prompt else dict(sample.metadata)
    return row, int(generator(play.key[:-1]).integers(2**31))  # the group's key, so one seed
