from base64 import b64decode
from dataclasses import replace

import pytest

from lit_rl.errors import LitRLWarning
from lit_rl.rewards import Classifier, Judge, Reward, exact_match
from lit_rl.types import Picture, Step
from tests.rewards.classifiers import make_classifier
from tests.support.judge_server import JudgeServer
from tests.support.judging import given_to_kwargs, judge, make_episode, make_episodes, scores
from tests.support.tiny import make_tokenizer
from tests.support.vision import make_image

WIDE, TALL = (Picture.from_image(make_image(0, size)) for size in [(3136, 8), (4, 8)])


def showing(picture, role="user"):
    return [{"role": role, "content": [{"type": "image", "image": picture}, {"type": "text", "text": "See?"}]}]


def two_turns(first, second):
    steps = Step(0, 0, showing(first), "Zoom"), Step(1, 1, showing(second, "tool"), "Yes")
    return replace(make_episode("", prompt=showing(first), answer="Yes"), steps=steps)


def widths(images):
    return [sum(image.width for image in each) for each in images]


@pytest.mark.parametrize("reward", [widths, Reward(lambda images: [sum(i.width for i in images[0])], timeout=60)])
def test_images_are_those_of_the_prompt_and_the_observations(reward):
    episodes = [two_turns(WIDE, TALL), make_episode("a"), make_episode("a", prompt=showing(TALL))]
    assert scores(reward, episodes) == [3140, 0, 4]


def test_pictures_are_decoded_once_and_only_on_request(monkeypatch):
    opened, decode = [], Picture.open
    monkeypatch.setattr(Picture, "open", lambda picture: opened.append(picture) or decode(picture))
    episodes = [two_turns(WIDE, TALL)] * 2
    assert "images" not in given_to_kwargs(episodes)
    assert (scores(exact_match, episodes), opened) == ([1, 1], [])

    def halving(image):
        for each in image:
            each.thumbnail((each.width // 2, 8))
        return [each.width for each in image]

    assert (scores(halving, episodes), opened) == ([1568, 1568], [WIDE])


def test_a_column_of_that_name_without_pictures_is_passed_as_it_is():
    assert scores(lambda image: [name == "ubuntu" for name in image], make_episodes("a", image="ubuntu")) == [1]


def test_the_judge_sees_each_picture_once_and_where_it_belongs():
    with JudgeServer() as server:
        judge(Judge("Look.", server.url, "wise", rank=True), [two_turns(WIDE, TALL), two_turns(WIDE, WIDE)])
    ((*parts, _),) = [asked.body["messages"][-1]["content"] for asked in server.asked]
    assert [part["text"] for part in parts[::2]] == ["Picture 1:", "Picture 2:"]
    sent = [Picture(b64decode(part["image_url"]["url"].partition(",")[2])) for part in parts[1::2]]
    assert [picture.size for picture in sent] == [(1568, 4), (4, 8)]
    case = server.asked[0].case
    assert case["prompt"] == [{"role": "user", "content": [{"picture": 1}, "See?"]}]
    assert sorted(each["completion"][1]["content"][0]["picture"] for each in case["candidates"].values()) == [1, 2]


def test_a_classifier_reads_the_words_alone():
    classifier = Classifier(make_classifier(), make_tokenizer(), "good", chat_template="{{ messages | string }}")
    with pytest.warns(LitRLWarning, match="not its pictures"):
        assert classifier([showing(TALL)], ["a"]) == classifier([[{"role": "user", "content": "See?"}]], ["a"])
