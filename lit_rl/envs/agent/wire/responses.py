"""OpenAI's Responses API, in which a turn's reasoning, its words and each of its calls are separate items."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from lit_rl.chat.messages import content_of, with_arguments_as_json
from lit_rl.envs.agent.wire import common
from lit_rl.envs.agent.wire.common import ApiRequest, Json, Reply, expect, unserved
from lit_rl.types import Message

UNSERVED = {
    "background": "Wait for the reply.",
    "conversation": "Send the earlier items, or previous_response_id.",
    "prompt": "Send the stored prompt's text as instructions.",
    "moderation": "Check the text in the agent.",
}
# A response repeats these fields of its request, or else these defaults.
REPEATED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
REPEATED |= dict.fromkeys(["instructions", "metadata", "previous_response_id", "text"])


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ApiRequest):
    ID_PREFIX = "resp_"

    repeated: Json

    @classmethod
    def _read(cls, fields: Json, **shared: Any) -> Self:
        common.refuse_fields(fields, UNSERVED)
        for name in ("instructions", "previous_response_id"):
            expect(isinstance(fields.get(name, ""), str), name, f"{name} must be text.")
        expect(isinstance(text := fields.get("text", {}), dict), "text", "text must be an object.")
        if isinstance(fields.get("input"), str):
            fields["input"] = [{"role": "user", "content": fields["input"]}]
        messages = _joined(
            [common.read_message(_as_message(*each), each[1]) for each in common.listed(fields, "input")]
        )
        previous = fields.get("previous_response_id")
        expect(messages or previous, "input", "input must be text, or a list of at least one item.")
        return cls(
            messages=messages,
            previous=previous,
            instructions=fields.get("instructions"),
            demands=common.format_in_words(text.get("format"), "text.format") + common.choice_in_words(fields),
            tools=[_tool(*each) for each in common.listed(fields, "tools")] or None,
            repeated={name: fields.get(name, default) for name, default in REPEATED.items()},
            **shared,
        )

    def whole(self, reply: Reply) -> Json:
        cut_off = reply.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        usage = {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        }
        return self.repeated | {
            "id": reply.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": list(_items(reply, status)),
            "usage": usage,
        }

    def events(self, reply: Reply) -> Iterator[str]:
        response = self.whole(reply)
        begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for place, item in enumerate(response["output"]):
            events += [(kind, {"output_index": place, **fields}) for kind, fields in _events_of(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, fields) in enumerate(events):
            yield common.named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}


def _tool(given: Any, where: str) -> Json:
    match given:
        case {"type": "function", "name": str()}:
            return common.chat_tool(given)
    raise unserved(given, where, "Give the agent a function with a name, which it runs itself.")


def _as_message(item: Any, where: str) -> Message:
    """Translate an item into a chat message, which may be only a part of the assistant's turn."""
    match item:
        case {"type": "reasoning"}:
            thoughts = _parts(item.get("content") or item.get("summary"), where)
            text = common.read_message({"role": "assistant", "content": thoughts}, where)
            return {"role": "assistant", "reasoning_content": content_of(text)}
        case {"type": "function_call", "name": str()}:
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": item}]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "content": _parts(output, where), "tool_call_id": item.get("call_id")}
        case {"role": role, "content": content} if item.get("type") in (None, "message"):
            return {"role": role, "content": _parts(content, where)}
    raise unserved(item, where, "Send messages, reasoning, function calls and their outputs, each in full.")


def _parts(content: Any, where: str) -> Any:
    def translated(part: Any) -> Json:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                return {"type": "image_url", "image_url": {"url": url}}
            case {"text": str(text)} | {"refusal": str(text)}:
                return {"type": "text", "text": text}
        raise unserved(part, where, "Send text, and pictures as data URLs.")

    return list(map(translated, content)) if isinstance(content, list) else content


def _joined(parts: list[Message]) -> list[Message]:
    """Join the items of each of the assistant's turns. A turn opens with any reasoning, and has words only once."""
    messages: list[Message] = []
    for part in parts:
        last = messages[-1] if messages else {}
        opens = "reasoning_content" in part or (part["content"] and last.get("content"))
        if opens or not (part["role"] == last.get("role") == "assistant"):
            messages.append(part)
            continue
        last["content"] = last["content"] or part["content"]
        if "tool_calls" in part:
            last.setdefault("tool_calls", []).extend(part["tool_calls"])
    return messages


def _items(reply: Reply, status: str) -> Iterator[Json]:
    """Yield the turn's items. One with neither words nor calls has an empty message, so that it can be sent back."""
    message, name = with_arguments_as_json(reply.message), reply.id.removeprefix(ResponsesRequest.ID_PREFIX)
    if thought := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": thought}]
        yield {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": content}
    if message["content"] or "tool_calls" not in message:
        content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
        yield {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": content}
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{name}_{call['id']}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, "status": "completed", **call["function"]}


def _events_of(item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the kind and the fields of each event that streams an item."""
    empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if "arguments" in item:
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": item["arguments"]}
        yield "function_call_arguments.done", {"item_id": item["id"], "arguments": item["arguments"]}
    for place, part in enumerate(item.get("content", ())):
        at = {"item_id": item["id"], "content_index": place}
        logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", at | logprobs | {"delta": part["text"]}
        yield f"{part['type']}.done", at | logprobs | {"text": part["text"]}
        yield "content_part.done", at | {"part": part}
    yield "output_item.done", {"item": item}
