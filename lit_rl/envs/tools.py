"""Python functions as an environment."""

import copy
import inspect
import json
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

from lit_rl.chat.messages import shown
from lit_rl.chat.parsing import calls_in, read_text
from lit_rl.chat.parts import is_pixels
from lit_rl.chat.schemas import fit_arguments
from lit_rl.envs.failures import InfrastructureError
from lit_rl.envs.protocol import StepResult, asks_for_own_process
from lit_rl.errors import LitRLError, require
from lit_rl.runtime.background import resolve
from lit_rl.types import Message, Prompt


class Tools:
    """An `environment` in which the policy calls Python functions, until it takes a turn without a call.

    A tool has type hints, may be `async`, and is described to the model by its Google-style docstring. The model reads
    what it returns or raises, except for an `InfrastructureError`. To show it a picture, return a PIL image, or a list
    of images and texts. To reward the turn or end the episode, return a `StepResult`.

    Args:
        tools: A list of functions, or a class whose public methods are the tools. Each episode gets its own instance,
            whose optional `reset(row, seed)`, `reward_at_limit(reason)` and `close()` work as an environment's do.
        init_args: Keyword arguments for the class.
    """

    def __init__(self, tools: list[Callable] | type, init_args: dict[str, Any] | None = None) -> None:
        self._tools = tools
        self._init_args = init_args
        self.own_process = asks_for_own_process(tools)
        self._make_owner: Callable[[], Any] | None = None
        if isinstance(tools, type):
            self._make_owner = partial(tools, **init_args or {})
            self._functions = _public_methods(tools)
        else:
            require(
                isinstance(tools, list | tuple) and all(map(inspect.isroutine, tools)),
                f"Tools takes a list of functions or a class, not {tools!r:.80}.",
            )
            require(not init_args, "Tools has init_args but no class to give them to. Remove them.")
            self._functions = {function.__name__: function for function in tools}
            require(len(self._functions) == len(tools), "Two tools have the same name. Rename one.")
        require(self._functions, "Tools got no tool. Give it functions, or a class with public methods.")
        self.schemas = [_schema_of(name, function) for name, function in self._functions.items()]

    def __call__(self) -> "ToolEnvironment":
        if self._make_owner is None:
            return ToolEnvironment(self._functions, self.schemas, owner=None)
        owner = self._make_owner()
        return ToolEnvironment({name: getattr(owner, name) for name in self._functions}, self.schemas, owner)


def _schema_of(name: str, function: Callable) -> dict:
    """Return the schema that chat templates take, from the function's type hints and whatever docstring it has."""
    from transformers.utils.chat_template_utils import (
        TypeHintParsingException,
        get_json_schema,
        parse_google_format_docstring,
    )

    parameters = inspect.signature(function).parameters.values()
    require(
        all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters),
        f"The tool {name} has *args, **kwargs or a positional-only argument. Give it named arguments only.",
    )
    summary, described, _ = parse_google_format_docstring(inspect.getdoc(function) or "")

    # get_json_schema refuses a function with an undescribed argument, so it reads a stand-in with a full docstring.
    @wraps(function)
    def stand_in() -> None: ...

    lines = [f"    {each.name}: {(described or {}).get(each.name) or each.name}" for each in parameters]
    stand_in.__doc__ = "\n".join([summary or name, "", "Args:", *lines])
    stand_in.__annotations__ = {key: hint for key, hint in stand_in.__annotations__.items() if key != "return"}
    stand_in.__name__ = name
    try:
        return get_json_schema(stand_in)
    except (TypeHintParsingException, NameError) as error:
        raise LitRLError(f"The tool {name} needs a JSON-like type hint on every argument: {error}") from error


def _public_methods(cls: type) -> dict[str, Callable]:
    """Return the class's tools, with the signatures that they have on an instance."""
    return {
        name: MethodType(method, cls) if inspect.isfunction(inspect.getattr_static(cls, name)) else method
        for name, method in inspect.getmembers(cls, lambda m: inspect.isfunction(m) or inspect.ismethod(m))
        if not name.startswith("_") and name not in ("reset", "reward_at_limit", "close")
    }


class ToolEnvironment:
    """One episode with some tools. `owner` is the object whose methods they are, if there is one."""

    def __init__(self, functions: dict[str, Callable], schemas: list[dict], owner: Any) -> None:
        self.functions = functions
        self.schemas = schemas
        self.owner = owner
        self._calls_made = 0

    def reset(self, row: dict[str, Any], seed: int) -> Prompt | None:
        return resolve(self.owner.reset(row, seed)) if hasattr(self.owner, "reset") else None

    def step(self, text: str) -> StepResult:
        return self.answer(read_text(text, self.schemas, self._calls_made))

    def close(self) -> None:
        if hasattr(self.owner, "close"):
            resolve(self.owner.close())

    def answer(self, turn: Message) -> StepResult:
        """Run a turn's calls in order, until one ends the episode. Their rewards add up."""
        if not (calls := calls_in(turn)):
            return StepResult(None, done=True)
        messages = []
        reward = turn_id = None
        for call in calls:
            result = self._run(call)
            messages.append(
                {
                    "role": "tool",
                    "name": call["function"]["name"] if "function" in call else "unknown",
                    "tool_call_id": call["id"],
                    "content": shown(result.observation) or _as_text(result.observation),
                }
            )
            self._calls_made += 1
            reward = reward if result.reward is None else (reward or 0.0) + result.reward
            turn_id = turn_id if result.turn_id is None else result.turn_id
            if result.done:
                break
        return StepResult(messages, reward, result.done, turn_id)

    def _run(self, call: dict[str, Any]) -> StepResult:
        if "error" in call:
            return StepResult(f"Error: the tool call is malformed: {call['error']}.")
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        schema = next((schema for schema in self.schemas if schema["function"]["name"] == name), None)
        if schema is None:
            return StepResult(f"Error: there is no tool {name!r}. The tools are {list(self.functions)}.")
        try:  # the episode keeps the call, so the tool gets a copy
            value = resolve(self.functions[name](**fit_arguments(copy.deepcopy(arguments), schema)))
        except InfrastructureError:
            raise
        except (Exception, SystemExit) as error:
            return StepResult(f"Error: {type(error).__name__}: {error}")
        return value if isinstance(value, StepResult) else StepResult(value)


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        try:
            return json.dumps(value, ensure_ascii=False, default=_described)
        except TypeError:  # a key that JSON can't hold
            return str(value)
    return "" if value is None else _described(value)


def _described(value: Any) -> str:
    require(not is_pixels(value), "A tool returned a picture inside other data. Return it alone, or listed with text.")
    return str(value)
