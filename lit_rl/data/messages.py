"""Brings chat messages from files into the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from lit_rl.chat.messages import content_of
from lit_rl.errors import LitRLError
from lit_rl.types import Message

# What a recording says about a message, as opposed to what the model reads.
ANNOTATIONS = frozenset({"logprobs", "token_ids", "turn_id", "weight", "control_plane_step"})
BODIES = ("content", "tool_calls", "function_call", "refusal")
SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}


def clean_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list):
        raise LitRLError(f"a prompt must be text or a list of messages, not {messages!r:.80}.")
    return [_clean(message) for message in messages]


def is_conversation(value: Any) -> bool:
    """Whether this is a list of messages, in either layout."""
    return bool(value) and isinstance(value, list) and all(map(_is_message, value))


def is_sharegpt(message: Message) -> bool:
    return message.get("role") is None and "from" in message and "value" in message


def role_of(message: Message) -> Any:
    if not is_sharegpt(message):
        return message.get("role")
    if role := SHAREGPT_ROLES.get(str(message["from"]).strip().lower()):
        return role
    raise LitRLError(f"a message is from {message['from']!r:.80}, whose role is unknown. Use human, gpt or system.")


def is_action(message: Message) -> bool:
    """Whether a recorded message is the policy's. A weight of 0 marks one that was given, as in a few-shot prompt."""
    return role_of(message) == "assistant" and message.get("weight") != 0


def opening_length(messages: list[Message]) -> int:
    return next((place for place, message in enumerate(messages) if is_action(message)), len(messages))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (is_sharegpt(value) or ("role" in value and not value.keys().isdisjoint(BODIES)))


def _from_sharegpt(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    if message["from"] == "function_call":
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            call = json.loads(message["value"])
            function = {"name": call["name"], "arguments": call["arguments"]}
            return {**rest, "role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    return {**rest, "role": role_of(message), "content": message["value"]}


def _clean(message: Any) -> Message:
    if isinstance(message, dict) and is_sharegpt(message):
        message = _from_sharegpt(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise LitRLError(f'a message must be like {{"role": "user", "content": "Hello"}}, not {message!r:.80}.')
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message
    # Parquet and pydantic write null for each key that a message lacks, and templates take that for a value.
    cleaned = {key: value for key, value in message.items() if value is not None and key not in ANNOTATIONS}
    if "content" not in cleaned and message["role"] != "assistant":
        raise LitRLError(f'a message has no "content": {message!r:.80}. Give it its text.')
    try:
        cleaned["content"] = content_of(cleaned)
    except LitRLError as error:  # it follows the row's place, in the middle of a sentence
        raise LitRLError(f"a{str(error).removeprefix('A')}") from None
    if calls := cleaned.pop("tool_calls", None):
        cleaned["tool_calls"] = _tool_calls(calls)
    return cleaned


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise LitRLError(f"tool_calls must be a list of objects, not {calls!r:.80}.")
    return [_tool_call(call) for call in calls]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has the arguments as JSON text, which a template would quote a second time."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
