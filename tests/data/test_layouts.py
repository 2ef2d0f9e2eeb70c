"""Rows as other tools lay them out give the same samples as clean ones."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError, LitRLWarning, RLDataModule
from lit_rl.data.reading import read_rows, read_table
from lit_rl.data.samples import PromptOptions, Samples
from tests.support.templates import assistant, user
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.filterwarnings("error::lit_rl.LitRLWarning")

ROWS = [{"prompt": "One?", "answer": "1"}, {"prompt": "Two?", "answer": "2"}, {"prompt": "Three?", "answer": "3"}]
TOOLS = [{"type": "function", "function": {"name": "add", "strict": True, "required": ["a", "b"]}}]


def said(speaker, text):
    return {"from": speaker, "value": text}


def save(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return name


def rows_of(source, wanted=("prompt",)):
    table = read_table(source, "train", wanted)
    return [table[index] for index in range(len(table))]


def samples_of(source, has_environment=False, **options):
    options = PromptOptions(**options)
    samples = Samples(read_table(source, "train", options.fields), options, has_environment)
    return [samples[index] for index in range(len(samples.table))]


def prompts_of(source, **options):
    return [sample.prompt for sample in samples_of(source, **options)]


def first_batch(source):
    return next(iter(RLDataModule(source, tokenizer=make_tokenizer(), batch_size=1).train_dataloader()))


# Lists of files


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_files_is_joined_and_rows_keep_their_places(kind):
    pandas.DataFrame(ROWS[1:]).to_csv("b.CSV.gz", index=False)
    pandas.DataFrame(ROWS[:1]).to_parquet("c.parquet")
    files = kind([save("a.jsonl", ROWS[0]), Path("b.CSV.gz"), "c.parquet"])
    assert rows_of(files) == [*ROWS, ROWS[0]]
    places = list(map(read_table(files, "train").where, range(4)))
    assert places == ["a.jsonl, line 1", "b.CSV.gz, line 2", "b.CSV.gz, line 3", "c.parquet, row 1"]


def test_mistakes_in_a_list_of_files():
    save("a.jsonl", ROWS[0])
    with pytest.raises(LitRLError, match=r"^b.csv, line 3: 'prompt' is empty"):
        samples_of(["a.jsonl", save("b.csv", "prompt,answer\nx,1\n,2\n")])
    with pytest.raises(LitRLError, match=r"no file 'aa.jsonl'.*Did you mean 'a.jsonl'"):
        rows_of(["a.jsonl", "aa.jsonl"])
    with pytest.raises(LitRLError, match=r'written \[\{"prompt"'):
        rows_of(["Please " * 100 + "read notes.txt"])
    with pytest.warns(LitRLWarning, match=r"list of prompts, since 'b.jsnol'"):
        rows_of(["a.jsonl", "b.jsnol"])
    with pytest.warns(LitRLWarning, match=r"c.json .*\['answer', 'gold'\]"):
        rows_of(["a.jsonl", save("c.json", {"prompt": "x", "gold": "1"})])


def test_prompts_may_mention_files():
    assert prompts_of(["Read notes.txt", "Hello"]) == ["Read notes.txt", "Hello"]
    assert read_rows(["Read notes.txt"], "train")[0] == {"prompt": "Read notes.txt"}


# ShareGPT and dotted columns


@pytest.mark.parametrize(
    ("column", "options"), [("conversations", {}), ("messages", {}), ("chat", {"prompt_column": "chat"})]
)
def test_sharegpt_is_a_chat_without_its_answer(column, options):
    chat = [said("system", "s"), said("human", "a"), said("gpt", "b"), said("Human", "c"), said("gpt", "d")]
    (sample,) = samples_of([{column: chat}], **options)
    assert sample.prompt == [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c")]
    assert sample.metadata == {}


def test_sharegpt_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    chat = [said("human", "a"), said("function_call", json.dumps(call)), said("observation", "2")]
    calling = {**assistant(""), "tool_calls": [{"type": "function", "function": call}]}
    assert prompts_of([{"conversations": chat}]) == [[user("a"), calling, {"role": "tool", "content": "2"}]]


def test_an_unknown_speaker_is_refused():
    with pytest.raises(LitRLError, match="row 1: a message is from 'Bob'"):
        prompts_of([[said("Bob", "a")]])


def test_a_recording_in_sharegpt_is_the_same_episode():
    ours, theirs = (
        first_batch([{"messages": messages, "evaluation_result": {"score": 1}}])
        for messages in ([user("a"), assistant("b")], [said("human", "a"), said("gpt", "b")])
    )
    assert ours.episodes == theirs.episodes


def test_conversations_stay_as_they_are_where_they_were_not_meant_as_the_prompt():
    rows = [{"conversations": [user("a"), assistant("b")]}]
    assert prompts_of(rows) == [[user("a")]]
    assert prompts_of(rows, has_environment=True) == [""]
    assert prompts_of(rows, prompt_column="conversations") == [rows[0]["conversations"]]


def test_a_dotted_prompt_column():
    rows = [{"input": {"text": "a", "messages": [user("b"), assistant("c")], "level": 2}}]
    pandas.DataFrame(rows).to_csv("nested.csv", index=False)
    for source in (rows, "nested.csv"):
        assert prompts_of(source, prompt_column="input.text") == ["a"]
        assert prompts_of(source, prompt_column="input.messages") == [[user("b")]]
    assert samples_of(rows, prompt_column="input.text")[0].metadata == rows[0]
    assert prompts_of([{**rows[0], "input.text": "own"}], prompt_column="input.text") == ["own"]
    with pytest.raises(LitRLError, match=r"no column 'input\.txt'.*prompt_column"):
        prompts_of(rows, prompt_column="input.txt")
    with pytest.raises(LitRLError, match=r"row 2: 'input\.text' is empty"):
        prompts_of([*rows, {"input": {}}], prompt_column="input.text")


# What pandas saves


@given(st.lists(st.sampled_from([*"'\"\\\n\t,)é😀\x00", "} {", "None", "array(", "nan"])).map("".join))
def test_a_chat_survives_to_csv(tmp_path_factory, text):
    chat, path = [{"role": "system", "content": text}, user(text)], tmp_path_factory.getbasetemp() / "chat.csv"
    as_array = pandas.Series(chat).to_numpy()  # what a table holds if it was read from Parquet
    pandas.DataFrame({"prompt": [chat, as_array, json.dumps(chat)]}).to_csv(path)
    assert prompts_of(path) == [chat] * 3


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_tools_and_references_survive_to_csv(name, separator):
    rows = [{"prompt": [user("a"), user("b")], "tools": TOOLS, "reward_model": {"ground_truth": "7"}, "tags": ["x"]}]
    data = datasets.Dataset.from_list(rows)
    data.to_pandas().to_csv(name, sep=separator, index=False)
    ours, theirs = first_batch(data), first_batch(name)
    assert (theirs.prompt_text, theirs.references) == (ours.prompt_text, (("7",),))
    assert theirs.metadata[0]["tags"] == "['x']"


def test_text_that_only_resembles_messages_stays_text():
    texts = ["[1, 2]", "[]", "[INST] a [/INST]", "[{'a': 1}]", "[" * 5000 + "]" * 5000, "[__import__('os')]"]
    pandas.DataFrame({"prompt": texts}).to_csv("a.csv")
    assert prompts_of("a.csv") == texts
    chat = str([user("a")])
    pandas.DataFrame({"prompt": [chat]}).to_csv("b.csv")
    assert prompts_of("b.csv", prompt_template="Judge {prompt}") == [f"Judge {chat}"]
    pandas.DataFrame({"prompt": [chat[:-3]]}).to_csv("cut.csv")
    for source, text in [("cut.csv", chat[:-3]), (save("a.jsonl", {"prompt": chat}), chat)]:
        with pytest.warns(LitRLWarning, match=f"{source}, line .*used as plain text"):
            assert prompts_of(source) == [text]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [[10, 2, 7], ["x", "y", "z"]])
def test_every_way_of_to_json(orient, index):
    pandas.DataFrame(ROWS, index).to_json("a.json", orient=orient, **({"index": False} if orient == "table" else {}))
    assert rows_of("a.json") == ROWS


def test_objects_of_columns():
    pandas.DataFrame(ROWS).to_json("a.jsonl")
    assert rows_of("a.jsonl") == rows_of(save("a.json", pandas.DataFrame(ROWS).to_dict("list"))) == ROWS
    assert prompts_of(save("a.json", {"prompt": [[user("a")], [user("b")]]})) == [[user("a")], [user("b")]]
    with pytest.raises(LitRLError, match=r"a.json, row 2: 'prompt' is empty"):
        prompts_of(save("a.json", {"prompt": ["a", ""]}))
    with pytest.raises(LitRLError, match=r"unequal length \('prompt' has 2, 'answer' has 1"):
        rows_of(save("a.json", {"prompt": ["a", "b"], "answer": ["1"]}))
    with pytest.raises(LitRLError, match=r"line 1: .*holds columns"):
        rows_of(save("a.json", pandas.DataFrame(ROWS).to_json() * 2))
    with pytest.warns(LitRLWarning, match=r"columns of 2 rows.*\[brackets\]"):
        assert rows_of(save("a.json", {"seed": [1, 2]})) == [{"seed": 1}, {"seed": 2}]


@pytest.mark.parametrize(
    "row", [{"prompt": [user("a")], "references": ["b"]}, {"prompt": "a", "tags": ["b"]}, {"input": {"text": "a"}}]
)
def test_one_row_is_not_taken_for_columns(row):
    assert rows_of(save("a.json", row)) == [row]


# Quotes in a TSV


@pytest.mark.parametrize(
    "prompts",
    [['"Open', "Middle", 'Close"'], ['"Whole"', '"Open', 'Six 6"'], ['"Hi" she said', "b"], ['"Never closed', "b"]],
)
@pytest.mark.parametrize("header", [("prompt", "answer"), ("answer", "prompt")])
def test_quotes_in_a_typed_tsv_are_text(prompts, header):
    rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
    lines = [header, *([row[name] for name in header] for row in rows)]
    with pytest.warns(LitRLWarning, match="quotes are kept as text"):
        assert rows_of(save("a.tsv", "\n".join(map("\t".join, lines)))) == rows


def test_quotes_in_a_saved_tsv_enclose_cells():
    rows = [{"answer": "1", "prompt": prompt} for prompt in ["def f():\n\treturn 1", 'Say "a"', "Two\nlines"]]
    for part in (rows, rows[:1]):
        pandas.DataFrame(part).to_csv("a.tsv", sep="\t", index=False)
        assert rows_of("a.tsv") == part
    for cut in ['prompt\tanswer\n"Say ""a"""\t1\nb\t"cu', '"prompt"\t"answer"\n"a"\t1\nb\t"cu']:
        with pytest.raises(LitRLError, match=r"a\.tsv, line 3: a quote is out of place"):
            rows_of(save("a.tsv", cut))


def test_quotes_that_may_have_joined_rows_are_announced():
    with pytest.warns(LitRLWarning, match="line 2: quotes join this line"):
        assert rows_of(save("a.tsv", 'prompt\n"a\nb"\n')) == [{"prompt": "a\nb"}]
