"""Translates the messages of ShareGPT, LlamaFactory, ms-swift and OpenAI's fine-tuning files for `normalise`."""

import json
import re
from contextlib import suppress
from typing import Any

from lit_rl.chat.messages import REASONING_KEYS, ROLES, content_of, from_json, normalise
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message

# These fields are what a recording says about a message. The model does not read them.
ANNOTATIONS = frozenset({"logprobs", "token_ids", "turn_id", "weight", "control_plane_step"})
BODIES = ("content", "tool_calls", "function_call", "refusal")
SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}
DEMONSTRATION_ROLES = ROLES | SHAREGPT_ROLES | {"function": "tool", "tool_response": "tool", "tool_call": "assistant"}
CALLING_ROLES = ("function_call", "tool_call")  # Their content is the call.
# Each says whether a turn is imitated. `train` and `training` are Axolotl's, and `step_loss_mask` is slime's.
SWITCHES = ("weight", "loss", "loss_scale", "train", "training", "step_loss_mask")
PARTIAL_SWITCHES = ("train_detail", "training_detail")
THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_messages(messages: Any) -> list[Message]:
    """Return a row's messages as the model reads them: normalised, and without a recording's annotations."""
    if not isinstance(messages, list):
        raise LitRLError(f"a prompt must be text or a list of messages, not {messages!r:.80}.")
    return list(map(_read_message, messages))


def read_demonstration(messages: list[Message]) -> list[Message]:
    """Return the messages in OpenAI's spelling, with `weight: 0` on the assistant's turns that are only context."""
    turns: list[Message] = []
    for given in messages:
        speaker = str(given["from" if is_sharegpt(given) else "role"]).strip().lower()
        message = _with_weight(_translated(given, speaker))
        if speaker in CALLING_ROLES and "tool_calls" in message and turns and turns[-1]["role"] == "assistant":
            message = _joined(turns.pop(), message)
        turns.append(message)
    return turns


def is_conversation(value: Any) -> bool:
    """Tell whether the value is a list of messages, in OpenAI's layout or ShareGPT's."""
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
    """Tell whether the policy wrote a recorded message. A weight of 0 marks one that it was given, as an example."""
    return role_of(message) == "assistant" and message.get("weight") != 0


def opening_length(messages: list[Message]) -> int:
    """Return the number of messages before the policy's first."""
    return next((place for place, message in enumerate(messages) if is_action(message)), len(messages))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (is_sharegpt(value) or ("role" in value and not value.keys().isdisjoint(BODIES)))


def _read_message(given: Any) -> Message:
    if isinstance(given, dict) and is_sharegpt(given):
        calling = _calling([from_json(given["value"])]) if given["from"] == "function_call" else {}
        given = _with_role(given, role_of(given)) | calling
    message = _normalised(given)
    return {key: value for key, value in message.items() if key not in ANNOTATIONS} if len(message) > 2 else message


def _normalised(given: Any) -> Message:
    try:
        message = normalise(given)
    except LitRLError as error:  # The cause will follow the row's place, in the middle of a sentence.
        raise LitRLError(f"a{str(error).removeprefix('A')}") from None
    if given.get("content") is None and message["role"] != "assistant":
        raise LitRLError(f'a message has no "content": {given!r:.80}. Give it its text.')
    return message


def _with_role(given: Message, role: str) -> Message:
    """Return a copy with this role, and with ShareGPT's `value` as its content."""
    message = {key: value for key, value in given.items() if key not in ("from", "value")} | {"role": role}
    return message | {"content": given["value"]} if is_sharegpt(given) else message


def _calling(records: list[Any]) -> Message:
    """Return the fields of a turn that makes these calls. There are none if the records are not all calls."""
    with suppress(KeyError, TypeError):
        functions = [{"name": record["name"], "arguments": record["arguments"]} for record in records]
        return {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
    return {}


def _translated(given: Message, speaker: str) -> Message:
    """Normalise a demonstration's message, whose role, calls, result or refusal may be spelt in a trainer's way."""
    message = _with_role(given, DEMONSTRATION_ROLES.get(speaker) or role_of(given))
    content = message.get("content")
    if speaker in CALLING_ROLES:
        thought = THOUGHT.match(content) if isinstance(content, str) else None
        records = from_json(thought.string[thought.end() :] if thought else content)
        if calling := _calling(records if isinstance(records, list) else [records]):
            message |= calling | ({"reasoning_content": thought[1].strip()} if thought else {})
    elif message["role"] == "tool" and isinstance(content, dict):
        message["content"] = json.dumps(content, ensure_ascii=False)
    if call := message.pop("function_call", None):
        message["tool_calls"] = [*(message.get("tool_calls") or ()), {"type": "function", "function": call}]
    if refusal := message.pop("refusal", None):
        message["content"] = [{"text": content_of(message)}, {"refusal": refusal}]
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
    require(isinstance(reasoning, str), f"a message's reasoning must be text, not {reasoning!r:.80}.")
    return _normalised(message)


def _joined(turn: Message, calling: Message) -> Message:
    """Add calls to the turn before them. ms-swift gives a turn's words and each of its calls a message of their own."""
    require(
        turn.get("weight") == calling.get("weight"),
        "a turn's words and its tool calls differ in 'loss', but it is imitated whole or not at all. Make them alike.",
    )
    thoughts = "\n".join(filter(None, (each.get("reasoning_content") for each in (turn, calling))))
    calls = [*turn.get("tool_calls", ()), *calling["tool_calls"]]
    return turn | {"tool_calls": calls} | ({"reasoning_content": thoughts} if thoughts else {})


def _with_weight(message: Message) -> Message:
    """Replace the trainers' switches by `weight: 0` if any is off, and refuse those that can't be honoured."""
    for name in PARTIAL_SWITCHES:
        require(
            not message.get(name), f"a message has {name!r}, but a turn is imitated whole or not at all. Remove it."
        )
    is_assistants = message["role"] == "assistant"
    switches = {name: message.pop(name) for name in SWITCHES if name in message}
    for name, value in switches.items():
        require(
            value in (0, 1),
            f"a message's {name!r} is {value!r:.80}, but a turn is either imitated or not. Make it true or false.",
        )
        require(
            is_assistants or not value,
            f"a {message['role']} message sets {name!r}, but only the assistant's turns can be imitated. Remove it.",
        )
    return message | {"weight": 0} if is_assistants and not all(switches.values()) else message
