import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.chat import ChatFormat
from lit_rl.chat.parsing import calls_in, read_text
from lit_rl.envs import EpisodeLimits, Tools
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.errors import LitRLError
from tests.tiny import make_tokenizer

JSON = '{"name": "f", "arguments": {"x": "1"}}'
XML = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>"
LLAMA = '{"name": "f", "parameters": {"x": "1"}}'
OWN_FORMAT = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<<{{ c.function | tojson }}>>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def f(x: str): ...


def functions(message):
    """Each call's name and arguments, or `None` if it is malformed."""
    return [call.get("function") for call in calls_in(message)]


def parse_calls(text, tools=()):
    return functions(read_text(text, list(tools)))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"Let me see.\n<tool_call>\n{JSON}\n</tool_call>\n<tool_call>{JSON}</tool_call> Done.", 2),
        (f"<tool_call>{JSON}", 1),
        (r'<tool_call>{"name": "f", "arguments": "{\"x\": \"1\"}"}</tool_call>', 1),
        (XML * 2, 2),
        ("<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", 1),
        (LLAMA, 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        (f"[TOOL_CALLS] [{JSON}, {JSON}]", 2),
        ('[TOOL_CALLS]f[ARGS]{"x": "1"}' * 2, 2),
        (f"<think>{XML}</think>{XML}", 1),
        (f"<think>{XML}", 0),
        ('{"name": "Ada", "born": 1815}', 0),
        ("It is 5.", 0),
    ],
)
def test_the_common_formats(text, count):
    assert parse_calls(text) == [json.loads(JSON)] * count


@pytest.mark.parametrize(
    "body", ["", JSON[:-3], "[1]", '{"name": "f", "arguments": [1]}', "<function=f><parameter=x>1"]
)
def test_a_malformed_call_spares_its_neighbour(body):
    assert parse_calls(f"<tool_call>{body}</tool_call>{XML}") == [None, json.loads(JSON)]


@given(st.lists(st.sampled_from([JSON, "[ARGS]", "<function=f>", "<parameter=", "null", *'{}[]":,f ']), max_size=8))
def test_any_attempt_gets_an_answer(pieces):
    assert parse_calls("<tool_call>" + "".join(pieces))


def test_another_format_is_refused_until_the_tokenizer_describes_it():
    tokenizer, tools = make_tokenizer(chat_template=OWN_FORMAT), Tools([f])
    with pytest.raises(LitRLError, match="response_template"):
        EnvironmentPool(tools, EpisodeLimits(), ChatFormat(tokenizer))

    tokenizer.response_template = {
        "start_anchor": "assistant:",
        "fields": {
            "tool_calls": {"open": "<<", "close": ">>", "repeats": True, "content": "json"},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    chat = ChatFormat(tokenizer)
    EnvironmentPool(tools, EpisodeLimits(), chat)

    def read(text):
        return functions(chat.parse_turn(tokenizer.encode(text), (), tools.schemas).message)

    assert read(f"So <<{JSON}>><|im_end|>") == [json.loads(JSON)]
    assert read("No call.<|im_end|>") == []
    assert read("<<{oops>>") == [None]
