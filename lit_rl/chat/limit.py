"""Keeps prompts within a limit on tokens, by refusing them or by cutting their own words alone."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from lit_rl.chat.encoder import Encoder
from lit_rl.chat.messages import as_content, content_of, pieces_of
from lit_rl.errors import LitRLError
from lit_rl.types import Message, ModelInput, Picture

Reader = Callable[
    [list[Message], Callable[[str], str]], ModelInput
]  # It renders a chat, clips the text and encodes it.


class PromptTooLong(LitRLError):
    """A prompt has more than `max_prompt_tokens` tokens, and may not or cannot be cut to fit."""


@dataclass(frozen=True)
class PromptLimit:
    """Applies a `ChatFormat`'s `max_prompt_tokens`, `overlong` and `limit_cause`."""

    encode: Encoder
    tokens: int | None
    overlong: str
    cause: str | None
    spelled: Mapping[int, Sequence[int]]  # the tokens that plain text may not become, with those that spell each

    def encode_text(self, text: str) -> list[int]:
        """Encode text with the tokens that the tokenizer puts around it, unless a template has put them there."""
        encoded = self.encode.tokenizer(self._clip_prompt(text), return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        if self.spelled:
            pairs = [
                (i, flag) for token, flag in zip(ids, added, strict=True) for i in self.spelled.get(token, [token])
            ]
            ids, added = [token for token, _ in pairs], [flag for _, flag in pairs]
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

    def encode_messages(self, messages: list[Message], read: Reader) -> ModelInput:
        """Encode a chat. A cut shortens the words and renders again, so that no marker or picture can be harmed."""
        if not self._excess(whole := read(messages, self._clip_prompt)):
            return whole
        side = 1 if self.overlong == "cut_left" else -1
        texts = [content_of(message) for message in messages]
        order = sorted(range(len(messages))[::side], key=lambda index: messages[index]["role"] == "system")

        @cache
        def words(index: int) -> list[tuple[int, int]]:
            """Return the spans of a message's tokens, in cutting order."""
            text = self._clip(texts[index])
            skipped = len(texts[index]) - len(text) if side == 1 else 0
            return [(skipped + start, skipped + end) for start, end in self.encode.spans(text)[::side]]

        def after(index: int, count: int) -> ModelInput:
            """Encode the prompt without the messages that are cut before this one, and `count` of its tokens."""
            start, end = words(index)[count] if words(index) else (0, 0)
            kept = dict.fromkeys(order[: order.index(index)], (0, 0))
            kept[index] = (start, len(texts[index])) if side == 1 else (0, end)
            shortened = list(messages)
            for place, span in kept.items():
                shortened[place] = {**messages[place], "content": as_content(_within(messages[place], *span))}
            return read(shortened, self._clip)

        # First the message that the cut ends in, so that most messages are never tokenised.
        worded = [index for index in order if texts[index].strip() or words(index)]
        if not worded or self._excess(after(worded[-1], -1)):
            raise self._no_room()
        index = worded[bisect_left(worded, True, key=lambda index: not self._excess(after(index, -1)))]
        counts = range(len(words(index)))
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

    def _excess(self, ids: Sized) -> int:
        """Return how many tokens to cut. Raise if there are some and cutting is not allowed."""
        excess = max(len(ids) - (self.tokens or len(ids)), 0)
        if excess and self.overlong == "error":
            raise self._too_long(len(ids))
        return excess

    def _too_long(self, count: int | str) -> PromptTooLong:
        return PromptTooLong(f"A prompt has {count} tokens, but {self._limit}, or set overlong to cut such prompts.")

    def _no_room(self) -> PromptTooLong:
        uncut = "markers, pictures and tool descriptions" if self.spelled else "markers and tool descriptions"
        return PromptTooLong(f"A prompt's {uncut} leave no room for its words, as {self._limit}.")

    @property
    def _limit(self) -> str:
        if self.cause:
            return f"only {self.tokens} fit: {self.cause}"
        return f"max_prompt_tokens is {self.tokens}. Raise that limit"


def _within(message: Message, start: int, end: int) -> Iterator[str | Picture]:
    """Yield all of a message's pictures, and of its words only the characters from `start` to `end`."""
    for piece in pieces_of(message):
        if isinstance(piece, str):
            yield piece[max(start, 0) : max(end, 0)]
            start, end = start - len(piece), end - len(piece)
        else:
            yield piece
