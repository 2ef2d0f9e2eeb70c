"""A sampled turn as an assistant message."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, groupby, takewhile
from typing import Any, NamedTuple

from lit_rl.chat.arguments import typed
from lit_rl.chat.calls import Calls, ToolCall
from lit_rl.chat.encoder import Encoder
from lit_rl.chat.parts import CLOSERS, OPENER, TAG, Segment, is_closer, split
from lit_rl.chat.response_template import ResponseTemplate
from lit_rl.chat.template import Template
from lit_rl.types import Message


class ParsedTurn(NamedTuple):
    """The fields of these names in a `Step`."""

    action: str
    message: Message
    reward_content: str | None


@dataclass(frozen=True)
class TurnParser:
    """Reads the turns of one model, whose chat template is `template`."""

    encoder: Encoder
    template: Template
    end_ids: frozenset[int]

    def parse(self, ids: list[int], before: Sequence[int], tools: list[dict], calls_made: int) -> ParsedTurn:
        begun = self._begun(before)
        body = ids[:-1] if ids and self._only_ends(ids[-1]) else ids
        text = self.encoder.decode(body)
        tokens = {*ids, *before} if begun else set(ids)
        unshown = [self._unshown[token] for token in tokens & self._unshown.keys()]
        parts = self._split(begun + text, bool(tools))
        if all(part.kind == "words" and not part.keeps_markers for part in parts):
            is_plain = self._unshown.keys().isdisjoint(body) and self.end_ids.issuperset(ids[len(body) :])
            action = text if is_plain else self.encoder.decode_plain(ids, self.end_ids)
            message: Message = {"role": "assistant", "content": _without(begun, unshown) + action}
        else:
            action = _action(parts, len(begun), unshown)
            message = _message(parts, unshown)
        calls = [call for part in parts for call in part.calls]
        content = None
        if response := self._response_template:
            described, described_calls = response.read(ids, before, tools)
            content = described["content"]
            if self._prefers(described_calls, parts):
                message = {"role": "assistant", **described}
                calls = described_calls
            elif not (calls or described_calls) and all(part.closed for part in parts):
                # It may know of markers around the words, but takes a thought that was cut off for words.
                if any(part.kind == "thought" for part in parts):
                    described.pop("reasoning_content", None)
                if content or "reasoning_content" in described:
                    message |= described
            if "reasoning_content" in message and response.reasoning:  # where a reward written for TRL looks
                message[response.reasoning.name] = message["reasoning_content"]
        return ParsedTurn(action, with_calls(message, calls, tools, calls_made), content)

    def _prefers(self, described: Calls, parts: list[Segment]) -> bool:
        """Whether the calls that the response template found are the turn's. Our grammars go first: they are exact."""
        own_call = self.template.probes.own_call
        if not described or (self._response_template and self._response_template.opens_call(own_call)):
            return False
        only_thinks = all(part.kind == "thought" or not part.text.strip() for part in parts)
        return not only_thinks and not any(isinstance(call, ToolCall) for part in parts for call in part.calls)

    def _begun(self, before: Sequence[int]) -> str:
        """What the prompt wrote of the turn: an opening tag, or its first words."""
        last = list(takewhile(lambda token: token not in self.end_ids, reversed(before)))[::-1]
        text = self.encoder.decode(last)
        starts = [text.rindex(header) + len(header) for header in self._headers if header in text]
        if not starts:
            opening = re.search(rf"(?:{OPENER})\s*\Z", text)
            return opening[0] if opening else ""
        parts = self._split(text[max(starts) :], False)
        # A template that turns thinking off writes an empty thought, which is no part of the turn.
        begun = dropwhile(lambda part: part.kind == "header" or (part.closed and not _says_something(part)), parts)
        return "".join(part.text for part in begun).lstrip()

    def _split(self, text: str, bare_calls: bool) -> list[Segment]:
        """`split`, which also knows this model's own tags around a first thought."""
        opener, closer = self._own_tags or (None, None)
        opening = opener and opener.match(text, len(text) - len(text.lstrip()))
        if not opening or not opening[0].strip() or re.search(OPENER, opening[0]):
            return split(text, bare_calls)
        closing = closer and closer.search(text, opening.end())
        inner, end = closing.span() if closing else (len(text), len(text))
        thought = Segment("thought", text[:end], text[: opening.end()], text[opening.end() : inner], bool(closing))
        return [thought, *split(text[end:], bare_calls)]

    def _only_ends(self, token: int) -> bool:
        if token not in self._unshown or token in self.end_ids:
            return token in self._unshown
        text = self._unshown[token]
        closer = self._own_tags and self._own_tags[1]
        return not (is_closer(text) or (closer and closer.search(text)))

    @cached_property
    def _headers(self) -> list[str]:
        """What leads to a turn from a question and from a tool's result: past any end of a turn, up to any thought."""
        headers = []
        for prompt in (self.template.generation_prompt, self.template.result_prompt):
            header = re.split(TAG, prompt)[0]
            if self._own_tags and (tag := self._own_tags[0].search(header)) and tag[0].strip():
                header = header[: tag.start()]
            for end in self.end_ids:
                header = header.rpartition(self._unshown[end])[2]
            headers.append(header.strip())
        return list(filter(None, headers))

    @cached_property
    def _own_tags(self) -> tuple[re.Pattern, re.Pattern | None] | None:
        """What opens and closes a thought, by the chat template if that is news, or else by the response template."""
        if (tags := self.template.probes.reasoning_tags) and not any(tags[0] in known for known in CLOSERS):
            return re.compile(re.escape(tags[0])), re.compile(re.escape(tags[1]))
        field = self._response_template and self._response_template.reasoning
        return (field.open_re, field.close_re) if field else None

    @cached_property
    def _unshown(self) -> dict[int, str]:
        """The tokens that plain text leaves out."""
        tokenizer = self.template.tokenizer
        added = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
        tokens = {*added, *tokenizer.all_special_ids, *self.end_ids}
        return {token: tokenizer.convert_ids_to_tokens(token) for token in tokens}

    @cached_property
    def _response_template(self) -> ResponseTemplate | None:
        tokenizer = self.template.tokenizer
        described = getattr(tokenizer, "response_template", None)
        return ResponseTemplate(tokenizer, self.end_ids) if described else None


def read_text(text: str, tools: list[dict], calls_made: int = 0) -> Message:
    """The message in a turn's text, without a tokenizer."""
    parts = split(text, bare_calls=True)
    return with_calls(_message(parts, []), [call for part in parts for call in part.calls], tools, calls_made)


def with_calls(message: Message, calls: Calls, tools: list[dict], calls_made: int) -> Message:
    for number, call in enumerate(calls, start=calls_made):
        record: dict[str, Any] = {"id": f"call{number:05}"}  # Mistral's templates want nine characters
        if isinstance(call, ToolCall):
            record |= {"type": "function", "function": vars(typed(call, tools))}
            message.setdefault("tool_calls", []).append(record)
        else:
            message.setdefault("invalid_tool_calls", []).append(record | {"error": call.problem})
    return message


def calls_in(message: Message) -> list[dict[str, Any]]:
    """A parsed turn's calls, the invalid ones too, as they were written."""
    calls = [*message.get("tool_calls", ()), *message.get("invalid_tool_calls", ())]
    return sorted(calls, key=lambda call: (len(call["id"]), call["id"]))


def _says_something(part: Segment) -> bool:
    return bool((part.inner if part.kind == "thought" else part.text).strip())


def _message(parts: list[Segment], unshown: list[str]) -> Message:
    runs = (run for are_words, run in groupby(parts, lambda part: part.kind == "words") if are_words)
    words = ("".join(_shown(part, unshown) for part in run).strip() for run in runs)
    message: Message = {"role": "assistant", "content": "\n".join(filter(None, words))}
    if thoughts := [part.inner.strip() for part in parts if part.kind == "thought" and part.inner.strip()]:
        message["reasoning_content"] = _without("\n".join(thoughts), unshown)
    return message


def _action(parts: list[Segment], begun: int, unshown: list[str]) -> str:
    """The sampled text. Of the `begun` characters that the prompt wrote, only a thought's opening tag is in it."""
    pieces = []
    in_words = False
    for part in parts:
        written, sampled = part.text[:begun], replace(part, text=part.text[begun:])
        begun -= len(written)
        if part.kind == "thought" and sampled.text:
            pieces.append(written[: len(part.opener) + len(part.inner) - len(part.inner.lstrip())])
        shown = _shown(sampled, unshown)
        if part.kind == "header" and shown != sampled.text:  # without its markers, it would run into the words
            shown = "\n" * in_words
        pieces.append(shown)
        in_words = part.kind == "words" and bool(shown.strip())
    return "".join(pieces)


def _shown(part: Segment, unshown: list[str]) -> str:
    if part.kind == "thought" and part.inner:
        return part.text.replace(part.inner, _without(part.inner, unshown), 1)
    return part.text if part.kind == "thought" or part.keeps_markers else _without(part.text, unshown)


def _without(text: str, tokens: Sequence[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text
