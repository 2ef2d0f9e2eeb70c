"""One episode as a state machine: `begin`, then `request`, `act` and `observe` for each turn, then `result`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

from lit_rl.chat import ChatFormat, PromptTooLong, extend
from lit_rl.chat.parsing import ParsedTurn, calls_in
from lit_rl.data.alignment import add_reward
from lit_rl.envs import EpisodeLimits, StepResult
from lit_rl.envs.failures import Failure
from lit_rl.envs.instance import Opening
from lit_rl.errors import require
from lit_rl.keys import Key
from lit_rl.observation import tools_of
from lit_rl.samplers import Completion, Request
from lit_rl.types import Episode, EvaluateResult, ModelInput, Prompt, Sampling, Step, StepOutput, StopReason

# The names among an episode's rewards that no reward function gave.
ENVIRONMENT = "environment"
FAILURE = "environment_failure"
AGENT = "agent"


def finished(episode: Episode) -> bool:
    """Whether the episode came to an end at which rewards can judge it, be that a limit."""
    return episode.error is None and not episode.forfeited


class OpenEpisode:
    """An episode in progress. `observation` and its tokens are what the policy reads before its next turn.

    Args:
        key: Names the episode, and its random numbers.
        record: The episode so far, which at first has only the row's prompt.
        max_tokens: The most tokens in the episode, with its prompt.
    """

    def __init__(
        self, key: Key, record: Episode, chat: ChatFormat, sampling: Sampling, max_tokens: float, limits: EpisodeLimits
    ) -> None:
        self.key = key
        self.record = record
        self.chat = chat
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.limits = limits
        self.history: Prompt = record.prompt
        self.observation: Prompt = record.prompt
        self.observation_input = ModelInput(())
        self.context = ModelInput(())  # every token after the prompt
        self.tools = tools_of(record.sample)
        self.parent: int | None = None  # of the next turn
        self.hint: tuple[int, ...] = ()  # to start the first turn with
        self.calls_made = 0
        self.step_outputs: list[StepOutput] = []
        self.has_environment = False
        self.over = False

    def begin(self, opening: Opening | Failure) -> None:
        """Take the environment's opening. An episode that gets none is a single turn."""
        self.has_environment = True
        if isinstance(opening, Failure):
            self._fail(opening)
            return
        if opening.tools:
            self.chat.require_readable_calls()
        with self._failing_alone():
            if opening.prompt or opening.tools or not self.record.prompt_ids:  # Otherwise the row's tokens stand.
                self._encode_opening(opening)
            if not 0 < len(self.record.prompt_ids) < self.max_tokens:
                cure = "The opening leaves no room for a turn. Shorten it, or raise max_prompt_tokens or max_tokens."
                self._fail(Failure(StopReason.OBSERVATION_TOO_LONG, cure))

    def request(self) -> Request:
        """Return the sampler's request for the next turn."""
        room = min(self.sampling.max_new_tokens, self.max_tokens - len(self.record.prompt_ids) - len(self.context))
        require(room >= 1, f"Sample {self.record.sample.id!r} leaves no room for a turn. Raise limits.max_tokens.")
        if self.hint and not self.record.steps:  # As part of the prompt, it runs once for the group and gets no loss.
            hint = self.hint[: int(room) - 1]
            self.record = replace(self.record, prompt_ids=self.record.prompt_ids + hint, hint_ids=hint)
            room -= len(hint)
        sampling = self.sampling
        if room < sampling.max_new_tokens:
            sampling = replace(sampling, max_new_tokens=int(room))
        return self._request(self.record.prompt_input, self.context, sampling)

    def act(self, completion: Completion) -> bool:
        """Take what was sampled, and say whether the turn is complete. If not, the next `request` continues it."""
        index = len(self.record.steps)
        turn = self._parse(completion)
        self.calls_made += len(calls_in(turn.message))
        self.context = self.context.followed_by(completion.tokens)
        step = Step(
            system_index=index,
            turn_index=index,
            observation=self.observation,
            observation_ids=self.observation_input.ids,
            observation_media=self.observation_input.media,
            **turn._asdict(),
            action_ids=completion.tokens,
            logprobs=completion.logprobs,
            entropies=completion.entropies,
            versions=completion.versions,
            stop_reason=completion.stop_reason,
            parent=self.parent,
        )
        self.record = replace(self.record, steps=(*self.record.steps, step), final_observation=None)
        if not self.has_environment:
            self._end(step.stop_reason)
        return True

    def observe(self, reply: StepResult | Failure) -> None:
        """Take the environment's answer to the last turn."""
        if isinstance(reply, Failure):
            self._fail(reply)
            return
        *earlier, step = self.record.steps
        index = step.system_index if reply.turn_id is None else reply.turn_id
        steps = (*earlier, replace(step, turn_index=index))
        self.record = replace(self.record, steps=steps, final_observation=reply.observation)
        if reply.reward is not None:
            self.step_outputs.append(StepOutput(index, reply.reward))
        if reply.done or reply.observation is None:
            self._end(StopReason.DONE)
        elif len(steps) == self.limits.max_turns:
            self._end(StopReason.MAX_TURNS)
        else:
            with self._failing_alone():
                self._read(step, reply.observation)

    @property
    def at_limit(self) -> bool:
        """Whether a limit ended the episode, so that its environment may have a last reward."""
        limits = StopReason.MAX_TURNS, StopReason.MAX_TOKENS, StopReason.OBSERVATION_TOO_LONG
        return finished(self.record) and self.record.stop_reason in limits

    def add_last_reward(self, reward: float | Failure | None) -> None:
        """Add what the environment gave at a limit to the last turn's reward."""
        if isinstance(reward, Failure):
            self._fail(reward)
        elif reward is not None:
            index = self.record.steps[-1].turn_index
            assert index is not None
            if self.step_outputs and self.step_outputs[-1].step_index == index:
                reward += self.step_outputs.pop().base_reward
            self.step_outputs.append(StepOutput(index, reward))

    def result(self) -> Episode:
        """Return the ended episode, with its environment's rewards."""
        if self.has_environment:
            with self._failing_alone():  # two turns may have one id, or one turn two rewards
                self._add_own_rewards()
        episode = self.record
        if not finished(episode):
            episode = replace(episode, score=None)
        if self.has_environment and self.limits.failure_reward is not None and (episode.forfeited or finished(episode)):
            penalty = self.limits.failure_reward if episode.forfeited else 0.0  # GDPO compares term by term
            episode = add_reward(episode, FAILURE, EvaluateResult(penalty))
        return episode

    def _request(self, prompt: ModelInput, context: ModelInput, sampling: Sampling) -> Request:
        media = (prompt + context).media if context.media else prompt.media
        return Request(self.key, prompt.ids, context.ids, sampling, self.chat, self.record.group, media=media)

    def _encode_opening(self, opening: Opening) -> None:
        prompt = self.history = self.observation = opening.prompt or self.record.prompt
        require(prompt, "The environment's reset gave no opening, and the row has no prompt. Supply one of them.")
        self.tools = opening.tools or tools_of(replace(self.record.sample, prompt=prompt))
        try:
            read = self.chat.prompt_input(prompt, self.tools)
        except PromptTooLong:
            read = ModelInput(())
        self.record = replace(self.record, prompt=prompt, prompt_ids=read.ids, prompt_media=read.media)

    def _parse(self, completion: Completion) -> ParsedTurn:
        if self.record.steps:
            return self.chat.parse_turn(completion.tokens, self.observation_input.ids, self.tools, self.calls_made)
        prompt, hint = self.record.prompt_ids, self.record.hint_ids
        return self.chat.parse_turn(hint + completion.tokens, prompt[: len(prompt) - len(hint)], self.tools)

    def _add_own_rewards(self) -> None:
        """An environment that rewards only success gives a failure 0."""
        self.record = replace(self.record, rewards={ENVIRONMENT: 0.0})
        self.record = add_reward(self.record, ENVIRONMENT, EvaluateResult(0.0, self.step_outputs))

    def _read(self, step: Step, observation: Prompt) -> None:
        room = min(self.limits.max_observation_tokens or inf, self.max_tokens)
        limit = None if room == inf else int(room)
        new = self.chat.observation_input(self.history, step.action_ids, observation, self.tools, limit, step.message)
        self.history = extend(self.history, step.message, observation)
        self.observation = observation
        self.observation_input = new
        self.context += new
        if len(new) > (self.limits.max_observation_tokens or self.max_tokens):
            self._end(StopReason.OBSERVATION_TOO_LONG)
        elif len(self.record.prompt_ids) + len(self.context) >= self.max_tokens:
            self._end(StopReason.MAX_TOKENS)

    def _end(self, reason: StopReason, error: str | None = None, forfeited: bool = False) -> None:
        self.record = replace(self.record, stop_reason=reason, error=error, forfeited=forfeited)
        self.over = True

    def _fail(self, failure: Failure) -> None:
        self._end(failure.reason, failure.traceback, bool(self.record.steps) and not failure.infrastructure)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """Fail only this episode if a template or a tokenizer raises at what the environment gave."""
        try:
            yield
        except Exception as error:
            self._fail(Failure.of(error))
