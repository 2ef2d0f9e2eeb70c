"""Reads recorded episodes: rows of `messages` and an `evaluation_result`, as eval-protocol writes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import Any, Self

import torch
from torch import Tensor

from lit_rl.chat.turns import TurnEncoder
from lit_rl.data.alignment import add_reward, align_step_rewards
from lit_rl.data.formats.conversations import is_action, read_messages, role_of
from lit_rl.data.formats.recorded_tokens import action_tokens
from lit_rl.data.prompts import Prompts
from lit_rl.data.table import Row
from lit_rl.errors import LitRLError, require, warn
from lit_rl.observation import Immutable, Observation, left_pad, tools_of
from lit_rl.types import Episode, EvaluateResult, Message, ModelInput, Step, TurnIndex, pictures_in

REWARD_NAME = "recorded"


class RecordedBatch(Immutable):
    """Whole groups of recorded episodes. The tensors are shaped and left-padded like `observation.input_ids`.

    Attributes:
        episodes: The episodes, with their rewards. An episode's `group` is its opening's place in the batch.
        observation: A row for each episode, whose context is all that followed the opening.
    """

    episodes: tuple[Episode, ...]
    observation: Observation

    def __init__(self, episodes: Sequence[Episode], observation: Observation) -> None:
        vars(self).update(episodes=tuple(episodes), observation=observation)

    @classmethod
    def of(cls, episodes: Sequence[Episode], prompts: Prompts) -> Self:
        """Make a batch of episodes that were read from these prompts' table."""
        observation = Observation(
            [episode.sample for episode in episodes],
            prompts.chat,
            [episode.prompt_input for episode in episodes],
            prompts.decoder_start_token_id,
            contexts=[episode.context_ids for episode in episodes],
            action_history=[[step.action_ids for step in episode.steps] for episode in episodes],
        )
        return cls(episodes, observation)

    def __len__(self) -> int:
        """Return the number of groups, as an `Observation`'s length is the number of prompts."""
        return len({episode.group for episode in self.episodes})

    @property
    def action_mask(self) -> Tensor:
        """Return a mask that is true on the assistant's tokens."""
        start = self.observation.decoder_start_token_id is not None
        rows = [[False] * (len(episode.prompt_ids) + start) + list(episode.action_mask) for episode in self.episodes]
        return left_pad(rows, False, torch.bool)

    @property
    def rewards(self) -> Tensor:
        """Return each turn's reward on its last token, and the episode's score on the last of all."""
        mask = self.action_mask
        rewards = [reward for episode in self.episodes for reward in episode.action_rewards]
        values = torch.tensor(rewards, dtype=torch.float32, device=mask.device)
        return torch.zeros_like(mask, dtype=torch.float32).masked_scatter(mask, values)


class Transcripts(ABC):
    """Rows that are episodes already. Each is checked at the start, and they are tokenised batch by batch."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts
        self.table = prompts.samples.table
        self._encode_turn = TurnEncoder(prompts.chat)
        self._wordiest = 0, 0  # These are the most characters from a first turn on, and their row.
        for index in range(len(self.table)):
            try:
                row = self._row(index)
                turns = _turns(row["messages"])
                require(
                    len(turns) < 2 or prompts.decoder_start_token_id is None,
                    "the episode has several turns, and an encoder-decoder policy plays only one. Use a decoder-only "
                    "policy.",
                )
                self._check(row, [Step(number, turn_index) for number, (_, turn_index, _) in enumerate(turns)])
                later = row["messages"][turns[0][0] :] if turns else []
                picture_tokens = sum(map(prompts.picture_bound, pictures_in(later)))
            except LitRLError as error:
                raise self.table.error(index, error) from None
            if turns:
                self._wordiest = max(self._wordiest, (len(str(later)) + picture_tokens, index))

    def longest(self) -> int:
        """Estimate the most tokens that follow a prompt."""
        return len(self._episode(self._wordiest[1], 0, ModelInput(())).context_ids)

    def batch(self, openings: Iterable[int]) -> RecordedBatch:
        prompts = self.prompts
        episodes = []
        for group, opening in enumerate(openings):
            prompt = prompts.input(opening)
            episodes += [self._episode(index, group, prompt) for index in prompts.groups.get(opening, [opening])]
        return RecordedBatch.of(episodes, prompts)

    def _row(self, index: int) -> Row:
        """Return the row, with the whole conversation as `messages`."""
        return self.prompts.samples.row(index)

    @abstractmethod
    def _check(self, row: Row, steps: list[Step]) -> None: ...

    def _episode(self, index: int, group: int, prompt: ModelInput) -> Episode:
        row = self._row(index)
        sample = self.prompts.samples[index]
        chat = self.prompts.chat
        messages = read_messages(row["messages"])
        tools = tools_of(sample)
        steps: list[Step] = []
        previous = -1
        for place, turn_index, ordinal in _turns(row["messages"]):
            seen = messages[previous + 1 : place]
            try:
                between = ModelInput(())
                if steps:
                    last = steps[-1].action_ids
                    between = chat.observation_input(messages[:previous], last, seen, tools, None, messages[previous])
                history = sample.prompt if isinstance(sample.prompt, str) else messages[:place]
                before = (between if steps else prompt).ids
                encoded = self._encode_turn(history, messages[place], tools, before)
                ids, logprobs = action_tokens(row, place, ordinal, encoded, chat, self.table.name)
            except LitRLError as error:
                raise self.table.error(index, error) from error
            steps.append(
                Step(
                    system_index=len(steps),
                    turn_index=turn_index,
                    observation=seen,
                    **chat.parse_turn(ids, before, tools)._asdict(),
                    logprobs=logprobs,
                    observation_ids=between.ids,
                    observation_media=between.media,
                    action_ids=ids,
                )
            )
            previous = place
        last_reply = messages[previous + 1 :] if steps else None
        return Episode(
            sample,
            group,
            sample.prompt,
            prompt.ids,
            tuple(steps),
            final_observation=last_reply or None,
            prompt_media=prompt.media,
        )


class Recordings(Transcripts):
    """Recorded episodes with their rewards."""

    def __init__(self, prompts: Prompts, score_weight: float) -> None:
        self.score_weight = score_weight
        self._unscored = 0
        super().__init__(prompts)
        table = self.table
        unscored = self._unscored
        require(unscored < len(table), f"{table.name} has no episode with a valid score. Evaluate the rows first.")
        if unscored:
            warn(f"{table.name}: {unscored:,} of {len(table):,} episodes have no valid score, and teach nothing.")

    def _check(self, row: Row, steps: list[Step]) -> None:
        result = _result(row)
        self._unscored += result is None
        if result is not None:
            require(steps, "the episode has a score but no assistant message. Remove the row.")
            align_step_rewards(steps, result.step_outputs, episode="this episode")

    def _episode(self, index: int, group: int, prompt: ModelInput) -> Episode:
        episode = super()._episode(index, group, prompt)
        return add_reward(episode, REWARD_NAME, _result(self._row(index)), score_weight=self.score_weight)


def _turns(messages: list[Message]) -> list[tuple[int, TurnIndex, int]]:
    """Return each action's place among all messages, its turn index, and its place among the assistant's."""
    places = [place for place, message in enumerate(messages) if role_of(message) == "assistant"]
    turns = []
    for ordinal, place in enumerate(places):
        turn_id = messages[place].get("turn_id")
        require(isinstance(turn_id, int | str | None), f"a turn_id must be an integer or text, not {turn_id!r:.80}.")
        if is_action(messages[place]):
            turns.append((place, ordinal if turn_id is None else turn_id, ordinal))
    return turns


def _result(row: Row) -> EvaluateResult | None:
    record = row.get("evaluation_result")
    if record is None:
        return None
    require(
        isinstance(record, dict) and isinstance(record.get("step_outputs"), list | None),
        'evaluation_result must be like {"score": 1, "step_outputs": [{"step_index": 0, "base_reward": 0.5}]}.',
    )
    result = EvaluateResult.from_record(record)
    if result is not None:
        _require_number(result.score, "score")
        for output in result.step_outputs or ():
            require(isinstance(output.step_index, int | str), "each step output needs an integer or text step_index.")
            _require_number(output.base_reward, "base_reward")
    return result


def _require_number(value: Any, name: str) -> None:
    require(
        isinstance(value, int | float) and isfinite(value),
        f"{name} must be a finite number, not {value!r:.80}. Mend it, or set is_score_valid to false.",
    )
