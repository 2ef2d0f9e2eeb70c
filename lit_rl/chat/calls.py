"""Reads tool calls in the ways that model families write them.

A call is read from its opening marker on, by its own grammar, so that a marker inside an argument is just text.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 64  # An argument's lists and objects may nest this deep, since copying and saving one recurse.


@dataclass(frozen=True)
class ToolCall:
    """A request to run a tool."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Malformed:
    """An attempt at a call, and what is wrong with it."""

    problem: str


class Untyped(str):
    """A value from a format in which 7 and "7" look the same. Only the tool's schema tells which is meant."""


Calls = list[ToolCall | Malformed]
Body = tuple[Calls, int]  # These are a block's calls, and where they end.


@dataclass(frozen=True)
class CallFormat:
    """A block of calls: the pattern that opens it, what reads it from there, and the pattern that closes it."""

    opener: str
    read_body: Callable[[str, re.Match], Body]
    closer: str = ""

    def read(self, text: str, start: int) -> Body:
        """Return the calls of the block at `start`, and its end. A malformed one ends where another could begin."""
        opening = _expect(self.opener, text, start, "it has no opening")
        try:
            calls, end = self.read_body(text, opening)
            closing = rf"\s*(?:{self.closer}|\Z|(?={self.opener}))" if self.closer else ""
            return calls, _expect(closing, text, end, "there is other text after its arguments").end()
        except (ValueError, RecursionError) as error:
            ends = "|".join(filter(None, [self.closer, f"(?={self.opener})"]))
            closed = re.compile(ends).search(text, max(opening.end(), start + 1))
            return [Malformed(str(error).partition("\n")[0])], closed.end() if closed else len(text)


def _match(pattern: str, text: str, start: int) -> re.Match | None:
    return re.compile(pattern, re.DOTALL).match(text, start)


def _expect(pattern: str, text: str, start: int, problem: str) -> re.Match:
    if match := _match(pattern, text, start):
        return match
    raise ValueError(problem)


def _json(text: str, start: int) -> tuple[Any, int]:
    start = _expect(r"\s*+(?=.)", text, start, "the call is empty").end()
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg})") from None


def _json_records(text: str, opening: re.Match) -> Body:
    """Read JSON objects with a name and arguments: one, a list of them, or several in a row."""
    records = []
    start = opening.end()
    while True:
        value, end = _json(text, start)
        records += value if isinstance(value, list) and value else [value]
        if not (more := _match(r"[;,\s]*+(?=\{|\[\s*\{)", text, end)):
            return list(map(from_record, records)), _expect(r"(\s*[;,])?", text, end, "").end()
        start = more.end()


def _named_json(text: str, opening: re.Match) -> Body:
    """Read a call whose name is the opening's last group, and whose arguments follow as JSON."""
    arguments, end = _json(text, opening.end())
    return [from_record({"name": opening[opening.lastindex or 0], "arguments": arguments})], end


def _tagged(text: str, start: int, key: str, closer: str, end: str) -> tuple[list[re.Match], int]:
    """Read arguments in tags, through `end`. A value stops only at a `closer` that another key or the end follows."""
    next_key = re.sub(r"\?P<\w+>", "", key)
    unclosed = rf"\n{next_key}|{closer}[^<]+{next_key}|</tool_call>\s*<tool_call>"  # It would run into the next.
    argument = rf"\s*{key}(?P<value>(?:(?!{unclosed}).)*?){closer}(?=\s*(?:{next_key}|{end}))"
    found = []
    while match := _match(argument, text, start):
        found.append(match)
        start = match.end()
    return found, _expect(rf"\s*{end}", text, start, "one of its tags is not closed").end()


def _tool_call(text: str, opening: re.Match) -> Body:
    """Read Qwen's XML, GLM's keys and values, or Hermes' JSON."""
    calls: Calls = []
    end = opening.end()
    while name := _match(r"\s*<function=([^>\n]+)>", text, end):
        found, end = _tagged(text, name.end(), r"<parameter=(?P<key>[^>\n]+)>\n?+", r"\n?</parameter>", "</function>")
        calls.append(ToolCall(name[1], {each["key"]: Untyped(each["value"]) for each in found}))
    if not calls and (name := _match(r"\s*([\w.-]+)(?=\s*(?:<|\Z))", text, end)):
        key = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>"
        found, end = _tagged(text, name.end(), key, "</arg_value>", "(?=</tool_call>)")
        calls.append(ToolCall(name[1], {each["key"]: Untyped(each["value"]) for each in found}))
    return (calls, end) if calls else _json_records(text, opening)


def _mistral(text: str, opening: re.Match) -> Body:
    name = _match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", text, opening.end())
    return _named_json(text, name) if name else _json_records(text, opening)


def _dsml(text: str, opening: re.Match) -> Body:
    name = _expect(r' name="([^"]+)">', text, opening.end(), "it has no name")
    key = r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
    found, end = _tagged(text, name.end(), key, "</｜DSML｜ ?parameter>", "(?=</｜DSML｜ ?invoke>)")
    arguments = {
        each["key"]: each["value"] if each["string"] == "true" else _json(each["value"], 0)[0] for each in found
    }
    return [from_record({"name": name[1], "arguments": arguments})], end


def _gemma(text: str, opening: re.Match) -> Body:
    """Read Gemma's JSON, which has bare keys, Python's None, and unescaped strings between tokens of their own."""
    string = r'<\|"\|>(.*?)<\|"\|>'
    body = rf"call:(?P<name>[^{{<\s]+)(?P<arguments>(?:{string}|(?!<tool_call\|>|<\|tool_call>).)*+)"
    call = _expect(body, text, opening.end(), "it has no name")

    def as_json(match: re.Match) -> str:
        return f"{json.dumps(match[2])}:" if match[2] else json.dumps(match[1])

    pieces = rf'{string}|(?<=[{{,])\s*+([^{{}}\[\],:<"]++):|\bNone\b'
    written = re.sub(pieces, as_json, call["arguments"], flags=re.DOTALL)
    return [from_record({"name": call["name"], "arguments": _json(written, 0)[0]})], call.end()


def _pythonic(text: str, opening: re.Match) -> Body:
    from transformers.utils.chat_parsing.content_parsers import parse_content

    body = _expect(r".*?\](?=\s*(?:<\|tool_call_end\|>|\Z))", text, opening.end(), "its list is not closed")
    return list(map(from_record, parse_content(body[0], "python-call-list", {}))), body.end()


_TO = r"to=(?:functions\.)?([^\s<]{1,128}+)"
CHANNELS = CallFormat(  # gpt-oss names the tool before or after the channel.
    rf"(?: ?{_TO} ?<\|channel\|>\w+|<\|channel\|>\w+ {_TO})(?:[\w ]|<\|constrain\|>)*(?:<\|message\|>|\Z)", _named_json
)
BARE_JSON = CallFormat(r'(?=\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)")', _json_records)  # Llama 3
FORMATS = [
    CallFormat("<tool_call>", _tool_call, "</tool_call>"),
    CallFormat(r"\[TOOL_CALLS\]", _mistral),
    CallFormat(r"<\|python_tag\|>", _json_records),
    CallFormat(r"<\|tool_call>", _gemma, r"<tool_call\|>"),
    CallFormat(r"<\|tool_call_start\|>", _pythonic, r"<\|tool_call_end\|>"),
    CallFormat(  # DeepSeek-V3 and R1, then V3.1
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(\S+)\n```json|([^<]*)(?:<｜tool▁sep｜>)?)",
        _named_json,
        r"(?:```)?<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?",
    ),
    CallFormat(
        r"(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke", _dsml, r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?"
    ),
    CHANNELS,
]


def from_record(record: Any) -> ToolCall | Malformed:
    """Read a call from parsed JSON, in OpenAI's layout or a flat one."""
    if isinstance(record, dict) and isinstance(record.get("function"), dict):
        record = record["function"]
    if not isinstance(record, dict) or not isinstance(record.get("name"), str):
        return Malformed('it must be a JSON object with a "name"')
    arguments = record.get("arguments", record.get("parameters")) or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError) as error:
            return Malformed(f"its arguments are not valid JSON ({error})")
    if not isinstance(arguments, dict):
        return Malformed("its arguments must be a JSON object")
    if not is_json(arguments):
        return Malformed("its arguments are nested too deeply")
    return ToolCall(record["name"], arguments)


def is_json(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and is_json(list(value.values()), depth)
    if isinstance(value, list):
        return depth < MAX_DEPTH and all(is_json(item, depth + 1) for item in value)
    return isinstance(value, str | int | float | None)
