"""Outside text stays text: a message that spells one of the template's markers must not become that token.

A template gives one string, in which its own markers and a message's look alike. So before rendering, each marker in a
message gets a `BREAK` after its first character, and the `Encoder` tokenises the two sides of a break apart.
"""

import re
from collections.abc import Iterable
from typing import Any

from lit_rl.chat.encoder import BREAK
from lit_rl.chat.messages import is_result
from lit_rl.chat.probes import ANSWER, CALLED, MARK, QUESTION, SYSTEM, Probes
from lit_rl.chat.segments import TAGS
from lit_rl.types import Message

# Models name the tokens that stand for media, or that open, part and close them, with these words.
OF_MEDIA = re.compile(r"[<\[].*(image|img|vision|video|audio|media|row_\d+_col)", re.IGNORECASE)


class Markers:
    """Escapes the tokens that give one model's conversations their structure."""

    def __init__(self, probes: Probes) -> None:
        tokenizer = probes.tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        named = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
        chats = [QUESTION, ANSWER, QUESTION], [SYSTEM, QUESTION, ANSWER]
        texts = (probes.attempt(chat, prompt=prompt) for chat in chats for prompt in (True, False))
        around_results = set(probes.markers_in(probes.attempt(CALLED, prompt=True).rpartition(MARK)[2]))
        # Only what opens and ends turns is escaped anywhere. A prompt may well name other tokens, such as <think>.
        of_turns = {*probes.markers_in("".join(texts)), *named, *(around_results & special)} - {*TAGS, *TAGS.values()}
        self.of_media = set(filter(OF_MEDIA.match, tokenizer.get_added_vocab())) if probes.sees else set()
        self._in_turns = _first_characters(self.of_media)
        self._anywhere = _first_characters(of_turns | self.of_media)
        self._in_results = _first_characters(of_turns | self.of_media | around_results | special)

    def escape_message(self, message: Message) -> Message:
        """Escape a message. The assistant's keeps the markers in which its reasoning and calls are written."""
        if message["role"] == "assistant":
            return _escape(message, self._in_turns) if self._in_turns else message
        return _escape(message, self._in_results if is_result(message) else self._anywhere)

    def escape(self, value: Any) -> Any:
        """Escape text, or all the text inside lists and dicts, such as tools' schemas."""
        return _escape(value, self._anywhere)


def _first_characters(markers: Iterable[str]) -> re.Pattern | None:
    """Return a pattern for just the first character of each marker, so that overlapping ones are all found."""
    options = [f"{re.escape(marker[0])}(?={re.escape(marker[1:])})" for marker in sorted(markers) if len(marker) > 1]
    return re.compile("|".join(options)) if options else None


def _escape(value: Any, markers: re.Pattern | None) -> Any:
    if isinstance(value, str) and markers:
        return markers.sub(rf"\g<0>{BREAK}", value)
    if isinstance(value, list):
        return [_escape(item, markers) for item in value]
    if isinstance(value, dict):
        return {key: _escape(item, markers) for key, item in value.items()}
    return value
