"""Reads a sampled turn into an assistant message."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile, groupby, takewhile
from typing import Any, NamedTuple

from lit_rl.chat.calls import Calls, Malformed, ToolCall, from_record
from lit_rl.chat.encoder import Encoder
from lit_rl.chat.messages import REASONING_KEYS
from lit_rl.chat.probes import Probes
from lit_rl.chat.schemas import typed
from lit_rl.chat.segments import CLOSERS, ENDING, OPENER, TAG, Segment, split
from lit_rl.types import Message


class ParsedTurn(NamedTuple):
    """A turn's text, its message and what rewards get as its content, named as in a `Step`."""

    action: str
    message: Message
    reward_content: str | None


class TurnParser:
    """Reads the turns of one model, which `end_ids` end."""

    def __init__(self, encoder: Encoder, probes: Probes, end_ids: frozenset[int]) -> None:
        self._encoder = encoder
        self._probes = probes
        self._end_ids = end_ids
        tokenizer = probes.tokenizer
        special = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
        unshown = {*special, *tokenizer.all_special_ids, *end_ids}  # Plain text leaves these tokens out.
        self._unshown = {token: str(tokenizer.convert_ids_to_tokens(token)) for token in unshown}
        described = getattr(tokenizer, "response_template", None)
        self._response_template = ResponseTemplate(probes, end_ids) if described else None

    def parse(self, ids: list[int], before: Sequence[int], tools: list[dict], calls_made: int) -> ParsedTurn:
        begun = self._begun(before)
        body = ids[:-1] if ids and self._only_ends(ids[-1]) else ids
        text = self._encoder.decode(body)
        tokens = {*ids, *before} if begun else set(ids)
        unshown = [self._unshown[token] for token in tokens & self._unshown.keys()]
        segments = self._split(begun + text, bool(tools))
        if all(segment.kind == "words" and not segment.keeps_markers for segment in segments):
            is_plain = self._unshown.keys().isdisjoint(body) and self._end_ids.issuperset(ids[len(body) :])
            action = text if is_plain else self._encoder.decode_plain(ids, self._end_ids)
            message: Message = {"role": "assistant", "content": _without(begun, unshown) + action}
        else:
            action = _action(segments, len(begun), unshown)
            message = _message(segments, unshown)
        calls = [call for segment in segments for call in segment.calls]
        content = None
        if response := self._response_template:
            described, described_calls = response.read(ids, before, tools)
            content = described["content"]
            if described_calls and response.adds_calls and _may_hide_calls(segments):
                message = {"role": "assistant", **described}
                calls = described_calls
            elif not (calls or described_calls) and all(segment.closed for segment in segments):
                # It may know of markers around the words, but takes a thought that was cut off for words.
                if any(segment.kind == "thought" for segment in segments):
                    described.pop("reasoning_content", None)
                if content or "reasoning_content" in described:
                    message |= described
            if "reasoning_content" in message and response.reasoning:  # A reward written for TRL looks there.
                message[response.reasoning.name] = message["reasoning_content"]
        return ParsedTurn(action, _with_calls(message, calls, tools, calls_made), content)

    def _begun(self, before: Sequence[int]) -> str:
        """Return what the prompt wrote of the turn: an opening tag, or its first words."""
        last = list(takewhile(lambda token: token not in self._end_ids, reversed(before)))[::-1]
        text = self._encoder.decode(last)
        starts = [text.rindex(header) + len(header) for header in self._headers if header in text]
        if not starts:
            opening = re.search(rf"(?:{OPENER})\s*\Z", text)
            return opening[0] if opening else ""
        segments = self._split(text[max(starts) :], False)
        # A template that turns thinking off writes an empty thought, which is no part of the turn.
        return "".join(segment.text for segment in dropwhile(_says_nothing, segments)).lstrip()

    def _split(self, text: str, bare_calls: bool) -> list[Segment]:
        """Split the text into segments, also at this model's own tags around a first thought."""
        opener, closer = self._own_tags or (None, None)
        opening = opener and opener.match(text, len(text) - len(text.lstrip()))
        if not opening or not opening[0].strip() or re.search(OPENER, opening[0]):
            return split(text, bare_calls)
        closing = closer and closer.search(text, opening.end())
        inner, end = closing.span() if closing else (len(text), len(text))
        thought = Segment("thought", text[:end], text[: opening.end()], text[opening.end() : inner], bool(closing))
        return [thought, *split(text[end:], bare_calls)]

    def _only_ends(self, token: int) -> bool:
        if token not in self._unshown or token in self._end_ids:
            return token in self._unshown
        text = self._unshown[token]
        closer = self._own_tags and self._own_tags[1]
        return not (ENDING.fullmatch(text) or (closer and closer.search(text)))

    @cached_property
    def _headers(self) -> list[str]:
        """Return the texts that lead to a turn from a question and from a result, without end markers or tags."""
        headers = []
        for prompt in (self._probes.generation_prompt, self._probes.result_prompt):
            header = re.split(TAG, prompt)[0]
            if self._own_tags and (tag := self._own_tags[0].search(header)) and tag[0].strip():
                header = header[: tag.start()]
            for end in self._end_ids:
                header = header.rpartition(self._unshown[end])[2]
            headers.append(header.strip())
        return list(filter(None, headers))

    @cached_property
    def _own_tags(self) -> tuple[re.Pattern, re.Pattern | None] | None:
        """Return the tags around a thought: the chat template's if they are unknown, else the response template's."""
        if (tags := self._probes.reasoning_tags) and not any(tags[0] in known for known in CLOSERS):
            return re.compile(re.escape(tags[0])), re.compile(re.escape(tags[1]))
        field = self._response_template and self._response_template.reasoning
        return (field.open_re, field.close_re) if field else None


class ResponseTemplate:
    """A tokenizer's response template. `end_ids` end a turn, and `reasoning` is its field for thoughts, if any."""

    def __init__(self, probes: Probes, end_ids: frozenset[int]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer = probes.tokenizer
        self._end_ids = end_ids
        self._template: Any = load_response_template(self._tokenizer.response_template)
        fields = self._template.fields
        self._calls = fields.get("tool_calls")
        # If it knows the calls that the chat template writes and we can read, it has none to add.
        self.adds_calls = not (self._calls and self._calls.open_re and self._calls.open_re.search(probes.own_call))
        self.reasoning = next((fields[key] for key in REASONING_KEYS if key in fields and fields[key].open_re), None)

    def read(self, ids: list[int], before: Sequence[int], tools: list[dict]) -> tuple[Message, Calls]:
        """Return the message that TRL would give, with its reasoning as `reasoning_content`, and its calls apart."""
        tokenizer = self._tokenizer
        # Without its anchor, all of the prefix would be taken for a part of the turn.
        prefix = list(before) if self._template.start_anchor_re.search(tokenizer.decode(list(before))) else []
        try:
            message = tokenizer.parse_response(ids or "", self._template, prefix=prefix, tools=[*tools] or None)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            problems: Calls = [Malformed(str(error).partition("\n")[0])] if self._calls else []
            return {"content": tokenizer.decode(ids, skip_special_tokens=True)}, problems
        records = message.pop("tool_calls", None) or []
        calls = list(map(from_record, records if isinstance(records, list) else [records]))
        if calls and not self._closes_last_call(ids):
            calls[-1] = Malformed("it was cut off")
        message["content"] = str(message.get("content") or "").removesuffix(tokenizer.eos_token or "")
        if reasoning := next(filter(None, [message.pop(key, None) for key in REASONING_KEYS]), None):
            message["reasoning_content"] = reasoning
        return message, calls

    def _closes_last_call(self, ids: list[int]) -> bool:
        """Tell whether the last call is closed. transformers takes the end of the text for any closing marker."""
        field = self._calls
        if not (field and field.open_re and field.close_re):
            return bool(ids) and ids[-1] in {*self._end_ids, *self._tokenizer.all_special_ids}
        text = self._tokenizer.decode(ids)
        start = max((opening.end() for opening in field.open_re.finditer(text)), default=0)
        return any(token in self._end_ids for token in ids[-1:]) or bool(field.close_re.search(text, start))


def read_text(text: str, tools: list[dict], calls_made: int = 0) -> Message:
    """Read a turn's text into a message, without a tokenizer."""
    segments = split(text, bare_calls=True)
    calls = [call for segment in segments for call in segment.calls]
    return _with_calls(_message(segments, []), calls, tools, calls_made)


def _with_calls(message: Message, calls: Calls, tools: list[dict], calls_made: int) -> Message:
    for number, call in enumerate(calls, start=calls_made):
        record: dict[str, Any] = {"id": f"call{number:05}"}  # Mistral's templates want nine characters.
        if isinstance(call, ToolCall):
            record |= {"type": "function", "function": vars(typed(call, tools))}
            message.setdefault("tool_calls", []).append(record)
        else:
            message.setdefault("invalid_tool_calls", []).append(record | {"error": call.problem})
    return message


def calls_in(message: Message) -> list[dict[str, Any]]:
    """Return a parsed turn's calls, the invalid ones too, as they were written."""
    calls = [*message.get("tool_calls", ()), *message.get("invalid_tool_calls", ())]
    return sorted(calls, key=lambda call: (len(call["id"]), call["id"]))


def _may_hide_calls(segments: list[Segment]) -> bool:
    """Tell whether a turn has text outside its thoughts, and no call that our own, exact grammars have read."""
    only_thinks = all(segment.kind == "thought" or not segment.text.strip() for segment in segments)
    return not only_thinks and not any(isinstance(call, ToolCall) for segment in segments for call in segment.calls)


def _says_nothing(segment: Segment) -> bool:
    text = segment.inner if segment.kind == "thought" else segment.text
    return segment.kind == "header" or (segment.closed and not text.strip())


def _message(segments: list[Segment], unshown: list[str]) -> Message:
    runs = (run for are_words, run in groupby(segments, lambda segment: segment.kind == "words") if are_words)
    words = ("".join(_shown(segment, unshown) for segment in run).strip() for run in runs)
    message: Message = {"role": "assistant", "content": "\n".join(filter(None, words))}
    if thoughts := [segment.inner.strip() for segment in segments if segment.inner.strip()]:
        message["reasoning_content"] = _without("\n".join(thoughts), unshown)
    return message


def _action(segments: list[Segment], begun: int, unshown: list[str]) -> str:
    """Return the sampled text. Of the `begun` characters that the prompt wrote, it keeps only a thought's opener."""
    pieces = []
    in_words = False
    for segment in segments:
        written, sampled = segment.text[:begun], replace(segment, text=segment.text[begun:])
        begun -= len(written)
        if segment.kind == "thought" and sampled.text:
            pieces.append(written[: len(segment.opener) + len(segment.inner) - len(segment.inner.lstrip())])
        shown = _shown(sampled, unshown)
        if segment.kind == "header" and shown != sampled.text:  # Without markers, it would run into the words.
            shown = "\n" * in_words
        pieces.append(shown)
        in_words = segment.kind == "words" and bool(shown.strip())
    return "".join(pieces)


def _shown(segment: Segment, unshown: list[str]) -> str:
    if segment.kind == "thought" and segment.inner:
        return segment.text.replace(segment.inner, _without(segment.inner, unshown), 1)
    return segment.text if segment.kind == "thought" or segment.keeps_markers else _without(segment.text, unshown)


def _without(text: str, tokens: Sequence[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text
