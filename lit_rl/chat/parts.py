"""Splitting a turn's text into thoughts, tool calls and words, by the markers of the families that lit_rl knows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from lit_rl.chat.calls import BARE_JSON, CHANNELS, FORMATS, Calls, Malformed

TAGS = {  # around reasoning
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
HEADERS = {  # of a message that holds reasoning. Their ends also end other messages, so alone they say nothing.
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
    "<|content_thinking|>": "<|end_message|>",  # Inkling
    "to=self<|message|>": "<|eom|>",  # Muse
}
CLOSERS = TAGS | HEADERS
OPENER = "|".join(map(re.escape, CLOSERS))
TAG = "|".join([OPENER, *map(re.escape, TAGS.values())])
_OTHER_HEADERS = (
    r"(?:<\|end\|>)?<\|start\|>assistant| ?to=user<\|message\|>"
    r"|<\|channel\|>[^<\n]*(?:<\|constrain\|>[^<\n]*)?(?:<\|message\|>)?"
)
_MARKER = "|".join([TAG, *(each.opener for each in FORMATS), _OTHER_HEADERS])
# Every marker starts in one of these ways. Looking for that first makes a search several times quicker.
_NEXT_MARKER = re.compile(rf"(?=[<\[◁]| ?to=)(?:{_MARKER})")
_NEXT_TAG = re.compile(TAG)
MAX_MALFORMED = 32  # Later attempts are just words. Each may be read to the turn's end, and a policy can loop on one.
_ENDING = re.compile("|".join([*map(re.escape, CLOSERS.values()), *(each.closer for each in FORMATS if each.closer)]))


@dataclass(frozen=True)
class Segment:
    """A stretch of a turn. A thought's `text` is its `opener`, its `inner` text and, if it is `closed`, a tag."""

    kind: Literal["thought", "calls", "words", "header"]
    text: str
    opener: str = ""
    inner: str = ""
    closed: bool = True
    calls: Calls = field(default_factory=list)
    keeps_markers: bool = False


def split(text: str, bare_calls: bool = False) -> list[Segment]:
    """The parts, which join to the text. With `bare_calls`, a turn that is just JSON with a name is a call."""
    parts: list[Segment] = []
    for part in _scan(text, bare_calls):
        if part.text in TAGS.values() and not any(each.kind == "thought" for each in parts):
            thought = "".join(each.text for each in parts)  # it was never opened, so it is all that came before
            parts = [Segment("thought", thought + part.text, inner=thought)]
        else:
            parts.append(part)
    return parts


def after_reasoning(text: str) -> str | None:
    """What follows the last thought, less one that is left open. `None` if the text has no thought."""
    parts = split(text)
    if not any(part.kind == "thought" for part in parts):
        return None
    start = max((place for place, part in enumerate(parts) if part.kind == "thought" and part.closed), default=0)
    return "".join(part.text for part in parts[start:] if part.kind in ("words", "calls")).lstrip()


def without_opener(text: str, before: str) -> str:
    """A turn's text, less the tag at its start if that only repeats one that starts or ends the text `before`."""
    opened = re.search(rf"({OPENER})(\s*)\Z", before) or re.match(rf"\s*({OPENER})(\s*)", before)
    if not opened or not text.lstrip().startswith(opened[1]):
        return text
    return text.lstrip().removeprefix(opened[1]).removeprefix(opened[2])


def is_closer(token: str) -> bool:
    return bool(_ENDING.fullmatch(token))


def _scan(text: str, bare_calls: bool) -> Iterator[Segment]:
    start, malformed, has_called = 0, 0, False
    while start < len(text):
        marker = (_NEXT_MARKER if malformed < MAX_MALFORMED else _NEXT_TAG).search(text, start)
        end = marker.start() if marker else len(text)
        if bare_calls and not has_called and re.match(BARE_JSON.opener, text[start:end].lstrip(), re.DOTALL):
            calls, end = BARE_JSON.read(text, text.index("{", start))
            part = Segment("calls", text[start:end], calls=calls)
        else:
            part = _part_at(text, marker) if marker and end == start else Segment("words", text[start:end])
        yield part
        start += len(part.text)
        has_called = bool(part.calls) or (has_called and part.text not in TAGS.values())  # or it was only a thought
        malformed += any(isinstance(call, Malformed) for call in part.calls)


def _part_at(text: str, marker: re.Match) -> Segment:
    start = marker.start()
    if closer := CLOSERS.get(marker[0]):
        inner, closed, _ = text[marker.end() :].partition(closer)
        return Segment("thought", marker[0] + inner + closed, marker[0], inner, bool(closed))
    for each in FORMATS:
        if re.compile(each.opener).match(text, start):
            calls, end = each.read(text, start)
            # Without its markers, a channel's header would run together with the arguments.
            return Segment("calls", text[start:end], calls=calls, keeps_markers=each is CHANNELS)
    return (
        Segment("words", marker[0], keeps_markers=True) if marker[0] in TAGS.values() else Segment("header", marker[0])
    )
