"""Reads a chat message into the one form that the rest of the package uses.

In that form `content` is text, any reasoning is in `reasoning_content`, a call's `arguments` are a dict, and no field
is null. A file's layout or an API translates only its own spellings, and then calls `normalise`.

Only a message with a picture has a list as its `content`, of `{"type": "text", "text": ...}` and
`{"type": "image", "image": Picture}`.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from lit_rl.chat.parts import KINDS, is_inline, is_picture_part, is_pixels, read_picture, source_of
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, Picture, Prompt

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA = {
    name: kind for kind in ("image", "video", "audio") for name in (kind, f"{kind}s", f"{kind}_url", f"input_{kind}")
}
NO_VIDEO = "lit_rl trains on text and pictures only."


def as_messages(prompt: Prompt, role: str = "user") -> list[Message]:
    """Return a new list of the prompt's messages. Text becomes one message with this role."""
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else list(prompt)


def normalise(given: Any) -> Message:
    """Return the message in the package's form. A role or a field that only some template knows is kept."""
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        raise LitRLError(f'A message must be like {{"role": "user", "content": "Hello"}}, not {given!r:.80}.')
    if len(given) == 2 and isinstance(given.get("content"), str):
        return dict(given)
    # Parquet and pydantic write null for each key that a message lacks, and templates take that for a value.
    message = {key: value for key, value in given.items() if value is not None}
    _refuse_media(message)
    message["content"] = as_content(map(_read_part, _parts(message)))
    require(
        isinstance(message["content"], str) or ROLES.get(message["role"]) not in ("system", "assistant"),
        f"A message with the role {message['role']!r} can't hold a picture. Move it to a user's message.",
    )
    if reasoning := next((text for text in map(message.get, REASONING_KEYS) if text and isinstance(text, str)), None):
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not (isinstance(calls, list | tuple) and all(isinstance(call, Mapping) for call in calls)):
            raise LitRLError(f"A message's tool_calls must be a list of objects, not {calls!r:.80}.")
        message["tool_calls"] = list(map(_read_call, calls))
    return message


def content_of(message: Message) -> str:
    """Return a message's words, without any pictures."""
    if isinstance(content := message.get("content"), str):
        return content
    return "".join(str(_read_part(part)) for part in _parts(message) if not is_picture_part(part))


def pieces_of(message: Message) -> list[str | Picture]:
    """Return a message's texts and pictures in order."""
    return list(map(_read_part, _parts(message)))


def as_content(pieces: Iterable[str | Picture]) -> str | list[dict[str, Any]]:
    """Return texts and pictures as a normalised message's content."""
    parts: list[dict[str, Any]] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            parts += [{"type": "image", "image": picture} for picture in run]
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def shown(value: Any) -> str | list[dict[str, Any]] | None:
    """Return a picture, or a list of pictures, texts and parts, as content. A value without a picture gives `None`."""
    items = value if isinstance(value, list | tuple) else [value]
    # A record that merely names an image, as a search result may, is no picture.
    typed = (item for item in items if isinstance(item, Mapping) and item.get("type") in KINDS)
    if not (any(map(is_pixels, items)) or any(is_inline(source_of(item)) for item in typed)):
        return None
    parts = ({"image": x} if is_pixels(x) else {"text": x} if isinstance(x, str) else x for x in items)
    return as_content(map(_read_part, parts))


def _parts(message: Message) -> list[Any]:
    """OpenAI's format allows text, null, or a list of parts."""
    content = message.get("content")
    if isinstance(content, str | None):
        return [{"text": content or ""}]
    return content if isinstance(content, list) else [content]


def _read_part(part: Any) -> str | Picture:
    """Read one part of a message's content. Every kind of part is told apart here."""
    if is_picture_part(part):
        require(not part.get("text"), "A message's part holds both text and a picture. Give each a part of its own.")
        return read_picture(part)
    if isinstance(part, Mapping):
        _refuse_media(part)
        if isinstance(text := part.get("refusal") or part.get("text"), str):
            return text
    raise LitRLError(f"A message's content must be text or pictures, not {part!r:.80}.")


def _refuse_media(fields: Mapping[str, Any]) -> None:
    values = {key: fields[key] for key in MEDIA if fields.get(key) is not None}
    given = (key for key, value in values.items() if not isinstance(value, str | list) or value)
    kind = MEDIA.get(str(fields.get("type"))) or MEDIA.get(next(given, ""))
    require(kind != "image", "A message has a picture beside its content. Make it one of the content's parts.")
    require(not kind, f"A message holds {kind} input, and {NO_VIDEO} Remove it.")


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the arguments, which OpenAI's format has as JSON text that a template would quote a second time."""
    function = call.get("function")
    if isinstance(function, Mapping) and "arguments" in function:
        return {**call, "function": {**function, "arguments": from_json(function["arguments"])}}
    return dict(call)


def from_json(value: Any) -> Any:
    """Return what the value spells if it is JSON text, and otherwise the value itself."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def with_wrapped_calls(message: Message) -> Message:
    """Give each call the `type` and the `function` that templates look for, and that some data sets leave out."""
    calls = [
        {"type": "function", **(call if "function" in call else _read_call(call | {"function": call}))}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def with_arguments_as_json(message: Message) -> Message:
    """Write each call's arguments as JSON text again, as OpenAI's API and DeepSeek's templates have them."""

    def written(function: dict) -> dict:
        return {**function, "arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}

    calls = [{**call, "function": written(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def with_named_results(reply: list[Message], turn: Message) -> list[Message]:
    """Give each tool result the id or the name of its call in the turn. A result with neither goes by its order."""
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
        return call | normalise(result)

    return [with_call(message) if is_result(message) else message for message in reply]


def is_result(message: Message) -> bool:
    return message.get("role") == "tool"


def needs_template(message: Message) -> bool:
    """Tell whether a normalised message has tool calls or reasoning, which only a chat template can write."""
    return bool(message.get("tool_calls") or message.get("reasoning_content"))
