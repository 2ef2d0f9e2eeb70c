"""The package's errors, warnings and notes. They may quote data, so none holds a key or a terminal's controls."""

import logging
import re
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

from lit_rl.credentials import redact

__all__ = ["LitRLError", "LitRLWarning"]

# Below Lightning's logger, so that notes show and hide with its messages, unless they are given a level of their own.
NOTES = logging.getLogger("lightning.pytorch.lit_rl")
# C0 and C1 controls but tab and newline, the marks that reorder a line, and surrogates, which no encoding accepts.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
SHOWN_AS: dict[str, str] = {}  # A store's working folder on this machine goes by the store's name.


def printable(text: str) -> str:
    r"""Hide keys, and spell out what a terminal would obey: ESC becomes `\x1b`. Tabs and newlines stay."""
    for folder, url in SHOWN_AS.copy().items():
        text = text.replace(folder, url)
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], redact(text, by_looks=True))


class LitRLError(ValueError):
    """Something the user can mend. The message names the cause and the cure, and the CLI prints it alone."""

    def __str__(self) -> str:
        return printable(super().__str__())


class LitRLWarning(UserWarning):
    """Something that doesn't stop the run, but that the user should know."""


class RolloutAbandoned(Exception):
    """Raised by a module's `poll` to give up the rollout in progress, before it has changed anything."""


def require(condition: object, message: str) -> None:
    """Raise a `LitRLError` unless the condition holds."""
    if not condition:
        raise LitRLError(message)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that suggests the closest choice, or "" if none is close."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, list(choices), n=1))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only one of the package's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        cure = f'Install the {extra} extra: pip install ".[{extra}]"'
        raise LitRLError(f"This needs {module}, which can't be imported ({error}). {cure}") from error


def summarise(error: BaseException) -> str:
    """The start of another library's error, in one line."""
    opening = redact(str(error), by_looks=True).strip().partition("\n\n")[0]  # before a cut can halve a key
    return f"{type(error).__name__}: {' '.join(opening.split())[:300]}"


_said: dict[str, str] = {}


def warn(message: str, topic: str | None = None) -> None:
    """Warn. Python shows each distinct message once, so a `topic` repeats its first message."""
    warnings.warn(printable(_said.setdefault(topic, message) if topic else message), LitRLWarning, stacklevel=2)


def inform(message: str) -> None:
    """Tell the user what the run does, from the first rank. The command line mutes Lightning's `rank_zero_info`."""
    from lightning.pytorch.utilities import rank_zero_only  # here, so that `--help` needs no torch

    rank_zero_only(NOTES.info)(printable(message))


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
