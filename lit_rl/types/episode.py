"""A row of data, and an episode that plays it turn by turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain, pairwise
from typing import Any

from lit_rl.types.model_input import Media, ModelInput
from lit_rl.types.picture import Picture

Message = dict[str, Any]
Prompt = str | list[Message]
TurnIndex = int | str
NO_PARENT = -1  # the `Step.parent` of a turn that opens a context of its own


class StopReason(StrEnum):
    """Why a turn or an episode ended. An episode without an environment ends for its one turn's reason.

    A turn ends by "stop_token", "stop_string" or "length". An environment's episode ends as "done", or by "max_turns",
    "max_tokens", "observation_too_long", "environment_error" or "environment_timeout".
    """

    STOP_TOKEN = "stop_token"
    STOP_STRING = "stop_string"
    LENGTH = "length"

    DONE = "done"
    MAX_TURNS = "max_turns"
    MAX_TOKENS = "max_tokens"
    OBSERVATION_TOO_LONG = "observation_too_long"
    ENVIRONMENT_ERROR = "environment_error"
    ENVIRONMENT_TIMEOUT = "environment_timeout"


@dataclass(frozen=True)
class Sample:
    """One row of data. `metadata` holds every column but the prompt, and reward functions get them by name.

    `source` is the name of its data, if the DataModule was given several by name. The DataModule also gives
    it a `fingerprint`, which is the same for rows that pose the same problem.
    """

    id: int | str
    prompt: Prompt
    references: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    fingerprint: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Step:
    """One assistant turn: what the policy saw, what it did, and what came of it.

    Attributes:
        system_index: The turn's place in its episode, from 0.
        turn_index: What a `StepOutput` must name to reward this turn: the turn's id if it has one, else its place.
        observation: What was new before the turn: the prompt, or the environment's last reply.
        action: The turn's text, without special tokens but with any reasoning in its tags.
        reward: The weighted sum of the turn's step rewards, or `None` if it got none.
        logprobs: The sampler's log-probability of each action token, if known.
        value: The critic's estimate before the turn's first token.
        advantage: The mean advantage of the turn's tokens.
        observation_ids: The tokens between the previous action and this one. Empty on the first turn.
        action_ids: The very tokens that were sampled, the stop token included.
        entropies: The sampler's entropy at each action token, if known.
        stop_reason: Why the turn ended.
        versions: For each action token, the rollouts that the weights which drew it had been trained on, if known.
        parent: The turn that this one continues, where that isn't the previous one, as when an agent goes back in its
            history. Its observation then follows that turn. With -1 it follows nothing, and is the whole context.
        message: The turn as an assistant message: `content`, and any `reasoning_content`, `tool_calls` (in OpenAI's
            layout, with `arguments` as a dict) and `invalid_tool_calls` (each with an `id` and an `error`).
        reward_content: What reward functions get as its `content` in place of `action`, by a response template.
        observation_media: The pictures among `observation_ids`, with their places counted from its start.
    """

    system_index: int
    turn_index: TurnIndex | None = None
    observation: Prompt = ""
    action: str = ""
    reward: float | None = None
    logprobs: tuple[float, ...] | None = None
    value: float | None = None
    advantage: float | None = None
    observation_ids: tuple[int, ...] = ()
    action_ids: tuple[int, ...] = ()
    entropies: tuple[float, ...] | None = None
    stop_reason: StopReason = StopReason.STOP_TOKEN
    versions: tuple[int, ...] | None = field(default=None, compare=False)
    parent: int | None = None
    message: Message = field(default_factory=dict, hash=False)
    reward_content: str | None = None
    observation_media: tuple[Media, ...] = ()

    @property
    def observation_input(self) -> ModelInput:
        return ModelInput(self.observation_ids, self.observation_media)


@dataclass(frozen=True)
class Episode:
    """One play of a sample. Its tokens are the prompt, then each step's observation and action in turn.

    A turn has read all the tokens before it, unless a step has a `parent`. `sequences` gives what each turn did read.

    Attributes:
        sample: The row that was played.
        group: The sample's place in its batch, over all devices.
        prompt: The opening text or messages: the sample's, or those that the environment gave.
        prompt_ids: The opening's tokens.
        steps: The assistant turns. Empty only if the environment failed before the first.
        stop_reason: Why the episode ended.
        final_observation: The environment's reply to the last turn, which the policy never saw.
        score: The weighted sum of the scores for the whole episode, or `None` if it is unscored.
        rewards: Each reward's unweighted total, by name. `None` is a dropped term.
        unmatched: How many step outputs named no turn.
        extras: What reward functions recorded with `log_extra`.
        error: The traceback, if the environment failed.
        forfeited: Whether it broke off through the policy's doing. It then gets the lowest reward, and at most 0.
        prompt_media: What the opening's placeholder tokens stand for.
        hint_ids: The last of `prompt_ids`, if the first turn was given its start. That turn's `action` has their text.
        reward_failures: What went wrong with each reward function that failed on it, by name, such as "returned nan".
    """

    sample: Sample
    group: int
    prompt: Prompt
    prompt_ids: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    stop_reason: StopReason = StopReason.DONE
    final_observation: Prompt | None = None
    score: float | None = None
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    unmatched: int = 0
    extras: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    forfeited: bool = False
    prompt_media: tuple[Media, ...] = ()
    hint_ids: tuple[int, ...] = ()
    reward_failures: Mapping[str, str] = field(default_factory=dict)

    @property
    def prompt_input(self) -> ModelInput:
        return ModelInput(self.prompt_ids, self.prompt_media)

    @property
    def input(self) -> ModelInput:
        """The prompt and every token after it, with all their media. Take it from each of `sequences` to score it."""
        if not any(step.observation_media for step in self.steps):
            return self.prompt_input.followed_by(self.context_ids)
        return sum((step.observation_input.followed_by(step.action_ids) for step in self.steps), self.prompt_input)

    @property
    def pictures(self) -> tuple[Picture, ...]:
        """The pictures that the policy saw, in order: the opening's, and then those of each turn's observation."""
        return tuple(chain(self.prompt_input.pictures, *(step.observation_input.pictures for step in self.steps)))

    @property
    def context_ids(self) -> tuple[int, ...]:
        """Every token after the prompt."""
        return tuple(chain.from_iterable(ids for step in self.steps for ids in (step.observation_ids, step.action_ids)))

    @property
    def context_length(self) -> int:
        return sum(len(step.observation_ids) + len(step.action_ids) for step in self.steps)

    @property
    def sequences(self) -> tuple[Episode, ...]:
        """The same turns in the same order, as episodes in which each turn has read all that comes before it."""
        starts = [place for place, step in enumerate(self.steps) if step.parent is not None]
        if not starts:
            return (self,)
        sequences = [replace(self, steps=self.steps[: starts[0]])]
        for start, end in pairwise([*starts, len(self.steps)]):
            first, *rest = self.steps[start:end]
            read = self.input_through(start).between(0, -len(first.action_ids))
            steps = (replace(first, parent=None, observation_ids=(), observation_media=()), *rest)
            sequences.append(replace(self, prompt_ids=read.ids, prompt_media=read.media, steps=steps))
        return tuple(sequences)

    def input_through(self, turn: int) -> ModelInput:
        """Return all that a turn read and then its action, or nothing for `NO_PARENT`."""
        steps = []
        opening = ModelInput(())
        while turn != NO_PARENT:
            steps.append(step := self.steps[turn])
            opening = opening if turn else self.prompt_input
            turn = turn - 1 if step.parent is None else step.parent
        return replace(self, prompt_ids=opening.ids, prompt_media=opening.media, steps=tuple(steps[::-1])).input

    def ids_through(self, turn: int) -> tuple[int, ...]:
        """Return the ids of `input_through`."""
        return self.input_through(turn).ids

    @property
    def action_mask(self) -> tuple[bool, ...]:
        """Which of `context_ids` the policy chose."""
        return tuple(
            chosen
            for step in self.steps
            for chosen in [False] * len(step.observation_ids) + [True] * len(step.action_ids)
        )

    @property
    def action_ids(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(step.action_ids for step in self.steps))

    @property
    def action_length(self) -> int:
        return sum(len(step.action_ids) for step in self.steps)

    @property
    def turn_rewards(self) -> list[float]:
        """Each turn's reward, with the episode's score added to the last."""
        rewards = [step.reward or 0.0 for step in self.steps]
        if rewards:
            rewards[-1] += self.score or 0.0
        return rewards

    @property
    def action_rewards(self) -> list[float]:
        """A reward for each of `action_ids`: each of the `turn_rewards` on its turn's last token, and 0 elsewhere."""
        turns = zip(self.steps, self.turn_rewards, strict=True)
        return [each for step, reward in turns for each in [0.0] * (len(step.action_ids) - 1) + [reward]]

    @property
    def total_reward(self) -> float | None:
        return None if self.score is None else self.score + sum(step.reward or 0.0 for step in self.steps)

    @property
    def truncated(self) -> bool:
        """Whether a token limit cut the episode's last turn off."""
        return bool(self.steps) and self.steps[-1].stop_reason == StopReason.LENGTH
