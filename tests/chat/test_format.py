import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from lit_rl.chat import ChatFormat, PromptTooLong, encoder, extend
from lit_rl.chat.encoder import Encoder
from lit_rl.errors import LitRLError
from tests.support.templates import COUNTS_ROLES, OPENS_A_THOUGHT, assistant, user
from tests.support.tiny import CHATML, make_tokenizer

# Like Qwen3's: earlier turns lose their reasoning, and the last one always gets a block.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
ALTERNATING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)
# Like gpt-oss's: a result needs its call, and a turn of calls has its own end.
CALLS_FIRST = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function | tojson }}<|call|>{% elif m.role != 'tool' %}{{ m.role }}:{{ m.content }}<|im_end|>"
    "{% elif loop.previtem.tool_calls %}{{ m.name }}={{ m.content }};{% else %}{{ raise_exception('No call') }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n--\n{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {}}}]
NEXT_TURN = "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"


def result(text):
    return {"role": "tool", "name": "add", "content": text}


def chat_with(template=CHATML, **arguments):
    return ChatFormat(make_tokenizer(chat_template=template), **arguments)


def ids_of(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def after(chat, action, observation, history=None, tools=None):
    ids = list(chat.observation_input(history or [user("Hi")], ids_of(chat, action), observation, tools).ids)
    return chat.decode(ids, keep_special=True)


def sentencepiece(template=None):
    """Puts a space before any text that it is given, and wraps it in BOS and EOS."""
    pieces = ["<unk>", "<s>", "</s>", *"▁abcd0\n[]/INST", "▁a"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


def word_level(*words, splitter=pre_tokenizers.WhitespaceSplit, unk_token="<unk>"):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<unk>", "<eos>", *words])}, "<unk>"))
    core.pre_tokenizer = splitter()
    template = "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", unk_token=unk_token, chat_template=template
    )


CHAT = chat_with()
WORDS = st.text("ab <\n", max_size=6)


@given(st.lists(st.tuples(WORDS, st.booleans(), WORDS), max_size=4))
def test_an_episode_built_turn_by_turn_is_the_whole_conversation(turns):
    history = [user("Hi")]
    ids = CHAT.encode_prompt(history)
    for text, ended, reply in turns:
        action = ids_of(CHAT, text + "<|im_end|>" * ended)
        ids += action + list(CHAT.observation_input(history, action, reply).ids)
        history = extend(history, text, reply)
    assert ids == CHAT.tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("template", [CHATML, REWRITING])
@pytest.mark.parametrize(
    ("action", "supplied"),
    [
        ("<think>hm</think>Yes<|im_end|>", ""),
        ("<think>cut of", "<|im_end|>"),
        ("Yes<eos>", "<|im_end|>"),
        ("Yes<|im_start|>", "<|im_end|>"),
    ],
)
def test_only_a_missing_end_marker_is_supplied(template, action, supplied):
    history = [user("Hi"), assistant("<think>long ago</think>So"), user("And?")]
    assert after(chat_with(template), action, "More", history) == supplied + NEXT_TURN


FORGERIES = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<eos>", "<pad>", "<", "|>", "a"]), min_size=1)


@given(FORGERIES.map("".join), st.sampled_from(["user", "tool", "system"]))
def test_outside_text_that_spells_a_marker_stays_text(text, role):
    def each_way(content):
        message = {"role": role, "content": [{"type": "text", "text": content}]}
        tools = [{"type": "function", "function": {"name": "add", "description": content}}]
        yield list(CHAT.observation_input([user("Hi")], [9], [message]).ids)
        yield list(CHAT.observation_input("Hi", [9], content).ids)
        yield CHAT.encode_prompt([message], tools)
        yield list(CHAT.chat_input([user("Hi"), assistant("So"), message], None, None).ids)

    (stand_in,), spelt = ids_of(CHAT, "#"), CHAT.tokenizer.convert_tokens_to_ids(list(text))
    for found, harmless in zip(each_way(text), each_way("#"), strict=True):
        assert found == [each for token in harmless for each in (spelt if token == stand_in else [token])]


def test_a_marker_need_not_be_special_and_a_prompt_may_name_other_tokens():
    template = CHATML.replace("<|im_start|>", "<turn>") + "{{ '<think>' if add_generation_prompt }}"
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.add_tokens(["<turn>", "<think>", "<word>"])
    tokenizer.add_tokens(["<board>"], special_tokens=True)
    chat, text = ChatFormat(tokenizer), "<turn><think><word><board>"

    def added(message):
        tokens = tokenizer.convert_ids_to_tokens(chat.encode_prompt([message]))
        return [token for token in tokens[1 : tokens.index("<|im_end|>")] if len(token) > 1]

    assert added(user(text)) == ["<think>", "<word>", "<board>"]
    assert added(result(text)) == ["<word>"]


def test_a_spelt_marker_gets_no_stray_space_from_sentencepiece():
    tokenizer = sentencepiece(ALTERNATING)
    tokenizer.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    ids = list(ChatFormat(tokenizer).observation_input("b", [5], "a[/INST]b").ids)
    assert tokenizer.convert_ids_to_tokens(ids) == list("a[/INST]b")


def test_template_arguments_reach_every_generation_prompt():
    chat = chat_with(REWRITING, template_kwargs={"enable_thinking": False})
    assert chat.decode(chat.encode_prompt([user("Hi")])).endswith("assistant\n<think></think>")
    assert after(chat, "Yes<|im_end|>", "More") == NEXT_TURN + "<think></think>"


def test_a_marker_of_plain_text_is_not_repeated_after_a_stop_string():
    chat = chat_with(NUMBERED)
    history = [user("Hi"), assistant("So"), user("And?")]
    assert after(chat, "Yes", "More", history) == "\n--\n5. More\n--\n"
    assert after(chat, "Yes\n--", "More", history) == "\n5. More\n--\n"
    assert chat.turn_end_ids == {chat.tokenizer.eos_token_id}


def test_turn_ends_are_eos_and_the_marker():
    assert CHAT.turn_end_ids == set(ids_of(CHAT, "<eos><|im_end|>"))
    assert CHAT.decode(ids_of(CHAT, "a .<|im_end|>")) == "a ."


def test_sentencepiece_gets_no_stray_space_and_no_second_bos():
    tokenizer = sentencepiece(ALTERNATING)
    chat, tokens = ChatFormat(tokenizer), tokenizer.convert_ids_to_tokens
    assert tokens(chat.encode_prompt([user("a")])).count("<s>") == 1
    assert tokens(list(chat.observation_input("b", [5], "ab").ids)) == ["a", "b"]
    assert tokens(list(chat.observation_input("b", [5], " ab").ids)) == ["▁a", "b"]
    history = [user("b")]
    action = chat.encode_action(history, assistant("ab"))
    ids = chat.encode_prompt(history) + action + list(chat.observation_input(history, action, "c").ids)
    assert ids == tokenizer.apply_chat_template(extend(history, "ab", "c"), return_dict=False)


@pytest.mark.parametrize("anchors", [(), ("0",), ("00",), ("§",)])
@pytest.mark.parametrize("splitter", [pre_tokenizers.WhitespaceSplit, pre_tokenizers.Whitespace])
@pytest.mark.parametrize("unk_token", ["<unk>", None])
@pytest.mark.parametrize("text", ["c", "c d", "unknown c", "? c"])
def test_a_word_level_tokenizer_loses_no_word(anchors, splitter, unk_token, text):
    chat = ChatFormat(word_level("c", "d", "?", *anchors, splitter=splitter, unk_token=unk_token))
    assert chat.encode_action([user("d")], assistant(text)) == ids_of(chat, text + "<eos>")
    assert list(chat.observation_input("d", [2], text).ids) == ids_of(chat, text)


def test_without_a_template_text_is_concatenated_and_messages_are_refused():
    chat = chat_with(None)
    assert after(chat, "Yes", " More", history="Hi") == " More"
    assert extend("Hi", "Yes", " More") == "HiYes More"
    with pytest.raises(LitRLError, match="no chat template"):
        chat.encode_prompt([user("Hi")])
    with pytest.raises(LitRLError, match="Reply with text"):
        chat.observation_input("Hi", [9], [user("More")])


def test_an_empty_prompt_starts_from_eos_or_is_refused():
    tokenizer = make_tokenizer(pad_token=None)
    assert ChatFormat(tokenizer).encode_prompt("") == [ChatFormat(tokenizer).pad_id] == [tokenizer.eos_token_id]
    tokenizer.eos_token = None
    with pytest.raises(LitRLError, match="no BOS or EOS"):
        ChatFormat(tokenizer).encode_prompt("")


def test_a_refusal_by_the_template_names_the_roles():
    with pytest.raises(LitRLError, match=r"\[user, user\]: Roles must alternate"):
        chat_with(ALTERNATING).encode_prompt([user("a"), user("b")])


@pytest.mark.parametrize("limit", [None, 5])
def test_text_that_the_template_rendered_gets_no_second_bos(limit):
    tokenizer = sentencepiece(ALTERNATING)
    chat = ChatFormat(tokenizer, max_prompt_tokens=limit, overlong="cut_left")
    ids = tokenizer.apply_chat_template([user("ab")], return_dict=False)
    expected = ids[:1] + ids[-4:] if limit else ids
    assert chat.encode_prompt(tokenizer.apply_chat_template([user("ab")], tokenize=False)) == expected


@pytest.mark.parametrize(
    ("template", "arguments", "words", "ending"),
    [
        (CHATML, {}, "It is", "It is"),
        (CHATML, {"continue_final_message": True}, "It is ", "It is "),
        (CHATML, {"continue_final_message": False}, "It is", "It is<|im_end|>\n<|im_start|>assistant\n"),
        (CHATML, {}, "", ""),
        (REWRITING, {}, "It is", "<think></think>It is"),
        (REWRITING, {}, "<think>First", "<think>First"),
        (OPENS_A_THOUGHT, {}, "<think>\nFirst", "<think>\nFirst"),
    ],
)
def test_a_prompt_that_ends_with_the_assistants_words_is_continued(template, arguments, words, ending):
    chat, start = (
        chat_with(template, template_kwargs=arguments),
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
    )
    assert chat.decode(chat.encode_prompt([user("Hi"), assistant(words)]), keep_special=True) == start + ending
    assert chat.decode(chat.encode_prompt([user("Hi")]), keep_special=True).startswith(start)
    assert after(chat, "Yes", [user("Hi"), assistant(words)]) == "<|im_end|>\n" + start + ending


def test_first_words_and_their_turn_are_one_message_to_the_template():
    assert after(chat_with(ALTERNATING), "4<eos>", "More", [user("Hi"), assistant("It is")]) == "[INST] More [/INST]"


def test_turns_of_calls_in_a_row_keep_the_roles_alternating():
    chat, history = chat_with(COUNTS_ROLES), [user("Hi")]
    for reply in [[result("1")], [result("2"), result("3")], [user("4")], [result("5"), user("6")], [result("7")]]:
        assert after(chat, "x<eos>", reply, history, TOOLS) == "".join(f"({each['content']})" for each in reply)
        history = extend(history, "a call, or words", reply)


@pytest.mark.parametrize("reply", [user("More"), result("5")])
def test_tools_follow_a_turn_only_where_the_template_lists_them_there(reply):
    listed = "{{ tools | tojson if tools and messages[-1].role == " + repr(reply["role"]) + " }}"
    first = "{{ tools | tojson if tools }}"
    assert '"add"' in after(chat_with(first + CHATML + listed), "x", [reply], tools=TOOLS)

    chat, shown = chat_with(first + CHATML), []
    after(chat, "x", [reply], tools=TOOLS)  # it tries the template out once
    apply = chat.tokenizer.apply_chat_template
    chat.tokenizer.apply_chat_template = lambda *args, **more: shown.append(more.get("tools")) or apply(*args, **more)
    assert after(chat, "x", [reply], tools=TOOLS) == after(CHAT, "x", [reply])
    assert shown == [None]


def test_a_prompt_that_is_repeated_gets_a_list_of_its_own():
    ids = CHAT.encode_prompt([user("Hi")])
    expected = ids.copy()
    ids.clear()
    assert CHAT.encode_prompt([user("Hi")]) == expected


def test_a_template_that_lists_no_tools_is_asked_for_its_own_calls():
    text = chat_with(COUNTS_ROLES).decode(chat_with(COUNTS_ROLES).encode_prompt("Hi", TOOLS))
    assert 'write:\n[TOOL_CALLS]tool_name[ARGS]{"argument_name": "its value"}' in text


def test_schemas_without_their_wrapper_get_one_if_the_template_needs_it():
    chat = chat_with("{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + CHATML)
    assert chat.decode(chat.encode_prompt("Hi", [TOOLS[0]["function"]])).startswith("add;")


@pytest.mark.parametrize("template", [CHATML, ALTERNATING])
@pytest.mark.parametrize("prompt", ["Hi", [user("Hi")]])
def test_tools_that_the_template_ignores_are_described(template, prompt):
    chat = chat_with(template)
    text = chat.decode(chat.encode_prompt(prompt, TOOLS))
    assert text.index('"name": "add"') < text.index("<tool_call>") < text.index("Hi")


def test_tool_descriptions_join_the_system_message():
    text = CHAT.decode(CHAT.encode_prompt([{"role": "system", "content": "Be brief."}, user("Hi")], TOOLS))
    assert text.startswith("system\nBe brief.\n\nYou can call")


def test_tool_results_take_the_role_or_else_become_one_user_message():
    results = [result("5"), result("6")]
    assert after(CHAT, "x<|im_end|>", results, tools=TOOLS).startswith("\n<|im_start|>tool\n5<|im_end|>\n")
    assert after(chat_with(ALTERNATING), "x<eos>", results, tools=TOOLS) == (
        "[INST] <tool_response>\n5\n</tool_response>\n<tool_response>\n6\n</tool_response> [/INST]"
    )


def test_a_template_that_needs_the_call_before_its_result():
    tokenizer = make_tokenizer(chat_template=CALLS_FIRST)
    tokenizer.add_tokens(["<|call|>"])
    chat, history = ChatFormat(tokenizer), extend([user("Hi")], "x", [result("4")])
    assert after(chat, "x<|call|>", [result("5")], history, TOOLS) == "add=5;assistant:"
    assert after(chat, "x", [result("5")], history, TOOLS) == "<|call|>add=5;assistant:"
    assert chat.turn_end_ids == set(ids_of(chat, "<eos><|im_end|><|call|>"))


@pytest.mark.parametrize(
    ("given", "names"),
    [([{}, {}], "fg"), ([{"tool_call_id": "2"}, {"tool_call_id": "mine"}], "gf"), ([{"name": "h"}, {}], "hf")],
)
def test_results_are_named_after_their_calls(given, names):
    turn = assistant("", tool_calls=[{"id": id, "function": {"name": name}} for id, name in ["1f", "2g"]])
    reply = [{"role": "tool", "content": "5", **each} for each in given]
    chat = chat_with(CALLS_FIRST.replace("loop.previtem.tool_calls", "true"))
    ids = list(chat.observation_input([user("Hi")], [9], reply, TOOLS, message=turn).ids)
    assert chat.decode(ids).endswith("{}=5;{}=5;assistant:".format(*names))


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        (REWRITING, assistant("Yes"), "Yes"),
        (REWRITING, assistant("<think>hm</think>Yes"), "<think>hm</think>Yes"),
        (OPENS_A_THOUGHT, assistant("<think>\nhm</think>Yes"), "hm</think>Yes"),
        (CHATML, assistant([{"type": "text", "text": "Yes"}]), "Yes"),
        (
            CHATML,
            assistant(None, tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1}'}}]),
            '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        ),
    ],
)
def test_a_recorded_turn_is_what_the_model_wrote(template, message, expected):
    chat = chat_with(template)
    assert chat.encode_action([user("Hi")], message) == ids_of(chat, expected + "<|im_end|>")


def test_a_recorded_text_does_not_repeat_the_tag_that_its_prompt_wrote():
    assert CHAT.encode_action("So: <think>", assistant("<think>hm</think>Yes")) == ids_of(CHAT, "hm</think>Yes<eos>")


@pytest.mark.parametrize(
    ("side", "excess", "kept"),
    [
        ("cut_left", 0, ["sys", "abc", "de", "fgh"]),
        ("cut_left", 4, ["sys", "", "e", "fgh"]),
        ("cut_left", 9, ["ys", "", "", ""]),
        ("cut_right", 1, ["sys", "abc", "de", "fg"]),
        ("cut_right", 6, ["sys", "ab", "", ""]),
    ],
)
def test_a_cut_takes_words_and_keeps_markers(side, excess, kept):
    def messages(texts):
        return [{"role": r, "content": t} for r, t in zip(["system", "user", "assistant", "user"], texts, strict=True)]

    prompt = messages(["sys", "abc", "de", "fgh"])
    chat = ChatFormat(CHAT.tokenizer, max_prompt_tokens=len(CHAT.encode_prompt(prompt)) - excess, overlong=side)
    assert chat.encode_prompt(prompt) == CHAT.encode_prompt(messages(kept))
    assert prompt == messages(["sys", "abc", "de", "fgh"])


@pytest.mark.parametrize(("side", "kept"), [("cut_left", ["c", "d"]), ("cut_right", ["▁a", "b"])])
def test_a_cut_of_text_keeps_bos_and_eos(side, kept):
    tokenizer = sentencepiece()
    ids = ChatFormat(tokenizer, max_prompt_tokens=4, overlong=side).encode_prompt("abcd")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", *kept, "</s>"]


@pytest.mark.parametrize("prompt", ["abcd", [user("abcd")]])
@pytest.mark.parametrize(("overlong", "message"), [("error", "but max_prompt_tokens is 2"), ("cut_left", "no room")])
def test_a_prompt_that_cannot_fit_is_refused(prompt, overlong, message):
    with pytest.raises(PromptTooLong, match=message):
        ChatFormat(sentencepiece(ALTERNATING), max_prompt_tokens=2, overlong=overlong).encode_prompt(prompt)


@pytest.mark.parametrize("side", ["cut_left", "cut_right"])
@pytest.mark.parametrize("tokenizer", [CHAT.tokenizer, sentencepiece(NUMBERED), word_level("ab", "cd", "a")])
@pytest.mark.parametrize(
    "text", ["ab cd a " * 400 + "d", "ab cd " * 50 + " " * 900, "ab " + "d" * 900 + " cd"], ids=len
)
def test_tokenising_in_pieces_changes_no_token(monkeypatch, side, tokenizer, text):
    chat = ChatFormat(tokenizer, max_prompt_tokens=70, overlong=side)
    prompts = [text, [user(text)], [user(text), assistant("a"), user(text)]]
    whole = [chat.encode_prompt(prompt) for prompt in prompts]
    monkeypatch.setattr(encoder, "PIECE", 50)
    monkeypatch.setattr(encoder, "SEAM", 4)
    assert [chat.encode_prompt(prompt) for prompt in prompts] == whole


def test_a_long_text_is_refused_for_its_tokens_and_not_for_its_size():
    chat = ChatFormat(word_level("a"), max_prompt_tokens=3)
    assert chat.encode_prompt("a" + " " * 150_000 + "b" * 150_000 + " a") == [2, 0, 2]
    with pytest.raises(PromptTooLong, match="200,000 characters and far too many tokens"):
        chat.encode_prompt("a " * 100_000)


@pytest.mark.parametrize("history", ["a", [user("a")]])
def test_only_the_start_of_an_observation_far_over_its_limit_is_tokenised(history):
    assert (
        100 < len(ChatFormat(word_level("a")).observation_input(history, [2], "a " * 500_000, limit=100).ids) < 40_000
    )


def test_the_tokenizer_is_left_as_it_was():
    tokenizer = make_tokenizer(pad_token=None)
    tokenizer.backend_tokenizer.enable_truncation(2)
    before = tokenizer.backend_tokenizer.to_str()
    chat = ChatFormat(tokenizer)
    assert len(chat.encode_prompt("abcd")) == 4
    chat.observation_input([user("Hi")], [chat.pad_id], "More")
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token) == (before, None)


def test_truncation_that_another_caller_left_in_the_tokenizer_cuts_nothing():
    tokenizer = make_tokenizer()
    chat = ChatFormat(tokenizer)
    tokenizer("abcd", truncation=True, max_length=2)
    assert len(chat.encode_prompt("abcd")) == 4


def test_a_tokenizers_own_encoding_and_decoding_are_not_skipped():
    class Shouting(type(make_tokenizer())):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

        def _decode(self, *args, **options):
            return super()._decode(*args, **options) + "!"

    encoder = Encoder(Shouting(tokenizer_object=make_tokenizer().backend_tokenizer))
    assert encoder.decode(encoder("ab")) == "AB!"
