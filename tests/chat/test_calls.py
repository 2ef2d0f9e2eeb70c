import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.chat import ChatFormat
from lit_rl.chat.parsing import calls_in, read_text
from lit_rl.chat.segments import MAX_MALFORMED
from lit_rl.envs import Tools
from lit_rl.errors import LitRLError, LitRLWarning
from tests.support.templates import OWN_FORMAT
from tests.support.tiny import make_tokenizer

JSON = '{"name": "f", "arguments": {"x": "1"}}'
XML = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>"
LLAMA = '{"name": "f", "parameters": {"x": "1"}}'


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
        (XML + LLAMA, 1),
        (f"{LLAMA}</think>{LLAMA}", 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        (f"[TOOL_CALLS] [{JSON}, {JSON}]", 2),
        ('[TOOL_CALLS]f[ARGS]{"x": "1"}' * 2, 2),
        (f"<tool_call>[{JSON}, {JSON}]</tool_call>", 2),
        (f"<tool_call>{JSON}\n{JSON}</tool_call>", 2),
        (XML.replace("</tool_call>", XML.removeprefix("<tool_call>")), 2),
        ('<|tool_call>call:f{x:<|"|>1<|"|>}<tool_call|>' * 2, 2),
        ('<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": "1"}', 1),
        ('<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"x": "1"}\n```<｜tool▁call▁end｜>', 1),
        ('<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": "1"}<｜tool▁call▁end｜>', 1),
        ("<|tool_call_start|>[f(x='1'), f(x='1')]<|tool_call_end|>", 2),
        (f"{XML}</think>{XML}", 1),
        (f"[THINK]{XML}[/THINK]{LLAMA}", 1),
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


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>f",
        "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n",
        "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value><arg_key>y</arg_key></tool_call>",
        "<tool_call><function=f>\n<parameter=x>\n1\n<parameter=y>\n2\n</parameter></function></tool_call>",
        "<tool_call><function=f><parameter=x>1</parameter>, <parameter=y>2</parameter></function></tool_call>",
        '<|tool_call>call:f{x:<|"|>1<|"|>,',
        '<tool_call>{"name": "f", "arguments": {"x": ' + "[" * 200 + "]" * 200 + "}}</tool_call>",
    ],
)
def test_a_call_that_is_not_whole_does_not_run(text):
    assert parse_calls(text) == [None]


@pytest.mark.parametrize("value", ["</tool_call>", "<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "  a\n"])
@pytest.mark.parametrize(
    "write",
    [
        lambda value: f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'x': value}})}</tool_call>",
        lambda value: f"[TOOL_CALLS]f[ARGS]{json.dumps({'x': value})}",
        lambda value: XML.replace("1", value),
        lambda value: f"<tool_call>f<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>",
        lambda value: f'<|tool_call>call:f{{x:<|"|>{value}<|"|>}}<tool_call|>',
    ],
)
def test_a_marker_in_an_argument_is_text(write, value):
    assert parse_calls(write(value)) == [{"name": "f", "arguments": {"x": value}}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "75001", "75001"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "number"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "object"}, "7", "7"),
        ({"description": "Anything."}, "7", "7"),
        ({"type": "boolean"}, "False", False),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[None, 'a']", [None, "a"]),
        ({"type": "array"}, "[{1, 2}]", "[{1, 2}]"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
    ],
)
def test_a_value_written_as_text_gets_the_type_of_its_schema(schema, text, value):
    (call,) = parse_calls(XML.replace("1", text), [{"name": "f", "parameters": {"properties": {"x": schema}}}])
    assert repr(call["arguments"]) == repr({"x": value})


@given(st.lists(st.sampled_from([JSON, "[ARGS]", "<function=f>", "<parameter=", "null", *'{}[]":,f ']), max_size=8))
def test_any_attempt_gets_an_answer(pieces):
    assert parse_calls("<tool_call>" + "".join(pieces))


def test_a_loop_of_attempts_is_not_read_again_and_again():
    assert parse_calls("<tool_call><function=f><parameter=x>" * 200) == [None] * MAX_MALFORMED
    assert len(parse_calls(XML * 200)) == 200


@pytest.mark.parametrize(("start", "end"), [("<<", ">>"), ("<tool_call>=", "</tool_call>")])
def test_another_format_is_refused_until_the_tokenizer_describes_it(start, end):
    tokenizer, tools = make_tokenizer(chat_template=OWN_FORMAT.replace("<<", start).replace(">>", end)), Tools([f])
    with pytest.raises(LitRLError, match="response_template"):
        ChatFormat(tokenizer).require_readable_calls()
    with pytest.warns(LitRLWarning, match="Turns will have no tool_calls.*response_template"):
        ChatFormat(tokenizer).encode_prompt("Hi", tools.schemas)

    tokenizer.response_template = {
        "start_anchor": "assistant:",
        "fields": {
            "tool_calls": {"open": start, "close": end, "repeats": True, "content": "json"},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    chat = ChatFormat(tokenizer)
    chat.require_readable_calls()

    def read(text):
        ids = tokenizer.encode(text.replace("<<", start).replace(">>", end))
        return functions(chat.parse_turn(ids, (), tools.schemas).message)

    assert read(f"So <<{JSON}>><|im_end|>") == [json.loads(JSON)]
    assert read(f"<<{JSON}>><<{JSON}") == [json.loads(JSON), None]
    assert read("No call.<|im_end|>") == []
    assert read("<<{oops>>") == [None]
    assert read(f"<think><<{JSON}>>") == read("") == []
