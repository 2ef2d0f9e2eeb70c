"""The templates of real models, as TRL ships them, against each template's own rendering of a whole conversation."""

import re
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from lit_rl.chat import ChatFormat, extend
from lit_rl.envs import Tools
from tests.tiny import make_tokenizer

pytestmark = pytest.mark.slow

READABLE = [
    *("cohere", "cohere2", "deepseek_r1_distill", "deepseekv3", "gemma", "gemma3", "glm4moe", "glm4_7", "llama3"),
    *("llama3_1", "llama3_2", "mistral", "mistral_v3", "mistral_large_4", "nemotron_3_nano", "phi3", "phi4"),
    *("phi4_mini", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "smollm2"),
]
NEED_A_RESPONSE_TEMPLATE = ["gemma4", "gptoss", "lfm2_2_5"]
MARKER = r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>"
OPENING = [{"role": "user", "content": "Hi"}]


def tokenizer_for(name):
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))))
    return tokenizer


@pytest.mark.parametrize("name", READABLE + NEED_A_RESPONSE_TEMPLATE)
def test_what_follows_a_turn_is_what_the_template_writes(name):
    chat = ChatFormat(tokenizer_for(name))
    history = extend(OPENING, "First", "Go on")
    whole = chat.tokenizer.apply_chat_template(
        extend(history, "Second", "More"), tokenize=False, add_generation_prompt=True
    )
    expected = chat.tokenizer.encode(whole.partition("Second")[2])
    assert chat.encode_observation(history, chat.tokenizer.encode("Second"), "More") == expected

    end = chat.encode_action(history, {"role": "assistant", "content": "Second"})[-1]
    assert end in chat.turn_end_ids
    written = name != "gptoss"  # it ends a last turn with <|return|>, but an earlier one with <|end|>
    assert chat.encode_observation(history, [end], "More") == expected[written:]


@pytest.mark.parametrize("name", READABLE + NEED_A_RESPONSE_TEMPLATE)
def test_tools_and_their_results_reach_the_model(name):
    def weather(city: str): ...

    chat, tools = ChatFormat(tokenizer_for(name)), Tools([weather]).schemas
    first, second = ([{"role": "tool", "name": "weather", "content": text}] for text in ("Rain", "Snow"))
    text = chat.decode(chat.encode_observation(extend(OPENING, "x", first), [9], second, tools))
    assert "weather" in chat.decode(chat.encode_prompt(OPENING, tools))
    assert ("Snow" in text, "Rain" in text, "Zq7" in text) == (True, False, False)


@pytest.mark.parametrize("name", READABLE + NEED_A_RESPONSE_TEMPLATE)
def test_calls_in_the_common_formats_are_read(name):
    assert ChatFormat(tokenizer_for(name)).require_readable_calls() is None


def test_smollm2_turn_by_turn_is_the_whole_conversation():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat, history = ChatFormat(tokenizer), OPENING
    ids = chat.encode_prompt(history)
    for text, end, reply in [("It is 5.", "<|im_end|>", "Add 4."), ("Cut o", "", "Où ça? 😀")]:
        action = tokenizer.encode(text + end)
        ids += action + chat.encode_observation(history, action, reply)
        history = extend(history, text, reply)
    assert ids == tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
