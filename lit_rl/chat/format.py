"""Prompts, observations and recorded actions as tokens. Sampled tokens are never tokenised again."""

from __future__ import annotations

import copy
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, Literal

from lit_rl.chat.clipping import clip
from lit_rl.chat.messages import named, text_of
from lit_rl.chat.parsing import ParsedTurn, TurnParser
from lit_rl.chat.parts import TAG, TAGS
from lit_rl.chat.template import QUESTION, Template
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, Prompt


class PromptTooLong(LitRLError):
    """A prompt has more than `max_prompt_tokens` tokens, and may not or cannot be cut to fit."""


@dataclass(frozen=True)
class ChatFormat:
    """How one model's prompts and conversations become tokens. The tokenizer is never changed.

    Text stays plain text and messages go through the chat template. With tools, a text prompt is a user's message.

    Args:
        tokenizer: A Hugging Face tokenizer.
        template_kwargs: Arguments for the chat template, such as Qwen3's `enable_thinking`. Messages that end with the
            assistant's words are continued, unless `continue_final_message` is false.
        max_prompt_tokens: The most tokens in a prompt, markers included.
        overlong: Whether a longer prompt raises `PromptTooLong`, or loses its start or its end. A cut takes only the
            prompt's own words, and a system message's last of all: markers, BOS and EOS stay.
        limit_cause: What sets `max_prompt_tokens` and how to raise it, if the user did not set it.
    """

    tokenizer: Any
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_prompt_tokens: int | None = None
    overlong: Literal["error", "cut_left", "cut_right"] = "error"
    limit_cause: str | None = None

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
        """Ids from this one on name no token, though many models pad their head with rows for them."""
        return 1 + max(self.tokenizer.get_vocab().values())

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """EOS, and the tokens that the template ends an assistant turn with."""
        ids = {self.tokenizer.eos_token_id} - {None}
        if self._template.exists:
            ids |= {self._encode(end)[-1] for end in (self._template.turn_end, self._template.call_end) if end}
        return frozenset(ids)

    def encode_prompt(self, prompt: Prompt, tools: list[dict] | None = None) -> list[int]:
        """The tokens that open an episode, through the generation prompt."""
        if isinstance(prompt, str) and not tools:
            return self._encode_text(prompt)
        messages = _as_messages(prompt)
        require(messages, "A chat prompt needs at least one message.")
        text = self._clip_prompt(self._template.render(messages, tools))
        ids = self._encode(text)
        return self._cut_messages(messages, tools) if self._excess(ids) else ids

    def encode_chat(self, messages: list[Message], tools: list[dict] | None, limit: int | None) -> list[int]:
        """Like `encode_prompt`, but never cut to fit. Of a chat far over `limit` tokens, a start that is over it."""
        return self._encode(clip(self._template.render(messages, tools), limit, self._encode))

    def encode_observation(
        self,
        history: Prompt,
        action_ids: Sequence[int],
        observation: Prompt,
        tools: list[dict] | None = None,
        limit: int | None = None,
        message: Message | None = None,
    ) -> list[int]:
        """What follows `action_ids`: any end-of-turn marker that they lack, the observation, the generation prompt.

        `history` is the opening and all earlier turns and replies, without the action just taken. That is `message`,
        whose calls name the tool results that have only a `tool_call_id`. Of an observation that is far over `limit`
        tokens, only a start is given, which is still over it.
        """
        if isinstance(history, str) and not tools:
            if not isinstance(observation, str):
                raise LitRLError(
                    "The episode opened with text, but the environment replied with messages. "
                    "Reply with text, or open with messages."
                )
            return self._encode_continuation(clip(observation, limit, self._encode))
        reply = named(_as_messages(observation), message or {})
        text = self._template.after_turn(_as_messages(history), reply, tools)
        ids = self._encode_continuation(clip(text, limit, self._encode))
        return ids[self._already_written(list(action_ids), ids) :]

    def encode_action(self, history: Prompt, message: Message, tools: list[dict] | None = None) -> list[int]:
        """A recorded assistant turn as the model would have sampled it, through its end token."""
        template = self._template
        if isinstance(history, str) and not tools:
            return self._encode_continuation(text_of(message) + (self.tokenizer.eos_token or ""))
        if not any(message.get(key) for key in ("tool_calls", "reasoning_content", "thinking")):
            # Not rendered, because templates drop or add reasoning blocks.
            text = template.without_opening_tag(text_of(message))
            closes = any(closer in text for closer in TAGS.values())
            start = "" if closes else template.turn_start  # which may close a block that the text closes
            return self._encode_continuation(start + text + (template.turn_end or self.tokenizer.eos_token or ""))
        # After a bare question, the template has no earlier turn to rewrite.
        before, after = template.render([QUESTION], tools), template.render([QUESTION, message], tools, prompt=False)
        while not after.startswith(before) and (tag := re.search(rf"(?:{TAG}|\s)\Z", before)):
            before = before[: tag.start()]  # the prompt opens or closes a thought that this turn doesn't have
        prompt, whole = self._encode(before), self._encode(after)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
        ids = whole[shared:]
        for place, token in enumerate(ids):
            if token in self.turn_end_ids:
                return ids[: place + 1]
        return ids + self._encode_continuation(template.call_end or template.turn_end)

    def parse_turn(
        self, ids: Sequence[int], before: Sequence[int], tools: list[dict] | None = None, calls_made: int = 0
    ) -> ParsedTurn:
        """Read a sampled turn into what a `Step` keeps of it: its text, and an assistant message.

        Args:
            ids: The turn.
            before: The tokens that it follows, which may open it: its prompt, or just the last observation's.
            tools: The schemas that the model was shown. They give the arguments their types.
            calls_made: How many calls the episode has had. Their ids count on from there.
        """
        return self._parser.parse(list(ids), before, tools or [], calls_made)

    def require_readable_calls(self) -> None:
        """Raise unless a tool call, as the chat template writes it, can be read back."""
        require(
            self._unreadable_call is None,
            f"This model writes tool calls in a format that lit_rl can't read: {self._unreadable_call!r}. "
            "Pass a tokenizer whose response_template describes it.",
        )

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """The text of some tokens. Unless `keep_special`, it has no special tokens and no end-of-turn marker."""
        kept = [token for token in ids if keep_special or token not in self.turn_end_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.template_kwargs)

    @cached_property
    def _parser(self) -> TurnParser:
        return TurnParser(self, self._template.generation_prompt)

    @cached_property
    def _unreadable_call(self) -> str | None:
        call = {"name": "look_up", "arguments": {"word": "tide"}}
        parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
        tools = [
            {"type": "function", "function": {"name": "look_up", "description": "Look.", "parameters": parameters}}
        ]
        calls = [{"id": "call00000", "type": "function", "function": call}]
        ids = self.encode_action([], {"role": "assistant", "tool_calls": calls}, tools)
        read = self.parse_turn(ids, (), tools).message.get("tool_calls")
        return None if read == calls else self.decode(ids, keep_special=True)

    @cached_property
    def _encoder(self) -> Any:
        """Calling a tokenizer clears any truncation and padding in its backend, so one that has them is copied."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        has_state = getattr(backend, "truncation", None) or getattr(backend, "padding", None)
        return copy.deepcopy(self.tokenizer) if has_state else self.tokenizer

    def _encode(self, text: str) -> list[int]:
        return self._encoder(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _anchors(self) -> dict[str, list[int]]:
        return {anchor: self._encode(anchor) for anchor in ("\n", "0", "§")}

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenise text that follows other text. Alone, sentencepiece would put a space before it."""
        for anchor, start in self._anchors.items():
            ids = self._encode(anchor + text)
            # Otherwise the anchor vanished, or merged with the text.
            if start and ids[: len(start)] == start and not self._hides_text(anchor, text):
                return ids[len(start) :]
        return self._encode(text)

    def _hides_text(self, anchor: str, text: str) -> bool:
        """Whether an unknown anchor and the text's start became one unknown token, just like the anchor's own."""
        start = self._anchors[anchor]
        if anchor in self.tokenizer.decode(start):
            return False
        if not getattr(self.tokenizer, "is_fast", False):
            return self._encode(anchor * 2) == start
        return self._token_spans(anchor + text)[len(start) - 1][1] > len(anchor)

    def _already_written(self, action: list[int], ids: list[int]) -> int:
        """How many of the tokens that follow a turn the policy wrote itself."""
        if action and action[-1] in self.turn_end_ids:
            closing = self._encode_continuation(self._template.turn_end)
            if closing and closing[-1] == action[-1] and ids[: len(closing)] == closing:
                return len(closing)
        lengths = range(min(len(action), len(ids)), 0, -1)
        return next((n for n in lengths if action[-n] == ids[0] and action[-n:] == ids[:n]), 0)

    def _clip(self, text: str) -> str:
        """The text, or as much of it as a cut to `max_prompt_tokens` has to look at."""
        return clip(text, self.max_prompt_tokens, self._encode, keep_end=self.overlong == "cut_left")

    def _clip_prompt(self, text: str) -> str:
        """Like `_clip`, but raises if the text is far too long and cutting is not allowed."""
        clipped = self._clip(text)
        if len(clipped) < len(text) and self.overlong == "error":
            raise self._too_long(f"{len(text):,} characters and far too many")
        return clipped

    def _excess(self, ids: list[int]) -> int:
        """How many tokens to cut. Raises if there are some and cutting is not allowed."""
        excess = max(len(ids) - (self.max_prompt_tokens or len(ids)), 0)
        if excess and self.overlong == "error":
            raise self._too_long(len(ids))
        return excess

    def _too_long(self, count: int | str) -> PromptTooLong:
        return PromptTooLong(f"A prompt has {count} tokens, but {self._limit}, or set overlong to cut such prompts.")

    def _no_room(self) -> PromptTooLong:
        return PromptTooLong(f"A prompt's markers and tool descriptions leave no room for its words, as {self._limit}.")

    @property
    def _limit(self) -> str:
        if self.limit_cause:
            return f"only {self.max_prompt_tokens} fit: {self.limit_cause}"
        return f"max_prompt_tokens is {self.max_prompt_tokens}. Raise that limit"

    def _encode_text(self, text: str) -> list[int]:
        encoded = self._encoder(self._clip_prompt(text), return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        start = sum(takewhile(bool, added))
        own = [token for token, is_added in zip(ids, added, strict=True) if not is_added]
        if start and own[:start] == ids[:start]:  # a chat template rendered it, with BOS and all
            ids, added = own, [place < start for place in range(len(own))]
        if not ids:
            starts = [i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if i is not None]
            require(starts, "A prompt is empty, and the tokenizer has no BOS or EOS to start from. Give it some text.")
            return starts[:1]
        if not (excess := self._excess(ids)):
            return ids
        words = [place for place, special in enumerate(added) if not special]
        if excess >= len(words):
            raise self._no_room()
        cut = set(words[:excess] if self.overlong == "cut_left" else words[-excess:])
        return [token for place, token in enumerate(ids) if place not in cut]

    def _cut_messages(self, messages: list[Message], tools: list[dict] | None) -> list[int]:
        """Shorten the contents and render again, so that the template's markers can't be harmed."""
        side = 1 if self.overlong == "cut_left" else -1
        texts = [text_of(message) for message in messages]
        order = sorted(range(len(messages))[::side], key=lambda index: messages[index]["role"] == "system")

        @cache
        def words(index: int) -> tuple[str, list[tuple[int, int]]]:
            """A message's text, and its tokens' spans in cutting order."""
            text = self._clip(texts[index])
            return text, self._token_spans(text)[::side]

        def after(index: int, count: int) -> list[int]:
            """The prompt without the messages that are cut before this one, and without `count` of its tokens."""
            text, spans = words(index)
            start, end = spans[count] if spans else (0, 0)
            contents = dict.fromkeys(order[: order.index(index)], "")
            contents[index] = text[start:] if side == 1 else text[:end]
            shortened = [{**m, "content": contents.get(i, texts[i])} for i, m in enumerate(messages)]
            return self._encode(self._clip(self._template.render(shortened, tools)))

        # First the message that the cut ends in, so that most messages are never tokenised.
        worded = [index for index in order if texts[index].strip() or words(index)[1]]
        if not worded or self._excess(after(worded[-1], -1)):
            raise self._no_room()
        index = worded[bisect_left(worded, True, key=lambda index: not self._excess(after(index, -1)))]
        counts = range(len(words(index)[1]))
        return after(index, bisect_left(counts, True, key=lambda count: not self._excess(after(index, count))))

    def _token_spans(self, text: str) -> list[tuple[int, int]]:
        if not getattr(self.tokenizer, "is_fast", False):
            return [(place, place + 1) for place in range(len(text))]
        encoded = self._encoder(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]


def extend(history: Prompt, action: str | Message, observation: Prompt | None) -> Prompt:
    """The history with one more turn and its reply. Text is concatenated; in a chat, a text reply is the user's."""
    message = {"role": "assistant", "content": action} if isinstance(action, str) else action
    if isinstance(history, str) and not isinstance(observation, list):
        return history + message["content"] + (observation or "")
    reply = [] if observation is None else _as_messages(observation)
    return [*_as_messages(history), message, *reply]


def _as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
