"""The endpoint by itself, with replies that the tests write."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.chat.messages import normalise
from lit_rl.envs.agent.endpoint import LARGEST_BODY, Inbox
from lit_rl.envs.agent.wire import ApiError, Reply
from tests.support.client import HELLO, parse, post

CALLS = [
    {"id": f"call0000{n}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {n}}}'}}
    for n in (0, 1)
]
MESSAGE = {"role": "assistant", "content": "Two sums.\n\n", "reasoning_content": "é", "tool_calls": CALLS}
REPLY = Reply("chatcmpl-0", normalise(MESSAGE), "tool_calls", 5, 7)


@pytest.fixture
def inbox():
    with closing(Inbox()) as inbox:
        yield inbox


@pytest.fixture
def threads(inbox):
    with ThreadPoolExecutor(4) as threads, closing(inbox):
        yield threads


def finished_key():
    with closing(Inbox()) as inbox:
        return inbox.api_key


BAD = {
    "a wrong key": (401, "invalid_api_key", lambda: {"api_key": "sk-wrong"}),
    "no key": (401, "invalid_api_key", lambda: {"api_key": ""}),
    "a finished episode's key": (401, "invalid_api_key", lambda: {"api_key": finished_key()}),
    "an oversized body": (413, "request_too_large", lambda: {"body": b" " * (LARGEST_BODY + 1)}),
    "an oversized body in chunks": (413, "request_too_large", lambda: {"body": iter([b" " * 2**20] * 65)}),
    "malformed JSON": (400, "invalid_json", lambda: {"body": b'{"messages": ['}),
    "no body": (400, "invalid_json", lambda: {"body": b""}),
    "not UTF-8": (400, "invalid_json", lambda: {"body": b'{"a": "\xff"}'}),
    "endless nesting": (400, "invalid_json", lambda: {"body": b"[" * 100_000}),
    "no messages": (400, None, lambda: {"body": {}}),
    "another API": (404, "unknown_url", lambda: {"path": "/embeddings"}),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_gets_its_error_and_disturbs_no_other(inbox, threads, case):
    status, code, change = BAD[case]
    good = {"base_url": inbox.base_url, "api_key": inbox.api_key, "body": HELLO}
    waiting = threads.submit(post, **good)
    inbox.oldest()

    got, body = post(**good | change())
    assert (got, body["error"]["code"], body["error"]["type"]) == (status, code, "invalid_request_error")
    assert body["error"]["message"]

    inbox.answer(REPLY)
    assert waiting.result()[1]["choices"][0]["message"] == MESSAGE
    threads.submit(post, **good | {"body": HELLO | {"model": "next"}})
    assert inbox.oldest().model == "next"


def test_a_key_reaches_its_own_episode_alone(inbox, threads):
    with closing(Inbox()) as other:
        assert (urlsplit(inbox.base_url).hostname, inbox.base_url) == ("127.0.0.1", other.base_url)
        for name, each in [("first", inbox), ("second", other)]:
            threads.submit(post, each.base_url, each.api_key, HELLO | {"model": name})
        assert [other.oldest().model, inbox.oldest().model] == ["second", "first"]


def test_closing_answers_the_calls_that_wait(inbox, threads):
    waiting = threads.submit(post, inbox.base_url, inbox.api_key, HELLO)
    inbox.oldest()
    inbox.close()
    inbox.answer(REPLY)  # as a turn that was under way will
    assert (waiting.result()[0], inbox.oldest()) == (401, None)


def hang_up(inbox, body, when=lambda: None):
    """Make a call, and leave before its answer."""
    count = len(inbox._calls)
    with closing(HTTPConnection(urlsplit(inbox.base_url).netloc)) as connection:
        headers = {"Authorization": f"Bearer {inbox.api_key}"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        while len(inbox._calls) == count:
            time.sleep(0.002)
        when()
    while not inbox._calls[-1].answer.cancelled():
        time.sleep(0.002)


def test_a_client_that_times_out_and_tries_again_gets_the_turn_that_it_missed(inbox, threads):
    def retry_and_go_on():
        return [post(inbox.base_url, inbox.api_key, HELLO)[1]["id"] for _ in range(2)]

    hang_up(inbox, HELLO, when=inbox.oldest)
    hang_up(inbox, HELLO | {"model": "never begun"})
    replies = threads.submit(retry_and_go_on)
    inbox.answer(REPLY)
    assert inbox.oldest().model == HELLO["model"]
    inbox.answer(replace(REPLY, id="chatcmpl-1"))
    assert replies.result(20) == ["chatcmpl-0", "chatcmpl-1"]


def test_a_request_is_read_as_clients_write_it():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "user", "content": "half \ud83d", "name": None},
        {"role": "assistant", "content": None, "refusal": None, "reasoning": "Hm.", "tool_calls": CALLS[:1]},
        {"role": "tool", "content": "0", "tool_call_id": "call00000"},
    ]
    request = parse(messages=messages, tools=[], stop="Observation:", n=None, temperature=0)
    assert (request.tools, request.stop) == (None, ("Observation:",))
    call = {"name": "add", "arguments": json.loads(CALLS[0]["function"]["arguments"])}
    assert request.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "half ?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALLS[0] | {"function": call}]},
        {"role": "tool", "content": "0", "tool_call_id": "call00000", "name": "add"},
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"stop": [1]}, "stop"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"functions": [{"name": "add"}]}, "functions"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages[0]"),
    ],
)
def test_what_cannot_be_served_is_named(fields, param):
    with pytest.raises(ApiError) as caught:
        parse(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)


WORDS = st.sampled_from(
    ["role", "content", "text", "user", "tool", "assistant", "tool_calls", "function", "name", "id", "tool_call_id"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner)
)


@given(WORDS, ANY_JSON, st.sampled_from(["tools", "stop", "stream_options", "n", "messages", None]))
def test_any_json_is_read_or_refused(key, value, field):
    fields = {field: value} if field else {"messages": [{"role": "tool", key: value}]}
    try:
        messages = parse(**fields).prompt
    except ApiError:
        return
    assert all(isinstance(message["content"], str) for message in messages)


@pytest.mark.slow
def test_the_openai_client_reads_replies_streams_and_errors(inbox, threads):
    import openai

    def streamed():
        with client.chat.completions.stream(**HELLO, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    client = openai.OpenAI(base_url=inbox.base_url, api_key=inbox.api_key)
    assert [model.id for model in client.models.list()] == ["policy"]
    for ask in (lambda: client.chat.completions.create(**HELLO), streamed):
        waiting = threads.submit(ask)
        inbox.oldest()
        inbox.answer(REPLY)
        completion = waiting.result()
        openai.types.chat.ChatCompletion.model_validate(completion.model_dump())  # the client itself is lenient
        (choice,) = completion.choices
        assert (choice.message.content, choice.message.reasoning_content) == (MESSAGE["content"], "é")
        assert [(call.id, call.function.arguments) for call in choice.message.tool_calls] == [
            ("call00000", '{"a": 0}'),
            ("call00001", '{"a": 1}'),
        ]
        assert (choice.finish_reason, completion.usage.total_tokens) == ("tool_calls", 12)
    with pytest.raises(openai.BadRequestError, match="n must be 1"):
        client.chat.completions.create(**HELLO, n=2)
    inbox.close()
    with pytest.raises(openai.AuthenticationError) as caught:
        client.chat.completions.create(**HELLO)
    assert caught.value.code == "invalid_api_key"
