"""Splits a turn's text into thoughts, tool calls and words, by the markers of the families that lit_rl knows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from lit_rl.chat.calls import BARE_JSON, CHANNELS, FORMATS, Calls, Malformed

TAGS = {  # These tags enclose reasoning.
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
HEADERS = {  # These head a message of reasoning. Their ends also end other messages, so alone they say nothing.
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
ENDING = re.compile("|".join([*map(re.escape, CLOSERS.values()), *(each.closer for each in FORMATS if each.closer)]))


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
    """Return the segments, which join to the text. With `bare_calls`, a turn of just JSON with a name is a call."""
    segments: list[Segment] = []
    for segment in _scan(text, bare_calls):
        if segment.text in TAGS.values() and not any(each.kind == "thought" for each in segments):
            thought = "".join(each.text for each in segments)  # It was never opened, so it is all that came before.
            segments = [Segment("thought", thought + segment.text, inner=thought)]
        else:
            segments.append(segment)
    return segments


def after_reasoning(text: str) -> str | None:
    """Return what follows the last closed thought, less any open one, or `None` if the text has no thought."""
    segments = split(text)
    if not (thoughts := [place for place, segment in enumerate(segments) if segment.kind == "thought"]):
        return None
    start = max((place for place in thoughts if segments[place].closed), default=0)
    return "".join(segment.text for segment in segments[start:] if segment.kind in ("words", "calls")).lstrip()


def without_opener(text: str, before: str) -> str:
    """Return a turn's text, less a first tag that only repeats one at the start or the end of the text `before`."""
    opened = re.search(rf"({OPENER})(\s*)\Z", before) or re.match(rf"\s*({OPENER})(\s*)", before)
    if not opened or not text.lstrip().startswith(opened[1]):
        return text
    return text.lstrip().removeprefix(opened[1]).removeprefix(opened[2])


def _scan(text: str, bare_calls: bool) -> Iterator[Segment]:
    start = malformed = 0
    has_called = False
    while start < len(text):
        marker = (_NEXT_MARKER if malformed < MAX_MALFORMED else _NEXT_TAG).search(text, start)
        end = marker.start() if marker else len(text)
        if bare_calls and not has_called and re.match(BARE_JSON.opener, text[start:end].lstrip(), re.DOTALL):
            calls, end = BARE_JSON.read(text, text.index("{", start))
            segment = Segment("calls", text[start:end], calls=calls)
        else:
            segment = _segment_at(text, marker) if marker and end == start else Segment("words", text[start:end])
        yield segment
        start += len(segment.text)
        # A closing tag shows that the calls before it were only a thought.
        has_called = bool(segment.calls) or (has_called and segment.text not in TAGS.values())
        malformed += any(isinstance(call, Malformed) for call in segment.calls)


def _segment_at(text: str, marker: re.Match) -> Segment:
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
