"""Reads OpenAI's chat completion requests, and writes its replies, whole or in chunks, and its errors."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lit_rl.chat.messages import ROLES, normalise, with_named_results
from lit_rl.errors import LitRLError
from lit_rl.types import Message

Json = dict[str, Any]


class ApiError(Exception):
    """The error that a caller gets in place of a reply."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


@dataclass(frozen=True)
class ChatRequest:
    """The fields of a request that count. Its messages are normalised, and have no unknown fields."""

    messages: list[Message]
    tools: list[dict] | None = None
    stop: tuple[str, ...] = ()
    model: str = "policy"
    stream: bool = False
    include_usage: bool = False

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        try:
            # JSON can hold half of a surrogate pair, which tokenizers refuse.
            fields = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode("utf-8", "replace"))
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The request's body is not valid JSON: {error}.", code="invalid_json") from None
        _expect(isinstance(fields, dict), None, "The request's body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None}
        _expect(fields.get("n", 1) == 1, "n", "A call is one turn, so n must be 1. Make a call for each reply.")
        _expect("functions" not in fields, "functions", "The functions argument is deprecated. Pass tools instead.")
        demands = _format(fields.get("response_format", {"type": "text"})), _choice(fields.get("tool_choice", "auto"))
        options = fields.get("stream_options")
        return cls(
            _instructed(_messages(fields.get("messages")), *filter(None, demands)),
            _tools(fields.get("tools", [])),
            _stop(fields.get("stop", [])),
            str(fields.get("model", cls.model)),
            bool(fields.get("stream")),
            isinstance(options, dict) and bool(options.get("include_usage")),
        )


@dataclass(frozen=True)
class ChatReply:
    """A turn as its caller gets it. The arguments of the message's tool calls are JSON text."""

    id: str
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def whole(self, request: ChatRequest) -> Json:
        choice = {"index": 0, "message": self.message, "logprobs": None, "finish_reason": self.finish_reason}
        return self._head("chat.completion", request) | {"choices": [choice], "usage": self._usage}

    def events(self, request: ChatRequest) -> Iterator[str]:
        """Yield server-sent events, with a chunk for each part of the message."""
        message = self.message
        head = self._head("chat.completion.chunk", request)
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        deltas += [{part: message[part]} for part in ("reasoning_content", "content") if message.get(part)]
        deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", ()))]
        for delta, reason in [*((delta, None) for delta in deltas), ({}, self.finish_reason)]:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
            yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"
        if request.include_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': self._usage})}\n\n"
        yield "data: [DONE]\n\n"

    def _head(self, kind: str, request: ChatRequest) -> Json:
        return {"id": self.id, "object": kind, "created": int(time.time()), "model": request.model}

    @property
    def _usage(self) -> Json:
        read, written = self.prompt_tokens, self.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _expect(condition: object, param: str | None, message: str) -> None:
    if not condition:
        raise ApiError(message, param=param)


def _messages(given: Any) -> list[Message]:
    _expect(given and isinstance(given, list), "messages", "messages must be a list of at least one message.")
    messages: list[Message] = []
    turn: Message = {}
    for place, each in enumerate(given):
        messages += with_named_results([_message(each, f"messages[{place}]")], turn)
        turn = messages[-1] if "tool_calls" in messages[-1] else turn
    return messages


def _message(given: Any, where: str) -> Message:
    """Normalise the fields that count. Clients send many more, which a template might show."""
    _expect(
        isinstance(given, dict) and str(given.get("role")) in ROLES,
        where,
        f"{where} must be an object whose role is one of {', '.join(ROLES)}.",
    )
    calls = given.get("tool_calls") or []
    _expect(_are_functions(calls), where, f"The tool_calls of {where} must each have a function with a name.")
    try:
        message = normalise(given | {"tool_calls": list(map(_call, calls))})
    except LitRLError:
        raise ApiError(f"The content of {where} must be text, or parts that are all text.", param=where) from None
    fields: Message = {key: message[key] for key in ("content", "tool_calls") if key in message}
    return {"role": ROLES[given["role"]], **fields, **_texts(message, "name", "tool_call_id", "reasoning_content")}


def _call(given: Json) -> Json:
    function = {"name": given["function"]["name"], "arguments": given["function"].get("arguments") or {}}
    return {**_texts(given, "id"), "type": "function", "function": function}


def _texts(fields: Json, *names: str) -> dict[str, str]:
    return {name: fields[name] for name in names if fields.get(name) and isinstance(fields[name], str)}


def _tools(given: Any) -> list[dict] | None:
    _expect(_are_functions(given), "tools", "tools must be a list, and each must have a function with a name.")
    return given or None


def _are_functions(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("function"), dict) and _texts(item["function"], "name")
        for item in items
    )


def _instructed(messages: list[Message], *instructions: str) -> list[Message]:
    """Tell the policy what a server would enforce, since training must sample freely.

    The words join an opening message. A new system message would displace the template's own, or be refused.
    """
    if not instructions:
        return messages
    first, *rest = messages if messages[0]["role"] in ("system", "user") else [{"role": "user"}, *messages]
    return [first | {"content": "\n\n".join(filter(None, [first.get("content"), *instructions]))}, *rest]


def _format(given: Any) -> str | None:
    """Put a `response_format` in words."""
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return "Write your final answer as a JSON object, with no other text."
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as about}:
            text = json.dumps(_texts(about, "description") | schema, ensure_ascii=False)
            return f"Write your final answer as JSON that follows this schema, with no other text:\n{text}"
    cure = "response_format must have the type text, json_object, or json_schema with a schema."
    raise ApiError(cure, param="response_format")


def _choice(given: Any) -> str | None:
    """Put a `tool_choice` in words."""
    match given:
        case "auto":
            return None
        case "none":
            return "Do not call a tool in your next reply."
        case "required":
            return "Call a tool in your next reply."
        case {"function": {"name": str(name)}}:
            return f"Call the tool {name} in your next reply."
    raise ApiError("tool_choice must be auto, none, required, or a function with a name.", param="tool_choice")


def _stop(given: Any) -> tuple[str, ...]:
    strings = [given] if isinstance(given, str) else given
    valid = isinstance(strings, list) and all(isinstance(each, str) for each in strings)
    _expect(valid, "stop", "stop must be text, or a list of texts.")
    return tuple(filter(None, strings))
