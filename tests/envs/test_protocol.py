import math

import pytest
from jsonargparse import ArgumentParser

from lit_rl.envs import Environment, EnvironmentFactory, EpisodeLimits
from lit_rl.errors import LitRLError

USER_CODE = """
class Game:
    def __init__(self, size: int = 1):
        self.size = size

    async def reset(self, any_name, other_name): ...

    def step(self, action): ...

class Desk:
    def __init__(self, size):
        self.size = size

    def add(self, a: int): ...

def make():
    return Game(5)

def add(a: int): ...
"""


def module(environment: EnvironmentFactory | None = None): ...


@pytest.mark.parametrize(
    ("setting", "check"),
    [
        ("yaml_envs.Game", lambda made: made.size == 1),
        ("yaml_envs.make", lambda made: made.size == 5),
        ("{class_path: yaml_envs.Game, init_args: {size: 2}}", lambda made: made.size == 2),
        ("{class_path: lit_rl.envs.RunningTotal, init_args: {turns: 4}}", lambda made: made.turns == 4),
        ("{class_path: lit_rl.envs.Tools, init_args: {tools: [yaml_envs.add]}}", lambda made: "add" in made.functions),
        (
            "{class_path: lit_rl.envs.Tools, init_args: {tools: yaml_envs.Desk, init_args: {size: 3}}}",
            lambda made: made.owner.size == 3,
        ),
    ],
)
def test_yaml_always_gives_a_factory(setting, check, tmp_path, monkeypatch):
    (tmp_path / "yaml_envs.py").write_text(USER_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(module)
    saved = parser.dump(parser.parse_string(f"environment: {setting}"))
    factory = parser.instantiate(parser.parse_string(saved)).environment
    first, second = factory(), factory()
    assert isinstance(first, Environment)
    assert first is not second
    assert check(first)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_turns", 0),
        ("max_tokens", 0),
        ("concurrency", 0),
        ("timeout", 0),
        ("max_open", 0),
        ("failure_reward", math.nan),
    ],
)
def test_bad_limits_are_refused(name, value):
    with pytest.raises(LitRLError, match=f"limits.{name}"):
        EpisodeLimits(**{name: value})
