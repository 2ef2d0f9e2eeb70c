"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from lit_rl.chat.messages import with_arguments_as_json
from lit_rl.envs.agent.wire import common
from lit_rl.envs.agent.wire.common import ApiRequest, Json, Reply, expect
from lit_rl.types import Message

UNSERVED = {
    "functions": "It is deprecated. Pass tools instead.",
    "web_search_options": "Give the agent a function that searches.",
    "audio": "The policy writes only text.",
}


@dataclass(frozen=True, kw_only=True)
class ChatRequest(ApiRequest):
    ID_PREFIX = "chatcmpl-"

    include_usage: bool = False

    @classmethod
    def _read(cls, fields: Json, **shared: Any) -> Self:
        common.refuse_fields(fields, UNSERVED)
        expect(fields.get("n", 1) == 1, "n", "A call is one turn, so n must be 1. Make a call for each reply.")
        expect(fields.get("messages"), "messages", "messages must be a list of at least one message.")
        tools, options = fields.get("tools", []), fields.get("stream_options")
        expect(common.are_functions(tools), "tools", "tools must be a list, and each must have a function with a name.")
        form = common.format_in_words(fields.get("response_format"), "response_format")
        return cls(
            messages=[common.read_message(*each) for each in common.listed(fields, "messages")],
            demands=form + common.choice_in_words(fields),
            tools=tools or None,
            stop=common.read_stop(fields, "stop"),
            include_usage=isinstance(options, dict) and bool(options.get("include_usage")),
            **shared,
        )

    def whole(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _message(reply), "logprobs": None, "finish_reason": reply.finish_reason}
        return self._head("chat.completion", reply) | {"choices": [choice], "usage": _usage(reply)}

    def events(self, reply: Reply) -> Iterator[str]:
        message = _message(reply)
        head = self._head("chat.completion.chunk", reply)
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        deltas += [{part: message[part]} for part in ("reasoning_content", "content") if message.get(part)]
        deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", ()))]
        for delta, reason in [*((delta, None) for delta in deltas), ({}, reply.finish_reason)]:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
            yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"
        if self.include_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': _usage(reply)})}\n\n"
        yield "data: [DONE]\n\n"

    def _head(self, kind: str, reply: Reply) -> Json:
        return {"id": reply.id, "object": kind, "created": int(time.time()), "model": self.model}


def _message(reply: Reply) -> Message:
    message = with_arguments_as_json(reply.message)
    return message | {"content": message["content"] or None} if "tool_calls" in message else message


def _usage(reply: Reply) -> Json:
    read, written = reply.input_tokens, reply.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
