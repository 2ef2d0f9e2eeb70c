"""The package's error and warning."""

import warnings
from importlib import import_module
from types import ModuleType

__all__ = ["LitRLError", "LitRLWarning"]


class LitRLError(ValueError):
    """Something the user can mend. The message names the cause and the cure, and the CLI prints it alone."""


class LitRLWarning(UserWarning):
    """Something that doesn't stop the run, but that the user should know."""


class RolloutAbandoned(Exception):
    """Raised by a module's `poll` to give up the rollout in progress, before it has changed anything."""


def require(condition: object, message: str) -> None:
    """Raise a `LitRLError` unless the condition holds."""
    if not condition:
        raise LitRLError(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only one of the package's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        cure = f'Install the {extra} extra: pip install ".[{extra}]"'
        raise LitRLError(f"This needs {module}, which can't be imported ({error}). {cure}") from error


def summarise(error: BaseException) -> str:
    """The start of another library's error, in one line."""
    opening = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(opening.split())[:300]}"


_said: dict[str, str] = {}


def warn(message: str, topic: str | None = None) -> None:
    """Warn. Python shows each distinct message once, so a `topic` repeats its first message."""
    warnings.warn(_said.setdefault(topic, message) if topic else message, LitRLWarning, stacklevel=2)


class Ignoring:
    """Hides warnings that begin with these patterns, until it is closed. It leaves other filters alone."""

    def __init__(self, *patterns: str) -> None:
        before = list(warnings.filters)
        for pattern in patterns:
            warnings.filterwarnings("ignore", pattern)
        self._added = [entry for entry in warnings.filters if entry not in before]

    def close(self) -> None:
        warnings.filters[:] = [entry for entry in warnings.filters if entry not in self._added]  # type: ignore[index]
        self._added = []
