"""A `tools` column gives the same prompt however it was stored."""

import json

import datasets
import numpy as np
import pandas
import pytest

from lit_rl import RLDataModule
from tests.support.templates import assistant, user
from tests.support.tiny import CHATML, make_tokenizer

TEMPLATE = "{{ tools | tojson if tools }}{{ messages | selectattr('tool_calls') | list | tojson }}" + CHATML


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def row(schema, **arguments):
    call = {"type": "function", "function": {"name": schema["function"]["name"], "arguments": arguments}}
    return {"prompt": [user("a"), {**assistant(""), "tool_calls": [call]}, user("b")], "tools": [schema]}


ROWS = [
    row(tool("add", a={"type": "integer"}), a=1),
    row(tool("find", word={"type": "string", "enum": ["x"]}, page={"type": "integer", "default": 1}), word="x"),
    row(tool("wait", page={"type": "integer", "default": None, "nullable": True}), page=2),
]


def prompts(source, **options):
    data = RLDataModule(val=source, tokenizer=make_tokenizer(chat_template=TEMPLATE), batch_size=3, **options)
    data.setup("validate")
    return next(iter(data.val_dataloader())).prompt_text


def rendered(text):
    """The schemas and the turns of calls that the template got."""
    tools, end = json.JSONDecoder().raw_decode(text)
    return tools, json.JSONDecoder().raw_decode(text, end)[0]


def with_tools(change):
    return [{**each, "tools": change(each["tools"])} for each in ROWS]


def saved(write, name):
    write(name)
    return name


def parameters_as_text(schema):
    return {**schema, "function": {**schema["function"], "parameters": json.dumps(schema["function"]["parameters"])}}


STORES = {
    "rows": lambda: ROWS,
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "parquet": lambda: saved(pandas.DataFrame(ROWS).to_parquet, "a.parquet"),
    "csv": lambda: saved(pandas.DataFrame(ROWS).to_csv, "a.csv"),
    "text": lambda: with_tools(json.dumps),
    "texts": lambda: with_tools(lambda tools: list(map(json.dumps, tools))),
    "parameters as text": lambda: with_tools(lambda tools: list(map(parameters_as_text, tools))),
    "alone": lambda: with_tools(lambda tools: tools[0]),
    "mcp": lambda: with_tools(lambda tools: json.dumps(tools).replace("parameters", "inputSchema")),
    "arrays": lambda: with_tools(np.array),
}


@pytest.mark.filterwarnings("ignore:Turns will have no tool_calls")
@pytest.mark.parametrize("store", STORES)
def test_each_row_keeps_its_own_schemas_and_arguments(store):
    assert list(map(rendered, prompts(STORES[store]()))) == [(each["tools"], each["prompt"][1:2]) for each in ROWS]


@pytest.mark.parametrize("tools", [["add"], "add", "[add]", [], None])
def test_a_tools_column_without_schemas_is_only_data(tools):
    assert prompts([{"prompt": [user("a")], "tools": tools}]) == prompts([{"prompt": [user("a")]}])
