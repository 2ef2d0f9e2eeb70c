"""A message means the same whether a file, an environment or an agent's request gives it."""

import json

import pytest

from lit_rl import LitRLError
from lit_rl.chat.messages import normalise
from lit_rl.data.formats.conversations import read_demonstration, read_messages
from lit_rl.envs.agent.wire import ChatRequest

READERS = {
    "environment": normalise,
    "prompt": lambda message: read_messages([message])[0],
    "demonstration": lambda message: read_demonstration([message])[0],
    "request": lambda message: ChatRequest.parse(json.dumps({"messages": [message]}).encode()).messages[0],
}


def calls(arguments):
    return [{"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"content": None, "name": None, "tool_calls": []}, {"content": ""}),
        ({"content": [{"type": "text", "text": "Oh. "}, {"type": "refusal", "refusal": "No"}]}, {"content": "Oh. No"}),
        ({"content": [{"text": "a", "image": None}]}, {"content": "a"}),
        ({"content": "4", "thinking": "Hm"}, {"content": "4", "reasoning_content": "Hm"}),
        ({"content": "4", "reasoning_content": None, "reasoning": "Hm"}, {"content": "4", "reasoning_content": "Hm"}),
        ({"tool_calls": calls('{"a": 1}')}, {"content": "", "tool_calls": calls({"a": 1})}),
        ({"tool_calls": calls('{"a": ')}, {"content": "", "tool_calls": calls('{"a": ')}),
    ],
)
def test_every_reader_gives_the_same_message(reader, given, expected):
    message = READERS[reader]({"role": "assistant", **given})
    assert normalise(message) == message
    message = {key: value for key, value in message.items() if key not in ("thinking", "reasoning")}
    assert message == {"role": "assistant", **expected}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hi", "must be like"),
        ({"content": "Hi"}, "must be like"),
        ({"role": "user", "content": 7}, "must be text or pictures, not 7"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "holds audio input"),
        ({"role": "assistant", "tool_calls": [5]}, "tool_calls must be a list of objects"),
    ],
)
def test_what_is_no_message_is_refused_with_its_cause(message, cause):
    with pytest.raises(LitRLError, match=cause):
        normalise(message)
