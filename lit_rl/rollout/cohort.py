"""Groups that began together. Their episodes pass between the sampler and one pool of environments."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lit_rl.envs.instance import Opening
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.keys import Key, generator
from lit_rl.rollout.agent_episode import OpenAgentEpisode
from lit_rl.rollout.buffer import Group, GroupState
from lit_rl.rollout.episode import OpenEpisode
from lit_rl.runtime.open_files import allow_open_files
from lit_rl.samplers import Completion, Sampler
from lit_rl.types import Episode


class Cohort:
    """Plays some groups of one plan. An episode is known by its slot, which is its place among all of theirs.

    Each episode advances at its own pace, unless the sampler asks for lockstep. Then the sampler runs dry, all
    environments answer, and the answers are taken in the episodes' order, so that no clock decides what shares a batch.

    Attributes:
        sampling: The slot of each episode whose turn is with the sampler, by the episode's key.
    """

    def __init__(self, groups: Sequence[Group], sampler: Sampler, poll: Callable[[], None]) -> None:
        self.groups = groups
        self.sampling: dict[Key, int] = {}
        self.lockstep = False
        self._plan = groups[0].plan
        self._sampler = sampler
        self._poll = poll
        self._pool: EnvironmentPool | None = None
        self._courses: dict[int, Generator[None, Any, Episode]] = {}
        self._completions: dict[int, Completion] = {}
        self._together = 1  # how many ended episodes the early rewards must see at once
        self._unclosed: defaultdict[int, dict[int, Episode]] = defaultdict(dict)  # by their run of so many

    def begin(self) -> None:
        """Ask the sampler for each episode's first turn, or its environment for the opening."""
        allow_open_files()
        plan = self._plan
        batch = plan.observation
        if plan.closes_early:
            samples = [batch.samples[group.place] for group in self.groups]
            self._together = plan.rewarder.seen_together(samples, plan.group_size, plan.limits.max_open)
        if plan.environment is not None:
            pool = EnvironmentPool(plan.environment, plan.limits, batch.chat, self._poll, plan.positions)
            self._pool = pool.__enter__()  # One that fails to start has nothing to close.
            self.lockstep = self._sampler.lockstep and not plan.overlaps
        kind = OpenAgentEpisode if self._pool and self._pool.holds_agents else OpenEpisode
        limits = replace(plan.limits, max_turns=plan.limits.turns_for(plan.environment))
        openings = []
        for group in self.groups:
            group.pool = self._pool
            sample = batch.samples[group.place]
            prompt = batch.prompt_input(group.place)
            start = Episode(sample, group.place, sample.prompt, prompt.ids, prompt_media=prompt.media)
            for member in range(plan.group_size):
                episode = kind((*group.id, member), start, batch.chat, plan.sampling, plan.max_tokens, limits)
                episode.hint = batch.hints[group.place]
                slot = len(self._courses)
                self._courses[slot] = self._course(slot, episode)
            if self._pool:
                row = {**sample.metadata, "prompt": sample.prompt} if sample.prompt else dict(sample.metadata)
                openings += [(row, int(generator(group.id).integers(2**31)))] * plan.group_size
        self._resume(dict.fromkeys(self._courses))
        if self._pool:
            self._pool.open(openings)

    def take(self, completions: Sequence[Completion]) -> None:
        """Keep those of the sampler's completions that are this cohort's, for the next `advance`."""
        for completion in completions:
            if completion.episode in self.sampling:
                self._completions[self.sampling.pop(completion.episode)] = completion

    def advance(self, may_wait: bool) -> None:
        """Hand each episode what has come for it. With `may_wait`, wait a moment if none is with the sampler."""
        completions, self._completions = self._completions, {}
        self._resume(completions)
        if self._pool:
            self._resume(self._answers(self._pool, may_wait and not self.sampling))
            while self.lockstep and self._pool.busy:
                self._resume(self._answers(self._pool, True))
        if not self._courses and not (self._pool and self._pool.busy):
            for group in self.groups:
                group.state = GroupState.PLAYED

    def fail(self, error: BaseException) -> None:
        """Give the groups up. Their environments close now, since others may be waiting for their room."""
        try:
            if self._pool:
                self._pool.__exit__()
        finally:
            for group in self.groups:
                group.pool = None
                group.error = error
                group.state = GroupState.FAILED

    def _course(self, slot: int, episode: OpenEpisode) -> Generator[None, Any, Episode]:
        """Play one episode. Each `yield` waits for the answer to what was asked just before."""
        pool = self._pool
        if pool:
            episode.begin((yield))
        while not episode.over:
            request = episode.request()
            self.sampling[request.episode] = slot
            self._sampler.submit(replace(request, priority=self._plan.key))
            if not episode.act((yield)):
                continue
            if pool:
                pool.step(slot, episode.record.steps[-1])
                episode.observe((yield))
            if episode.over or episode.key != request.episode:
                self._sampler.forget(request.episode)
        if pool and episode.at_limit:
            pool.reward_at_limit(slot, episode.record.stop_reason)
            episode.add_last_reward((yield))
        return episode.result()

    def _answers(self, pool: EnvironmentPool, wait: bool) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        while True:
            new = pool.answers(wait or (self.lockstep and pool.busy))
            answers |= new
            if any(isinstance(answer, Opening) and not answer.lockstep for answer in new.values()):
                self.lockstep = False
            if not (self.lockstep and pool.busy):
                return answers

    def _resume(self, answers: Mapping[int, Any]) -> None:
        ended = {}
        for slot in sorted(answers):
            try:
                self._courses[slot].send(answers[slot])
            except StopIteration as end:
                del self._courses[slot]
                ended[slot] = end.value
        if self._pool and self._plan.closes_early:
            ended = self._reward_early(self._pool, ended)
        for slot, episode in ended.items():
            group, member = divmod(slot, self._plan.group_size)
            self.groups[group].episodes[member] = episode
            if self._pool and (self._plan.closes_early or self._pool.holds_agents):  # an agent leaves nothing to see
                self._pool.close(slot)

    def _reward_early(self, pool: EnvironmentPool, ended: dict[int, Episode]) -> dict[int, Episode]:
        """Run the rewards that look into environments, and return the episodes whose environments may now close."""
        ready: dict[int, Episode] = {}
        for slot, episode in ended.items():
            run = slot // self._together
            self._unclosed[run][slot] = episode
            if len(self._unclosed[run]) == self._together:
                ready |= sorted(self._unclosed.pop(run).items())
        environments = [pool.exposed(slot) for slot in ready]
        rewarded = self._plan.rewarder.reward([*ready.values()], environments, self._plan.state, self._poll, "early")
        self.groups[0].early.add(replace(rewarded, episodes=[]))
        return dict(zip(ready, rewarded.episodes, strict=True))
