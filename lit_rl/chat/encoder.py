"""Text as tokens, with nothing added, whether it stands alone or follows other text."""

import copy
from functools import cached_property
from typing import Any

BREAK = "\ufdd0"  # Unicode keeps this for a program's own use. No token spans it, and it becomes no token itself.


class Encoder:
    """Calls a tokenizer, and leaves it as it was."""

    def __init__(self, tokenizer: Any) -> None:
        # Calling a tokenizer clears any truncation and padding in its backend, so one that has them is copied.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        has_state = getattr(backend, "truncation", None) or getattr(backend, "padding", None)
        self.tokenizer = copy.deepcopy(tokenizer) if has_state else tokenizer
        self._is_fast = getattr(tokenizer, "is_fast", False)

    def __call__(self, text: str) -> list[int]:
        first, *rest = text.split(BREAK)
        ids = self.tokenizer(first, add_special_tokens=False, verbose=False)["input_ids"]
        return ids + [token for piece in rest for token in self.continuation(piece)]

    def continuation(self, text: str) -> list[int]:
        """Tokenise text that follows other text. Alone, sentencepiece would put a space before it."""
        for anchor, start in self._anchors.items():
            ids = self(anchor + text)
            # Otherwise the anchor vanished, or merged with the text.
            if start and ids[: len(start)] == start and not self._hides_text(anchor, text):
                return ids[len(start) :]
        return self(text)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token is in the text. A slow tokenizer can't say, so then each character is a span."""
        if not self._is_fast:
            return [(place, place + 1) for place in range(len(text))]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]

    @cached_property
    def _anchors(self) -> dict[str, list[int]]:
        return {anchor: self(anchor) for anchor in ("\n", "0", "§")}

    def _hides_text(self, anchor: str, text: str) -> bool:
        """Whether an unknown anchor and the text's start became one unknown token, just like the anchor's own."""
        start = self._anchors[anchor]
        if anchor in self.tokenizer.decode(start):
            return False
        if not self._is_fast:
            return self(anchor * 2) == start
        return self.spans(anchor + text)[len(start) - 1][1] > len(anchor)
