import json
import traceback

import pytest

from lit_rl.runs.failures import failures_of


def chained():
    try:
        {}["move"]
    except KeyError as error:
        raise ValueError("two\nlines") from error


def grouped():
    try:
        int("x")
    except ValueError as error:
        raise ExceptionGroup("tasks", [error]) from None


@pytest.mark.parametrize(
    ("fail", "name", "reason"),
    [
        (chained, "ValueError", "ValueError: two\nlines"),
        (grouped, "ValueError", "ValueError: invalid literal for int() with base 10: 'x'"),
        (lambda: next(iter(())), "StopIteration", "StopIteration"),
        (lambda: json.loads(""), "JSONDecodeError", "json.decoder.JSONDecodeError: Expecting value: line 1 column 1"),
        (lambda: compile("a b", "answer", "exec"), "SyntaxError", "SyntaxError: invalid syntax"),
    ],
)
def test_a_traceback_is_known_by_its_exception(fail, name, reason):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        fail()
    ((kind, found),) = failures_of({"error": "".join(traceback.format_exception(caught.value))}).items()
    assert (kind, found.removesuffix(" (char 0)")) == (f"the environment raised {name}", reason)


@pytest.mark.parametrize(
    ("record", "kinds"),
    [
        (
            {"error": '  File "a.py", line 1\n    wait()\nIt is slow.', "stop_reason": "environment_timeout"},
            ["environment timeout"],
        ),
        ({"forfeited": True, "stop_reason": "max_turns"}, ["the agent raised at max turns"]),
        (
            {"reward_failures": {"a": "ran past its timeout of 2 s"}, "reward": 0.0},
            ["the reward a ran past its timeout"],
        ),
        ({"rewards": {"a": None}, "reward": None}, ["unscored"]),
        ({"rewards": {"a": None, "b": 0.0}, "reward": 0.0}, []),
        ({"rewards": {"agent": None}, "reward": None}, []),
    ],
)
def test_the_other_kinds(record, kinds):
    assert list(failures_of(record)) == kinds
