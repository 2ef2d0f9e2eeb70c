"""Pictures that an agent sends, in each of the three APIs."""

import base64
import json

import pytest

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.chat import ChatFormat
from lit_rl.chat.pictures import Processor
from lit_rl.envs import Agent
from lit_rl.envs.agent.wire import ApiError, ChatRequest, MessagesRequest, ResponsesRequest
from lit_rl.types import Picture
from tests.support import vision
from tests.support.agents import CHAT, play
from tests.support.apis import Chat, Messages, Responses, Stored, script
from tests.support.client import Refused
from tests.support.runs import trace
from tests.support.templates import user

PICTURES = [Picture.from_image(vision.make_image(seed)) for seed in range(3)]
SPEAKERS = [Chat, Responses, Stored, Messages]


def part(data):
    return (base64.b64encode(data).decode(),)


RED, GREEN, BLUE = (part(picture.data) for picture in PICTURES)


@pytest.fixture(scope="module")
def seeing():
    processor = vision.make_processor()
    return ChatFormat(processor.tokenizer, processor=Processor(processor))


def episode_of(speaker, function, chat, **fields):
    episode = play(lambda row, *api: function(speaker(*api, **fields)), script, sampling=Sampling(300), chat=chat)
    assert episode.error is None
    return episode


def showing(speaker):
    speaker.say([RED, "Look"])
    speaker.ask()
    speaker.say("On")
    speaker.give([(id, ["Here: ", GREEN]) for id, _ in speaker.ask()])
    speaker.ask()
    speaker.say(["And", BLUE])
    speaker.ask()
    return 1


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_pictures_in_messages_and_results_are_seen_once_and_their_echoes_continue_the_conversation(speaker, seeing):
    episode = episode_of(speaker, showing, seeing)
    assert ([step.parent for step in episode.steps], list(episode.pictures)) == ([None] * 4, PICTURES)
    assert episode == episode_of(Chat, showing, seeing)


@pytest.mark.parametrize("speaker", [Chat, Responses, Messages])
def test_the_same_words_with_another_picture_start_another_context(speaker, seeing):
    def swapping(speaker):
        speaker.say([RED, "Look"])
        speaker.ask()
        speaker.history[0] = user(speaker.parts([GREEN, "Look"]))
        speaker.say("Again")
        speaker.ask()

    episode = episode_of(speaker, swapping, seeing)
    assert (episode.steps[1].parent, list(episode.pictures)) == (-1, PICTURES[:2])


def test_a_constraint_joins_a_first_message_that_has_a_picture():
    body = {"messages": [user(Chat(None, None).parts([RED, "Look"]))], "tool_choice": "none"}
    (message,) = ChatRequest.parse(json.dumps(body).encode()).prompt
    words = "Look\n\nDo not call a tool in your next reply."
    assert message["content"] == [{"type": "image", "image": PICTURES[0]}, {"type": "text", "text": words}]


@pytest.mark.parametrize("speaker", [Responses, Messages])
def test_a_count_includes_a_pictures_tokens(speaker, seeing):
    def counting(speaker):
        speaker.say([RED, "Look"])
        tokens = speaker.count()
        speaker.ask()
        return tokens

    episode = episode_of(speaker, counting, seeing)
    assert (episode.total_reward, len(episode.prompt_media)) == (len(episode.prompt_ids), 1)


@pytest.mark.parametrize("speaker", [Chat, Responses, Messages])
@pytest.mark.parametrize("fault", ["cut short", "no picture", "no tower"])
def test_a_picture_that_cannot_be_seen_is_refused_and_costs_no_turn(speaker, fault, seeing):
    def trying(speaker):
        speaker.say([{"cut short": part(PICTURES[0].data[:60]), "no picture": part(b"text")}.get(fault, RED)])
        with pytest.raises(Refused, match=r"400.*picture"):
            speaker.ask()
        speaker.history = [user("a")]
        speaker.ask()

    assert len(episode_of(speaker, trying, CHAT if fault == "no tower" else seeing).steps) == 1


def test_a_path_is_never_read_and_an_address_never_fetched(tmp_path, listener):
    path = tmp_path / "picture.png"
    path.write_bytes(PICTURES[0].data)
    for place in (str(path), path.as_uri(), f"{listener.url}/picture.png"):
        for api, block in [
            (ChatRequest, {"type": "image_url", "image_url": {"url": place}}),
            (ChatRequest, {"type": "image", "path": place}),
            (ResponsesRequest, {"type": "input_image", "image_url": place}),
            (MessagesRequest, {"type": "image", "source": {"type": "url", "url": place}}),
        ]:
            with pytest.raises(ApiError, match=r"data URL|base64"):
                api.parse(json.dumps({"messages": [user([block])], "input": [user([block])]}).encode())
    assert listener.heard == []


@pytest.mark.slow
def test_a_conversation_of_large_photographs_fits_in_a_request(seeing):
    def sending(speaker):
        for picture in PICTURES:  # Decoders skip what follows a PNG's end.
            speaker.say([part(picture.data + bytes(10 << 20))])
            speaker.ask()

    assert [step.parent for step in episode_of(Messages, sending, seeing).steps] == [None] * 3


@pytest.mark.slow
def test_an_agent_that_sends_pictures_trains_alike_in_every_api():
    def run(speaker, firsts=(0, 1)):
        def agent(row, *api):
            talk = speaker(*api)
            talk.body = lambda: {name: x for name, x in speaker.body(talk).items() if name != "tools"}
            for content in ([part(PICTURES[row["first"]].data), "a"], ["b", BLUE]):
                talk.say(content)
                talk.ask()

        def letters(completions):
            return [sum(map(ord, messages[-1]["content"])) / 100 for messages in completions]

        processor = vision.make_processor()
        policy = {"policy": vision.make_model(), "tokenizer": processor.tokenizer, "processor": processor}
        settings = {"rewards": letters, "sampling": Sampling(4), "group_size": 3, "epochs": 2, "lr": 1e-2, "seed": 0}
        data = RLDataModule(train=[{"first": first} for first in firsts], batch_size=2, shuffle=False)
        return trace(GRPO(**policy, environment=Agent(agent), **settings), data, max_steps=1)

    first, *others = map(run, SPEAKERS)
    assert first.logged("logprob_gap")[0] < 1e-5
    assert not first.weights[0].equal(first.weights[-1])
    assert [list(each.pictures) for each in first.episodes[::3]] == [PICTURES[::2], PICTURES[1:]]
    assert {step.parent for each in first.episodes for step in each.steps} == {None}
    swapped = run(Messages, firsts=(1, 0))
    assert swapped.episodes[0].steps[0].logprobs != pytest.approx(first.episodes[0].steps[0].logprobs, abs=1e-4)
    for other in others:
        assert [each.input for each in other.episodes] == [each.input for each in first.episodes]
        assert other.weights[-1].allclose(first.weights[-1], atol=1e-4)
