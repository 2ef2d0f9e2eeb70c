"""The Responses and Messages APIs, as translations onto the conversation that chat completions have."""

import json

import pytest

from lit_rl import EvaluateResult, Sampling, StepOutput, StopReason
from lit_rl.envs.agent import conversations
from lit_rl.envs.agent.wire import ApiError, ChatRequest, MessagesRequest, ResponsesRequest
from tests.support.agents import CHAT, Scripted, play, read
from tests.support.apis import PARENTS, SCHEMA, TURNS, Chat, Messages, Responses, Stored, Threaded, converse, script
from tests.support.client import Refused, post
from tests.support.naive import contexts_of
from tests.support.templates import user

ROOMY = Sampling(300)
OTHERS = [Responses, Stored, Messages, Threaded]


def run(speaker, function, text=script, sampling=ROOMY, fields=None, **limits):
    """The episode of a function of a speaker, and what the function returned."""
    returned = []

    def agent(row, *api):
        returned.append(function(speaker(*api, **fields or {})))
        return returned[0] if isinstance(returned[0], EvaluateResult) else 1

    episode = play(agent, text, sampling=sampling, **limits)
    assert episode.error is None
    return episode, returned[0]


def refusal(function, *arguments):
    with pytest.raises(Refused) as caught:
        function(*arguments)
    return caught.value.args


def rewarded(speaker):
    replies = converse(speaker)
    return EvaluateResult(1, [StepOutput(replies[turn]["id"], turn) for turn in (7, 0, 2)])


@pytest.mark.parametrize("speaker", OTHERS)
def test_a_conversation_gives_the_episode_that_it_gives_in_chat_and_an_id_names_its_turn(speaker):
    episode, _ = run(speaker, rewarded)
    assert episode == run(Chat, rewarded)[0]
    assert [step.parent for step in episode.steps] == PARENTS
    assert [step.reward for step in episode.steps] == [0, None, 2, None, None, None, None, 7]
    assert [len(step.message.get("tool_calls", ())) for step in episode.steps[:3]] == [2, 0, 1]
    assert all(text in read(episode)[6] for text in TURNS.values())
    assert [(each["tool_call_id"], each["name"], each["content"]) for each in episode.steps[1].observation] == [
        ("call00001", "add", "3"),
        ("call00000", "add", "2"),
    ]


@pytest.mark.parametrize("speaker", [Responses, Messages])
def test_an_edited_history_is_rendered_as_in_chat_with_its_reasoning_and_calls(speaker):
    def edited(speaker):
        converse(speaker)
        speaker.history[0] = user("Edited")
        speaker.say("Again")
        speaker.ask()

    episode, _ = run(speaker, edited)
    assert episode == run(Chat, edited)[0]
    turn = episode.steps[-1].observation[2]
    assert (episode.steps[-1].parent, turn["reasoning_content"], len(turn["tool_calls"])) == (-1, "Hm.", 2)


AS_JSON = {"type": "json_schema", "schema": SCHEMA}
DEMANDS = [
    (
        {"response_format": {"type": "json_schema", "json_schema": AS_JSON}, "tool_choice": "required"},
        {"text": {"format": AS_JSON}, "tool_choice": "required"},
        {"output_config": {"format": AS_JSON}, "tool_choice": {"type": "any"}},
        json.dumps(SCHEMA) + "\n\nCall a tool",
    ),
    (
        {"tool_choice": {"type": "function", "function": {"name": "add"}}, "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "name": "add"}, "parallel_tool_calls": False},
        {"tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True}},
        "Call the tool add in your next reply.\n\nCall at most one",
    ),
    ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}, "Do not call"),
]


@pytest.mark.parametrize(("chat", "responses", "messages", "words"), DEMANDS)
def test_a_constraint_is_put_in_the_same_words_and_only_once(chat, responses, messages, words):
    cases = [(Chat, chat), (Responses, responses), (Stored, responses), (Messages, messages), (Threaded, messages)]
    first, *others = (run(speaker, converse, fields=fields)[0] for speaker, fields in cases)
    assert others == [first] * 4
    assert ([step.parent for step in first.steps], read(first)[-1].count(words)) == (PARENTS, 1)


@pytest.mark.parametrize("speaker", [Responses, Messages])
def test_reasoning_that_is_sent_back_tells_equal_replies_apart(speaker):
    def first_of_two(speaker):
        speaker.say("a")
        speaker.ask()
        first, speaker.history = speaker.history, speaker.history[:1]
        speaker.ask()
        speaker.history = [*first, user("b")]
        speaker.ask()

    texts = iter(["<think>One</think>Yes", "<think>Two</think>Yes", "End"])
    episode, _ = run(speaker, first_of_two, lambda _: next(texts))
    assert (episode.steps[2].parent, "<think>One" in read(episode)[2]) == (0, True)


def test_an_id_tells_replies_apart_that_differ_only_in_their_tokens():
    def first_of_two(speaker):
        ids = [speaker.post({"input": "a"}, "/responses")["id"] for _ in range(2)]
        speaker.post({"input": "b", "previous_response_id": ids[0]}, "/responses")

    texts = iter(["Yes  ", "Yes", "End"])
    episode, _ = run(Responses, first_of_two, lambda _: next(texts))
    assert (episode.steps[2].parent, "Yes  <" in read(episode)[2]) == (0, True)


def test_a_previous_response_brings_its_messages_and_neither_its_instructions_nor_its_constraints():
    def changing(speaker):
        reply = speaker.post({"instructions": "Old.", "input": "a", "tool_choice": "none"}, "/responses")
        for fields in ({"input": "b"}, {"input": "c", "instructions": "New."}, {"instructions": "New."}):
            reply = speaker.post({"previous_response_id": reply["id"], **fields}, "/responses")

    episode, _ = run(Responses, changing, "Hi.")
    hi, new = {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "New."}
    assert [(step.parent, step.observation) for step in episode.steps[1:]] == [
        (-1, [user("a"), hi, user("b")]),
        (-1, [new, user("a"), hi, user("b"), hi, user("c")]),
        (None, []),
    ]


def test_another_episodes_response_is_not_found():
    def first(speaker):
        return speaker.post({"input": "a"}, "/responses")["id"]

    def borrowing(speaker):
        first(speaker)
        return refusal(speaker.post, {"input": "b", "previous_response_id": other}, "/responses")

    _, other = run(Responses, first)
    episode, (status, error) = run(Responses, borrowing)
    assert (status, error["code"], len(episode.steps)) == (400, "previous_response_not_found", 1)


def test_a_conversation_that_is_sent_whole_each_time_is_kept_once(monkeypatch):
    made = []
    reply = conversations.Conversations.reply
    monkeypatch.setattr(conversations.Conversations, "reply", lambda self, *a: made.append(self) or reply(self, *a))
    episode, _ = run(Responses, converse)
    kept = {id(message) for turn in made[0]._turns for message in [*turn.conversation, *turn.history]}
    assert len(kept) == sum(len(step.observation) + 1 for step in episode.steps)


@pytest.mark.parametrize("speaker", OTHERS)
def test_counting_gives_what_the_turn_then_reads_and_takes_no_turn(speaker):
    class Counting(speaker):
        def ask(self):
            counts.append(self.count())
            return super().ask()

    counts = []
    episode, replies = run(Counting, converse)
    assert episode == run(speaker, converse)[0]
    assert counts == [len(ids) for ids, _ in contexts_of(episode)] == [x["usage"]["input_tokens"] for x in replies]
    assert [x["usage"]["output_tokens"] for x in replies] == [len(step.action_ids) for step in episode.steps]


def test_counting_is_free_of_the_episodes_limits_and_has_its_own(monkeypatch):
    def counting(speaker):
        speaker.say("a")
        speaker.ask()
        counts = [speaker.count()]  # of a conversation that ends with the assistant
        for _ in range(2):
            speaker.say("b" * 1000)
            counts.append(speaker.count())
        speaker.say("b" * 1000)
        return counts, refusal(speaker.count)

    monkeypatch.setattr(conversations, "MOST_COUNTED", 3000)
    episode, (counts, (status, error)) = run(Messages, counting, max_turns=1, max_tokens=900)
    assert counts[2] - counts[1] == counts[1] - counts[0] > 1000
    assert (status, "over 3,000 tokens" in error["message"], episode.stop_reason) == (400, True, StopReason.DONE)


def one_turn(speaker):
    speaker.say("Go")
    speaker.ask()
    return speaker.replies[0]


@pytest.mark.parametrize(
    ("text", "sampling", "reason", "sequence", "words"),
    [
        ("One. Two", ROOMY, "end_turn", None, "One. Two"),
        ("<think>No END</think>One STOP END", ROOMY, "stop_sequence", "STOP", "One "),
        ("<think>No END</think>One! STOP", Sampling(99, stop="!"), "end_turn", None, "One!"),
        (TURNS["Go"], ROOMY, "tool_use", None, "Wait."),
        ("One. Two", Sampling(3), "max_tokens", None, "One"),
    ],
)
def test_a_message_says_why_it_stopped(text, sampling, reason, sequence, words):
    def going_on(context):
        return text.removeprefix(context.rpartition("assistant\n")[2])

    _, reply = run(Messages, one_turn, going_on, sampling, {"stop_sequences": ["END", "STOP"]})
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)
    assert [block["text"] for block in reply["content"] if block["type"] == "text"] == [words]


def test_a_response_says_whether_it_was_cut_off_and_how_long_it_reasoned():
    _, reply = run(Responses, one_turn, "<think>Let me see.</think>Yes")
    assert (reply["status"], reply["incomplete_details"]) == ("completed", None)
    assert reply["usage"]["output_tokens_details"] == {"reasoning_tokens": len(CHAT.tokenizer.encode("Let me see."))}
    _, reply = run(Responses, one_turn, Scripted(lambda _: "One. Two"), Sampling(3))
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_errors_come_in_the_form_of_the_api_that_was_called():
    def erring(speaker):
        base_url, api_key = speaker.api
        long = {"messages": [user("b" * 1000)], "input": "b" * 1000}
        cases = [(api_key, long, ""), ("sk-wrong", long, ""), (api_key, b"{", ""), (api_key, long, "/batches")]
        errors = [[post(base_url, *case, path + end) for *case, end in cases] for path in ("/messages", "/responses")]
        one_turn(speaker)
        return errors

    _, (anthropic, openai) = run(Chat, erring, "Hi.", positions=900)
    assert [(status, body["type"], body["error"]["type"]) for status, body in anthropic] == [
        (400, "error", "invalid_request_error"),
        (401, "error", "authentication_error"),
        (400, "error", "invalid_request_error"),
        (404, "error", "not_found_error"),
    ]
    assert anthropic[0][1]["error"]["message"].startswith("prompt is too long")
    codes = ["context_length_exceeded", "invalid_api_key", "invalid_json", "unknown_url"]
    assert [body["error"]["code"] for _, body in openai] == codes


def parse(api, **fields):
    return api.parse(json.dumps({"messages": [user("a")], "input": "a"} | fields).encode())


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        (ChatRequest, {"web_search_options": {"search_context_size": "low"}}, "web_search_options is not served"),
        (ResponsesRequest, {"tools": [{"type": "web_search"}]}, r"tools\[0\] has the type 'web_search'"),
        (ResponsesRequest, {"tools": [{"type": "custom", "name": "patch"}]}, "'custom'"),
        (ResponsesRequest, {"tool_choice": {"type": "file_search"}}, "tool_choice"),
        (ResponsesRequest, {"input": [{"type": "item_reference", "id": "msg_0"}]}, "'item_reference'.*in full"),
        (ResponsesRequest, {"input": [user([{"type": "input_file", "file_id": "f"}])]}, "'input_file'"),
        (ResponsesRequest, {"input": [user([{"type": "input_image", "file_id": "f"}])]}, "data URLs"),
        (ResponsesRequest, {"input": []}, "at least one"),
        (ResponsesRequest, {"background": True}, "background is not served"),
        (ResponsesRequest, {"conversation": "conv_1"}, "previous_response_id"),
        (ResponsesRequest, {"prompt": {"id": "pmpt_1"}}, "instructions"),
        (MessagesRequest, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        (MessagesRequest, {"mcp_servers": [{"name": "a"}]}, "mcp_servers is not served"),
        (MessagesRequest, {"messages": [user([{"type": "document", "source": {}}])]}, "'document'"),
        (MessagesRequest, {"messages": [user("a"), {"role": "assistant", "content": "{"}]}, "prefilled"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_words(api, fields, words):
    with pytest.raises(ApiError, match=words):
        parse(api, **fields)


def test_a_tools_failure_is_said_once_and_words_beside_results_follow_them():
    results = [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": x} for x in ("No", "Error: no")]
    blocks = [*results, {"type": "tool_result", "tool_use_id": "2"}, {"type": "text", "text": "So?"}]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = parse(MessagesRequest, system=system, messages=[user(blocks)]).messages
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "Be brief."),
        *[("tool", text) for text in ("Error: No", "Error: no", "")],
        ("user", "So?"),
    ]


def test_items_are_joined_into_the_turns_that_they_came_from():
    def said(text):
        return {"role": "assistant", "content": text}

    call = {"type": "function_call", "call_id": "1", "name": "add", "arguments": ""}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    items = [sealed, said("a"), said("b"), thought, call, said("c"), call]
    turns = parse(ResponsesRequest, input=items).messages
    assert [(x["content"], x.get("reasoning_content"), len(x.get("tool_calls", ()))) for x in turns] == [
        ("a", None, 0),
        ("b", None, 0),
        ("c", "Hm.", 2),
    ]


def places(value):
    """Every container inside a JSON value, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.fixture(scope="module")
def bodies():
    def body(speaker):
        converse(speaker)
        return json.dumps(speaker.body() | speaker.fields)

    apis = zip([ChatRequest, ResponsesRequest, MessagesRequest], [Chat, Responses, Messages], DEMANDS[0], strict=False)
    return [(api, run(speaker, body, fields=fields)[1]) for api, speaker, fields in apis]


@pytest.mark.parametrize("wrong", [None, 1, "", "text", [], [[]], {}, [{}], {"type": []}])
def test_a_request_with_any_one_value_wrong_is_read_or_refused(bodies, wrong):
    refused = 0
    for api, text in bodies:
        body = json.loads(text)
        for container, key in list(places(body)):
            right, container[key] = container[key], wrong
            try:
                prompt = api.parse(json.dumps(body).encode()).prompt
                assert all(isinstance(message["content"], str) for message in prompt)
            except ApiError:
                refused += 1
            container[key] = right
    assert refused > 10


@pytest.mark.slow
@pytest.mark.parametrize("speaker", [Stored, Threaded])
def test_an_agent_in_its_own_process_plays_the_same_episode(speaker):
    assert (
        play(lambda row, *api: rewarded(speaker(*api)), script, sampling=ROOMY, own_process=True)
        == run(Chat, rewarded)[0]
    )
