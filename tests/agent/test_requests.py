"""What a request asks of the reply: its format, its tool, and where it stops."""

import json
from string import ascii_lowercase

import pytest

from lit_rl import GRPO, LitRLWarning, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import Agent, EpisodeLimits
from lit_rl.envs.agent.wire import ApiError
from tests.support.agents import CHAT, ROOMY, TOOLS, Watched, play, read
from tests.support.client import ask, chat, parse
from tests.support.runs import trace
from tests.support.templates import user
from tests.support.tiny import make_model, make_tokenizer

THINKING = CHAT.tokenizer.chat_template + "{% if add_generation_prompt %}<think>{% endif %}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": AS_JSON}, json.dumps(SCHEMA)),
        ({"response_format": {"type": "json_object"}}, "as a JSON object"),
        ({"tools": TOOLS, "tool_choice": "required"}, "Call a tool"),
        ({"tools": TOOLS, "tool_choice": "none"}, "Do not call a tool"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "Call the tool add"),
    ],
)
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_the_policy_reads_a_constraint_once_and_the_conversation_goes_on(fields, words, role):
    def agent(row, *api):
        messages = [{"role": role, "content": "Be brief."}, user("a")]
        ask(*api, [*messages, ask(*api, messages, **fields), user("b")], **fields)

    episode = play(agent)
    assert [(text.count(words), text.count("Be brief.")) for text in read(episode)] == [(1, 1)] * 2
    assert episode.steps[1].parent is None


def test_the_usual_values_add_nothing():
    assert parse(response_format={"type": "text"}, tool_choice="auto") == parse()


@pytest.mark.parametrize("fields", [{"response_format": {"type": "json_schema"}}, {"tool_choice": {"type": "custom"}}])
def test_a_constraint_that_cannot_be_put_in_words_is_refused_by_name(fields):
    with pytest.raises(ApiError, match=next(iter(fields))):
        parse(**fields)


def reply_to(text, stop, sampling=ROOMY, format=CHAT):
    """The reply, and the turn, of a policy that would write this text however often it is interrupted."""

    def script(context):
        return text.removeprefix(context.rpartition("assistant\n")[2])

    replies = []
    episode = play(
        lambda row, *api: replies.append(chat(*api, [user("a")], stop=stop)), script, "a", None, sampling, format
    )
    ((choice,),), (step,) = [reply["choices"] for reply in replies], episode.steps
    return choice["message"]["content"], choice["finish_reason"], step.action


@pytest.mark.parametrize(
    ("text", "stop", "content", "unwritten"),
    [
        ("<think>Say END. Or END?</think>Paris END more", "END", "Paris ", " more"),
        ("<think>Say END.</think>Paris", "END", "Paris", ""),
        ("<think>\nOne.\nTwo.\n</think>\n\nParis\nmore", "\n", "Paris", "more"),
        ("<think>Hm.</think>END more", "END", "", " more"),
        ("Well. <think>END</think>Paris END more", "END", "Well.\nParis ", " more"),
        ("\nParis", "\n", "", "Paris"),
    ],
)
def test_a_calls_stop_string_ends_the_reply_and_not_the_reasoning(text, stop, content, unwritten):
    assert reply_to(text, stop) == (content, "stop", text.removesuffix(unwritten))


def test_nor_reasoning_that_the_template_opened():
    opening = ChatFormat(make_tokenizer(chat_template=THINKING))
    assert reply_to("<think>END?</think>Paris END more", "END", format=opening)[0] == "Paris "


@pytest.mark.parametrize("room", [3, 6])
def test_a_turn_that_goes_on_keeps_its_limit(room):
    start = len(CHAT.tokenizer.encode("<think>"))
    assert reply_to("<think>END and on", "END", Sampling(start + room)) == ("", "length", "<think>END an"[: 7 + room])


def test_trainings_own_stop_string_ends_a_turn_anywhere():
    assert reply_to("<think>END! More</think>", "END", Sampling(99, stop="!"))[2] == "<think>END!"


def test_a_turn_that_went_on_is_scored_as_it_was_sampled():
    def agent(row, *api):
        return ask(*api, [user("a")], stop=list(ascii_lowercase)).get("reasoning_content", "").count("a")

    sampler, tokenizer = Watched(), make_tokenizer(chat_template=THINKING)
    settings = {"environment": Agent(agent), "sampler": sampler, "sampling": Sampling(8), "group_size": 2, "epochs": 2}
    run = trace(GRPO(make_model("llama", tokenizer), tokenizer=tokenizer, **settings))
    assert len(sampler.requests) > len(run.episodes) + 5
    assert run.logged("logprob_gap")[0] < 1e-5
    assert not sampler.held


def test_an_agent_may_make_100_calls_by_default_and_an_environment_8_turns():
    def agent(row, *api):
        for _ in range(12):
            ask(*api, [user("a")])
        return 1

    episode = play(agent)
    assert (len(episode.steps), episode.total_reward) == (12, 1)
    assert [EpisodeLimits().turns_for(each) for each in (Agent(agent), object, None)] == [100, 8, 1]
    assert EpisodeLimits(max_turns=3).turns_for(Agent(agent)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("<think>" + "Hm. " * 99, StopReason.MAX_TOKENS),
        ("No JSON.", StopReason.ENVIRONMENT_ERROR),
        ('{"response": [7]}', None),
    ],
    ids=["cut off in its reasoning", "no JSON", "JSON"],
)
def test_the_agents_sdks_errors_at_the_policy_forfeit_the_episode_and_are_no_failure(text, reason, recwarn):
    import agents
    from openai import AsyncOpenAI

    async def agent(row, base_url, api_key):
        async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            counter = agents.Agent(
                "counter", model=agents.OpenAIChatCompletionsModel("p", client), output_type=list[int]
            )
            return (await agents.Runner.run(counter, "Count.")).final_output[0]

    agents.set_trace_processors([])
    episode = play(agent, text)
    assert '"type": "integer"' in read(episode)[0]
    assert (episode.error, episode.stop_reason) == (None, reason or StopReason.DONE)
    assert (episode.forfeited, episode.total_reward) == ((True, None) if reason else (False, 7))
    assert any("ModelBehaviorError" in str(each.message) for each in recwarn if each.category is LitRLWarning) == bool(
        reason
    )
