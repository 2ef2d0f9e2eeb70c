"""A sampled turn as an assistant message."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from lit_rl.chat.calls import Call, Calls, Malformed, from_record, typed
from lit_rl.chat.parts import OPENER, TAG, Part, is_closer, split
from lit_rl.types import Message

if TYPE_CHECKING:
    from lit_rl.chat.format import ChatFormat

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as response templates variously call it


class ParsedTurn(NamedTuple):
    """The fields of these names in a `Step`."""

    action: str
    message: Message
    reward_content: str | None


@dataclass(frozen=True)
class TurnParser:
    """Reads the turns of one model.

    Attributes:
        generation_prompt: What its template writes between a question and the turn. Empty if it has none.
    """

    chat: ChatFormat
    generation_prompt: str

    def parse(self, ids: list[int], before: Sequence[int], tools: list[dict], calls_made: int) -> ParsedTurn:
        begun = self._begun(before)
        text = self.chat.decode(ids[:-1] if ids and self._only_ends(ids[-1]) else ids, keep_special=True)
        unshown = [self._unshown[token] for token in set(ids) & self._unshown.keys()]
        parts = self._split(begun + text, bool(tools))
        if all(part.kind == "words" and not part.keeps_markers for part in parts):
            action = self.chat.decode(ids)
            message: Message = {"role": "assistant", "content": begun + action}
        else:
            action, message = _action(parts, len(begun), unshown), _message(parts, unshown)
        calls = [call for part in parts for call in part.calls]
        content = None
        if self._response_template:
            parsed, more = self._by_response_template(ids, before, tools)
            content = parsed["content"]
            # It has the last word, but for what it gets wrong: cut-off thoughts, and markers in or around known calls.
            if not calls and all(part.closed for part in parts):
                if any(part.kind == "thought" for part in parts):
                    parsed.pop("reasoning_content", None)
                message, calls = message | parsed, more
            if "reasoning_content" in message and self._reasoning_field:  # where a reward written for TRL looks
                message[self._reasoning_field.name] = message["reasoning_content"]
        return ParsedTurn(action, with_calls(message, calls, tools, calls_made), content)

    def _begun(self, before: Sequence[int]) -> str:
        """What the prompt wrote of the turn: an opening tag, or its first words."""
        ends = self.chat.turn_end_ids
        last = list(takewhile(lambda token: token not in ends, reversed(before)))[::-1]
        text = self.chat.decode(last, keep_special=True)
        if not self._header or self._header not in text:
            opening = re.search(rf"(?:{OPENER})\s*\Z", text)
            return opening[0] if opening else ""
        parts = self._split(text.rpartition(self._header)[2], False)
        # A template that turns thinking off writes an empty thought, which is no part of the turn.
        begun = dropwhile(lambda part: part.kind == "header" or (part.closed and not _says_something(part)), parts)
        return "".join(part.text for part in begun).lstrip()

    def _split(self, text: str, bare_calls: bool) -> list[Part]:
        """`split`, which also knows the reasoning tags of the response template."""
        parts, field = split(text, bare_calls), self._reasoning_field
        if field is None or any(part.kind == "thought" for part in parts):
            return parts
        opening = field.open_re.match(text, len(text) - len(text.lstrip()))
        if not opening or not opening[0].strip():
            return parts
        closing = field.close_re and field.close_re.search(text, opening.end())
        inner, end = closing.span() if closing else (len(text), len(text))
        thought = Part("thought", text[:end], text[: opening.end()], text[opening.end() : inner], bool(closing))
        return [thought, *split(text[end:], bare_calls)]

    def _by_response_template(self, ids: list[int], before: Sequence[int], tools: list[dict]) -> tuple[Message, Calls]:
        """What TRL would give, with the calls apart."""
        tokenizer = self.chat.tokenizer
        prefix = self.chat.decode(before, keep_special=True)
        if not self._response_template.start_anchor_re.search(prefix):
            prefix = ""
        try:
            parsed = tokenizer.parse_response(ids, self._response_template, prefix=prefix, tools=tools or None)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            return {"content": self.chat.decode(ids)}, [Malformed(str(error).partition("\n")[0])]
        records = parsed.pop("tool_calls", None) or []
        calls = list(map(from_record, records if isinstance(records, list) else [records]))
        if calls and not self._ends_well(ids):
            calls[-1] = Malformed("it was cut off")
        parsed["content"] = str(parsed.get("content") or "").removesuffix(tokenizer.eos_token or "")
        if reasoning := next(filter(None, [parsed.pop(key, None) for key in REASONING_KEYS]), None):
            parsed["reasoning_content"] = reasoning
        return parsed, calls

    def _ends_well(self, ids: list[int]) -> bool:
        """Whether the last call was closed. transformers takes the end of the text for any closing marker."""
        field, text = self._response_template.fields["tool_calls"], self.chat.decode(ids, keep_special=True)
        if field.open_re is None or field.close_re is None:
            return ids[-1] in self._unshown
        start = max((opening.end() for opening in field.open_re.finditer(text)), default=0)
        return ids[-1] in self.chat.turn_end_ids or bool(field.close_re.search(text, start))

    def _only_ends(self, token: int) -> bool:
        return token in self._unshown and (token in self.chat.turn_end_ids or not is_closer(self._unshown[token]))

    @cached_property
    def _header(self) -> str:
        """The generation prompt from the last token that can end a turn, up to any tag of a thought."""
        header = re.split(TAG, self.generation_prompt)[0]
        if self._reasoning_field and (tag := self._reasoning_field.open_re.search(header)) and tag[0].strip():
            header = header[: tag.start()]
        for end in self.chat.turn_end_ids:
            header = header.rpartition(self._unshown[end])[2]
        return header.strip()

    @cached_property
    def _unshown(self) -> dict[int, str]:
        """The tokens that plain text leaves out."""
        tokenizer = self.chat.tokenizer
        added = (token for token, added in tokenizer.added_tokens_decoder.items() if added.special)
        tokens = {*added, *tokenizer.all_special_ids, *self.chat.turn_end_ids}
        return {token: tokenizer.convert_ids_to_tokens(token) for token in tokens}

    @cached_property
    def _response_template(self) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        template = getattr(self.chat.tokenizer, "response_template", None)
        return template and load_response_template(template)

    @cached_property
    def _reasoning_field(self) -> Any:
        fields = self._response_template.fields if self._response_template else {}
        return next((fields[key] for key in REASONING_KEYS if key in fields and fields[key].open_re), None)


def read_text(text: str, tools: list[dict], calls_made: int = 0) -> Message:
    """The message in a turn's text, without a tokenizer."""
    parts = split(text, bare_calls=True)
    return with_calls(_message(parts, []), [call for part in parts for call in part.calls], tools, calls_made)


def with_calls(message: Message, calls: Calls, tools: list[dict], calls_made: int) -> Message:
    for number, call in enumerate(calls, start=calls_made):
        record: dict[str, Any] = {"id": f"call{number:05}"}  # Mistral's templates want nine characters
        if isinstance(call, Call):
            record |= {"type": "function", "function": vars(typed(call, tools))}
            message.setdefault("tool_calls", []).append(record)
        else:
            message.setdefault("invalid_tool_calls", []).append(record | {"error": call.problem})
    return message


def calls_in(message: Message) -> list[dict[str, Any]]:
    """A parsed turn's calls, the invalid ones too, as they were written."""
    calls = [*message.get("tool_calls", ()), *message.get("invalid_tool_calls", ())]
    return sorted(calls, key=lambda call: (len(call["id"]), call["id"]))


def _says_something(part: Part) -> bool:
    return bool((part.inner if part.kind == "thought" else part.text).strip())


def _message(parts: list[Part], unshown: list[str]) -> Message:
    words = "".join(_shown(part, unshown) for part in parts if part.kind == "words")
    message: Message = {"role": "assistant", "content": words.strip()}
    if thoughts := [part.inner.strip() for part in parts if part.kind == "thought" and part.inner.strip()]:
        message["reasoning_content"] = _without("\n".join(thoughts), unshown)
    return message


def _action(parts: list[Part], begun: int, unshown: list[str]) -> str:
    """The sampled text. Of the `begun` characters that the prompt wrote, only a thought's opening tag is in it."""
    pieces = []
    for part in parts:
        written, sampled = part.text[:begun], replace(part, text=part.text[begun:])
        begun -= len(written)
        if part.kind == "thought" and sampled.text:
            pieces.append(written[: len(part.opener) + len(part.inner) - len(part.inner.lstrip())])
        if part.kind != "header":
            pieces.append(_shown(sampled, unshown))
    return "".join(pieces)


def _shown(part: Part, unshown: list[str]) -> str:
    if part.kind == "thought" and part.inner:
        return part.text.replace(part.inner, _without(part.inner, unshown), 1)
    return part.text if part.kind == "thought" or part.keeps_markers else _without(part.text, unshown)


def _without(text: str, tokens: Sequence[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text
