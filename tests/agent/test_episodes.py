"""What an agent's calls become, on a sampler that follows a script."""

import asyncio
import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from socket import create_connection
from urllib.parse import urlsplit

import psutil
import pytest

from lit_rl import EvaluateResult, LitRLError, LitRLWarning, Sampling, StepOutput, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import Agent
from lit_rl.rewards.arguments import completion_of
from tests.support.agents import CHAT, PARENTS, ROOMY, TOOLS, Scripted, play, read, rewriting
from tests.support.client import Refused, ask, chat, post
from tests.support.naive import contexts_of
from tests.support.templates import user

CALL = '<tool_call>{"name":"add","arguments":{"a":1,"b":"x"}}</tool_call>'
CALLING = f"<think>Hm.</think>Wait. {CALL}"


def rendered(*messages):
    return CHAT.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)


def reply_to(script, sampling=ROOMY, **fields):
    replies = []
    episode = play(lambda row, *api: replies.append(chat(*api, [user("a")], **fields)), script, sampling=sampling)
    assert episode.error is None
    return replies[0]["choices"][0], episode


def test_each_call_is_a_turn_in_the_context_that_it_asked_for():
    sampler = Scripted(lambda text: f"a{len(text)}")
    episode = play(rewriting, sampler)
    assert [step.parent for step in episode.steps] == PARENTS
    first, second, summary = ({"role": "assistant", "content": step.action} for step in episode.steps[:3])
    assert read(episode) == [
        rendered(user("a")),
        rendered(user("a"), first, user("b")),
        rendered(user("h " + second["content"])),
        rendered(user("a"), first, user("b"), second, user(summary["content"])),
        rendered(user("a"), first, user("c")),
        rendered(user("a"), {"role": "assistant", "content": "gg gg gg"}, user("b")),
    ]
    assert [each.prompt + each.context for each in sampler.requests] == [ids for ids, _ in contexts_of(episode)]
    assert [step.reward for step in episode.steps] == [None, None, 1, 1, 1, None]
    assert (episode.stop_reason, episode.score, episode.rewards) == (StopReason.DONE, 1, {"agent": 4})
    turns = [message["content"] for message in completion_of(episode) if message["role"] == "assistant"]
    assert turns == [step.action for step in episode.steps]


def with_function(message, **fields):
    message["tool_calls"][0]["function"] |= fields
    return message


ECHOES = {
    "as it came": (True, lambda m: m),
    "with nulls": (True, lambda m: m | {"refusal": None, "audio": None, "function_call": None, "annotations": []}),
    "without reasoning": (True, lambda m: m | {"reasoning_content": None}),
    "with renamed reasoning": (True, lambda m: {"reasoning": m.pop("reasoning_content"), **m}),
    "as parts": (True, lambda m: m | {"content": [{"type": "text", "text": m["content"] + "\n"}]}),
    "with a name": (True, lambda m: m | {"name": "planner"}),
    "with arguments written anew": (True, lambda m: with_function(m, arguments='{ "b":"\\u0078",\n"a":1 }')),
    "with arguments parsed": (True, lambda m: with_function(m, arguments={"a": 1, "b": "x"})),
    "with other arguments": (False, lambda m: with_function(m, arguments='{"a": 2, "b": "x"}')),
    "with another tool": (False, lambda m: with_function(m, name="sum")),
    "with other words": (False, lambda m: m | {"content": "Go."}),
    "with other reasoning": (False, lambda m: m | {"reasoning_content": "Ah."}),
    "without its calls": (False, lambda m: m | {"tool_calls": []}),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_an_echo_of_a_turn_continues_its_very_tokens_and_an_edit_does_not(echo):
    continues, change = ECHOES[echo]

    def agent(row, *api):
        message = ask(*api, [user("a")], tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "3"}
        ask(*api, [user("a"), change(copy.deepcopy(message)), result], tools=TOOLS)

    episode = play(agent, CALLING)
    assert episode.error is None
    assert (episode.steps[1].parent, CALLING in read(episode)[1]) == ((None, True) if continues else (-1, False))


@pytest.mark.parametrize("tools", [None, TOOLS * 2])
def test_other_tools_make_another_context(tools):
    def agent(row, *api):
        ask(*api, [user("a"), ask(*api, [user("a")], tools=TOOLS), user("b")], tools=tools)

    episode = play(agent)
    assert (episode.steps[1].parent, read(episode)[1].count('"add"')) == (-1, len(tools or ()))


def test_a_new_turn_follows_a_last_message_that_is_the_assistants():
    def agent(row, *api):
        replies.append(ask(*api, [user("a")]))
        replies.append(ask(*api, [user("a"), replies[0]]))
        replies.append(ask(*api, [user("a"), notes]))

    replies, notes = [], {"role": "assistant", "content": "Hi. Observation: 3"}
    episode = play(agent)
    assert replies == [{"role": "assistant", "content": "Hi."}] * 3
    assert [step.parent for step in episode.steps] == [None, None, -1]
    assert read(episode)[1:] == [rendered(user("a"), replies[0]), rendered(user("a"), notes)]


def test_sub_agents_that_call_at_once_each_continue_their_own_conversation():
    def agent(row, *api):
        def sub_agent(name):
            messages = [user(name)]
            for _ in range(2):
                together.wait(20)
                messages += [ask(*api, messages), user("on")]
            return messages[3]["content"]

        together = threading.Barrier(3)
        with ThreadPoolExecutor(3) as threads:
            return float(list(threads.map(sub_agent, "XYZ")) == list("xyz"))

    episode = play(agent, lambda text: text.split("\n")[1][0].lower())
    assert (episode.total_reward, [step.parent for step in episode.steps[:3]]) == (1, [None, -1, -1])
    expected = [rendered(user(name), {"role": "assistant", "content": name.lower()}, user("on")) for name in "XYZ"]
    assert sorted(read(episode)[3:]) == expected
    assert all(step.observation == [user("on")] for step in episode.steps[3:])


def test_a_reply_has_its_parts_apart():
    choice, _ = reply_to(CALLING, tools=TOOLS)
    (call,) = choice["message"].pop("tool_calls")
    assert choice["message"] == {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."}
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("add", {"a": 1, "b": "x"})
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(("text", "tools"), [(CALL, None), ("<tool_call>{oops</tool_call>", TOOLS)])
def test_a_call_stays_text_without_tools_or_if_it_is_malformed(text, tools):
    choice, _ = reply_to(f"<think>Hm.</think>{text}", tools=tools)
    assert choice["message"] == {"role": "assistant", "content": text, "reasoning_content": "Hm."}
    assert choice["finish_reason"] == "stop"


def test_trainings_sampling_wins_and_a_requests_stop_strings_add_to_it():
    sampler, sampling = Scripted(lambda _: "One, two. Three"), Sampling(12, temperature=0.7, stop="!")
    choice, _ = reply_to(sampler, sampling, temperature=0, top_p=0.1, max_tokens=2, seed=1)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("One, two. Th", "length")
    assert sampler.requests[0].sampling == Sampling(12, temperature=0.7, stop=["!"])
    choice, episode = reply_to(sampler, sampling, stop=[". "])
    assert (choice["message"]["content"], choice["finish_reason"]) == ("One, two", "stop")
    assert episode.steps[0].action == "One, two. "


def test_usage_counts_the_whole_context_and_a_replys_id_names_its_turn():
    def agent(row, *api):
        replies.append(chat(*api, [user("a")]))
        replies.append(chat(*api, [user("a"), replies[0]["choices"][0]["message"], user("b")]))
        return EvaluateResult(0, [StepOutput(replies[1]["id"], 2), StepOutput(0, 1)])

    replies = []
    episode = play(agent)
    assert [step.reward for step in episode.steps] == [1, 2]
    assert [(r["usage"]["prompt_tokens"], r["usage"]["completion_tokens"]) for r in replies] == [
        (len(ids), 4) for ids, _ in contexts_of(episode)
    ]


def endless(row, *api):
    messages = [user("a")]
    while True:
        messages += [ask(*api, messages), user("b" * 10)]


LIMITS = [
    ({"max_turns": 3}, StopReason.MAX_TURNS, "max_turns_exceeded", 3),
    ({"max_tokens": 70}, StopReason.MAX_TOKENS, "context_length_exceeded", 2),
    ({"positions": 70}, StopReason.MAX_TOKENS, "context_length_exceeded", 2),
    ({"max_observation_tokens": 9}, StopReason.OBSERVATION_TOO_LONG, "context_length_exceeded", 1),
]


@pytest.mark.parametrize(("limits", "reason", "code", "turns"), LIMITS)
def test_a_limit_refuses_the_call_and_to_raise_then_forfeits_the_episode(limits, reason, code, turns):
    def prepared(row, *api):
        try:
            endless(row, *api)
        except Refused as error:
            return 0.5 if error.args == (400, code) else -1

    with pytest.warns(LitRLWarning, match=rf"(?s)met a limit.*\({reason}\).*{code}"):
        unprepared = play(endless, **limits)
    for episode, reward in [(unprepared, None), (play(prepared, **limits), 0.5)]:
        assert (episode.stop_reason, len(episode.steps), episode.error) == (reason, turns, None)
        assert (episode.total_reward, episode.forfeited) == (reward, reward is None)


@pytest.mark.filterwarnings("ignore:The agent's function raised")
def test_positions_bound_each_context_and_max_tokens_all_together():
    def agent(row, *api):
        for letter in "abcd":
            ask(*api, [user(letter)])

    episode = play(agent, "x" * 50, positions=30)
    assert [len(each.prompt_ids + each.context_ids) for each in episode.sequences] == [30] * 4
    episode = play(agent, "x" * 50, positions=30, max_tokens=85)
    assert (len(episode.prompt_ids + episode.context_ids), episode.stop_reason) == (85, StopReason.MAX_TOKENS)


def test_an_agent_may_shorten_a_call_that_was_too_long():
    def agent(row, *api):
        with suppress(Refused):
            ask(*api, [user("long " * 100_000)])
        ask(*api, [user("short")])
        return 1

    episode = play(agent, positions=100)
    assert (episode.stop_reason, episode.prompt, episode.total_reward) == (StopReason.DONE, [user("short")], 1)


def test_a_calls_messages_are_never_cut_to_max_prompt_tokens():
    cutting = ChatFormat(CHAT.tokenizer, max_prompt_tokens=25, overlong="cut_left")
    assert read(play(lambda row, *api: ask(*api, [user("b" * 50)]) and 1, chat=cutting)) == [rendered(user("b" * 50))]


def test_an_agents_faults_cost_its_own_episode():
    release = threading.Event()

    def agent(row, *api):
        fault = row["prompt"]
        keys.append(api)
        if fault != "makes no call":
            ask(*api, [user("a")])
        if fault == "raises":
            raise KeyError("oops")
        if fault == "exits":
            raise SystemExit
        if fault == "hangs":
            release.wait(60)
        if fault == "sends rubbish":
            assert (post(*api, b"{")[0], post(api[0], "sk-wrong", {})[0]) == (400, 401)
            ask(*api, [user("a")])
        twice = EvaluateResult(0, [StepOutput(0, 1)] * 2)
        return {"returns text": "done", "returns NaN": float("nan"), "rewards twice": twice}.get(fault, 1)

    expected = {
        "sound": None,
        "sends rubbish": None,
        "makes no call": "Point its client at the base_url",
        "raises": "KeyError: 'oops'",
        "exits": "SystemExit",
        "hangs": "release.wait(60)",
        "returns text": "returned 'done'",
        "returns NaN": "returned nan",
        "rewards twice": "2 step outputs have step_index 0",
    }
    keys = []
    try:
        episodes = play(agent, prompts=list(expected), timeout=2)
    finally:
        release.set()
    for episode, error in zip(episodes, expected.values(), strict=True):
        assert episode.total_reward == (None if error else 1)
        assert error in episode.error if error else episode.error is None
    assert [post(*api, {"messages": [user("a")]})[0] for api in keys] == [401] * len(expected)


def test_async_agents_may_share_a_semaphore_and_are_cancelled_when_late():
    async def agent(row, *api):
        if row["prompt"] == "late":
            try:
                await asyncio.sleep(60)
            finally:
                cleaned.append(row["prompt"])
        for _ in range(2):
            async with one_at_a_time:
                await asyncio.to_thread(ask, *api, [user("a")])
        return 1

    one_at_a_time, cleaned = asyncio.Semaphore(), []
    assert [episode.total_reward for episode in play(agent, prompts="abcd", concurrency=2)] == [1] * 4
    assert (play(agent, prompts=["late"], timeout=0.2).stop_reason, cleaned) == (
        StopReason.ENVIRONMENT_TIMEOUT,
        ["late"],
    )


def test_more_agents_call_at_once_than_the_shell_allows_open_files():
    def agent(row, *api):
        with closing(create_connection(("127.0.0.1", urlsplit(api[0]).port))):
            together.wait(20)
            return len(ask(*api, [user("a")])["content"])

    resource, together = pytest.importorskip("resource"), threading.Barrier(32)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 16, usual[1]))
    try:
        assert [episode.total_reward for episode in play(agent, prompts="a" * 32)] == [3] * 32
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_max_open_bounds_the_functions_that_run():
    def agent(row, *api):
        running.add(api[1])
        ask(*api, [user("a")])
        count = len(running)
        running.remove(api[1])
        return count

    running = set()
    assert {episode.total_reward for episode in play(agent, prompts="abcdefgh", max_open=2)} <= {1, 2}


@pytest.mark.parametrize("function", ["my_agent.solve", lambda row: 1, lambda row, base_url, api_key, more: 1])
def test_a_function_that_cannot_be_called_is_refused_at_once(function):
    with pytest.raises(LitRLError, match=r"calls function\(row, base_url, api_key\)"):
        Agent(function)


@pytest.mark.slow
def test_an_agent_in_its_own_process_plays_the_same_episode_and_can_be_killed():
    def agent(row, *api):
        if row["prompt"] == "frozen":
            ask(*api, [user("a")])
            eval("9**9**9**9")
        return rewriting(row, *api)

    fine, frozen = play(agent, prompts=["a", "frozen"], own_process=True, timeout=10)
    assert fine == play(rewriting)
    assert frozen.stop_reason == StopReason.ENVIRONMENT_TIMEOUT
