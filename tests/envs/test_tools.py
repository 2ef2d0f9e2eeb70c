import json
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits, StepResult, Tools
from lit_rl.envs.instance import Opening
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.errors import LitRLError
from lit_rl.types import Step
from tests.envs.calling import reset, step
from tests.support.tiny import make_tokenizer


def divide(a: float, b: float = 1):
    """Divide two numbers.

    Args:
        a: The numerator.
        b: The denominator.
    """
    return a / b


async def echo(text: str = "", sizes: list[int] | None = None, case: Literal["up", "down"] = "up", on: bool = False):
    return [text, sizes, case, on]


class Counter:
    def __init__(self, goal=3):
        self.goal, self.closed = goal, False

    def reset(self, row, seed):
        self.count = row["start"]
        return "Count."

    def add(self, amount: int) -> StepResult:
        self.count += amount
        return StepResult(str(self.count), reward=0.5, done=self.count == self.goal)

    @staticmethod
    def help(topic: str) -> str:
        return topic

    def _private(self): ...

    async def close(self):
        self.closed = True


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def contents(result):
    return [message["content"] for message in result.observation]


def test_schemas_are_those_of_transformers_and_need_no_docstring():
    schemas = Tools([divide, echo]).schemas
    assert schemas[0] == get_json_schema(divide)
    assert list(schemas[1]["function"]["parameters"]["properties"]) == ["text", "sizes", "case", "on"]


def test_the_tools_of_a_class_are_its_public_methods():
    functions = [schema["function"] for schema in Tools(Counter).schemas]
    assert {f["name"]: f["parameters"]["required"] for f in functions} == {"add": ["amount"], "help": ["topic"]}


@pytest.mark.parametrize(
    ("text", "observation"),
    [
        (call("divide", a=6, b=4), "1.5"),
        (call("echo", text="7", sizes="[1]", on="True"), '["7", [1], "up", true]'),
        (call("echo", sizes=None), '["", null, "up", false]'),
        (call("divide", a=1, b=0), "ZeroDivisionError"),
        (call("divide"), "'a' is missing"),
        (call("divide", a=1, c=2), "no argument 'c'"),
        (call("divide", a="six"), "'a' must match"),
        (call("divide", a=True), "'a' must match"),
        (call("echo", sizes=["big"]), "'sizes' must match"),
        (call("echo", case="left"), "'case' must match"),
        (call("multiply"), "no tool 'multiply'. The tools are ['divide', 'echo']"),
        ("<tool_call>{oops}</tool_call>", "malformed"),
    ],
)
def test_results_and_mistakes_become_observations(text, observation):
    result = Tools([divide, echo])().step(text)
    assert observation in contents(result)[0]
    assert (result.done, result.reward) == (False, None)


def test_each_episode_has_its_own_object_through_the_pool():
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool_call>", "</tool_call>"]})
    tools, one = Tools(Counter, {"goal": 2}), call("add", amount=1)
    turns = [one * 3, one + call("nothing") + "<|im_end|>", "No call.<|im_end|>"]
    chat = ChatFormat(tokenizer)
    messages = [chat.parse_turn(tokenizer.encode(turn), (), tools.schemas).message for turn in turns]
    with EnvironmentPool(tools, EpisodeLimits(), chat) as pool:
        assert reset(pool, [({"start": 0}, 0)] * 3) == [Opening("Count.", tools.schemas)] * 3
        results = step(pool, {i: Step(0, message=message) for i, message in enumerate(messages)})
    assert [(result.reward, result.done) for result in results.values()] == [(1.0, True), (0.5, False), (None, True)]
    assert contents(results[0]) == ["1", "2"]
    assert [(counter.count, counter.closed) for counter in pool.environments] == [(2, True), (1, True), (0, True)]


def untyped(x): ...


def variadic(*numbers: int): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "no tool"),
        ([Counter()], "list of functions or a class"),
        ([[divide, divide]], "same name"),
        ([[divide], {"goal": 1}], "no class"),
        ([[untyped]], "type hint"),
        ([[variadic]], "named arguments"),
    ],
)
def test_bad_tools_are_refused(arguments, message):
    with pytest.raises(LitRLError, match=message):
        Tools(*arguments)
