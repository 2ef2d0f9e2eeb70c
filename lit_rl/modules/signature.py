"""A module's `__init__`, made from a dataclass, so that it shows every argument though each is written once."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

P = ParamSpec("P")


def constructor(arguments: Callable[P, Any]) -> Callable[Concatenate[Any, P], None]:
    kind: Any = arguments

    @wraps(kind.__init__)
    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._compose(arguments(*args, **kwargs))

    described = (inspect.cleandoc(base.__doc__).partition("Args:")[2] for base in reversed(kind.__mro__))
    __init__.__doc__ = "Nothing loads until it is needed.\n\nArgs:" + "".join(described)
    return __init__


def forwarded(name: str) -> property:
    """An attribute that is one of the module's settings, so that a callback can change it."""
    return property(
        lambda self: getattr(self._settings, name), lambda self, value: setattr(self._settings, name, value)
    )
