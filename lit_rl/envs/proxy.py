"""What a reward function sees of an environment in another process."""

import asyncio
import inspect
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from lit_rl.envs.instance import Instance
from lit_rl.errors import LitRLError
from lit_rl.runtime.background import resolve


class EnvironmentProxy:
    """Copies the environment's attributes, and calls its methods. `call` runs a function on its `Instance`."""

    def __init__(self, call: Callable[[Callable[[Instance], Any]], Any], is_alive: Callable[[], bool]) -> None:
        # The names are mangled so that they hide none of the environment's.
        self.__call = call
        self.__is_alive = is_alive

    def __getattr__(self, name: str) -> Any:
        kind, value = self.__call(partial(_attribute, name))
        if kind == "value":
            return value

        def method(*arguments: Any, **keywords: Any) -> Any:
            return self.__call(partial(_call_method, name, arguments, keywords))

        return partial(asyncio.to_thread, method) if kind == "async" else method

    def __reduce__(self) -> tuple:
        """Give a reward's worker process a copy of the environment, or `None` once it has closed."""
        return pickle.loads, (self.__call(_pickled) if self.__is_alive() else pickle.dumps(None),)


# The rest runs in the environment's process.


def _attribute(name: str, instance: Instance) -> tuple[str, Any]:
    value = getattr(instance.exposed, name)
    if inspect.isroutine(value):
        return "async" if inspect.iscoroutinefunction(value) else "method", None
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        cure = "Give the environment a method that uses it, and call that."
        raise LitRLError(f"The environment's {name!r} can't be copied from its process ({error}). {cure}") from None
    return "value", value


def _call_method(name: str, arguments: tuple, keywords: dict[str, Any], instance: Instance) -> Any:
    return resolve(getattr(instance.exposed, name)(*arguments, **keywords))


def _pickled(instance: Instance) -> bytes:
    return cloudpickle.dumps(instance.exposed)
