"""What the APIs have in common: a request, a reply and an error, in the terms of OpenAI's chat completions."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from lit_rl.chat.messages import ROLES, normalise, with_named_results
from lit_rl.errors import LitRLError
from lit_rl.types import Message

Json = dict[str, Any]


class ApiError(Exception):
    """The error that a caller gets in place of a reply."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


@dataclass(frozen=True)
class Reply:
    """A turn as its caller gets it, with a normalised message. `stop` is the caller's string that ended it."""

    id: str
    message: Message
    finish_reason: Literal["stop", "tool_calls", "length"]
    input_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0
    stop: str | None = None


@dataclass(frozen=True, kw_only=True)
class ApiRequest(ABC):
    """The fields of a request that count. Its messages are normalised, and have no unknown fields."""

    ID_PREFIX: ClassVar[str]

    messages: list[Message]
    previous: str | None = None  # the id of the reply that the messages follow
    keeps_tools: bool = False  # whether the tools are those of that reply's call
    instructions: str | None = None  # a system message for this call alone
    demands: tuple[str, ...] = ()  # words for what a server would enforce, since training must sample freely
    tools: list[dict] | None = None
    stop: tuple[str, ...] = ()
    model: str = "policy"
    stream: bool = False
    only_counts: bool = False

    @classmethod
    def parse(cls, body: bytes, only_counts: bool = False) -> Self:
        try:
            # JSON can hold half of a surrogate pair, which tokenizers refuse.
            fields = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode("utf-8", "replace"))
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The request's body is not valid JSON: {error}.", code="invalid_json") from None
        expect(isinstance(fields, dict), None, "The request's body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None}
        model, stream = str(fields.get("model", cls.model)), bool(fields.get("stream"))
        return cls._read(fields, model=model, stream=stream, only_counts=only_counts)

    @property
    def prompt(self) -> list[Message]:
        """The messages that the policy reads. Instructions and demands go before the first one given, or into it."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turn: Message = {}
        for message in self.messages:
            messages += with_named_results([message], turn)
            turn = message if "tool_calls" in message else turn
        return _with_demands(messages, "\n\n".join(self.demands)) if self.demands else messages

    @classmethod
    @abstractmethod
    def _read(cls, fields: Json, **shared: Any) -> Self:
        """Translate a body's fields, none of which is null. `shared` has those that every API spells alike."""

    @abstractmethod
    def whole(self, reply: Reply) -> Json:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def events(self, reply: Reply) -> Iterator[str]:
        """Yield the server-sent events of a streamed reply."""

    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @classmethod
    def models(cls) -> Json:
        return {"object": "list", "data": [{"id": cls.model, "object": "model", "created": 0, "owned_by": "lit_rl"}]}

    @staticmethod
    def error(error: ApiError) -> Json:
        about = {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}
        return {"error": about}


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def expect(condition: object, param: str | None, message: str) -> None:
    if not condition:
        raise ApiError(message, param=param)


def refuse_fields(fields: Json, cures: dict[str, str]) -> None:
    """Refuse a request with any of these fields, since ignoring one would change what the agent does."""
    for name, cure in cures.items():
        expect(not fields.get(name), name, f"{name} is not served in training. {cure}")


def unserved(given: Any, where: str, cure: str) -> ApiError:
    """Return the error for an item, a part or a tool that has an unknown type, or lacks a field of its type."""
    kind = f"the type {given['type']!r:.80}" if isinstance(given, dict) and "type" in given else f"{given!r:.80}"
    return ApiError(f"{where} has {kind}, which is incomplete or not served in training. {cure}", param=where)


def listed(fields: Json, name: str) -> Iterator[tuple[Any, str]]:
    """Yield each entry of a field that is a list, with its place for an error to name."""
    expect(isinstance(entries := fields.get(name, []), list), name, f"{name} must be a list.")
    return ((entry, f"{name}[{place}]") for place, entry in enumerate(entries))


def read_message(given: Any, where: str) -> Message:
    """Normalise the fields of a chat message that count. Clients send many more, which a template might show."""
    expect(
        isinstance(given, dict) and str(given.get("role")) in ROLES,
        where,
        f"{where} must be an object whose role is one of {', '.join(ROLES)}.",
    )
    calls = given.get("tool_calls") or []
    expect(are_functions(calls), where, f"The tool calls of {where} must each have a function with a name.")
    try:
        message = normalise(given | {"tool_calls": list(map(_read_call, calls))})
    except LitRLError as error:
        raise ApiError(f"{where} can't be read. {error}", param=where) from None
    fields: Message = {key: message[key] for key in ("content", "tool_calls") if key in message}
    return {"role": ROLES[given["role"]], **fields, **_texts(message, "name", "tool_call_id", "reasoning_content")}


def are_functions(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("function"), dict) and _texts(item["function"], "name")
        for item in items
    )


def chat_tool(given: Json) -> Json:
    """Return a function that is described by flat fields in the form that chat templates take."""
    names = "name", "description", "parameters", "strict", "input_examples"
    return {"type": "function", "function": {name: given[name] for name in names if given.get(name) is not None}}


def read_stop(fields: Json, name: str) -> tuple[str, ...]:
    given = fields.get(name, [])
    strings = [given] if isinstance(given, str) else given
    valid = isinstance(strings, list) and all(isinstance(each, str) for each in strings)
    expect(valid, name, f"{name} must be text, or a list of texts.")
    return tuple(filter(None, strings))


def format_in_words(given: Any, param: str) -> tuple[str, ...]:
    """Put the format that a reply should have in words, however the API spells it."""
    match given:
        case None | {"type": "text"}:
            return ()
        case {"type": "json_object"}:
            return ("Write your final answer as a JSON object, with no other text.",)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as about} | (
            {"type": "json_schema", "schema": dict(schema)} as about
        ):
            text = json.dumps(_texts(about, "description") | schema, ensure_ascii=False)
            return (f"Write your final answer as JSON that follows this schema, with no other text:\n{text}",)
    raise ApiError(f"{param} must have the type text, json_object, or json_schema with a schema.", param=param)


def choice_in_words(fields: Json) -> tuple[str, ...]:
    """Put a request's `tool_choice` in words, and any wish for one call at a time, however the API spells them."""
    choice = fields.get("tool_choice", "auto")
    serial = isinstance(choice, dict) and choice.get("disable_parallel_tool_use")
    serial = serial or (fields.get("tools") and fields.get("parallel_tool_calls") is False)
    rest = ("Call at most one tool in a reply.",) if serial else ()
    match choice:
        case "auto" | {"type": "auto"}:
            return rest
        case "none" | {"type": "none"}:
            return ("Do not call a tool in your next reply.",)
        case "required" | {"type": "any"}:
            return "Call a tool in your next reply.", *rest
        case {"function": {"name": str(name)}} | {"type": "function" | "tool", "name": str(name)}:
            return f"Call the tool {name} in your next reply.", *rest
    raise ApiError(
        "tool_choice must leave the choice open, ask for any tool or none, or name one.", param="tool_choice"
    )


def _with_demands(messages: list[Message], words: str) -> list[Message]:
    """Add the words to an opening message. A new system message would displace the template's own, or be refused."""
    first, *rest = messages if messages[0]["role"] in ("system", "user") else [{"role": "user"}, *messages]
    if isinstance(content := first.get("content"), list):
        return [normalise(first | {"content": [*content, {"type": "text", "text": f"\n\n{words}"}]}), *rest]
    return [first | {"content": "\n\n".join(filter(None, [content, words]))}, *rest]


def _read_call(given: Json) -> Json:
    function = {"name": given["function"]["name"], "arguments": given["function"].get("arguments") or {}}
    return {**_texts(given, "id"), "type": "function", "function": function}


def _texts(fields: Json, *names: str) -> dict[str, str]:
    return {name: fields[name] for name in names if fields.get(name) and isinstance(fields[name], str)}
