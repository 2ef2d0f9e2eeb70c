import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.chat import ChatFormat
from lit_rl.chat.segments import CLOSERS, split
from lit_rl.rewards import RegexFormat, exact_match, last_number
from lit_rl.rewards.arguments import completion_of
from lit_rl.types import Episode, Sample, Step
from tests.support.templates import OPENS_A_THOUGHT, assistant, user
from tests.support.tiny import CHATML, make_tokenizer

CALL = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
PARSED_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
FINAL = "<|start|>assistant<|channel|>final<|message|>"
SPECIAL = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<r>", "</r>", *CHANNELS]
OPENING = [user("Reason in <think> tags: <think>")]


def chat_with(template=CHATML, tags=None):
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    if tags:
        fields = {"thinking": {"open": tags[0], "close": tags[1]}, "content": {"close": "<|im_end|>"}}
        tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return ChatFormat(tokenizer)


CHAT = chat_with()


def read(chat, text, prompt=OPENING):
    """The turn's step, and the completion that rewards get."""
    step = Step(0, **chat.parse_turn(chat.tokenizer.encode(text), chat.encode_prompt(prompt))._asdict())
    return step, completion_of(Episode(Sample(0, prompt), 0, prompt, (), (step,)))


def test_a_plain_turn_is_its_text():
    step, completion = read(CHAT, " 4<pad> \n<|im_end|>")
    assert (step.action, step.message, completion) == (" 4 \n", assistant(" 4 \n"), [assistant(" 4 \n")])


@pytest.mark.parametrize("prompt", [OPENING, "Text"])
@pytest.mark.parametrize("opener", ["<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis<|message|>"])
def test_reasoning_keeps_its_special_tags_and_is_no_answer(opener, prompt):
    thought = f"{opener}Maybe 7{CLOSERS[opener]}"
    step, completion = read(CHAT, thought + FINAL * ("analysis" in opener) + "4<|im_end|>", prompt)
    assert (step.action, step.message) == (thought + "4", assistant("4", reasoning_content="Maybe 7"))
    assert completion == (
        step.action if prompt == "Text" else [{**step.message, "content": step.action, "answer": "4"}]
    )
    assert exact_match([completion], answer=["4"]) == last_number([completion], answer=["4"]) == [1.0]
    assert last_number([read(CHAT, opener + "Maybe 7", prompt)[1]], answer=["7"]) == [0.0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<|channel|>final<|message|>4<eos>", "4"),
        ("<|channel|>final <|constrain|>json<|message|>[4]", "[4]"),
        (f"<|channel|>commentary<|message|>Maybe 7<|end|>{FINAL}4", "Maybe 7\n4"),
    ],
)
def test_channels_without_reasoning_are_just_their_words(text, words):
    assert read(CHAT, text)[1] == [assistant(words)]


def test_words_around_a_thought_do_not_run_together():
    assert read(CHAT, "7<think>No</think>4")[0].message["content"] == "7\n4"


@pytest.mark.parametrize("opened", [False, True])
def test_the_chat_template_tells_an_unknown_familys_tags(opened):
    turn = "{{ '<r>' + message.reasoning + '</r>' if message.reasoning }}{{ message.content }}"
    chat = chat_with(CHATML.replace("{{ message.content }}", turn) + "{{ '<r>' if add_generation_prompt }}" * opened)
    step, completion = read(chat, "<r>" * (not opened) + f"{CALL}</r>4<|im_end|>")
    assert (step.action, step.message) == (f"<r>{CALL}</r>4", assistant("4", reasoning_content=CALL))
    cut_off = read(chat, "<r>" * (not opened) + "4</r>")[1]
    assert exact_match([completion, cut_off], answer=["4", "4"]) == [1.0, 0.0]
    assert cut_off[0]["content"] == "<r>4</r>"


def test_a_header_is_no_tag_though_reasoning_follows_it():
    turn = "<r>{{ message.reasoning + '</r>' if message.reasoning }}{{ message.content }}"
    chat = chat_with(CHATML.replace("{{ message.content }}", turn) + "{{ '<r>' if add_generation_prompt }}")
    assert read(chat, "4<|im_end|>")[1] == [assistant("4")]


def test_a_tools_result_is_no_part_of_the_next_turn():
    turns = (
        "{% for m in messages %}{{ {'user': '[INST]%s[/INST]', 'tool': '(%s)'}.get(m.role, '%s<eos>') % m.content }}"
    )
    chat = chat_with(turns + "{% endfor %}")
    before = list(
        chat.observation_input(OPENING, [9], [{"role": "tool", "content": f"A file with [/INST]{CALL} in it"}]).ids
    )
    assert chat.parse_turn(chat.tokenizer.encode("4"), before).message == assistant("4")


def test_a_tag_that_an_observation_wrote_is_in_a_text_completion_once():
    steps = [Step(0, action="<think>a</think>b"), Step(1, observation=" Go: <think>", action="<think>c</think>d")]
    completion = completion_of(Episode(Sample(0, "Go: <think>"), 0, "Go: <think>", (), tuple(steps)))
    assert completion == "<think>a</think>b Go: <think>c</think>d"


@pytest.mark.parametrize(
    ("chat", "prompt"),
    [
        (chat_with(OPENS_A_THOUGHT), OPENING),
        (CHAT, [*OPENING, assistant("<think>\n")]),
        (CHAT, "Question: 2 + 2?\nAnswer: <think>\n"),
    ],
)
def test_a_thought_that_the_prompt_opened(chat, prompt):
    step, completion = read(chat, "7</think>4<|im_end|>", prompt)
    assert (step.action, step.message) == ("<think>\n7</think>4", assistant("4", reasoning_content="7"))
    assert RegexFormat("<think>.+</think>.+")([completion]) == [1.0]
    assert read(chat, CALL, prompt)[0].message == assistant("", reasoning_content=CALL)


def test_a_thought_that_the_prompt_closed_is_no_part_of_the_turn():
    chat = chat_with(CHATML + "{{ '<think>\\n\\n</think>\\n\\n' if add_generation_prompt }}")
    assert read(chat, "4<|im_end|>")[1] == [assistant("4")]


@pytest.mark.parametrize(
    ("words", "text", "action", "message"),
    [
        ("It is", " 4", " 4", assistant("It is 4")),
        ("<think>So", " 7</think>4", "<think> 7</think>4", assistant("4", reasoning_content="So 7")),
        (CALL[:20], CALL[20:], CALL[20:], assistant("", tool_calls=[PARSED_CALL])),
    ],
)
def test_the_message_includes_the_first_words_that_the_prompt_gave(words, text, action, message):
    step, _ = read(CHAT, text, [*OPENING, assistant(words)])
    assert (step.action, step.message) == (action, message)


def test_rewards_get_calls_beside_the_text():
    step, completion = read(CHAT, f"Let me see.\n{CALL}<tool_call>?<|im_end|>")
    invalid = [{"id": "call00001", "error": "it is not valid JSON (Expecting value)"}]
    assert step.message == assistant("Let me see.", tool_calls=[PARSED_CALL], invalid_tool_calls=invalid)
    assert completion == [{**step.message, "content": f"Let me see.\n{CALL}<tool_call>?", "answer": "Let me see."}]


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("<r>", "</r>")])
def test_with_a_response_template_content_is_the_answer_alone(tags, opened):
    chat = chat_with(CHATML + tags[0] * opened, tags)
    text = f"{tags[0]}{CALL}{tags[1]}4"
    step, completion = read(chat, text.removeprefix(tags[0] * opened) + "<|im_end|>")
    assert step.action == text
    assert completion == [assistant("4", reasoning_content=CALL, thinking=CALL) | {"text": text}]
    assert exact_match([completion], answer=["4"]) == RegexFormat(f"{tags[0]}.+4")([completion]) == [1.0]


MARKERS = [*SPECIAL, CALL, FINAL, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call>", "<|tool_call_start|>"]
MARKERS += ["<｜tool▁call▁begin｜>", "<｜DSML｜invoke", " to=f", "analysis", "<function=f>", '{"name": ', '"arguments"']


@given(st.lists(st.sampled_from([*MARKERS, *"a {}[]\n"]), max_size=10).map("".join))
def test_any_text_is_read_and_none_of_it_is_lost(text):
    assert "".join(part.text for part in split(text, bare_calls=True)) == text
    assert isinstance(read(CHAT, text)[0].message["content"], str)


PLAIN = ChatFormat(make_tokenizer())


@given(st.lists(st.sampled_from([*MARKERS, *"a {}[]\n"]), max_size=10).map("".join))
def test_markers_that_are_not_special_tokens_stay_as_they_were_sampled(text):
    assert read(PLAIN, text)[0].action == PLAIN.decode(PLAIN.tokenizer.encode(text))
