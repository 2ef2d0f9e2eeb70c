"""A config's keys: knowing those that it takes from the environment, and writing it down without any."""

import os
import re
from typing import Any

from lit_rl import credentials
from lit_rl.cli.config_text import INTERPOLATION, escape
from lit_rl.credentials import HIDDEN, is_credential, map_settings, redact

_VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")
_WITH_DEFAULT = re.compile(r"(oc\.env:\s*\w+)\s*,\s*([^${}]*)\}")
_OF_A_PART = re.compile(r"\w+\..+\.(init_args|dict_kwargs)\.")  # an argument of a reward, an environment or a logger
_NAMES_A_THING = re.compile(
    r"(^|[._])(policy|revision|tokenizer|critic|reference|model|train|val|test|data|tasks|games|dir|name)(\.\d+)?$"
)


def remember_variables(typed: dict[str, Any]) -> None:
    """Remember what may be a key among the settings that come from the environment, whatever their names."""
    for value in _private_variables(typed).values():
        credentials.remember(value)


def without_keys(typed: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as they were typed, with a reference to a variable in place of each literal key."""
    variables = credentials.variables_with_keys() | _private_variables(typed)

    def replace(name: str, text: str) -> str:
        if INTERPOLATION.search(text):
            text = _WITH_DEFAULT.sub(lambda found: f"{found[1]}}}" if _is_key(name, found[2]) else found[0], text)
        elif not is_credential(name, text):
            return text
        for variable, value in sorted(variables.items(), key=lambda item: -len(item[1])):
            if text == value or len(value) >= credentials.SHORTEST:  # the shell may have put it in a flag
                text = _refer(text, escape(value), variable)
        around = re.sub(r"\$\{[^}]*\}", "", text)
        if INTERPOLATION.search(text) and redact(around, by_looks=True) == around:
            return text
        if not credentials.names_credential(name) and (rest := redact(text, by_looks=True)).count(HIDDEN) == 1:
            return _refer(rest, HIDDEN, _variable_for(name))  # such as a URL, which keeps all but its password
        return f"${{oc.env:{_variable_for(name)}}}"

    return map_settings(typed, replace)


def _private_variables(typed: dict[str, Any]) -> dict[str, str]:
    """Return the variables that hold a part's argument or a long word, but not a model, data, a file or code."""
    found = {}

    def note(name: str, text: str) -> None:
        for variable in _VARIABLE.findall(text):
            value = os.environ.get(variable, "")
            is_path = os.access(value, os.F_OK)  # `Path.exists` raises on a long key
            public = is_path or _NAMES_A_THING.search(name) or credentials.IMPORT_PATH.fullmatch(value)
            if value and not public and (_OF_A_PART.match(name) or re.fullmatch(r"\S{16,}", value)):
                found[variable] = value

    map_settings(typed, note)
    return found


def _refer(text: str, part: str, variable: str) -> str:
    """Put a variable in place of a part of the text. Backslashes before it are doubled, or they would escape it."""
    return re.sub(rf"(\\*){re.escape(part)}", rf"\1\1${{oc.env:{variable}}}", text)


def _variable_for(name: str) -> str:
    """Name the variable from which a saved config takes the key that this setting had."""
    return re.sub(r"(\W|init_args|dict_kwargs)+", "_", name, flags=re.ASCII).upper()


def _is_key(name: str, default: str) -> bool:
    """Whether a variable's default is a key. A short one is a placeholder, such as vLLM's EMPTY."""
    return len(default) >= credentials.SHORTEST and is_credential(name, default)
