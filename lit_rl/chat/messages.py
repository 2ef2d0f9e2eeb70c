"""Messages as templates expect them, and as text for templates that know no tools."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby

from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, Prompt

MEDIA = ("image", "video", "audio")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as templates variously call it
TEXT_ONLY = "lit_rl trains on text only, also with a model that has a vision tower."


def as_messages(prompt: Prompt, role: str = "user") -> list[Message]:
    """Return a new list of the prompt's messages. Text becomes one message with this role."""
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else list(prompt)


def content_of(message: Message) -> str:
    """A message's content, which OpenAI's format also allows to be null or a list of parts. Refuses images."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    for part in filter(lambda part: isinstance(part, Mapping), [message, *parts]):
        names = [str(part.get("type")), *(key for key, value in part.items() if _is_given(value))]
        kind = next((kind for kind in MEDIA for name in names if name in _spellings(kind)), None)
        require(not kind, f"A message's content must be text, not {kind} input: {TEXT_ONLY} Remove it.")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise LitRLError(f"A message's content must be text, not {content!r:.80}.")
    return content or ""


def _is_given(value: object) -> bool:
    return value is not None and not (isinstance(value, str | list) and not value)


def _spellings(kind: str) -> tuple[str, ...]:
    return kind, f"{kind}s", f"{kind}_url", f"input_{kind}"


def plain(message: Message) -> Message:
    """The message with text content, no null fields, and call arguments as a dict."""
    require(isinstance(message, Mapping) and "role" in message, f"A message needs a role: {message!r:.80}")
    result: Message = {key: value for key, value in message.items() if value is not None}
    result["content"] = content_of(message)
    for call in result.pop("tool_calls", ()):
        function = dict(call.get("function", call))
        with suppress(KeyError, TypeError, ValueError):
            function["arguments"] = json.loads(function["arguments"])
        result.setdefault("tool_calls", []).append({"type": "function", **call, "function": function})
    return result


def named(reply: list[Message], turn: Message) -> list[Message]:
    """The reply with each tool result given the id or name of its call that it lacks. Without either, order tells."""
    calls = [
        {"tool_call_id": call.get("id"), "name": call.get("function", call).get("name")}
        for call in turn.get("tool_calls") or ()
    ]

    def with_call(result: Message) -> Message:
        by_id = (call for call in calls if call["tool_call_id"] == result.get("tool_call_id"))
        in_order = (call for call in calls if result.get("name") in (None, call["name"]))
        if (call := next(by_id, None) or next(in_order, None)) is None:
            return result
        calls.remove(call)
        return call | plain(result)

    return [with_call(message) if is_result(message) else message for message in reply]


def is_result(message: Message) -> bool:
    return message.get("role") == "tool"


def with_arguments_as_json(message: Message) -> Message:
    def written(function: dict) -> dict:
        return {**function, "arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}

    calls = [{**call, "function": written(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    calls = [
        json.dumps({key: call["function"].get(key) for key in ("name", "arguments")}, ensure_ascii=False)
        for call in rest.pop("tool_calls", ())
    ]
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, parts))}


def with_results_as_text(messages: list[Message], unless_called: bool) -> list[Message]:
    """Each run of tool results as one user message, so that roles still alternate."""
    adapted: list[Message] = []
    for results, run in groupby(messages, is_result):
        if results and not (unless_called and adapted and "tool_calls" in adapted[-1]):
            text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            adapted.append({"role": "user", "content": text})
        else:
            adapted += run
    return adapted


def has_parts(message: Message) -> bool:
    """Whether it has tool calls or reasoning, which only a chat template can write."""
    return any(message.get(key) for key in ("tool_calls", "reasoning_content", "thinking"))
