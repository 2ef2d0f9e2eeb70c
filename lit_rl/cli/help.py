"""The `--help` of settings. jsonargparse's own spells out each type, and every subclass of it in any library."""

import inspect
import json
import re
import textwrap
from argparse import SUPPRESS, Action
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any, Literal, Protocol, get_args, get_origin

from jsonargparse import DefaultHelpFormatter
from lightning import Callback
from torchmetrics import Metric

# Where our classes of another library's kind are. Those of our own kinds lie beside their base class.
HOMES = {Callback: "lit_rl.callbacks", Metric: "lit_rl.metrics"}


class Formatter(DefaultHelpFormatter):
    """Shows each setting's default, its description, and the choices that come with lit_rl."""

    def _format_action(self, action: Action) -> str:
        hint = getattr(action, "_typehint", None)
        if action.dest.endswith(".help") or type(action).__name__ == "_ActionConfigLoad":
            return ""  # one for each class or group, and all alike
        heading = ", ".join(flag for flag in action.option_strings if not re.search(r"[+:]", flag))
        if hint and action.default != SUPPRESS:
            heading += " (required)" if action.required else f" (default: {_as_typed(action.default)})"
        description = " ".join((action.help or "").split())
        choices = list(dict.fromkeys(_choices(hint)))
        if re.fullmatch(r"trainer\.\w+", action.dest):  # Lightning says much, and names defaults that aren't ours
            description = description.partition(". ")[0].rstrip(".") + "."
            choices = [choice for choice in choices if "lit_rl" in choice]
        text = " ".join([_without_markup(description), *choices])
        lines = textwrap.wrap(text, min(self._width, 120), initial_indent=" " * 6, subsequent_indent=" " * 6)
        return "\n".join([f"  {heading}", *lines, ""])


def _without_markup(text: str) -> str:
    return re.sub(r":\w+:`~?(?:\w+\.)*(\w+)`", r"\1", text).replace("``", "`").replace("%%", "%")


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, default=str)


def _choices(hint: Any) -> Iterator[str]:
    if get_origin(hint) is Literal:
        yield f"Choices: {', '.join(map(_as_typed, get_args(hint)))}."
    elif get_args(hint):
        for part in get_args(hint):
            yield from _choices(part)
    elif isinstance(hint, type):
        home = HOMES.get(hint, ".".join(hint.__module__.split(".")[:2]))
        if not home.startswith("lit_rl."):
            return
        module = import_module(home)
        if is_dataclass(hint) and not inspect.isabstract(hint):
            yield f"Its settings: {', '.join(field.name for field in fields(hint))}."
        elif names := [name for name in getattr(module, "__all__", []) if _serves_as(getattr(module, name), hint)]:
            yield f"In {home}: {', '.join(names)}."


def _serves_as(item: Any, kind: type) -> bool:
    if item is kind or inspect.isabstract(item) or not (inspect.isclass(item) or inspect.isfunction(item)):
        return False
    if Protocol in kind.__bases__:  # few protocols allow issubclass
        return all(hasattr(item, name) for name in vars(kind) if name == "__call__" or not name.startswith("_"))
    return issubclass(item if inspect.isclass(item) else type(item), kind)
