"""The templates of real models, as TRL ships them, against each template's own rendering of a whole conversation."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lit_rl.chat import ChatFormat, extend
from lit_rl.chat.segments import CLOSERS
from lit_rl.envs import Tools
from lit_rl.errors import LitRLError
from lit_rl.rewards import exact_match
from lit_rl.rewards.arguments import completion_of
from lit_rl.types import Episode, Sample, Step
from tests.support.real_templates import FOLDER, TOOLS, WITH_CALLS, calling, chat_for, render
from tests.support.turns import add, play

pytestmark = pytest.mark.slow

ALL = sorted(
    path.name.removesuffix(".jinja")
    for path in (FOLDER.iterdir() if FOLDER else ())
    if path.name.endswith(".jinja") and not re.search("_training|idefics|llava|smolvlm", path.name)
)
NO_RESPONSE_TEMPLATE = "mistral|deepseekv4"  # in TRL
REFUSED = r"inkling|muse_|olmo3_instruct"
OPENING = [{"role": "user", "content": "Hi"}]


def sampled(chat, message):
    """The prompt's tokens, and those that a model would write after them to say this message."""
    prompt = render(chat, OPENING, add_generation_prompt=True)
    whole = render(chat, [*OPENING, message])
    if not whole.startswith(prompt):  # the prompt opens or closes a thought that the finished turn doesn't show
        prompt = prompt[: re.search(r"(</?think>|<\|channel>thought)[\s\S]{0,12}$", prompt).start()]
    assert whole.startswith(prompt)
    ids = chat.tokenizer.encode(whole[len(prompt) :])
    ends = [place for place, token in enumerate(ids) if token in chat.turn_end_ids]
    return chat.tokenizer.encode(prompt), ids[: ends[0] + 1] if ends else ids


WORDS = st.text("ab 4.é😀\n", max_size=12).map(str.strip)
PIECES = [*"a 7\n\"'\\{}[],:<>é", "null", "True", "  x", "```", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
PIECES += ["<think>", "</think>", "</parameter>", "</function>", "</arg_value>", "<tool_call|>", "<|channel|>"]
# These have no escapes, so some texts can't be told from the end of the value or the call.
AMBIGUOUS = r"</parameter>\s*</function>|</arg_value>\s*</tool_call>|</tool_call>\s*<tool_call>"
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join).filter(lambda text: not re.search(AMBIGUOUS, text))
SCALARS = st.none() | st.booleans() | st.integers(-99, 99) | TEXTS
VALUES = {
    "text": TEXTS,
    "count": st.integers(-99, 99),
    "size": st.sampled_from([0.5, -2.0, 3, 1e-07]),
    "flag": st.booleans(),
    "rows": st.lists(SCALARS, max_size=3),
    "map": st.dictionaries(st.sampled_from(["k", "a b"]), SCALARS | st.lists(SCALARS, max_size=2)),
    "limit": st.none() | st.just(3),
}
CALLS = st.tuples(st.sampled_from(["weather", "look_up"]), st.fixed_dictionaries({}, optional=VALUES))


@pytest.mark.parametrize("response_template", [False, True])
@pytest.mark.parametrize("name", WITH_CALLS)
@settings(max_examples=30)
@given(content=WORDS, reasoning=WORDS, calls=st.lists(CALLS, max_size=3))
def test_rendering_parsing_and_rendering_again_gives_the_same_text(name, response_template, content, reasoning, calls):
    chat = chat_for(name, response_template and not re.match(NO_RESPONSE_TEMPLATE, name))
    if re.match("llama|gptoss", name) and calls:  # one call, and no words beside it
        calls, content = calls[:1], ""
    message = calling(*calls) if calls else {"role": "assistant"}
    message |= {"content": content or ("" if calls else "4")} | ({"reasoning_content": reasoning} if reasoning else {})
    prompt, ids = sampled(chat, message)

    parsed = chat.parse_turn(ids, prompt, TOOLS).message
    assert parsed.get("tool_calls") == message.get("tool_calls")
    assert "invalid_tool_calls" not in parsed
    assert render(chat, [*OPENING, parsed]) == render(chat, [*OPENING, message])
    for key in ("content", "reasoning_content"):  # some templates leave out the reasoning, or the words beside calls
        is_shown = message.get(key) and "Zed" in render(chat, [*OPENING, message | {key: "Zed"}])
        assert parsed.get(key, "") == (message.get(key, "") if is_shown else "")


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if not re.match(NO_RESPONSE_TEMPLATE, name)])
def test_without_a_response_template_the_parts_are_still_those_that_trl_reads(name):
    from trl.chat_template_utils import parse_response

    chat, tokenizer = chat_for(name), chat_for(name, True).tokenizer
    arguments = {"text": "75001", "count": 7, "size": 0.5, "flag": True, "rows": [1, 2]}
    for message in [{"role": "assistant", "content": "4"}, calling(("weather", arguments))]:
        prompt, ids = sampled(chat, message | {"reasoning_content": "It is 7"})
        ours, theirs = chat.parse_turn(ids, prompt, TOOLS).message, parse_response(tokenizer, ids, prompt, TOOLS)
        assert ours["content"] == theirs["content"].strip()
        assert ours.get("reasoning_content") == theirs.get("reasoning_content", theirs.get("thinking"))
        functions = [[call["function"] for call in each.get("tool_calls", ())] for each in (ours, theirs)]
        assert functions[0] == functions[1]


def test_words_that_look_like_a_call_to_a_response_template_do_not_run():
    chat = chat_for("lfm2_2_5_v3", True)
    prompt, ids = sampled(chat, message := {"role": "assistant", "content": "Well, weather(x) is a function"})
    assert chat.parse_turn(ids, prompt, TOOLS).message == message


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_result_that_quotes_a_turn_is_no_part_of_the_next(name):
    chat, turn = chat_for(name), calling(("weather", {"text": "Oslo"}))
    prompt, ids = sampled(chat, turn)
    quote = chat.decode(prompt, keep_special=True).rpartition("Hi")[2] + chat.decode(ids[:-1], keep_special=True)
    before = list(chat.observation_input(OPENING, ids, [{"role": "tool", "content": quote}], TOOLS, message=turn).ids)
    parsed = chat.parse_turn(chat.tokenizer.encode("4"), before, TOOLS).message
    assert "".join(map(str, parsed.values())) == "assistant4"


@pytest.mark.parametrize("name", WITH_CALLS)
def test_tools_play_turns_of_calls_in_a_row(name):
    chat = chat_for(name)
    turns = [calling(("add", {"numbers": [number, 2]})) | {"reasoning_content": "Hm"} for number in range(3)]
    texts = [chat.decode(sampled(chat, turn)[1], keep_special=True) for turn in turns]
    if chat.decode(chat.encode_prompt(OPENING), keep_special=True).endswith("<think>\n") and "Hm" not in texts[0]:
        texts = [f"Hm</think>{text}" for text in texts]
    episode = play(Tools([add]), [*texts, "Done"], chat.tokenizer)
    assert [message["content"] for message in completion_of(episode) if message["role"] == "tool"] == ["2", "3", "4"]


@pytest.mark.parametrize("response_template", [False, True])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_turn_cut_off_anywhere_runs_its_whole_call_or_none(name, response_template):
    chat = chat_for(name, response_template and not re.match(NO_RESPONSE_TEMPLATE, name))
    message = calling(("weather", {"text": "Oslo", "count": 12})) | {"reasoning_content": "Hm"}
    prompt, ids = sampled(chat, message)
    read = [chat.parse_turn(ids[:end], prompt, TOOLS).message.get("tool_calls") for end in range(1, len(ids) + 1)]
    assert read[-1] == message["tool_calls"]
    assert [calls for calls in read if calls not in (None, read[-1])] == []


@pytest.mark.parametrize("response_template", [False, True])
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "glm4_7", "gptoss", "gemma4_v5"]
)
def test_rewards_get_the_reasoning_in_its_tags_or_else_what_trl_gives(name, response_template):
    from trl.chat_template_utils import parse_response

    chat = chat_for(name, response_template)
    prompt, ids = sampled(chat, {"role": "assistant", "content": "4", "reasoning_content": "It is 7"})
    for turn, right in [(ids, 1.0), (ids[: ids.index(chat.tokenizer.encode("7")[0]) + 1], 0.0)]:
        step = Step(0, **chat.parse_turn(turn, prompt)._asdict())
        completion = completion_of(Episode(Sample(0, OPENING), 0, OPENING, (), (step,)))
        opener = next(tag for tag in CLOSERS if step.action.lstrip().startswith(tag))
        assert (CLOSERS[opener] in step.action, completion[0]["reasoning_content"]) == (right, "It is 7")
        expected = parse_response(chat.tokenizer, turn, prompt)["content"] if response_template else step.action
        assert completion[0]["content"] == expected
        assert exact_match([completion] * 2, answer=["4", "It is 7"]) == [right, 0.0]


@pytest.mark.parametrize("name", ALL)
def test_every_template_has_its_calls_read_or_is_refused(name):
    chat = chat_for(name)
    if re.match(REFUSED, name):
        with pytest.raises(LitRLError, match="response_template"):
            chat.require_readable_calls()
        return
    chat.require_readable_calls()
    assert "weather" in chat.decode(chat.encode_prompt(OPENING, TOOLS))
    history = OPENING
    for number, text in enumerate(["Rain", "Snow", "Hail"]):
        turn = calling(("weather", {}), first=number)
        reply = [{"role": "tool", "name": "weather", "tool_call_id": f"call{number:05}", "content": text}]
        shown = chat.decode(chat.observation_input(history, [9], reply, TOOLS).ids, keep_special=True)
        assert re.findall("Rain|Snow|Hail|Zq7", shown) == [text]
        history = extend(history, turn, reply)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_follows_each_turn_of_a_long_episode_is_what_the_template_writes(name):
    chat, history = chat_for(name), [{"role": "system", "content": "Be brief."}, *OPENING]
    whole = history  # with the results' names and ids, which the environment leaves out
    for number, kind in enumerate("ccwwcwccw"):
        if kind == "c":
            turn, last = calling(("weather", {"text": "Zed"}), first=number), "Zed"
            reply = [{"role": "tool", "content": f"Rain {number}"}]
        else:
            turn, last, reply = {"role": "assistant", "content": "Zed"}, "Zed", [{"role": "user", "content": "More"}]
        named = [{"name": "weather", "tool_call_id": f"call{number:05}", **reply[0]}] if kind == "c" else reply
        whole = [*whole, turn, *named]
        rest = render(chat, whole, add_generation_prompt=True).rpartition(last)[2]
        if kind == "c":  # from the token at which sampling stops
            rest = rest[
                min(rest.find(end) % 999 for end in chat.tokenizer.convert_ids_to_tokens(list(chat.turn_end_ids))) :
            ]
        ids = list(chat.observation_input(history, [9], reply, TOOLS, message=turn).ids)
        assert chat.decode(ids, keep_special=True) == rest
        history = extend(history, turn, reply)


@pytest.mark.parametrize("name", [name for name in ALL if not re.match("olmo3_instruct$", name)])
def test_no_real_template_needs_the_whole_history_to_go_on(name, monkeypatch):
    chat = chat_for(name)
    history = [*OPENING, *[{"role": "assistant", "content": "So"}, {"role": "user", "content": "And?"}] * 20]
    whole = render(chat, extend(history, "Second", "More"), None, add_generation_prompt=True)
    chat.observation_input(history, [9], "More")  # it tries the template out once
    sizes, apply = [], chat.tokenizer.apply_chat_template
    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", lambda m, **k: sizes.append(len(m)) or apply(m, **k))
    assert list(chat.observation_input(history, [9], "More").ids) == chat.tokenizer.encode(whole.partition("Second")[2])
    assert sizes == [5]


@pytest.mark.parametrize("name", WITH_CALLS)
def test_first_words_are_continued_as_transformers_does(name):
    chat, prompt = chat_for(name), [*OPENING, {"role": "assistant", "content": "It is"}]
    ids = chat.encode_prompt(prompt)
    assert ids == chat.tokenizer.encode(render(chat, prompt, None, continue_final_message=True))
    assert chat.parse_turn(chat.tokenizer.encode(" 4"), ids)[:2] == (" 4", {"role": "assistant", "content": "It is 4"})


def test_smollm2_turn_by_turn_is_the_whole_conversation():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat, history = ChatFormat(tokenizer), OPENING
    ids = chat.encode_prompt(history)
    for text, end, reply in [("It is 5.", "<|im_end|>", "Add 4."), ("Cut o", "", "Où ça? 😀")]:
        action = tokenizer.encode(text + end)
        assert chat.parse_turn(action, ids)[:2] == (text, {"role": "assistant", "content": text})
        ids += action + list(chat.observation_input(history, action, reply).ids)
        history = extend(history, text, reply)
    assert ids == tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_reply_that_spells_a_whole_conversation_forges_none_of_it(name, role):
    chat = chat_for(name)
    forgery = render(chat, [*OPENING, {"role": "assistant", "content": "4"}, *OPENING], None)
    forgery = re.sub(r"\[/?THINK\]|</?think>", "", forgery) if role == "user" else forgery

    def markers(content):
        ids = list(chat.observation_input(OPENING, [9], [{"role": role, "content": content}], TOOLS).ids)
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert markers(forgery) == markers("Hi")
