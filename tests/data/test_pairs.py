"""Preference pairs: their layouts, their errors, and which of them take part."""

import csv
import json
from pathlib import Path

import pytest

from lit_rl import PPO, EpisodeLimits, LitRLError, LitRLWarning
from tests.support.pairs import assistant, dpo, pairs, reward_model, user
from tests.support.runs import fit, make_module, make_trainer
from tests.support.tiny import make_model, make_tokenizer

TOKENIZER = make_tokenizer()
MODEL = make_model(tokenizer=TOKENIZER)
PAIR = {"prompt": "Sky?", "chosen": " Blue", "rejected": " Green"}
QUESTION, BLUE, GREEN = user("Sky?"), assistant("Blue"), assistant("Green")
ASKED = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"
AS_TEXT = "Sky?", " Blue<eos>", " Green<eos>"
AS_CHAT = ASKED, "Blue<|im_end|>", "Green<|im_end|>"


def read(rows, make=dpo, module=None, **settings):
    data = pairs(rows, **{"batch_size": 1} | settings)
    data.trainer = make_trainer()
    data.trainer.strategy.connect(module or make(MODEL, tokenizer=TOKENIZER))
    data.setup("fit")
    return data


def first_pair(data):
    chosen, rejected = next(iter(data.train_dataloader())).episodes
    assert chosen.prompt_ids == rejected.prompt_ids
    return tuple(map(TOKENIZER.decode, (chosen.prompt_ids, chosen.context_ids, rejected.context_ids)))


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


LAYOUTS = {
    "text": (PAIR, AS_TEXT),
    "whole texts": ({"chosen": "Sky? Blue", "rejected": "Sky? Green"}, AS_TEXT),
    "whole texts that part inside a word": ({"chosen": "a bc", "rejected": "a bd"}, ("a", " bc<eos>", " bd<eos>")),
    "whole texts with nothing in common": ({"chosen": "a", "rejected": "b"}, ("<eos>", "a<eos>", "b<eos>")),
    "numbers": ({"prompt": "2+2=", "chosen": 4, "rejected": 0}, ("2+2=", "4<eos>", "0<eos>")),
    "messages": ({"prompt": [QUESTION], "chosen": [BLUE], "rejected": [GREEN]}, AS_CHAT),
    "whole chats": ({"chosen": [QUESTION, BLUE], "rejected": [QUESTION, GREEN]}, AS_CHAT),
    "UltraFeedback": (
        {"prompt": "Sky?", "chosen": [QUESTION, BLUE], "rejected": [QUESTION, GREEN], "messages": [QUESTION, BLUE]},
        AS_CHAT,
    ),
    "a repeated prompt": ({"prompt": [QUESTION], "chosen": [QUESTION, BLUE], "rejected": [QUESTION, GREEN]}, AS_CHAT),
    "a chat with text replies": ({"prompt": [QUESTION], "chosen": "Blue", "rejected": "Green"}, AS_CHAT),
    "text with messages for replies": ({"prompt": "Sky?", "chosen": [BLUE], "rejected": [GREEN]}, AS_CHAT),
    "ShareGPT": (
        {
            "conversations": [sharegpt("human", "Sky?")],
            "chosen": sharegpt("gpt", "Blue"),
            "rejected": sharegpt("gpt", "Green"),
        },
        AS_CHAT,
    ),
    "a system column": (
        {"system": "Hi", "prompt": "Sky?", "chosen": "Blue", "rejected": "Green"},
        ("<|im_start|>system\nHi<|im_end|>\n" + ASKED, *AS_CHAT[1:]),
    ),
    "shared earlier turns": (
        {"chosen": [QUESTION, GREEN, QUESTION, BLUE], "rejected": [QUESTION, GREEN, QUESTION, GREEN]},
        (f"{ASKED}Green<|im_end|>\n{ASKED}", *AS_CHAT[1:]),
    ),
    "several turns on a side": (
        {"chosen": [QUESTION, BLUE, QUESTION, BLUE], "rejected": [QUESTION, GREEN]},
        (ASKED, f"Blue<|im_end|>\n{ASKED}Blue<|im_end|>", AS_CHAT[2]),
    ),
}


@pytest.mark.parametrize(("row", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_prompt_and_two_replies(row, expected):
    assert first_pair(read([row])) == expected


@pytest.mark.parametrize("layout", ["text", "messages", "whole chats", "numbers"])
def test_a_csv_gives_the_same_pair(layout):
    row, expected = LAYOUTS[layout]
    with Path("pairs.csv").open("w", newline="") as file:
        cells = [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()]
        csv.writer(file).writerows([[*map(str.title, row), "Margin"], [*cells, "1.5"]])
    data = read("pairs.csv")
    assert first_pair(data) == expected
    assert next(iter(data.train_dataloader())).episodes[0].extras == {"side": "chosen", "margin": 1.5}


def test_texts_without_spaces_have_a_prompt_too():
    data = read([{"chosen": "天空是蓝色的", "rejected": "天空是绿色的", "source": "a"}])
    assert data.splits("train")[None].prompts.samples[0].prompt == "天空是"


@pytest.mark.parametrize("layout", ["text", "whole texts", "shared earlier turns"])
def test_the_prompts_of_pairs_can_be_played(layout):
    row, (prompt, *_) = LAYOUTS[layout]
    module = make_module(PPO, make_model(), tokenizer=TOKENIZER, rewards=lambda prompts: [1.0], group_size=1)
    assert [TOKENIZER.decode(each.prompt_ids) for each in fit(module, pairs([row]), max_steps=1).episodes] == [prompt]


def test_a_reward_model_reads_the_tool_calls_that_a_pair_differs_in():
    tokenizer = make_tokenizer(
        chat_template="{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    sides = {
        side: [{"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}]
        for side, name in [("chosen", "look"), ("rejected", "guess")]
    }
    data = read([{"prompt": [QUESTION], **sides}], module=reward_model(MODEL, tokenizer=tokenizer))
    assert first_pair(data)[1] == '<tool_call>{"name": "look", "arguments": {}}</tool_call><|im_end|>\n<pad>'


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejectd": "c"}, {}, "no column 'rejected'.*Did you mean 'rejectd'"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, {}, "no column 'prompt'.*Did you mean 'question'"),
        ({"request": "a", "chosen": "b", "rejected": "c"}, {}, "hold no prompt. Name its column as prompt_column"),
        (PAIR | {"rejected": None}, {}, "row 1: 'rejected' is absent"),
        (PAIR | {"rejected": float("nan")}, {}, "row 1: 'rejected' is absent"),
        (PAIR | {"chosen": ["a", "b"]}, {}, "'chosen' must be text or messages"),
        (PAIR | {"prompt": ""}, {}, "'prompt' is empty"),
        (PAIR | {"margin": "wide"}, {}, "row 1: 'margin' must be a finite number, not 'wide'"),
        (PAIR | {"chat_template_kwargs": {"a": 1}}, {}, "sets the template's arguments for one row"),
        ({"chosen": [BLUE], "rejected": [GREEN]}, {}, "only the assistant's replies"),
        ({"chosen": [QUESTION, BLUE], "rejected": [QUESTION]}, {}, "'rejected' must end with an assistant's"),
        ({"chosen": [QUESTION, BLUE], "rejected": [user("Sea?"), BLUE]}, {}, "differ before the first reply"),
        ({"chosen": "a b", "rejected": "a c"}, {"as_chat": True}, "nothing says which part is the user's"),
        (PAIR, {"overlong": "cut_left"}, "Set overlong to error or drop"),
        (PAIR | {"rejected": "a" * 600}, {}, r"row 1: a side of the pair has 605 tokens.*limit is 512"),
        (PAIR, {"val": [{"prompt": "a"}]}, "has no pairs, and no reward"),
    ],
)
def test_a_mistake_is_named_at_the_start(row, settings, message):
    with pytest.raises(LitRLError, match=message):
        read([row], **settings)


@pytest.mark.parametrize(
    "module",
    [
        lambda: dpo(MODEL, tokenizer=TOKENIZER, limits=EpisodeLimits(max_tokens=12)),
        lambda: reward_model(MODEL, tokenizer=TOKENIZER, max_tokens=12),
    ],
)
def test_identical_and_overlong_pairs_are_dropped_and_counted(module):
    rows = [PAIR | {"rejected": " Blue"}, PAIR, PAIR | {"chosen": " Very blue"}, PAIR | {"prompt": "a" * 20}]
    with pytest.warns(LitRLWarning) as caught:
        data = read(rows, module=module(), overlong="drop")
    assert data.splits("train")[None].rows.tolist() == [1]
    said = " ".join(str(each.message) for each in caught)
    assert "1 of 4 pairs for having two identical sides" in said
    assert "2 of 4 pairs for being over 12 tokens" in said


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_data_of_only_identical_pairs_is_refused():
    with pytest.raises(LitRLError, match="has no pair left"):
        read([PAIR | {"rejected": " Blue"}])


def test_a_long_prompt_needs_no_room_for_sampling():
    assert first_pair(read([PAIR | {"prompt": "a" * 500}]))[0] == "a" * 500


@pytest.mark.parametrize("explicit", [True, False])
def test_val_split_keeps_all_of_a_prompts_pairs_on_one_side(explicit):
    rows = [
        {"prompt": [user(prompt)], "chosen": [assistant(reply)], "rejected": [GREEN]}
        for reply in "xyz"
        for prompt in "abcdef"
    ]
    if not explicit:
        rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    data = read(rows, val_split=2)
    train, val = (data.splits(stage)[None].rows % 6 for stage in ("train", "val"))
    assert (len(train), len(val)) == (12, 2)
    assert not set(train) & set(val)
