"""Anthropic's Messages API, in which a message is a list of blocks, and tools' results are in the user's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from lit_rl.envs.agent.wire import common
from lit_rl.envs.agent.wire.common import ApiError, ApiRequest, Json, Reply, expect, read_message, unserved
from lit_rl.types import Message

UNSERVED = {
    "mcp_servers": "Have the agent call the servers itself, and pass their functions as tools.",
    "container": "Give the agent a function that runs code.",
}
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error"}


@dataclass(frozen=True, kw_only=True)
class MessagesRequest(ApiRequest):
    ID_PREFIX = "msg_"

    @classmethod
    def _read(cls, fields: Json, **shared: Any) -> Self:
        common.refuse_fields(fields, UNSERVED)
        expect(fields.get("messages"), "messages", "messages must be a list of at least one message.")
        output = fields.get("output_config", {})
        expect(isinstance(output, dict), "output_config", "output_config must be an object.")
        system = [({"role": "system", "content": fields["system"]}, "system")] if fields.get("system") else []
        messages = [message for each in [*system, *common.listed(fields, "messages")] for message in _split(*each)]
        expect(
            shared["only_counts"] or messages[-1]["role"] != "assistant",
            "messages",
            "A prefilled reply is not served in training. End with the user's message, and say there how to begin.",
        )
        form = common.format_in_words(output.get("format") or fields.get("output_format"), "output_config.format")
        previous = _previous(fields.get("thread"))
        return cls(
            messages=messages,
            previous=previous,
            keeps_tools=bool(previous),
            demands=form + common.choice_in_words(fields),
            tools=[_tool(*each) for each in common.listed(fields, "tools")] or None,
            stop=common.read_stop(fields, "stop_sequences"),
            **shared,
        )

    def whole(self, reply: Reply) -> Json:
        stop = reply.stop if reply.finish_reason == "stop" else None
        return {
            "id": reply.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks(reply)),
            "stop_reason": "stop_sequence" if stop else STOP_REASONS[reply.finish_reason],
            "stop_sequence": stop,
            "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        }

    def events(self, reply: Reply) -> Iterator[str]:
        message = self.whole(reply)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        usage = message["usage"]
        begun: Json = message | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        events: list[Json] = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(message["content"]):
            empty, deltas = _streamed(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
        return map(common.named_event, events)

    @classmethod
    def models(cls) -> Json:
        model = {"id": cls.model, "type": "model", "display_name": cls.model, "lifecycle": "active"}
        return {"data": [model | {"created_at": "1970-01-01T00:00:00Z"}], "has_more": False}

    @staticmethod
    def error(error: ApiError) -> Json:
        # These errors have no codes, so frameworks look for Anthropic's words before they shorten a conversation.
        message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _previous(thread: Any) -> str | None:
    """Return the id of the reply that a call continues in a thread, which the client's tool runner uses."""
    match thread:
        case None | {"type": "create"}:
            return None
        case {"type": "continue", "previous_message_id": str(name)}:
            return name
    raise unserved(thread, "thread", "Create one, or continue one from a previous_message_id.")


def _tool(given: Any, where: str) -> Json:
    match given:
        case {"name": str(), "input_schema": dict(schema)} if given.get("type") in (None, "custom"):
            return common.chat_tool(given | {"parameters": schema})
    raise unserved(given, where, "Give the agent a tool with a name and an input_schema, which it runs itself.")


def _split(given: Any, where: str) -> list[Message]:
    """Translate a message into chat messages: one for each tool's result, and then one for the rest."""
    if not (isinstance(given, dict) and isinstance(given.get("content"), list)):
        return [read_message(given, where)]
    results, parts, thoughts, calls = [], [], [], []
    for block in given["content"]:
        match given.get("role"), block:
            case "user", {"type": "tool_result"}:
                results.append(_result(block, where))
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "tool_use", "name": str(name), "input": dict(arguments)}:
                calls.append({"id": block.get("id"), "function": {"name": name, "arguments": arguments}})
            case _:
                parts.append(_part(block, where))
    rest = {"role": given.get("role"), "content": parts, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return results if results and not parts else [*results, read_message(rest, where)]


def _result(block: Json, where: str) -> Message:
    content = block.get("content") or []
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [_part(each, where) for each in blocks]
    # Templates have no field for a failure, so only words can tell the policy of it.
    if block.get("is_error") and not (parts and parts[0].get("text", "").lower().startswith("error")):
        parts.insert(0, {"type": "text", "text": "Error: "})
    return read_message({"role": "tool", "content": parts, "tool_call_id": block.get("tool_use_id")}, where)


def _part(block: Any, where: str) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    raise unserved(block, where, "Send text, thinking, tool_use, tool_result, and images with a base64 source.")


def _blocks(reply: Reply) -> Iterator[Json]:
    """Yield the turn's blocks. One with neither words nor calls has empty text, since agents look for some."""
    message = reply.message
    if thought := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thought, "signature": reply.id}  # Clients send back only signed ones.
    if message["content"] or "tool_calls" not in message:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """Return the fields that a block's stream opens with empty, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
