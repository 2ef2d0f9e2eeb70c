"""A module's arguments as plain data, for loggers and checkpoints, and back.

A function or a class is `{"import": path}`, an object `{"class_path": path, "init_args": {...}}`, and whatever has no
name, as a lambda or a credential, `{"unnamed": what it is}`.
"""

import inspect
import re
from argparse import SUPPRESS
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning import LightningModule
from torchmetrics import Metric

from lit_rl.credentials import names_credential, notice
from lit_rl.errors import LitRLError, require, summarise

PUBLIC = "", ".advantages", ".aggregations", ".envs", ".losses", ".metrics", ".objectives", ".rewards", ".samplers"
DEEPEST, LONGEST = 12, 1000  # a deeper or longer value is data, and no setting
CREDENTIAL = "a credential"
NEVER_STORED = "trust_remote_code"
REACH_OUTSIDE = {f"lit_rl.envs.{name}" for name in ("OpenEnv", "ReasoningGym", "TextArena")} | {"lit_rl.rewards.Judge"}


def record(module: LightningModule, arguments: dict[str, Any]) -> None:
    module.save_hyperparameters(describe(describe(arguments)))  # the first pass may learn a key only after its twin


def describe(value: Any, name: str = "", depth: int = 0) -> Any:
    """Return a value as plain data. `name` is the path to it, by which a credential is known."""

    def inner(items: Mapping[Any, Any], prefix: str) -> dict[Any, Any]:
        return {key: describe(item, f"{prefix}.{key}", depth + 1) for key, item in items.items() if key != NEVER_STORED}

    value = str(value) if isinstance(value, Path) else value.pattern if isinstance(value, re.Pattern) else value
    if type(value) is partial and getattr(value.func, "__module__", "").startswith("jsonargparse"):
        value = partial(value.args[-1], **value.keywords)  # a config's factory, whose class comes last
    wrapped = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Mapping)  # as in a SecretStr
    if names_credential(name) if wrapped else notice(name, value):
        return {"unnamed": CREDENTIAL}
    if value is None or type(value) in (bool, int, float, str) or (type(value) is dict and [*value] == ["unnamed"]):
        return value
    if depth < DEEPEST and type(value) in (list, tuple) and len(value) <= LONGEST:
        return type(value)(describe(item, name, depth + 1) for item in value)
    if depth < DEEPEST and isinstance(value, Mapping) and len(value) <= LONGEST:
        if all(type(key) in (int, str) for key in value):
            return inner(value, name)
    elif path := _path_of(value):
        return {"import": path}
    elif depth < DEEPEST and type(value) is partial and not value.args:  # a positional key has no name to know it by
        return {"partial": describe(value.func, "", depth + 1), "keywords": inner(value.keywords, "")}
    elif depth < DEEPEST and (path := _path_of(type(value))) and (arguments := _arguments_of(value)) is not None:
        return {"class_path": path, "init_args": inner(arguments, "")}
    return {"unnamed": getattr(value, "__qualname__", None) or f"a {type(value).__name__}"}


def revive(description: Any, trusted: bool) -> Any:
    """Make what was described, or raise a `LitRLError`. Unless it is `trusted`, only lit_rl's public parts run."""
    try:
        value = _revive(description, trusted)
    except LitRLError:
        raise
    except Exception as error:  # whatever a module does as it is imported, or a class with these arguments
        raise LitRLError(f"making it raised {summarise(error)}") from error
    # An object's attributes are only a guess at its arguments.
    require(_agrees(describe(value), describe(description)), "its arguments can't be told from its attributes")
    return value


def _agrees(found: Any, stored: Any) -> bool:
    """Whether all that was stored is there. A class may have gained arguments since."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return all(key in found and _agrees(found[key], item) for key, item in stored.items())
    if isinstance(found, list | tuple) and isinstance(stored, list | tuple):
        return len(found) == len(stored) and all(map(_agrees, found, stored))
    return found == stored


def _revive(description: Any, trusted: bool) -> Any:
    if type(description) in (list, tuple):
        return type(description)(_revive(item, trusted) for item in description)
    if not isinstance(description, dict):
        return description
    if description.keys() == {"unnamed"}:
        raise LitRLError(f"{description['unnamed']} can't be stored")
    parts = {key: _revive(item, trusted) for key, item in description.items() if key != NEVER_STORED}
    if parts.keys() == {"import"}:
        return _find(parts["import"], trusted)
    if parts.keys() == {"partial", "keywords"}:
        return partial(parts["partial"], **parts["keywords"])
    if parts.keys() == {"class_path", "init_args"}:
        kind = _find(parts["class_path"], trusted)
        require(isinstance(kind, type), f"{parts['class_path']} is no class")
        return kind(**parts["init_args"])
    return parts


def _find(path: str, trusted: bool) -> Any:
    require(trusted or path in _public(), f"{path} is code from outside lit_rl")
    require(trusted or path not in REACH_OUTSIDE, f"{path} runs code from outside lit_rl, or calls a server")
    return _public()[path] if path in _public() else resolve_name(path)


@cache
def _public() -> dict[str, Any]:
    modules = [import_module(f"lit_rl{name}") for name in PUBLIC]
    parts = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    # A module or a DataModule is no argument of a module.
    return {path: part for path, part in parts.items() if not hasattr(part, "save_hyperparameters")}


def _path_of(value: Any) -> str | None:
    """Return a function's or a class's import path. lit_rl's own go by the public names that releases keep."""
    if public := next((path for path, part in _public().items() if part is value), None):
        return public
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    path = f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    try:
        return path if resolve_name(path) == value else None
    except (ImportError, AttributeError, ValueError):
        return None


def _arguments_of(value: Any) -> dict[str, Any] | None:
    """Read an object's arguments from its attributes of the same names, or from `_arguments` where those differ."""
    if not hasattr(value, "__dict__") or inspect.isroutine(value) or hasattr(value, "save_pretrained"):
        return None
    try:
        parameters = inspect.signature(type(value)).parameters.values()
    except ValueError:
        return None
    known = vars(value) | vars(value).get("_arguments", {})
    arguments = {}
    for parameter in parameters:
        name = next((name for name in (parameter.name, f"_{parameter.name}") if name in known), None)
        if name and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            arguments[parameter.name] = known[name]
        elif parameter.default is SUPPRESS:  # a field of Sampling that was left unset
            continue
        elif not (parameter.kind == parameter.VAR_KEYWORD and isinstance(value, Metric)):  # those only set its syncing
            return None
    return arguments
