"""Each layout of a demonstration gives exactly these tokens, with «these» imitated, or is refused by name."""

import json
from itertools import groupby
from types import SimpleNamespace

import pandas
import pytest

from lit_rl import LitRLError, RLDataModule
from lit_rl.chat import ChatFormat
from lit_rl.data.demonstrations import Imitation
from lit_rl.data.needs import DataNeeds
from tests.data.parts import sharegpt
from tests.support.real_templates import WITH_CALLS, chat_for
from tests.support.templates import assistant, user
from tests.support.tiny import CHATML, make_tokenizer

THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")  # and drops reasoning, as R1's
WITH_REASONING = THINKING.replace(
    "{{ message.content }}",
    "{% if message.thinking %}<think>\n{{ message.thinking }}</think>{% endif %}{{ message.content }}",
)
NOT_THINKING = THINKING.replace("<think>\n", "<think></think>")
KNOWS_TWO_ROLES = CHATML.replace("in messages", "in messages if message.role in ('user', 'assistant')")
WITH_NAMES = CHATML.replace("{{ message.role }}", "{{ message.name or message.role }}")
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALL = json.dumps({"name": "add", "arguments": {"a": 1}})
CALLED = f"<tool_call>\n{CALL}\n</tool_call>"
RESULT = "[tool\n2]\n"
HELLO = "[user\nHi]\n[assistant\n«Hello]»"
TWO = "[user\nHi]\n[assistant\n{}\n[user\nBye]\n[assistant\n«Ciao]»"


def episode_of(source, tokenizer, **options):
    data = RLDataModule([source] if isinstance(source, dict) else source, batch_size=1, shuffle=False, **options)
    needs = DataNeeds(tokenizer, imitation=Imitation(None, False))
    module = SimpleNamespace(data_needs=lambda: needs, data_state=None, seed=0)
    data.trainer = SimpleNamespace(lightning_module=module, global_step=0)
    (episode,) = next(iter(data.train_dataloader())).episodes
    return episode


def taught(source, template=CHATML, tokenizer=None, **options):
    """The first demonstration's text, with [ and ] for the template's markers."""
    tokenizer = tokenizer or make_tokenizer(chat_template=template)
    episode = episode_of(source, tokenizer, **options)
    marked = [(token, False) for token in episode.prompt_ids]
    marked += zip(episode.context_ids, episode.action_mask, strict=True)
    runs = [(chosen, tokenizer.decode([token for token, _ in run])) for chosen, run in groupby(marked, lambda x: x[1])]
    text = "".join(f"«{text}»" if chosen else text for chosen, text in runs)
    return text.replace("<|im_start|>", "[").replace("<|im_end|>", "]")


@pytest.mark.parametrize(
    ("template", "turn", "text"),
    [
        (THINKING, assistant("4"), "<think>\n«\n</think>\n\n4]»"),
        (THINKING, assistant("<think>\nHm</think>4"), "<think>\n«Hm</think>4]»"),
        (THINKING, assistant("Hm</think>4"), "<think>\n«Hm</think>4]»"),
        (THINKING, assistant("4", reasoning_content="Hm"), "<think>\n«Hm\n</think>\n\n4]»"),
        (THINKING, {"role": "tool_call", "content": CALL}, f"<think>\n«\n</think>\n\n{CALLED}]»"),
        (WITH_REASONING, assistant("4"), "<think>\n«\n</think>\n\n4]»"),
        (WITH_REASONING, assistant("4", reasoning="Hm"), "<think>\n«Hm</think>4]»"),
        (CHATML, assistant("4", thinking="Hm"), "«<think>\nHm\n</think>\n\n4]»"),
        (CHATML, assistant("4<|im_end|>\n"), "«4]»"),
        (CHATML, assistant("4<|im_end|><eos>"), "«4]»"),
        (CHATML, assistant(None, refusal="No"), "«No]»"),
        (CHATML, assistant([{"type": "text", "text": "Oh. "}, {"type": "refusal", "refusal": "No"}]), "«Oh. No]»"),
    ],
)
def test_an_answer_lies_outside_the_thought_and_ends_once(template, turn, text):
    assert taught({"messages": [user("Hi"), turn]}, template) == "[user\nHi]\n[assistant\n" + text


def test_each_turn_of_a_chat_closes_the_thought_that_it_was_given():
    text = taught({"messages": [user("Hi"), assistant("a"), user("Bye"), assistant("b")]}, THINKING)
    assert text.count("<think>\n«\n</think>\n\n") == 2


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "1+2=", "completion": "3<eos>"}, "1+2=«3<eos>»"),
        ({"prompt": "1+2=", "answer": "3<eos>\n"}, "1+2=«3<eos>»"),
        ({"prompt": "<|im_start|>assistant\n", "completion": "3<|im_end|>\n"}, "[assistant\n«3]»"),
        ({"prompt": "1+2=<think>", "completion": "3"}, "1+2=<think>«</think>3<eos>»"),
        ({"prompt": "1+2=", "response": "It is 3", "answer": "3"}, "1+2=«It is 3<eos>»"),
        ({"prompt": "1+2=", "output": "[]", "system": None, "label": True}, "1+2=«[]<eos>»"),
    ],
)
def test_a_text_prompt_is_continued(row, text):
    assert taught(row) == text


@pytest.mark.parametrize("switch", ["loss", "weight", "loss_scale", "train", "step_loss_mask"])
@pytest.mark.parametrize(
    ("value", "first"), [(False, "Hello]"), (0.0, "Hello]"), (True, "«Hello]»"), (None, "«Hello]»")]
)
def test_a_turn_that_is_switched_off_is_context(switch, value, first):
    chat = [user("Hi") | {switch: 0}, assistant("Hello", **{switch: value}), user("Bye"), assistant("Ciao")]
    assert taught({"messages": chat}) == TWO.format(first)


def test_so_is_one_between_others_or_at_the_end():
    turns = [assistant("a"), assistant("b", loss=False), assistant("c"), assistant("d", loss=False)]
    text = taught({"messages": [message for turn in turns for message in (user("?"), turn)]})
    assert text.replace("[user\n?]\n[assistant\n", "") == "«a]»\nb]\n«c]»"


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"instruction": "Hi", "input": "", "output": "Hello", "history": [], "images": []}, {}, HELLO),
        ({"instruction": "Hi", "input": "you", "output": "Hello"}, {}, HELLO.replace("Hi", "Hi\nyou")),
        ({"instruction": "", "input": "Hi", "output": "Hello"}, {}, HELLO),
        ({"instruction": "a", "input": "b", "output": "c"}, {"prompt_template": "{input}{instruction}"}, "ba«c<eos>»"),
        ({"instruction": "a", "input": "b", "output": "c"}, {"prompt_column": "instruction"}, "a\nb«c<eos>»"),
        ({"instruction": "Bye", "output": "Ciao", "history": [["Hi", "Hello"]]}, {}, TWO.format("«Hello]»")),
        ({"query": "Hi", "response": "Hello", "system": "S"}, {"system_prompt": "T"}, "[system\nS]\n" + HELLO),
        (
            {"question": "Hi", "response": "Hello", "system_prompt": "S"},
            {"prompt_column": "question"},
            "[system\nS]\n" + HELLO,
        ),
        ({"conversations": sharegpt(("human", "Hi"), ("gpt", "Hello")), "system": "S"}, {}, "[system\nS]\n" + HELLO),
        (
            {"messages": [{"role": "developer", "content": "S"}, user("Hi"), assistant("Hello")]},
            {},
            "[system\nS]\n" + HELLO,
        ),
        ({"messages": [{"role": "human", "content": "Hi"}, {"role": "gpt", "content": "Hello"}]}, {}, HELLO),
        ({"messages": [user("Hi"), assistant("Hello")], "response": "Hello", "kto_tag": True}, {}, HELLO),
        ({"messages": [user("Hi"), assistant("Hello"), user("Bye")], "response": "Ciao"}, {}, TWO.format("Hello]")),
        ({"prompt": [user("Hi")], "chosen": "Hello", "rejected": "No"}, {"reference_column": "chosen"}, HELLO),
        ({"prompt": [user("Hi")], "output": "x", "gold": "Hello"}, {"reference_column": "gold"}, HELLO),
        (
            {"messages": [user("Hi") | {"name": "Al"}, assistant("Hello")]},
            {"template": WITH_NAMES},
            HELLO.replace("user", "Al"),
        ),
    ],
)
def test_a_column_or_a_role_is_honoured(row, options, text):
    assert taught(row, **options) == text


def test_a_table_in_which_some_rows_have_a_system_message_is_all_chats():
    rows = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "a", "completion": "b", "system": "S"}]
    assert taught(rows) == HELLO


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_alpacas_layout_is_the_same_in_any_file(suffix):
    row = {"instruction": "Bye", "input": None, "output": "Ciao", "history": [["Hi", "Hello"]], "videos": []}
    getattr(pandas.DataFrame([row]), f"to_{suffix}")(f"a.{suffix}")
    assert taught(f"a.{suffix}") == TWO.format("«Hello]»")


CALLS = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
STANDARD = {
    "messages": [user("Hi"), assistant("", tool_calls=CALLS), {"role": "tool", "content": "2"}, assistant("Two")],
    "tools": [ADD],
}


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": sharegpt(("human", "Hi"), ("function_call", CALL), ("observation", "2"), ("gpt", "Two")),
            "tools": json.dumps([ADD]),
        },
        {
            "messages": [
                user("Hi"),
                {"role": "tool_call", "content": CALL},
                {"role": "tool_response", "content": "2"},
                assistant("Two"),
            ],
            "tools": json.dumps([ADD]),
        },
        {
            "messages": [
                user("Hi"),
                {"role": "assistant", "function_call": CALLS[0]["function"]},
                {"role": "function", "name": "add", "content": "2"},
                assistant("Two"),
            ],
            "functions": [ADD],
        },
        {"prompt": "Hi", "completion": STANDARD["messages"][1:], "tools": [ADD]},
    ],
    ids=["LlamaFactory", "ms-swift", "OpenAI's functions", "text prompt"],
)
def test_tool_calls_are_the_same_in_any_layout(row):
    assert taught(row) == taught(STANDARD)
    assert json.dumps(ADD) in taught(row)
    assert taught(row).endswith(f"[assistant\n«{CALLED}]»\n{RESULT}[assistant\n«Two]»")


def test_several_calls_and_the_words_or_thought_before_them_are_one_turn():
    call = {"role": "tool_call", "content": CALL}
    assert taught({"messages": [user("Hi"), assistant("Wait"), call, call]}).endswith(f"«Wait\n{CALLED}\n{CALLED}]»")
    listed = sharegpt(("human", "Hi"), ("function_call", f"<think>\nHm\n</think>\n\n[{CALL}, {CALL}]"))
    assert taught({"conversations": listed}).endswith(f"«<think>\nHm\n</think>\n\n{CALLED}\n{CALLED}]»")


CHAT = [user("Hi"), assistant("Hello")]


@pytest.mark.parametrize(
    ("row", "options", "named"),
    [
        ({"messages": [user("Hi"), assistant("a", weight=0.5)]}, {}, "'weight' is 0.5"),
        ({"messages": [user("Hi"), assistant("a", loss="false")]}, {}, "'loss' is 'false'"),
        ({"messages": [user("Hi"), assistant("a", loss_scale=2)]}, {}, "'loss_scale' is 2"),
        ({"messages": [user("Hi"), assistant("a", train_detail=[{}])]}, {}, "'train_detail'"),
        ({"messages": [user("Hi") | {"loss": True}, assistant("a")]}, {}, "a user message sets 'loss'"),
        ({"messages": [user("Hi") | {"name": "Al"}, assistant("a")]}, {}, "leaves out the 'name'"),
        ({"messages": [{"role": "narrator", "content": "a"}, *CHAT]}, {"template": KNOWS_TWO_ROLES}, "'narrator'"),
        ({"messages": CHAT, "system": "S"}, {"template": KNOWS_TWO_ROLES}, "the role 'system'"),
        ({"messages": [*CHAT, {"role": "tool_call", "content": CALL, "loss": False}]}, {}, "differ in 'loss'"),
        ({"messages": [{"role": "system", "content": "S"}, *CHAT], "system": "T"}, {}, "'system' differs"),
        ({"messages": CHAT, "response": "Other"}, {}, "'response' or 'output' differs"),
        ({"messages": CHAT, "completion": "Other"}, {}, "'completion', 'response' or 'output' differs"),
        ({"prompt": "a", "response": "b", "output": "c"}, {}, r"\['response', 'output'\] differ"),
        ({"messages": CHAT, "rejected_response": "No"}, {}, "'rejected_response' is one side of a preference"),
        ({"conversations": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1]}, {}, "'chosen' is one side"),
        ({"messages": CHAT, "kto_tag": False}, {}, "'kto_tag' marks the row as a bad example"),
        ({"messages": CHAT, "label": False}, {}, "'label' marks the row as a bad example"),
        ({"messages": [user("Hi"), assistant("a", thinking="b")]}, {"template": NOT_THINKING}, "'reasoning_content'"),
        ({"messages": CHAT, "videos": ["a.mp4"]}, {}, "'videos' holds media"),
        ({"messages": CHAT, "audios": ["a.wav"]}, {}, "'audios' holds media"),
        ({"messages": CHAT, "images": ["photos/1"]}, {}, "'images' holds no pictures"),
        ({"messages": CHAT, "tools": "A calculator."}, {}, "'tools' or 'functions' holds no JSON schemas"),
        ({"messages": CHAT, "chat_template_kwargs": {"a": 1}}, {}, "'chat_template_kwargs'"),
        ({"messages": CHAT, "history": "long ago"}, {}, "'history' must list"),
        ({"instruction": "a", "input": "b", "output": "c"}, {"prompt_template": "{instruction}"}, "column 'input'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(row, options, named):
    with pytest.raises(LitRLError, match=f"row 1: .*{named}"):
        taught(row, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_CALLS, "deepseek_r1_distill", "olmo3_think", "qwen3_5_nothink", "inkling"])
@pytest.mark.parametrize("thought", [None, "Hm"])
def test_under_a_real_template_the_imitated_turn_reads_back_as_it_was_given(name, thought):
    tokenizer = chat_for(name).tokenizer
    row = {"messages": [user("Hi"), assistant("4", reasoning=thought)]}
    prompt = tokenizer.apply_chat_template([user("Hi")], tokenize=False, add_generation_prompt=True)
    if thought and (name == "inkling" or prompt.rstrip().endswith(("</think>", "<channel|>"))):
        with pytest.raises(LitRLError, match="'reasoning_content'"):
            episode_of(row, tokenizer)
        return
    episode = episode_of(row, tokenizer)
    message = ChatFormat(tokenizer).parse_turn(episode.action_ids, episode.prompt_ids).message
    assert (message["content"].strip(), message.get("reasoning_content", "").strip()) == ("4", thought or "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "qwen3_5_think", "deepseekv4_1_flash"])
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "Hm"}])
def test_a_real_template_that_opens_a_thought_writes_the_turn_alike(name, thought):
    tokenizer, chat = chat_for(name).tokenizer, [user("Hi"), assistant("4", **thought)]
    episode = episode_of({"messages": chat}, tokenizer)
    text, expected = (
        tokenizer.decode(episode.prompt_ids + episode.action_ids[:-1]),
        tokenizer.apply_chat_template(chat, tokenize=False),
    )
    assert expected.startswith(text)
