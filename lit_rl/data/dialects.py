"""A demonstration's messages, from the ways in which OpenAI, LlamaFactory and ms-swift write them."""

import json
import re
from contextlib import suppress
from typing import Any

from lit_rl.chat.messages import REASONING_KEYS
from lit_rl.data.messages import SHAREGPT_ROLES, is_sharegpt, role_of
from lit_rl.errors import require
from lit_rl.types import Message

CALLING_ROLES = ("function_call", "tool_call")  # whose content is the call
ROLES = SHAREGPT_ROLES | {"developer": "system", "function": "tool", "tool_response": "tool", "tool_call": "assistant"}
# Each says whether a turn is imitated. `train` and `training` are Axolotl's, and `step_loss_mask` is slime's.
SWITCHES = ("weight", "loss", "loss_scale", "train", "training", "step_loss_mask")
PARTIAL_SWITCHES = ("train_detail", "training_detail")
THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def in_standard_form(messages: list[Message]) -> list[Message]:
    """With `role` and `content`, calls as `tool_calls`, and `weight: 0` on the assistant's turns that are context."""
    standard: list[Message] = []
    for given in messages:
        message = _standard(given)
        if _speaker(given) in CALLING_ROLES and "tool_calls" in message and standard and _is_assistants(standard[-1]):
            message = _joined(standard.pop(), message)
        standard.append(message)
    return standard


def _speaker(message: Message) -> str:
    return str(message["from" if is_sharegpt(message) else "role"]).strip().lower()


def _is_assistants(message: Message) -> bool:
    return message["role"] == "assistant"


def _standard(given: Message) -> Message:
    speaker = _speaker(given)
    message = {key: value for key, value in given.items() if value is not None and key not in ("from", "value")}
    message["role"] = ROLES.get(speaker) or role_of(given)
    if is_sharegpt(given):
        message["content"] = given["value"]
    if speaker in CALLING_ROLES:
        message |= _calling(message.get("content"))
    elif message["role"] == "tool" and isinstance(message.get("content"), dict):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    if call := message.pop("function_call", None):
        message["tool_calls"] = [*message.get("tool_calls", ()), {"type": "function", "function": call}]
    if thought := next(filter(None, map(message.get, REASONING_KEYS)), None):
        require(isinstance(thought, str), f"a message's reasoning must be text, not {thought!r:.80}.")
        message["reasoning_content"] = thought
    return _with_weight(_with_refusal(message))


def _calling(content: Any) -> Message:
    """The fields of a turn that makes one call or several, perhaps after a thought. Other text stays text."""
    thought = THOUGHT.match(content) if isinstance(content, str) else None
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        given = json.loads(content[thought.end() if thought else 0 :]) if isinstance(content, str) else content
        calls = [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (given if isinstance(given, list) else [given])
        ]
        return {"content": "", "tool_calls": calls} | ({"reasoning_content": thought[1].strip()} if thought else {})
    return {}


def _joined(turn: Message, calling: Message) -> Message:
    """ms-swift gives a turn's words and each of its calls a message of their own."""
    require(
        turn.get("weight") == calling.get("weight"),
        "a turn's words and its tool calls differ in 'loss', but it is imitated whole or not at all. Make them alike.",
    )
    thoughts = "\n".join(filter(None, (each.get("reasoning_content") for each in (turn, calling))))
    calls = [*turn.get("tool_calls", ()), *calling["tool_calls"]]
    return turn | {"tool_calls": calls} | ({"reasoning_content": thoughts} if thoughts else {})


def _with_refusal(message: Message) -> Message:
    """OpenAI keeps a refusal's words apart from the content."""
    content, refusal = message.get("content") or [], message.pop("refusal", None)
    if not (refusal or (content and isinstance(content, list))):
        return message
    parts = [*(content if isinstance(content, list) else [{"text": content}]), *[{"refusal": refusal}] * bool(refusal)]
    texts = [{"text": part["refusal"]} if isinstance(part, dict) and part.get("refusal") else part for part in parts]
    return message | {"content": texts}


def _with_weight(message: Message) -> Message:
    for name in PARTIAL_SWITCHES:
        require(
            not message.get(name), f"a message has {name!r}, but a turn is imitated whole or not at all. Remove it."
        )
    switches = {name: message.pop(name) for name in SWITCHES if name in message}
    for name, value in switches.items():
        require(
            value in (0, 1),
            f"a message's {name!r} is {value!r:.80}, but a turn is either imitated or not. Make it true or false.",
        )
        require(
            _is_assistants(message) or not value,
            f"a {message['role']} message sets {name!r}, but only the assistant's turns can be imitated. Remove it.",
        )
    return message | {"weight": 0} if _is_assistants(message) and not all(switches.values()) else message
