"""Outside text stays text: a message that spells one of the template's markers must not become that token.

A template gives one string, in which its own markers and a message's look alike. So before rendering, each marker in a
message gets a `BREAK` after its first character, and the `Encoder` tokenises the two sides of a break apart.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lit_rl.chat.encoder import BREAK
from lit_rl.chat.messages import is_result
from lit_rl.chat.probes import ANSWER, MARK, QUESTION, RESULT, Probes, calling
from lit_rl.chat.segments import TAGS
from lit_rl.types import Message


@dataclass(frozen=True)
class Markers:
    """The tokens that give one model's conversations their structure."""

    probes: Probes

    def escape_message(self, message: Message) -> Message:
        """Escape a message, unless it is the assistant's, whose reasoning and calls are written in markers."""
        if message["role"] == "assistant":
            return message
        return _escape(message, self._in_results if is_result(message) else self._anywhere)

    def escape(self, value: Any) -> Any:
        """Escape text, or all the text inside lists and dicts, such as tools' schemas."""
        return _escape(value, self._anywhere)

    @cached_property
    def _of_turns(self) -> set[str]:
        """Return the tokens that open and end turns. A prompt may well name others, such as <think>."""
        chats = [QUESTION, ANSWER, QUESTION], [{"role": "system", "content": MARK}, QUESTION, ANSWER]
        texts = (self.probes.attempt(chat, prompt=prompt) for chat in chats for prompt in (True, False))
        written = self.probes.markers_in("".join(texts))
        named = [token for token in self.probes.tokenizer.special_tokens_map.values() if isinstance(token, str)]
        return {*written, *named, *(self._around_results & self._special)} - {*TAGS, *TAGS.values()}

    @cached_property
    def _around_results(self) -> set[str]:
        chat = self.probes.attempt([QUESTION, calling([RESULT]), RESULT], prompt=True)
        return set(self.probes.markers_in(chat.rpartition(MARK)[2]))

    @cached_property
    def _special(self) -> set[str]:
        return {token.content for token in self.probes.tokenizer.added_tokens_decoder.values() if token.special}

    @cached_property
    def _anywhere(self) -> re.Pattern | None:
        return _first_characters(self._of_turns)

    @cached_property
    def _in_results(self) -> re.Pattern | None:
        return _first_characters(self._of_turns | self._around_results | self._special)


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
