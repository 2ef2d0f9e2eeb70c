"""Giving an engine pictures without letting it change an episode's tokens.

vLLM would expand the first placeholders that it finds, even one that the policy sampled. So it processes each picture
alone, and then gets the result with the episode's own tokens, and with the places that take the tower's features.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lit_rl.errors import require
from lit_rl.types import Media

MOST_PREPARED = 64  # pictures whose tensors are kept, for a group's other episodes and later turns


class Prepared(NamedTuple):
    """What an engine made of a short prompt with one picture."""

    ids: Sequence[int]
    placeholder: dict[str, Any]  # the `offset`, `length` and `is_embed` of the picture's tokens among them
    hash: str  # of its content, by which the engine's caches tell it from other pictures
    tensors: Any


def placeholder_of(media: Media, tokens: list[int], prepared: Prepared, engine: str) -> dict[str, Any]:
    """Return where a picture's features go in an episode. Refuse an engine that expands it to other tokens."""
    own = tokens[media.start : media.start + media.length]
    takes_features = prepared.placeholder["is_embed"] or [True] * prepared.placeholder["length"]
    first = prepared.placeholder["offset"] + takes_features.index(True)
    places = [place for place, token in enumerate(own) if token == prepared.ids[first]]
    require(
        len(places) == sum(takes_features) and list(prepared.ids[first - places[0] :][: len(own)]) == own,
        f"{engine} processes a picture otherwise than the trainer: it has {sum(takes_features):,} image tokens, and "
        f"the trainer {len(places):,}. Give it the policy's processor and processor_kwargs, as `lit-rl serve -c "
        "CONFIG` does.",
    )
    is_embed = [token == prepared.ids[first] for token in own[places[0] : places[-1] + 1]]
    return {"offset": media.start + places[0], "length": len(is_embed), "is_embed": None if all(is_embed) else is_embed}
