"""Showing a model's text as text."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"


def token_pieces(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> list[str]:
    """Return the text that each token adds. A character spread over several tokens goes to the last of them."""

    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(list(ids[start:end]), clean_up_tokenization_spaces=False))

    # Decoding starts one whole piece back, since a token's leading space can depend on what precedes it.
    pieces: list[str] = []
    start = whole = shown = 0
    for end in range(1, len(ids) + 1):
        text = decode(start, end)
        pieces.append((text if end == len(ids) else text.rstrip(_INCOMPLETE))[shown:])
        shown += len(pieces[-1])
        if not text.endswith(_INCOMPLETE):
            start, whole = whole, end
            shown = len(decode(start, end))
    return pieces
