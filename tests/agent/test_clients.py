"""Agents on real clients and frameworks. Each client is given the endpoint's address, which is on loopback."""

import json
import string
from functools import partial
from itertools import product
from statistics import fmean

import pytest

from lit_rl import GRPO, EpisodeLimits, LitRLWarning, RLDataModule, Sampling, StopReason
from lit_rl.envs import Agent
from tests.support.agents import play, read
from tests.support.apis import TURNS, Chat, Messages, Responses, Stored, converse, script
from tests.support.runs import simple_module, trace
from tests.support.templates import user
from tests.support.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])


def strictly(kind, text):
    """Read JSON as a client's type, with no field missing, mistyped or unknown. The clients themselves are lenient."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_json(text, strict=True, extra="forbid")


def events_in(response, kind):
    """The events of a stream, each of which must be named by its type."""
    pairs = [event.split("\n") for event in response.read().decode().removesuffix("\n\n").split("\n\n")]
    events = [strictly(kind, data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event.type}" for event in events]
    return events


def on_openai(speaker, how):
    from openai import OpenAI
    from openai.types import responses

    class OnClient(speaker):
        def post(self, body, path):
            with OpenAI(base_url=self.api[0], api_key=self.api[1]) as client:
                text = client.responses.input_tokens.with_raw_response.count(**body).http_response.text
                tokens = strictly(responses.InputTokenCountResponse, text).input_tokens
                response = getattr(self, how)(client.responses, body)
            assert response.usage.input_tokens == tokens
            return response.model_dump(by_alias=True, warnings=False)

        def whole(self, api, body):
            return strictly(responses.Response, api.with_raw_response.create(**body).http_response.text)

        def events(self, api, body):
            with api.with_streaming_response.create(**body, stream=True) as response:
                events = events_in(response, responses.ResponseStreamEvent)
            output = events[-1].response.output
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert [event.item for event in events if event.type == "response.output_item.done"] == output
            deltas = [(event.item_id, event.delta) for event in events if event.type.endswith(".delta")]
            assert deltas == [(x.id, x.arguments if x.type == "function_call" else x.content[0].text) for x in output]
            return events[-1].response

        def gathered(self, api, body):
            with api.stream(**body) as stream:
                return stream.get_final_response()

    return OnClient


def on_anthropic(speaker, how):
    from anthropic import Anthropic, types

    class OnClient(speaker):
        def post(self, body, path):
            with Anthropic(base_url=self.api[0], api_key=self.api[1]) as client:
                counted = {name: value for name, value in body.items() if name != "max_tokens"}
                text = client.messages.with_raw_response.count_tokens(**counted).http_response.text
                tokens = strictly(types.MessageTokensCount, text).input_tokens
                message = getattr(self, how)(client, body)
            assert (message.usage.input_tokens, message.usage.output_tokens > 0) == (tokens, True)
            assert message.stop_reason == ("tool_use" if message.content[-1].type == "tool_use" else "end_turn")
            return message.model_dump(warnings=False)

        def whole(self, client, body):
            return strictly(types.Message, client.messages.with_raw_response.create(**body).http_response.text)

        def events(self, client, body):
            from anthropic.lib.streaming._messages import accumulate_event

            with client.messages.with_streaming_response.create(**body, stream=True) as response:
                events, message, buffers = events_in(response, types.RawMessageStreamEvent), None, {}
            assert [event.type for event in events[-3:]] == ["content_block_stop", "message_delta", "message_stop"]
            for event in events:
                message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
            return message

        def gathered(self, client, body):
            with client.beta.messages.stream(**body) as stream:
                return stream.get_final_message()

    return OnClient


def episode_of(speaker):
    return play(lambda row, *api: len(converse(speaker(*api))), script, sampling=Sampling(300))


@pytest.mark.parametrize("how", ["whole", "events", "gathered"])
@pytest.mark.parametrize(("client", "speaker"), [(on_openai, Responses), (on_openai, Stored), (on_anthropic, Messages)])
def test_replies_fit_the_clients_own_types_and_give_the_episode_of_chat(client, speaker, how):
    episode = episode_of(client(speaker, how))
    assert episode.error is None
    assert episode == episode_of(Chat)


def test_the_clients_read_errors_models_and_a_reply_that_was_cut_off():
    import anthropic
    import openai

    def agent(row, base_url, api_key):
        with anthropic.Anthropic(base_url=base_url, api_key=api_key) as client:
            (model,) = client.models.list()
            assert strictly(anthropic.types.ModelInfo, model.to_json()).id == "policy"
            ask = {"model": "p", "max_tokens": 1, "messages": [user("a" * 500)]}
            for kind, failing in [
                (anthropic.BadRequestError, partial(client.messages.create, **ask)),
                (anthropic.AuthenticationError, partial(client.with_options(api_key="no").messages.create, **ask)),
                (anthropic.NotFoundError, client.messages.batches.list),
            ]:
                with pytest.raises(kind) as caught:
                    failing()
                strictly(anthropic.types.ErrorResponse, caught.value.response.text)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            with pytest.raises(openai.BadRequestError, match="web_search") as caught:
                client.responses.create(model="p", input="a", tools=[{"type": "web_search"}])
            assert strictly(openai.types.ErrorObject, json.dumps(caught.value.body)).param == "tools[0]"
            with client.responses.with_streaming_response.create(model="p", input="a", stream=True) as response:
                last = events_in(response, openai.types.responses.ResponseStreamEvent)[-1]
            return last.type == "response.incomplete" and last.response.output_text == "Hi"

    episode = play(agent, sampling=Sampling(2), positions=100)
    assert (episode.error, episode.total_reward) == (None, 1)


def add(a: int) -> str:
    """Add one."""
    return str(a + 1)


async def with_the_agents_sdk(row, base_url, api_key):
    import agents

    config = agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key=api_key))
    agent = agents.Agent("adder", instructions="Add.", tools=[agents.function_tool(add)])
    assert type(config.model_provider.get_model(None)) is agents.OpenAIResponsesModel
    options = {"run_config": config, "max_turns": 2, "auto_previous_response_id": bool(row.get("stored"))}
    try:
        if row.get("streams"):
            run = agents.Runner.run_streamed(agent, row["prompt"], **options)
            async for _ in run.stream_events():
                pass
        else:
            run = await agents.Runner.run(agent, row["prompt"], **options)
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError) as error:
        run = error.run_data
    return score([item.output for item in run.new_items if isinstance(item, agents.ToolCallOutputItem)])


def with_the_anthropic_client(row, base_url, api_key):
    from anthropic import Anthropic, beta_tool

    with Anthropic(base_url=base_url, api_key=api_key) as client:
        ask = {"model": "p", "max_tokens": 99, "messages": [user(row["prompt"])], "tools": [beta_tool(add)]}
        runner = client.beta.messages.tool_runner(**ask, max_iterations=2, stream=bool(row.get("streams")))
        turns = [turn.get_final_message() if row.get("streams") else turn for turn in runner]
    return score([add(**block.input) for turn in turns for block in turn.content if block.type == "tool_use"])


async def with_pydantic_ai(row, base_url, api_key):
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(context, events):
        async for _ in events:
            pass

    model = OpenAIResponsesModel("p", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    settings = {"openai_previous_response_id": "auto"} if row.get("stored") else {}
    async with pydantic_ai.Agent(model, instructions="Add.", tools=[add], model_settings=settings) as agent:
        with pydantic_ai.capture_run_messages() as messages:
            try:
                limits = pydantic_ai.UsageLimits(request_limit=2)
                await agent.run(
                    row["prompt"], usage_limits=limits, event_stream_handler=drain if row.get("streams") else None
                )
            except (pydantic_ai.UsageLimitExceeded, pydantic_ai.UnexpectedModelBehavior):
                if row.get("raises"):
                    raise
    return score([part.content for each in messages for part in each.parts if part.part_kind == "tool-return"])


def score(results):
    return sum(1 if int(result) % 2 else -1 for result in results)


FRAMEWORKS = [with_the_agents_sdk, with_the_anthropic_client, with_pydantic_ai]


@pytest.mark.parametrize(
    ("function", "manner"),
    [*product(FRAMEWORKS, ["plainly", "streams"]), (with_the_agents_sdk, "stored"), (with_pydantic_ai, "stored")],
)
def test_a_framework_continues_the_very_tokens_of_a_turn_with_reasoning_and_calls(function, manner):
    episode = play(
        lambda row, *api: function(row | {manner: True}, *api), script, prompts=["Go"], sampling=Sampling(300)
    )
    assert (episode.error, [step.parent for step in episode.steps]) == (None, [None, None])
    assert TURNS["Go"] in read(episode)[1]
    assert [(each["name"], each["content"]) for each in episode.steps[1].observation] == [("add", "2"), ("add", "3")]


@pytest.mark.filterwarnings("ignore:The agent's function raised")
@pytest.mark.parametrize(
    ("text", "reason"),
    [(TURNS["On"], StopReason.MAX_TURNS), (TURNS["On"].replace("3", '"x"'), StopReason.ENVIRONMENT_ERROR)],
)
def test_pydantic_ais_errors_at_the_policy_forfeit_the_episode_and_are_no_failure(text, reason):
    episode = play(lambda row, *api: with_pydantic_ai(row | {"raises": True}, *api), text)
    assert (episode.error, episode.forfeited, episode.stop_reason) == (None, True, reason)


@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_that_is_cut_off_makes_the_agents_sdk_raise_which_beats_no_answer_and_stops_no_run(streams):
    async def agent(row, base_url, api_key):
        import agents

        config = agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key=api_key))
        if streams:
            async for _ in agents.Runner.run_streamed(agents.Agent("a"), "Go", run_config=config).stream_events():
                pass
        else:
            await agents.Runner.run(agents.Agent("a"), "Go", run_config=config)
        return -1

    module = simple_module(environment=Agent(agent), rewards=None, group_size=12, sampling=Sampling(3))
    with pytest.warns(LitRLWarning, match=r"(?s)reply was cut off.*forfeited.*max_new_tokens.*incomplete"):
        run = trace(module, RLDataModule(train=[{"prompt": "a"}], batch_size=1), max_steps=2)
    assert all(episode.forfeited == episode.truncated for episode in run.episodes)
    assert 0.5 < fmean(run.logged("forfeited")) < 1
    assert {(episode.error, episode.total_reward) for episode in run.episodes} == {(None, -1)}


@pytest.mark.parametrize("function", FRAMEWORKS)
def test_an_agent_on_a_framework_learns_to_call_its_tool_well(function):
    # Each is one token, so that a random model calls the tool. No text is tokenised as one, so only ids can keep them.
    calls = [f'<tool_call>{{"name":"add","arguments":{{"a":{number}}}}}</tool_call>' for number in range(100)]
    tokenizer = make_tokenizer([*string.printable[:97], *calls])
    module = GRPO(
        make_model("llama", tokenizer, max_position_embeddings=1024),
        tokenizer=tokenizer,
        environment=Agent(function),
        limits=EpisodeLimits(timeout=300),
        sampling=Sampling(max_new_tokens=2, stop="</tool_call>"),
        group_size=6,
        lr=2e-2,
        seed=0,
    )
    rows = [{"prompt": "Go.", "streams": streams} for streams in (False, True)]
    run = trace(module, RLDataModule(train=rows, batch_size=2), max_steps=8)

    assert not any(run.logged("environment_failures"))
    assert max(filter(None, run.logged("logprob_gap"))) < 1e-4
    assert fmean(run.logged("reward")[-2:]) > fmean(run.logged("reward")[:2]) + 0.5
    later = [step for episode in run.episodes for step in episode.steps[1:] if step.observation[0]["role"] == "tool"]
    assert (len(later) > 40, {step.parent for step in later}) == (True, {None})
