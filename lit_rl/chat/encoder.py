"""Turns text into tokens and back, and adds nothing, whether the text stands alone or follows other text."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BREAK = "\ufdd0"  # Unicode keeps this for a program's own use. No token spans it, and it becomes no token itself.
PIECE = 2**16  # A longer text is tokenised in pieces of this many characters, to see if it is over a limit.
SEAM = 256  # This is far more tokens than splitting a text in two can add.
CODING = "__call__", "_encode_plus", "decode", "_decode"
STOCK_MODULES = {"transformers.tokenization_utils_base", "transformers.tokenization_utils_tokenizers"}


class Encoder:
    """Calls a tokenizer, and leaves it as it was."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        # Calling a tokenizer clears any truncation and padding in its backend, so one that has them is copied.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        has_state = getattr(backend, "truncation", None) or getattr(backend, "padding", None)
        self.tokenizer = copy.deepcopy(tokenizer) if has_state else tokenizer
        self._is_fast = getattr(tokenizer, "is_fast", False)
        # Going straight to the backend saves a third of the time, but would skip whatever a subclass adds.
        owners = {each.__module__ for each in type(tokenizer).__mro__ if not vars(each).keys().isdisjoint(CODING)}
        is_stock = backend and owners <= STOCK_MODULES and not tokenizer.split_special_tokens
        self._backend = self.tokenizer.backend_tokenizer if is_stock else None
        self._last: tuple[str, list[int]] = "", []  # A group's episodes open with the same text, one after another.

    def __call__(self, text: str) -> list[int]:
        last_text, ids = self._last
        if text != last_text:
            first, *rest = text.split(BREAK)
            ids = self._encode(first)
            ids += [token for piece in rest for token in self.continuation(piece)]
            self._last = text, ids
        return list(ids)

    def continuation(self, text: str) -> list[int]:
        """Tokenise text that follows other text. Alone, sentencepiece would put a space before it."""
        for anchor, start in self._anchors.items():
            ids = self(anchor + text)
            # Otherwise the anchor vanished, or merged with the text.
            if start and ids[: len(start)] == start and not self._hides_text(anchor, text):
                return ids[len(start) :]
        return self(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the tokens, special ones included."""
        if self._backend:
            return self._backend.decode(ids, skip_special_tokens=False)
        return cast(str, self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_plain(self, ids: Sequence[int], end_ids: Collection[int]) -> str:
        """Return the text without special tokens, and without the ends of turns, which need not be special."""
        kept = [token for token in ids if token not in end_ids]
        return cast(str, self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def clip(self, text: str, limit: int | None, keep_end: bool = False) -> str:
        """Return the text, or else a start (or an end) of it that still has more than `limit` tokens.

        Tokenising all of a huge text takes 200 bytes a character. Its size alone can't tell whether it fits, since a
        tokenizer may drop white space or make one token of any unknown word.
        """
        if limit is None:
            return text
        starts = range(0, len(text), PIECE)
        tokens = 0
        for start in starts[:0:-1] if keep_end else starts[:-1]:
            tokens += max(len(self(text[start : start + PIECE])) - SEAM, 0)
            if tokens > limit:
                return text[start:] if keep_end else text[: start + PIECE]
        return text

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return each token's place in the text. A slow tokenizer can't say, so then each character is a span."""
        if not self._is_fast:
            return [(place, place + 1) for place in range(len(text))]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]

    def _encode(self, text: str) -> list[int]:
        backend = self._backend
        # Another caller may have left settings in the backend, which only the tokenizer's own call puts right.
        if not backend or backend.truncation or backend.padding or backend.encode_special_tokens:
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def _anchors(self) -> dict[str, list[int]]:
        return {anchor: self(anchor) for anchor in ("\n", "0", "§")}

    def _hides_text(self, anchor: str, text: str) -> bool:
        """Tell whether an unknown anchor and the text's start became one unknown token, like the anchor's own."""
        start = self._anchors[anchor]
        if anchor in self.tokenizer.decode(start):
            return False
        if not self._is_fast:
            return self(anchor * 2) == start
        return self.spans(anchor + text)[len(start) - 1][1] > len(anchor)
