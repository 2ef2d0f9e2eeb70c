"""A picture from an environment, a tool or an agent reaches the sampler and the episode, in its place."""

import base64
import json

import pytest

from lit_rl import LitRLError, Observation, Picture, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat, Processor
from lit_rl.envs import EpisodeLimits, StepResult, Tools
from lit_rl.envs.adapters import opening
from lit_rl.envs.adapters.openenv import _mcp_content
from tests.support import agents, vision
from tests.support.client import ask
from tests.support.episodes import play_batch, replying
from tests.support.templates import assistant, user

TOKENIZER = vision.make_tokenizer()
CHAT = ChatFormat(TOKENIZER, processor=Processor(vision.make_processor(tokenizer=TOKENIZER)))
ONE, TWO = (Picture.from_image(vision.make_image(seed)) for seed in (1, 2))


def parts(*pieces):
    return [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in pieces]


class Gallery:
    """Gives its pictures as PIL images, in each of the ways that an environment may."""

    def reset(self, row, seed):
        self.replies = iter([TWO.open(), ("And ", ONE.open()), [user(parts(TWO.open()))], None])
        return [user([ONE.open(), "Why?"])]

    def step(self, text):
        return StepResult(reply := next(self.replies), done=reply is None)


def play(environment, script=lambda _: "So", hint=(), **limits):
    sample = Sample(0, [user(parts(TWO, "Hi"))])
    batch = Observation([sample], CHAT, [CHAT.prompt_input(sample.prompt)], hints=[hint])
    sampler = agents.Scripted(script)
    (episode,) = play_batch(sampler, batch, Sampling(200), environment=environment, limits=EpisodeLimits(**limits))
    check_read(episode, sampler)
    return episode


def check_read(episode, sampler):
    """Each turn was drawn after just what the episode says that it read."""
    turns = zip(episode.steps, sampler.requests, strict=True)
    for turn, (step, request) in enumerate(turns):
        assert request.input.followed_by(step.action_ids) == episode.input_through(turn)


@pytest.mark.parametrize("own_process", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_environment_opens_and_replies_with_pictures(own_process):
    episode = play(Gallery, own_process=own_process)
    said = [parts(ONE, "Why?"), parts(TWO), parts("And ", ONE), parts(TWO)]
    whole = [message for content in said for message in (user(content), assistant("So"))][:-1]
    assert episode.input == CHAT.prompt_input(whole).followed_by(episode.steps[-1].action_ids)
    assert episode.pictures == (ONE, TWO, ONE, TWO)
    assert [step.observation for step in episode.steps] == [[user(content)] for content in said]


def test_a_hint_follows_a_prompts_picture():
    episode = play(None, hint=(9, 10))
    assert episode.prompt_input == CHAT.prompt_input(episode.prompt).followed_by((9, 10))


def test_a_limit_inside_a_picture_ends_the_episode_without_it():
    episode = play(replying(StepResult(ONE.open())), max_observation_tokens=len(CHAT.processor.ids(ONE)))
    assert (episode.stop_reason, episode.pictures) == (StopReason.OBSERVATION_TOO_LONG, (TWO,))


def calling_once(text):
    call = json.dumps({"name": "look", "arguments": {}})
    return "So" if "See " in text else f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize("wrap", [lambda x: ["See ", x], lambda x: StepResult(parts("See ", x), 1.0)])
def test_a_tool_returns_a_picture(wrap):
    def look():
        return wrap(ONE.open())

    episode = play(Tools([look]), calling_once)
    assert episode.pictures == (TWO, ONE)
    assert episode.steps[1].observation[0]["content"] == parts("See ", ONE)
    before = episode.steps[1].observation_ids[: episode.steps[1].observation_media[0].start]
    assert CHAT.decode(before).endswith("tool\nSee ")


def test_a_tools_other_data_stays_json_and_hides_no_picture():
    results = iter([[{"type": "image", "url": "cat.png"}], {"image": ONE.open(), "score": 3}])

    def look():
        return next(results)

    tools = Tools([look])()
    assert tools.step(calling_once("")).observation[0]["content"] == '[{"type": "image", "url": "cat.png"}]'
    with pytest.raises(LitRLError, match="picture inside other data"):
        tools.step(calling_once(""))


def test_the_adapters_keep_pictures():
    assert opening({"prompt": [user(parts(ONE, "Look."))]}, "Go.") == [user(parts(ONE, "Look.\n\nGo."))]
    image = {"type": "image", "data": base64.b64encode(ONE.data).decode(), "mimeType": "image/png"}
    assert _mcp_content({"content": [*parts("See "), image]}) == parts("See ", ONE)


def test_an_agents_calls_continue_each_other_only_with_the_same_picture():
    def sending(picture):
        url = f"data:image/png;base64,{base64.b64encode(picture.data).decode()}"
        return user([{"type": "image_url", "image_url": {"url": url}}])

    def agent(row, base_url, api_key):
        first = ask(base_url, api_key, [sending(ONE)])
        for pictures in [(ONE, TWO), (TWO, TWO), (ONE, ONE)]:
            ask(base_url, api_key, [sending(pictures[0]), first, sending(pictures[1])])

    episode = agents.play(agent, sampler := agents.Scripted(lambda _: "So"), chat=CHAT)
    assert [step.parent for step in episode.steps] == [None, None, -1, 0]
    assert [each.input.pictures for each in episode.sequences] == [(ONE, TWO), (TWO, TWO), (ONE, ONE)]
    assert [each.input for each in episode.sequences] == [episode.input_through(turn) for turn in (1, 2, 3)]
    check_read(episode, sampler)
