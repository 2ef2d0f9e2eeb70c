"""The vocabulary.

A `Sample` is a row of data. Playing it once gives an `Episode`, which holds a `Step` for each assistant turn; a plain
completion is an episode of one step. A sample's episodes form a group, and all the groups of one training step form a
`Rollout`.
"""

from __future__ import annotations

from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from itertools import chain, pairwise
from math import fabs, nan
from typing import TYPE_CHECKING, Any, TypedDict

from lit_rl.errors import require

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]
TurnIndex = int | str
REFERENCE = "reference"  # the starting policy's name among the frozen models
NO_PARENT = -1  # the `Step.parent` of a turn that opens a context of its own
UNSET: Any = SUPPRESS  # the default that the config parser leaves out, where it would fill in any other
LARGEST_REWARD = 1e30  # leaves room for weights and sums in fp32, which ends at 3e38
A_REWARD = f"a finite number within ±{LARGEST_REWARD:g}"


def is_reward(value: Any) -> bool:
    try:
        return fabs(value) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError):
        return False


@dataclass(frozen=True, init=False)
class Sampling:
    """How the tokens of a turn are drawn. It knows which fields were set, so that the others can be inherited.

    Args:
        max_new_tokens: The most tokens in one turn, its stop token included. Unless it is set, a turn has 1,024, or
            what its prompt leaves of the model's positions.
        temperature: Divides the logits, for sampling and scoring alike. 0 is greedy, which only evaluation allows.
        top_p: Draw from the fewest likeliest tokens that reach this probability. 1 is off.
        top_k: Draw from this many likeliest tokens. 0 is off.
        stop: Strings that end a turn, besides the model's own stop tokens. The turn keeps the string.
    """

    max_new_tokens: int = 1024
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: str | list[str] | None = None

    def __init__(
        self,
        max_new_tokens: int = UNSET,
        temperature: float = UNSET,
        top_p: float = UNSET,
        top_k: int = UNSET,
        stop: str | list[str] | None = UNSET,
    ) -> None:
        given = zip(fields(Sampling), (max_new_tokens, temperature, top_p, top_k, stop), strict=True)
        # The instance holds only what was set, and the class supplies the defaults.
        vars(self).update({each.name: value for each, value in given if value is not UNSET})
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require(self.temperature >= 0, f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1 (off), not {self.top_p}.")
        require(self.top_k >= 0, f"top_k must be 0 (off) or more, not {self.top_k}.")
        require(all(self.stop_strings), "An empty stop string would end every turn at once. Remove it from stop.")

    def inheriting(self, other: Sampling) -> Sampling:
        """A copy in which the fields that were not set are the other's."""
        return Sampling(**vars(other) | vars(self))

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class StopReason(StrEnum):
    """Why a turn or an episode ended. An episode without an environment ends for its one turn's reason."""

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

    `source` is the name of its data, if the DataModule was given several by name.
    """

    id: int | str
    prompt: Prompt
    references: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None


@dataclass(frozen=True)
class StepOutput:
    """A reward for one assistant turn.

    Args:
        step_index: The turn's index, which it must equal: `0` is not `"0"`.
        base_reward: The reward.
        reason: Why, for whoever reads the episode.
    """

    step_index: TurnIndex
    base_reward: float
    reason: str | None = None


@dataclass(frozen=True)
class EvaluateResult:
    """A verdict on an episode.

    Args:
        score: The reward for the whole.
        step_outputs: Rewards for single turns.
    """

    score: float
    step_outputs: Sequence[StepOutput] | None = None

    @classmethod
    def from_record(cls, record: Any) -> EvaluateResult | None:
        """Read a mapping or an object with these fields, such as eval-protocol's. An invalid score gives `None`."""
        valid = _field(record, "is_score_valid")
        require(not isinstance(valid, str), f"is_score_valid must be true or false, not the text {valid!r:.80}.")
        if valid is not None and not valid:
            return None
        outputs = [
            StepOutput(_field(output, "step_index"), _field(output, "base_reward"), _field(output, "reason"))
            for output in _field(record, "step_outputs") or ()
        ]
        return cls(_field(record, "score"), outputs or None)


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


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
        rewards: Each source's unweighted total, by name. `None` is a dropped term.
        unmatched: How many step outputs named no turn.
        extras: What reward functions recorded with `log_extra`.
        error: The traceback, if the environment failed.
        forfeited: Whether it broke off through the policy's doing. It then gets the lowest reward, and at most 0.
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

    @property
    def context_ids(self) -> tuple[int, ...]:
        """Every token after the prompt."""
        return tuple(token for step in self.steps for token in (*step.observation_ids, *step.action_ids))

    @property
    def sequences(self) -> tuple[Episode, ...]:
        """The same turns in the same order, as episodes in which each turn has read all that comes before it."""
        starts = [place for place, step in enumerate(self.steps) if step.parent is not None]
        if not starts:
            return (self,)
        sequences = [replace(self, steps=self.steps[: starts[0]])]
        for start, end in pairwise([*starts, len(self.steps)]):
            first, *rest = self.steps[start:end]
            read = self.ids_through(start)[: -len(first.action_ids)]
            steps = (replace(first, parent=None, observation_ids=()), *rest)
            sequences.append(replace(self, prompt_ids=read, steps=steps))
        return tuple(sequences)

    def ids_through(self, turn: int) -> tuple[int, ...]:
        """All that a turn read, and then its action. Nothing for `NO_PARENT`."""
        parts = []
        while turn != NO_PARENT:
            step = self.steps[turn]
            parts += [step.action_ids, step.observation_ids if turn else self.prompt_ids + step.observation_ids]
            turn = turn - 1 if step.parent is None else step.parent
        return tuple(chain.from_iterable(reversed(parts)))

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
        return tuple(token for step in self.steps for token in step.action_ids)

    @property
    def action_rewards(self) -> list[float]:
        """A reward for each of `action_ids`: a turn's on its last token, and the score on the last of all."""
        rewards: list[float] = []
        for step in self.steps:
            rewards += [0.0] * (len(step.action_ids) - 1) + [step.reward or 0.0]
        if rewards:
            rewards[-1] += self.score or 0.0
        return rewards

    @property
    def total_reward(self) -> float | None:
        return None if self.score is None else self.score + sum(step.reward or 0.0 for step in self.steps)

    @property
    def truncated(self) -> bool:
        """Whether a token limit cut the episode's last turn off."""
        return bool(self.steps) and self.steps[-1].stop_reason == StopReason.LENGTH


@dataclass(frozen=True)
class Rollout:
    """All the episodes of one step, from all devices, with their numbers as tensors.

    A per-token tensor is `[episodes, tokens]`, and row i holds episode i's *action* tokens from the left. Prompts and
    observations have no column, so nothing can land on them. What lies outside `mask` means nothing.

    Attributes:
        episodes: The episodes, in batch order.
        group_ids: `[episodes]`, each episode's group.
        mask: True on the action tokens of the episodes that count: the scored ones, and any that need no reward.
        turns: The `system_index` of each token's turn.
        rewards: Rewards on their tokens. Advantage estimators see them less any KL penalty.
        sampler_logprobs: The sampler's log-probabilities, NaN where unknown.
        entropy: The entropy at each token when it was sampled.
        reward_weights: The weight of each name in `Episode.rewards`, or 1 if it has none here.
        old_logprobs: The trainer's own log-probabilities at the rollout's start.
        ref_logprobs: The reference's, if there is one.
        values: The critic's estimates at the rollout's start, if there is one.
        returns: The critic's targets.
        advantages: What the objective pushes each token by.
        entropy_threshold: Tokens at or above it keep their policy term.
        frozen_logprobs: Each frozen model's log-probabilities by name, the reference's among them.
        unpenalised_rewards: The rewards before the KL penalty, where one has been subtracted from `rewards`.
    """

    episodes: tuple[Episode, ...]
    group_ids: Tensor
    mask: Tensor
    turns: Tensor
    rewards: Tensor
    sampler_logprobs: Tensor
    entropy: Tensor
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    advantages: Tensor | None = None
    entropy_threshold: float | None = None
    frozen_logprobs: Mapping[str, Tensor] = field(default_factory=dict)
    unpenalised_rewards: Tensor | None = None

    @classmethod
    def from_episodes(
        cls,
        episodes: Sequence[Episode],
        device: torch.device | str = "cpu",
        reward_weights: Mapping[str, float] | None = None,
        counted: Sequence[bool] | None = None,
    ) -> Rollout:
        """`counted` says which episodes lie inside the mask. By default, the scored ones."""
        import torch  # here, so that reward workers can import this module quickly

        counted = counted or [episode.score is not None for episode in episodes]
        width = max([1, *(len(episode.action_ids) for episode in episodes)])

        def padded(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
            filled = [row + [0] * (width - len(row)) for row in rows]
            return torch.tensor(filled, dtype=dtype, device=device).view(len(rows), width)

        def sampled(name: str) -> Tensor:
            rows = [[x for s in e.steps for x in getattr(s, name) or [nan] * len(s.action_ids)] for e in episodes]
            return padded(rows, torch.float32)

        return cls(
            episodes=tuple(episodes),
            group_ids=torch.tensor([e.group for e in episodes], dtype=torch.long, device=device),
            mask=padded([[c] * len(e.action_ids) for c, e in zip(counted, episodes, strict=True)], torch.bool),
            turns=padded([[s.system_index for s in e.steps for _ in s.action_ids] for e in episodes], torch.long),
            rewards=padded([e.action_rewards for e in episodes], torch.float32),
            sampler_logprobs=sampled("logprobs"),
            entropy=sampled("entropies"),
            reward_weights=dict(reward_weights or {}),
        )

    @property
    def scored(self) -> Tensor:
        """`[episodes]`, which episodes count."""
        return self.mask.any(dim=1)

    @property
    def scores(self) -> Tensor:
        """`[episodes]`, the sum of each episode's rewards, NaN if it is unscored."""
        return self.rewards.where(self.mask, 0).sum(dim=1).where(self.scored, nan)

    def steps(self, index: int) -> list[Step]:
        """One episode's step records, with their value and advantage filled in where the rollout has them."""
        records = []
        for step in self.episodes[index].steps:
            tokens = self.mask[index] & (self.turns[index] == step.system_index)
            if self.values is not None and tokens.any():
                step = replace(step, value=self.values[index, tokens][0].item())
            if self.advantages is not None and tokens.any():
                step = replace(step, advantage=self.advantages[index, tokens].mean().item())
            records.append(step)
        return records


class StepReport(TypedDict):
    """What a module's `training_step`, `validation_step` and `test_step` return, the same on every rank."""

    rollout: Rollout
    metrics: dict[str, float]
