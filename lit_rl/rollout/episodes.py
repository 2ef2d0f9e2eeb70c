"""The episode loop: sample a turn, let the environment answer, and go on until each episode ends."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf

from lit_rl.chat import ChatFormat, PromptTooLong, extend
from lit_rl.data.alignment import add_reward
from lit_rl.envs import EpisodeLimits, StepResult
from lit_rl.envs.pool import EnvironmentPool, Failure, Opening
from lit_rl.errors import require
from lit_rl.keys import Key, generator
from lit_rl.observation import Observation
from lit_rl.samplers import Completion, Request, Sampler
from lit_rl.types import Episode, EvaluateResult, Prompt, Sampling, Step, StepOutput, StopReason


@dataclass
class _Play:
    """An episode in progress. `observation` and its ids are what the policy reads before its next turn."""

    place: int
    key: Key
    episode: Episode
    history: Prompt
    observation: Prompt
    observation_ids: tuple[int, ...] = ()
    tools: list[dict] | None = None
    step_outputs: list[StepOutput] = field(default_factory=list)
    over: bool = False

    @property
    def context(self) -> tuple[int, ...]:
        return self.episode.context_ids + self.observation_ids

    def end(self, reason: StopReason, error: str | None = None) -> None:
        self.episode = replace(self.episode, stop_reason=reason, error=error)
        self.over = True

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Around the use of what the environment gave, at which a template or a tokenizer can raise anything."""
        try:
            yield
        except Exception:
            self.end(StopReason.ENVIRONMENT_ERROR, traceback.format_exc())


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
        plays: list[_Play] = []
        for group in groups:
            sample = batch.samples[group]
            episode = Episode(sample, group, sample.prompt, batch.prompt_tokens(group))
            for member in range(size):
                plays.append(_Play(len(plays), (*key(group), member), episode, sample.prompt, sample.prompt))
        if self.pool is not None:
            self._open(self.pool, plays)
        sampling = self._submit(plays)
        acted: list[_Play] = []
        while sampling:
            progress = self.sampler.poll()
            self.on_progress(progress.tokens, 0)
            for completion in progress.completions:
                acted.append(sampling.pop(completion.episode))
                self._act(acted[-1], completion)
            # Environments answer together once the sampler has run dry, so that no clock decides what shares a batch.
            if acted and (self.pool is None or not (progress.running and sampling)):
                sampling |= self._answer(sorted(acted, key=lambda play: play.place), plays)
                acted = []
        return [self._with_environment_rewards(play) for play in plays]

    def _submit(self, plays: list[_Play]) -> dict[Key, _Play]:
        going = {play.key: play for play in plays if not play.over}
        for play in going.values():
            self.sampler.submit(self._request(play))
        return going

    def _answer(self, acted: list[_Play], plays: list[_Play]) -> dict[Key, _Play]:
        if self.pool is not None:
            for place, reply in self.pool.step({play.place: play.episode.steps[-1] for play in acted}).items():
                with plays[place].failing_alone():
                    self._observe(plays[place], reply)
        over = [play for play in acted if play.over]
        for play in over:
            self.sampler.forget(play.key)
        self.on_progress(0, len(over))
        return self._submit(acted)

    def _open(self, pool: EnvironmentPool, plays: list[_Play]) -> None:
        requests = []
        for play in plays:
            sample = play.episode.sample
            row = {**sample.metadata, "prompt": sample.prompt} if sample.prompt else dict(sample.metadata)
            requests.append((row, int(generator(play.key[:-1]).integers(2**31))))  # the group's key, so one seed
        for play, opening in zip(plays, pool.reset(requests), strict=True):
            with play.failing_alone():
                self._begin(play, opening)

    def _begin(self, play: _Play, opening: Opening | Failure) -> None:
        if isinstance(opening, Failure):
            play.end(opening.reason, opening.traceback)
            return
        prompt = play.history = play.observation = opening.prompt or play.episode.prompt
        require(prompt, "The environment's reset gave no opening, and the row has no prompt. Supply one of them.")
        play.tools = opening.tools
        try:
            ids = tuple(self.chat.encode_prompt(prompt, opening.tools))
        except PromptTooLong:
            ids = ()
        play.episode = replace(play.episode, prompt=prompt, prompt_ids=ids)
        if not ids or len(ids) >= self.max_tokens:
            cure = "The opening leaves no room for a turn. Shorten it, or raise max_prompt_tokens or max_tokens."
            play.end(StopReason.OBSERVATION_TOO_LONG, cure)

    def _request(self, play: _Play) -> Request:
        prompt, context = play.episode.prompt_ids, play.context
        room = min(self.sampling.max_new_tokens, self.max_tokens - len(prompt) - len(context))
        require(room >= 1, f"Sample {play.episode.sample.id!r} leaves no room for a turn. Raise limits.max_tokens.")
        return Request(play.key, prompt, context, replace(self.sampling, max_new_tokens=int(room)), self.chat)

    def _act(self, play: _Play, completion: Completion) -> None:
        index = len(play.episode.steps)
        step = Step(
            system_index=index,
            turn_index=index,
            observation=play.observation,
            observation_ids=play.observation_ids,
            action=self.chat.decode(completion.tokens),
            action_ids=completion.tokens,
            logprobs=completion.logprobs,
            entropies=completion.entropies,
            stop_reason=completion.stop_reason,
        )
        play.episode = replace(play.episode, steps=(*play.episode.steps, step), final_observation=None)
        if self.pool is None:
            play.end(step.stop_reason)

    def _observe(self, play: _Play, reply: StepResult | Failure) -> None:
        if isinstance(reply, Failure):
            play.end(reply.reason, reply.traceback)
            return
        *earlier, step = play.episode.steps
        index = step.system_index if reply.turn_id is None else reply.turn_id
        steps = (*earlier, replace(step, turn_index=index))
        play.episode = replace(play.episode, steps=steps, final_observation=reply.observation)
        if reply.reward is not None:
            play.step_outputs.append(StepOutput(index, reply.reward))
        if reply.done or reply.observation is None:
            play.end(StopReason.DONE)
        elif len(steps) == self.limits.max_turns:
            play.end(StopReason.MAX_TURNS)
        else:
            room = min(self.limits.max_observation_tokens or inf, self.max_tokens)
            limit = None if room == inf else int(room)
            ids = self.chat.encode_observation(play.history, step.action_ids, reply.observation, play.tools, limit)
            play.history = extend(play.history, step.action, reply.observation)
            play.observation, play.observation_ids = reply.observation, tuple(ids)
            if len(ids) > (self.limits.max_observation_tokens or self.max_tokens):
                play.end(StopReason.OBSERVATION_TOO_LONG)
            elif len(play.episode.prompt_ids) + len(play.context) >= self.max_tokens:
                play.end(StopReason.MAX_TOKENS)

    def _with_environment_rewards(self, play: _Play) -> Episode:
        if self.pool is not None:  # an environment that rewards only success gives a failure 0
            play.episode = replace(play.episode, rewards={"environment": 0.0})
            with play.failing_alone():  # two turns may have one id
                play.episode = add_reward(play.episode, "environment", EvaluateResult(0.0, play.step_outputs))
        episode = play.episode
        if episode.error is not None:
            episode = replace(episode, score=None)
        if self.pool is not None and episode.steps and self.limits.failure_reward is not None:
            penalty = 0.0 if episode.error is None else self.limits.failure_reward  # GDPO compares term by term
            episode = add_reward(episode, "environment_failure", EvaluateResult(penalty))
        return episode
