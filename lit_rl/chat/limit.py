"""Keeps prompts within a limit on tokens, by refusing them or by cutting their own words alone."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from lit_rl.chat.encoder import Encoder
from lit_rl.chat.messages import content_of
from lit_rl.errors import LitRLError
from lit_rl.types import Message


class PromptTooLong(LitRLError):
    """A prompt has more than `max_prompt_tokens` tokens, and may not or cannot be cut to fit."""


@dataclass(frozen=True)
class PromptLimit:
    """Applies a `ChatFormat`'s `max_prompt_tokens`, `overlong` and `limit_cause`."""

    encode: Encoder
    tokens: int | None
    overlong: str
    cause: str | None

    def encode_text(self, text: str) -> list[int]:
        """Encode text with the tokens that the tokenizer puts around it, unless a template has put them there."""
        encoded = self.encode.tokenizer(self._clip_prompt(text), return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        start = sum(takewhile(bool, added))
        own = [token for token, is_added in zip(ids, added, strict=True) if not is_added]
        if start and own[:start] == ids[:start]:
            ids, added = own, [place < start for place in range(len(own))]
        if not (excess := self._excess(ids)):
            return ids
        words = [place for place, special in enumerate(added) if not special]
        if excess >= len(words):
            raise self._no_room()
        cut = set(words[:excess] if self.overlong == "cut_left" else words[-excess:])
        return [token for place, token in enumerate(ids) if place not in cut]

    def encode_messages(self, messages: list[Message], render: Callable[[list[Message]], str]) -> list[int]:
        """Encode a chat. A cut shortens the contents and renders again, so that no marker can be harmed."""
        if not self._excess(ids := self.encode(self._clip_prompt(render(messages)))):
            return ids
        side = 1 if self.overlong == "cut_left" else -1
        texts = [content_of(message) for message in messages]
        order = sorted(range(len(messages))[::side], key=lambda index: messages[index]["role"] == "system")

        @cache
        def words(index: int) -> tuple[str, list[tuple[int, int]]]:
            """Return a message's text, and its tokens' spans in cutting order."""
            text = self._clip(texts[index])
            return text, self.encode.spans(text)[::side]

        def after(index: int, count: int) -> list[int]:
            """Encode the prompt without the messages that are cut before this one, and `count` of its tokens."""
            text, spans = words(index)
            start, end = spans[count] if spans else (0, 0)
            contents = dict.fromkeys(order[: order.index(index)], "")
            contents[index] = text[start:] if side == 1 else text[:end]
            shortened = [{**m, "content": contents.get(i, texts[i])} for i, m in enumerate(messages)]
            return self.encode(self._clip(render(shortened)))

        # First the message that the cut ends in, so that most messages are never tokenised.
        worded = [index for index in order if texts[index].strip() or words(index)[1]]
        if not worded or self._excess(after(worded[-1], -1)):
            raise self._no_room()
        index = worded[bisect_left(worded, True, key=lambda index: not self._excess(after(index, -1)))]
        counts = range(len(words(index)[1]))
        return after(index, bisect_left(counts, True, key=lambda count: not self._excess(after(index, count))))

    def _clip(self, text: str) -> str:
        """Return the text, or as much of it as a cut has to look at."""
        return self.encode.clip(text, self.tokens, keep_end=self.overlong == "cut_left")

    def _clip_prompt(self, text: str) -> str:
        """Clip the text, or raise if it is far too long and cutting is not allowed."""
        clipped = self._clip(text)
        if len(clipped) < len(text) and self.overlong == "error":
            raise self._too_long(f"{len(text):,} characters and far too many")
        return clipped

    def _excess(self, ids: list[int]) -> int:
        """Return how many tokens to cut. Raise if there are some and cutting is not allowed."""
        excess = max(len(ids) - (self.tokens or len(ids)), 0)
        if excess and self.overlong == "error":
            raise self._too_long(len(ids))
        return excess

    def _too_long(self, count: int | str) -> PromptTooLong:
        return PromptTooLong(f"A prompt has {count} tokens, but {self._limit}, or set overlong to cut such prompts.")

    def _no_room(self) -> PromptTooLong:
        return PromptTooLong(f"A prompt's markers and tool descriptions leave no room for its words, as {self._limit}.")

    @property
    def _limit(self) -> str:
        if self.cause:
            return f"only {self.tokens} fit: {self.cause}"
        return f"max_prompt_tokens is {self.tokens}. Raise that limit"
