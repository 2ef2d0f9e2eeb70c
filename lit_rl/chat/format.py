"""Turns prompts, observations and recorded actions into tokens. Sampled tokens are never tokenised again."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import dropwhile, zip_longest
from typing import TYPE_CHECKING, Any, Literal

from lit_rl.chat.encoder import BREAK, Encoder
from lit_rl.chat.limit import PromptLimit
from lit_rl.chat.messages import as_messages, needs_template, normalise, with_named_results
from lit_rl.chat.parsing import ParsedTurn, TurnParser
from lit_rl.chat.pictures import Processor
from lit_rl.chat.probes import FUNCTION, QUESTION, Probes
from lit_rl.chat.segments import TAG, TAGS, without_opener
from lit_rl.chat.template import Template
from lit_rl.errors import LitRLError, require, warn
from lit_rl.types import Message, ModelInput, Prompt, pictures_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ChatFormat:
    """Turns one model's prompts and conversations into tokens. The tokenizer is never changed.

    Text stays plain text and messages go through the chat template. With tools, a text prompt is a user's message.

    Args:
        tokenizer: A Hugging Face tokenizer.
        template_kwargs: Arguments for the chat template, such as Qwen3's `enable_thinking`. Messages that end with the
            assistant's words are continued, unless `continue_final_message` is false.
        max_prompt_tokens: The most tokens in a prompt, markers included.
        overlong: Whether a longer prompt raises `PromptTooLong`, or loses its start or its end. A cut takes only the
            prompt's own words, and a system message's last of all: markers, BOS and EOS stay.
        limit_cause: What sets `max_prompt_tokens` and how to raise it, if the user did not set it.
        processor: Gives the tokens that stand for a picture, if the model can see. A cut never takes a picture.
    """

    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_prompt_tokens: int | None = None
    overlong: Literal["error", "cut_left", "cut_right"] = "error"
    limit_cause: str | None = None
    processor: Processor | None = None

    def __post_init__(self) -> None:
        limit = self.max_prompt_tokens
        require(limit is None or limit >= 1, f"max_prompt_tokens must be at least 1, not {limit}.")
        require(
            self.overlong in ("error", "cut_left", "cut_right"),
            f"overlong must be error, cut_left or cut_right, not {self.overlong!r}.",
        )

    @cached_property
    def pad_id(self) -> int:
        return next(i for i in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0) if i is not None)

    @cached_property
    def vocabulary_size(self) -> int:
        """Return the first id that names no token. Many models pad their head with rows beyond it."""
        return 1 + max(self.tokenizer.get_vocab().values())

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """Return EOS, and the tokens that the template ends an assistant turn with."""
        ids = {self.tokenizer.eos_token_id} - {None}
        if self._template.exists:
            ids |= {self._encode(end)[-1] for end in (self._template.turn_end, self._template.call_end) if end}
        return frozenset(ids)

    def encode_prompt(self, prompt: Prompt, tools: list[dict] | None = None) -> list[int]:
        """Return the ids of `prompt_input`."""
        return list(self.prompt_input(prompt, tools).ids)

    def prompt_input(self, prompt: Prompt, tools: list[dict] | None = None) -> ModelInput:
        """Return what opens an episode, through the generation prompt."""
        if isinstance(prompt, str) and not tools:
            starts = [i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if i is not None]
            ids = self._limit.encode_text(prompt) or starts[:1]
            require(ids, "A prompt is empty, and the tokenizer has no BOS or EOS to start from. Give it some text.")
            return ModelInput(tuple(ids))
        messages = as_messages(prompt)
        require(messages, "A chat prompt needs at least one message.")
        opening = self._limit.encode_messages(messages, partial(self._read_chat, tools))
        if tools and self._unreadable_calls:  # This is no error, since the environment or the rewards may read them.
            warn(f"Turns will have no tool_calls. {self._unreadable_calls}")
        return opening

    def chat_input(self, messages: list[Message], tools: list[dict] | None, limit: int | None) -> ModelInput:
        """Encode a chat without cutting it to fit. One far over `limit` tokens gives a start that is over it."""
        return self._read_chat(tools, messages, partial(self._encode.clip, limit=limit))

    def observation_input(
        self,
        history: Prompt,
        action_ids: Sequence[int],
        observation: Prompt,
        tools: list[dict] | None = None,
        limit: int | None = None,
        message: Message | None = None,
    ) -> ModelInput:
        """Return what follows a turn: any end marker that it lacks, the observation and the generation prompt.

        `history` is the opening and all earlier turns and replies, without the action just taken. That is `message`,
        whose calls name the tool results that have no name of their own. Of an observation that is far over `limit`
        tokens, only a start is given, which is still over it.
        """
        if isinstance(history, str) and not tools:
            require(
                isinstance(observation, str),
                "The episode opened with text, but the environment replied with messages. "
                "Reply with text, or open with messages.",
            )
            text = self._encode.clip(self._template.markers.escape(observation), limit)
            return ModelInput(tuple(self._encode.continuation(text)))
        reply = list(map(normalise, with_named_results(as_messages(observation), message or {})))
        text = self._template.after_turn(as_messages(history), reply, tools)
        new = self._read(text, reply, lambda text: self._encode.continuation(self._encode.clip(text, limit)))
        before_pictures = new.ids[: new.media[0].start if new.media else None]
        return new.between(self._already_written(list(action_ids), list(before_pictures)))

    def encode_action(self, history: Prompt, message: Message, tools: list[dict] | None = None) -> list[int]:
        """Return a recorded assistant turn as the model would have sampled it, through its end token."""
        template = self._template
        message = template.markers.escape_message(normalise(message) | {"role": "assistant"})
        if isinstance(history, str) and not tools:
            text = without_opener(message["content"], history)
            return self._encode.continuation(text + (self.tokenizer.eos_token or ""))
        if not needs_template(message):
            # Not rendered, because templates drop or add reasoning blocks.
            text = without_opener(message["content"], template.probes.generation_prompt)
            closes = any(closer in text for closer in TAGS.values())
            start = "" if closes else template.turn_start  # It may close a block that the text closes.
            return self._encode.continuation(start + text + (template.turn_end or self.tokenizer.eos_token or ""))
        # After a bare question, the template has no earlier turn to rewrite.
        before = template.render([QUESTION], tools)
        after = template.render([QUESTION, message], tools, prompt=False)
        while not after.startswith(before) and (tag := re.search(rf"(?:{TAG}|\s)\Z", before)):
            before = before[: tag.start()]  # The prompt opens or closes a thought that this turn doesn't have.
        pairs = zip_longest(self._encode(before), self._encode(after))
        ids = [token for _, token in dropwhile(lambda pair: pair[0] == pair[1], pairs) if token is not None]
        for place, token in enumerate(ids):
            if token in self.turn_end_ids:
                return ids[: place + 1]
        call_end = template.call_end if message.get("tool_calls") else ""
        return ids + self._encode.continuation(call_end or template.turn_end)

    def parse_turn(
        self, ids: Sequence[int], before: Sequence[int], tools: list[dict] | None = None, calls_made: int = 0
    ) -> ParsedTurn:
        """Read a sampled turn into what a `Step` keeps of it: its text, and an assistant message.

        The tokens `before` it, its prompt or just the last observation's, may open it. The `tools` give its calls'
        arguments their types, and the calls' ids count on from `calls_made`.
        """
        return self._parser.parse(list(ids), before, tools or [], calls_made)

    def require_readable_calls(self) -> None:
        """Raise unless a tool call, as the chat template writes it, can be read back."""
        require(not self._unreadable_calls, self._unreadable_calls)

    def count_tokens(self, text: str) -> int:
        """Return how many tokens the text takes by itself. A policy may have written it in other ones."""
        return len(self._encode.continuation(text))

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Return the tokens' text. Unless `keep_special`, it has no special tokens and no end-of-turn marker."""
        return self._encode.decode(ids) if keep_special else self._encode.decode_plain(ids, self.turn_end_ids)

    @cached_property
    def _template(self) -> Template:
        return Template(Probes(self.tokenizer, self.template_kwargs, sees=self.processor is not None))

    @cached_property
    def _encode(self) -> Encoder:
        return Encoder(self.tokenizer)

    @cached_property
    def _limit(self) -> PromptLimit:
        placeholders = self._template.markers.of_media if self.processor else ()
        added = self.tokenizer.get_added_vocab()
        spelled = {added[text]: self._encode.continuation(text[0] + BREAK + text[1:]) for text in placeholders}
        return PromptLimit(self._encode, self.max_prompt_tokens, self.overlong, self.limit_cause, spelled)

    @cached_property
    def _parser(self) -> TurnParser:
        return TurnParser(self._encode, self._template.probes, self.turn_end_ids)

    @cached_property
    def _unreadable_calls(self) -> str:
        """Return why the model's calls can't be read, or an empty string if they can."""
        call = {"name": "look_up", "arguments": {"x": "tide"}}
        tools = [{"type": "function", "function": FUNCTION | {"name": "look_up"}}]
        calls = [{"id": "call00000", "type": "function", "function": call}]
        try:
            ids = self.encode_action([], {"role": "assistant", "tool_calls": calls}, tools)
        except LitRLError as error:
            return str(error)
        if self.parse_turn(ids, (), tools).message.get("tool_calls") == calls:
            return ""
        return (
            f"This model writes tool calls in a format that lit_rl can't read: {self.decode(ids, keep_special=True)!r}"
            ". Pass a tokenizer whose response_template describes it."
        )

    @cached_property
    def _closing_ids(self) -> list[int]:
        return self._encode.continuation(self._template.turn_end)

    def _read_chat(self, tools: list[dict] | None, messages: list[Message], clip: Callable[[str], str]) -> ModelInput:
        messages = list(map(normalise, messages))
        return self._read(self._template.render(messages, tools), messages, lambda text: self._encode(clip(text)))

    def _read(self, text: str, messages: list[Message], encode: Callable[[str], list[int]]) -> ModelInput:
        """Encode the text that the template made of these messages."""
        if self.processor and (pictures := pictures_in(messages)):
            return self.processor.expand(text, pictures, encode)
        return ModelInput(tuple(encode(text)))

    def _already_written(self, action: list[int], ids: list[int]) -> int:
        """Count the tokens at the start of `ids` that the policy has already written at the end of its action."""
        closing = self._closing_ids
        has_ended = action and action[-1] in self.turn_end_ids
        if has_ended and closing[-1:] == action[-1:] and ids[: len(closing)] == closing:
            return len(closing)
        lengths = range(min(len(action), len(ids)), 0, -1)
        return next((n for n in lengths if action[-n] == ids[0] and action[-n:] == ids[:n]), 0)


def extend(history: Prompt, action: str | Message, observation: Prompt | None) -> Prompt:
    """Return the history with one more turn and its reply. Text is joined. In a chat, a text reply is the user's."""
    message = {"role": "assistant", "content": action} if isinstance(action, str) else action
    if isinstance(history, str) and not isinstance(observation, list):
        return history + message["content"] + (observation or "")
    reply = [] if observation is None else as_messages(observation)
    return [*as_messages(history), message, *reply]
