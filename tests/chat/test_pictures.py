"""Messages with pictures become the very ids that the model's own processor gives."""

import base64
import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch

from lit_rl import LitRLError
from lit_rl.chat import ChatFormat, Processor, PromptTooLong, extend, pictures
from lit_rl.chat.messages import normalise
from lit_rl.types import Picture, pictures_in
from tests.support import vision
from tests.support.real_templates import FOLDER, TOOLS, calling
from tests.support.templates import assistant, user
from tests.support.tiny import make_tokenizer

WIDE, TALL = (Picture.from_image(vision.make_image(seed, size)) for seed, size in enumerate([(40, 12), (16, 24)]))
REAL = {
    "Idefics3": ["smolvlm", "smolvlm_v2", "idefics3"],
    "SmolVLM": ["smolvlm"],
    "Qwen3-VL": ["qwen3_vl"],
    "Qwen3.5": ["qwen3_5_nothink", "qwen3_5_think"],
    "Gemma 3": ["gemma3"],
    "Gemma 4": ["gemma4", "gemma4_v10"],
    "Mistral 3": ["mistral_medium_3_5"],
    "LLaVA": ["llava_next"],
}
REAL_PARAMS = [
    pytest.param(
        name, template, marks=[pytest.mark.slow, *[vision.needs_torchvision] * (name not in vision.EVERYWHERE)]
    )
    for name, templates in REAL.items()
    for template in templates
]


def parts(*pieces):
    return [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in pieces]


@cache
def chat_of(name="Idefics3", template=None):
    tokenizer = vision.make_tokenizer(name)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in Gemma's, where a picture's blank lines merge with the template's
    if template:
        tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    return ChatFormat(tokenizer, processor=Processor(vision.make_processor(name, tokenizer)))


def by_the_processor(chat, messages, **options):
    def opened(content):
        given = parts(content) if isinstance(content, str) else content
        return [part | {"image": part["image"].open()} if "image" in part else part for part in given]

    messages = [message | {"content": opened(message["content"])} for message in messages]
    options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return chat.processor.hf.apply_chat_template(messages, **options)


def check_media(chat, read, *shown):
    assert read.pictures == shown
    inside = set()
    for item in read.media:
        assert read.ids[item.start : item.start + item.length] == chat.processor.ids(item.picture)
        inside |= set(range(item.start, item.start + item.length))
    token = chat.tokenizer.convert_tokens_to_ids(chat.tokenizer.image_token)
    assert {place for place, each in enumerate(read.ids) if each == token} <= inside


def check_against_the_processor(chat):
    for content in (parts(WIDE, "Why?"), parts("Is ", WIDE, " as big as ", TALL, "?"), parts(TALL, TALL), "Why?"):
        read = chat.prompt_input(messages := [user(content)])
        assert list(read.ids) == by_the_processor(chat, messages)["input_ids"][0].tolist()
        check_media(chat, read, *pictures_in(messages))


@pytest.mark.parametrize("name", vision.FAMILY_PARAMS)
def test_a_prompt_and_an_observation_are_the_processors_own(name):
    chat = chat_of(name)
    check_against_the_processor(chat)
    opening, reply = [user(parts(WIDE, "Why?"))], [user(parts(TALL, "And this?"))]
    action = chat.encode_action(opening, assistant("So"))
    read = chat.prompt_input(opening).followed_by(tuple(action)) + chat.observation_input(opening, action, reply)
    assert list(read.ids) == by_the_processor(chat, extend(opening, "So", reply))["input_ids"][0].tolist()
    check_media(chat, read, WIDE, TALL)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "template"), REAL_PARAMS)
def test_the_real_templates_give_the_processors_ids(name, template):
    chat = chat_of(name, template)
    check_against_the_processor(chat)
    opening, reply = [user(parts(WIDE, "Why?"))], [user(parts(TALL, "And this?"))]
    new = chat.observation_input(opening, [9], reply)
    whole = by_the_processor(chat, extend(opening, "§", reply))["input_ids"][0].tolist()
    assert list(new.ids) == whole[whole.index(chat.tokenizer.unk_token_id) + 1 :]
    check_media(chat, new, TALL)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "template"), REAL_PARAMS)
def test_the_real_templates_show_a_tools_picture(name, template):
    chat, result = chat_of(name, template), {"role": "tool", "content": parts("See", TALL)}
    new = chat.observation_input([user(parts(WIDE, "Why?"))], [9], [result], TOOLS, message=calling(("weather", {})))
    check_media(chat, new, TALL)


@pytest.mark.slow
@vision.needs_torchvision
def test_a_template_that_numbers_pictures_counts_those_of_all_earlier_turns():
    chat = replace(chat_of("Qwen3-VL", "qwen3_vl"), template_kwargs={"add_vision_id": True})
    history = [user(parts(WIDE)), *[assistant("So"), user(parts(WIDE))] * 3]
    assert "Picture 5: " in chat.decode(chat.observation_input(history, [9], [user(parts(TALL))]).ids)


@pytest.mark.parametrize("name", vision.FAMILY_PARAMS)
def test_the_tensors_are_the_processors_own_and_a_header_bounds_the_tokens(name):
    chat = chat_of(name)
    expected = by_the_processor(chat, [user(parts(WIDE))])
    tensors = chat.processor(WIDE).tensors
    assert "pixel_values" in tensors
    assert all(torch.equal(tensor, expected[key]) for key, tensor in tensors.items())
    for size in [(1, 1), (3, 3), (9, 70), (70, 9), (33, 31), (200, 150)]:
        picture = Picture.from_image(vision.make_image(0, size))
        assert len(chat.processor.ids(picture)) <= chat.processor.most_tokens(picture)


@pytest.mark.parametrize("name", vision.FAMILY_PARAMS)
def test_a_placeholder_in_text_stays_text(name):
    chat, sight = chat_of(name), vision.FAMILIES[name]
    markers = [token for token in sight.tokens.values() if token != "<end_of_utterance>"]
    text = "a" + "".join(markers) + "\ufdd1b"
    result = {"role": "tool", "content": text}
    reads = [
        chat.encode_prompt(text.replace("\ufdd1", "")),
        chat.encode_prompt([{"role": "system", "content": text}, user(text), assistant(text), user("c")]),
        chat.encode_action([user("a")], assistant(text.replace("\ufdd1", ""))),
        chat.observation_input("a", [9], text.replace("\ufdd1", "")).ids,
        chat.observation_input([user("a")], [9], [result]).ids,
    ]
    for ids in reads:
        assert set(ids).isdisjoint(chat.tokenizer.convert_tokens_to_ids(markers))
        assert text.replace("\ufdd1", "") in chat.decode(ids)
    check_media(chat, chat.prompt_input([user(parts(text, WIDE, text))]), WIDE)


@pytest.mark.parametrize(("overlong", "kept"), [("cut_left", "abcdefghi"[::-1]), ("cut_right", "abcdefghi")])
def test_a_cut_takes_words_and_never_a_picture(overlong, kept):
    messages = [user(parts("abc", WIDE, "def", TALL, "ghi"))]
    whole = len(chat_of().prompt_input(messages))
    for cut in range(9):
        chat = replace(chat_of(), max_prompt_tokens=whole - cut, overlong=overlong)
        read = chat.prompt_input(messages)
        assert len(read) == whole - cut
        assert chat.decode(read.ids).replace("\n", "") == f"user{''.join(sorted(kept[: 9 - cut]))}assistant"
        check_media(chat, read, WIDE, TALL)
    with pytest.raises(PromptTooLong, match="pictures and tool descriptions leave no room"):
        replace(chat, max_prompt_tokens=whole - 10).prompt_input(messages)
    with pytest.raises(PromptTooLong, match=f"has {whole} tokens"):
        replace(chat, overlong="error").prompt_input(messages)


def test_a_picture_is_processed_once_within_a_bounded_cache(monkeypatch):
    processor = Processor(vision.make_processor())
    assert processor(WIDE) is processor(Picture(WIDE.data))
    first = processor(WIDE)
    monkeypatch.setattr(pictures, "CACHE_BYTES", 1)
    processor(TALL)
    assert processor(WIDE) is not first
    assert pickle.loads(pickle.dumps(processor))(WIDE).ids == first.ids


def test_every_spelling_of_an_inline_picture_is_read():
    text = base64.b64encode(WIDE.data).decode()
    url = f"data:image/png;base64,{text}"
    spellings = [
        {"type": "image", "image": WIDE.open(), "text": None},
        {"type": "image", "image": {"bytes": WIDE.data, "path": "gone.png"}},
        {"type": "image", "url": url.rstrip("=")},
        {"type": "image", "data": text, "mimeType": "image/png"},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
    ]
    assert normalise(user([*spellings, {"text": "a"}, {"text": "b"}])) == user(parts(*[WIDE] * 6, "ab"))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image"}]), "not None"),
        (user([{"type": "image_url", "image_url": {"url": __file__}}]), "or a data URL here"),
        (user([{"type": "image", "url": "data:image/png;base64,a"}]), "not valid base64"),
        (user([{"text": "What is it?", "image": WIDE}]), "both text and a picture"),
        (user("What is it?") | {"images": [WIDE]}, "beside its content"),
        ({"role": "system", "content": parts(WIDE)}, "can't hold a picture"),
        (user([{"type": "video", "video": "a.mp4"}]), "holds video input"),
    ],
)
def test_what_is_no_inline_picture_is_refused(message, cause):
    with pytest.raises(LitRLError, match=cause):
        chat_of().prompt_input([message])


def test_a_picture_that_the_policy_would_not_see_is_refused():
    with pytest.raises(LitRLError, match="no vision tower"):
        ChatFormat(make_tokenizer()).prompt_input([user(parts(WIDE))])
    blind = replace(chat_of(), template_kwargs={"chat_template": vision.TEMPLATE.replace("PLACEHOLDER", "")})
    with pytest.raises(LitRLError, match="writes <image> 0 times for 1 pictures"):
        blind.prompt_input([user(parts(WIDE))])
