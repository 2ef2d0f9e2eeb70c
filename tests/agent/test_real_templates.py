"""An agent that calls tools, under the templates of real models."""

import json

import pytest

from lit_rl import Observation, Sample, Sampling, StopReason
from lit_rl.envs import Tools
from lit_rl.samplers import Completion
from tests.support.agents import Scripted, play
from tests.support.client import ask
from tests.support.episodes import play_batch
from tests.support.naive import contexts_of
from tests.support.real_templates import WITH_CALLS, calling, chat_for, render
from tests.support.templates import user

pytestmark = pytest.mark.slow


def weather(text: str) -> str:
    """Give a town's weather.

    Args:
        text: The town.
    """
    return f"Rain in {text}"


TOOLS = Tools([weather])
TURNS = [calling(("weather", {"text": town}), first=n) for n, town in enumerate(["Oslo", "Bern"])]
TURNS += [{"role": "assistant", "content": "Wet", "reasoning_content": "Hm"}] * 2


class Reciting(Scripted):
    def submit(self, request):
        chat = request.chat
        text = chat.decode(chat.encode_action([], TURNS[len(self.requests)], TOOLS.schemas), keep_special=True)
        thinking = chat.decode(request.prompt + request.context, keep_special=True).rstrip().endswith("<think>")
        ids = tuple(chat.tokenizer.encode("</think>" * (thinking and "</think>" not in text) + text))
        self.requests.append(request)
        self.ready.append(Completion(request.episode, ids, None, None, StopReason.STOP_TOKEN, (0,) * len(ids)))


def agent(row, *api):
    messages = [user("Hi")]
    while calls := (message := ask(*api, messages, tools=TOOLS.schemas)).get("tool_calls"):
        result = weather(**json.loads(calls[0]["function"]["arguments"]))
        messages += [message, {"role": "tool", "tool_call_id": calls[0]["id"], "content": result}]
    ask(*api, [user("Edited"), *messages[1:]], tools=TOOLS.schemas)
    return 1


@pytest.mark.parametrize("name", WITH_CALLS)
def test_its_contexts_are_those_of_the_same_tools_as_an_environment_and_an_edit_is_the_templates_text(name):
    chat = chat_for(name)
    batch = Observation.from_samples([Sample(0, [user("Hi")])], chat)
    (expected,) = play_batch(Reciting(None), batch, Sampling(), environment=TOOLS)
    episode = play(agent, Reciting(None), chat=chat)
    assert (episode.error, len(episode.steps)) == (None, 4)
    *continued, edited = (ids for ids, _ in contexts_of(episode))
    assert continued == [ids for ids, _ in contexts_of(expected)]
    history = [user("Edited"), TURNS[0], *expected.steps[1].observation, TURNS[1], *expected.steps[2].observation]
    text = render(chat, history, TOOLS.schemas, add_generation_prompt=True).removeprefix("<bos>")
    assert chat.decode(edited, keep_special=True).endswith(text)  # after a list of tools, if the template has none
