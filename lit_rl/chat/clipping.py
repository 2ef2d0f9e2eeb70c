"""Finds that a text is far over a limit on tokens without tokenising it all, which takes 200 bytes a character.

Size alone can't tell, since a tokenizer may drop white space or make one token of any unknown word. So the text is
tokenised a piece at a time, until there are enough tokens.
"""

from collections.abc import Callable, Sized

PIECE = 2**16
SEAM = 256  # far more tokens than splitting a text in two can add


def clip(text: str, limit: int | None, encode: Callable[[str], Sized], keep_end: bool = False) -> str:
    """The text, or else a start (or an end) of it that still has more than `limit` tokens."""
    if limit is None:
        return text
    starts = range(0, len(text), PIECE)
    tokens = 0
    for start in starts[:0:-1] if keep_end else starts[:-1]:
        tokens += max(len(encode(text[start : start + PIECE])) - SEAM, 0)
        if tokens > limit:
            return text[start:] if keep_end else text[: start + PIECE]
    return text
