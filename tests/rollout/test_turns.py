"""Whole episodes of scripted turns: who gets the parsed message, and what a turn costs."""

import json
from collections import Counter

import pytest

from lit_rl.callbacks.episodes import episode_record
from lit_rl.envs import StepResult, Tools
from lit_rl.rewards.arguments import completion_of
from tests.support.templates import COUNTS_ROLES, OPENS_A_THOUGHT, user
from tests.support.tiny import CHATML, make_tokenizer
from tests.support.turns import add, play

CALL = '[TOOL_CALLS]add[ARGS]{"numbers": [1, 2]}'


def test_tools_rewards_and_the_log_read_the_same_calls():
    tokenizer = make_tokenizer(chat_template=COUNTS_ROLES)
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    episode = play(Tools([add]), [CALL + "<eos>", "[TOOL_CALLS]?<eos>", CALL * 2 + "<eos>", "3<eos>"], tokenizer)
    messages = completion_of(episode)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    assert [call["function"] for call in calls] == [{"name": "add", "arguments": {"numbers": [1, 2]}}] * 3
    assert [call["id"] for call in calls] == [
        m["tool_call_id"] for m in messages if m["content"] == "3" and "name" in m
    ]
    assert tokenizer.decode(episode.steps[-1].observation_ids) == "(3)(3)"
    saved = json.loads(json.dumps(episode_record(episode)))["turns"]
    assert [call for turn in saved for call in turn["message"].get("tool_calls", ())] == calls


def test_a_call_in_a_thought_that_the_template_opened_and_a_limit_cut_off_does_not_run():
    episode = play(Tools([add]), [f"Go.</think>{CALL}<|im_end|>", CALL], make_tokenizer(chat_template=OPENS_A_THOUGHT))
    assert [step.action for step in episode.steps] == [f"<think>\nGo.</think>{CALL}", f"<think>\n{CALL}"]
    assert (episode.steps[1].observation[0]["content"], episode.final_observation) == ("3", None)


@pytest.mark.parametrize("prompt", [(), [user("Hi")]])
def test_a_tools_column_reaches_the_template_and_the_calls_reach_the_environment(prompt):
    class Own:
        def reset(self, row, seed):
            return None if prompt else [user("Hello")]

        def step(self, text, message):
            return StepResult(None, sum(message["tool_calls"][0]["function"]["arguments"]["numbers"]), done=True)

    turn = "<tool_call>add<arg_key>numbers</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    tokenizer = make_tokenizer(chat_template="{{ tools | tojson if tools }}" + CHATML)
    episode = play(Own, [turn], tokenizer, prompt, tools=Tools([add]).schemas)
    assert tokenizer.decode(episode.prompt_ids).startswith(json.dumps(Tools([add]).schemas))
    assert episode.total_reward == 3


@pytest.mark.parametrize("template", [CHATML, COUNTS_ROLES, OPENS_A_THOUGHT], ids=["chatml", "mistral", "thinking"])
def test_a_turn_costs_the_same_however_many_came_before(template, monkeypatch):
    tokenizer, work, totals = make_tokenizer(chat_template=template), Counter(), []

    def count(name):
        method = getattr(type(tokenizer), name)

        def counted(self, given, *args, **kwargs):
            work[name] += len(str(given)) if name != "apply_chat_template" else len(given)
            return method(self, given, *args, **kwargs)

        monkeypatch.setattr(type(tokenizer), name, counted)

    def turns():
        for _ in range(100):
            totals.append(work.copy())
            yield f"</think>{CALL}<eos>"
        yield "Done"

    for name in ("apply_chat_template", "__call__", "decode"):
        count(name)
    play(Tools([add]), turns(), tokenizer)
    assert totals[99] - totals[98] == totals[4] - totals[3]
    assert (totals[99] - totals[98])["apply_chat_template"] <= 6  # messages: the tools, the question and two exchanges
