"""Telling API keys and the like from other text, so that they stay out of what is saved, logged and printed."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Callable
from copy import copy
from typing import Any
from urllib.parse import quote

HIDDEN = "<hidden>"
SHORTEST = 8  # a shorter key could turn up in other text by chance
_WORDS = "key|token|jwt|secret|password|passwd|passphrase|credential|auth|authorization|header|cookie"
# A name that ends in one of the words, or in one and a list's index, and all that lies inside headers and the like.
_NAME = re.compile(
    rf"(^|[\W_]|api|access)({_WORDS})s?([._]?\d+)?$|(^|[\W_])(auth|credentials|secrets|keys|headers|cookies)\."
)
_SURE_NAME = re.compile(r"(api.?key|secret|passw\w*)$", re.IGNORECASE)
_TOKENS = "eos|bos|pad|stop|start|end|special"
_COLUMNS = "answer|column|sort|prompt|question|input|output|text|label|target|reference|solution|response|score|metric"
_OTHER_NAME = re.compile(rf"(^|[\W_])(({_TOKENS})_token|({_COLUMNS})_key)s?(\.\d+)?$")
# Switches, small numbers and special tokens.
_OTHER_VALUE = re.compile(r"(null|true|false|[\d.]{1,7}|<.*>|\[.*\])?")
IMPORT_PATH = re.compile(r"[a-z_]+\d*[a-z_]*(\.[A-Za-z_]+(\d+[A-Za-z_]*)?)+")
_PLAIN_WORDS = re.compile(r"[A-Za-z_:/-]{,19}|.*\s.*", re.DOTALL)
# In each of these, the one group that matches is the key itself.
_LOOKS = re.compile(
    r"\b((?:sk-|AIza)[\w.-]{16,}|(?:hf|gh[pos]|gsk)_[A-Za-z0-9]{30,})|\bBearer ([\w.~+/=-]{16,})"
    r"|://[^/\s:@]*:([^/\s]+)@"  # a URL's password
    rf"|(?<=\S)[?&][\w-]*(?i:{_WORDS}|signature|sig)=([^\s&'\"]+)"  # a URL's query
    # A connection string, or a command's flag. Letters among digits tell a key from a number and from a word.
    r"|(?i:(?:(?:api|access|account).?key|token|secret|password|pwd)=|--(?:api.key|token|password) )"
    r"(?=[^\s;'\"]*\d)(?=[^\s;'\"]*[A-Za-z])([^\s;'\"<${(\[]{8,})(?![^\s;'\"])"
)

_remembered: set[str] = set()


def is_credential(name: str, value: object) -> bool:
    """Whether a value is text that its name or dotted path, its looks, or a known key in it marks as a credential."""
    if not isinstance(value, str):
        return False
    return value in _remembered or _suspect(name, value) or any(key in value for key in _known_keys())


def remember(key: str) -> None:
    """Know a key from now on, under any name and inside any text."""
    _remembered.add(key)


def notice(name: str, value: object) -> bool:
    """Return `is_credential`, and remember the key in the value unless that might be an ordinary word."""
    if isinstance(value, str) and _suspect(name, value):
        shaped = [found[found.lastindex or 0] for found in _LOOKS.finditer(value)]
        for key in shaped or [re.sub(r"^(Bearer|Basic|Token) ", "", value)]:
            if len(key) >= SHORTEST and (_SURE_NAME.search(name) or not _PLAIN_WORDS.fullmatch(key)):
                remember(key)
    return is_credential(name, value)


def names_credential(name: str) -> bool:
    return _suspect(name, "any text")


def hide(settings: Any) -> Any:
    """Return a copy of nested dicts and lists, with a stand-in for each credential."""
    map_settings(settings, notice)  # first, since a key may also lie under a name that doesn't give it away
    return map_settings(settings, lambda name, text: HIDDEN if is_credential(name, text) else text)


def redact(value: Any, by_looks: bool = False) -> Any:
    """Return text, or a copy of nested dicts and lists, with a stand-in for each known key in it.

    `by_looks` also replaces what merely looks like a key. That suits an error, but would spoil a model's examples.
    """
    keys = sorted({form for key in _known_keys() for form in _spellings(key)}, key=len, reverse=True)

    def without_keys(name: str, text: str) -> str:
        for key in keys:
            text = text.replace(key, HIDDEN)
        return _LOOKS.sub(_without_the_key, text) if by_looks else text

    return map_settings(value, without_keys)


def map_settings(value: Any, change: Callable[[str, str], Any], name: str = "") -> Any:
    """Return a copy of nested dicts and lists, with `change(dotted name, text)` in place of each text."""
    if isinstance(value, dict):
        return {key: map_settings(item, change, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, Namespace):
        vars(changed := copy(value)).update(map_settings(vars(value), change, name))
        return changed
    if isinstance(value, list):
        return [map_settings(item, change, f"{name}.{_name_in(value, index)}") for index, item in enumerate(value)]
    return change(name.removeprefix("."), value) if isinstance(value, str) else value


def variables_with_keys() -> dict[str, str]:
    """Return the environment variables that hold a credential which is too long to turn up elsewhere by chance."""
    return {name: value for name, value in os.environ.items() if len(value) >= 16 and _suspect(name, value)}


def _name_in(items: list[Any], index: int) -> str:
    """Name a list's item by its index or, as in a command's arguments, by the flag before it."""
    before = items[index - 1] if index else None
    return before if isinstance(before, str) and re.fullmatch(r"--[\w-]+", before) else str(index)


def _spellings(key: str) -> set[str]:
    """Return the key as it is, and as a URL, JSON or `repr` would quote it."""
    return {key, quote(key, safe=""), json.dumps(key)[1:-1], repr(key)[1:-1]}


def _without_the_key(found: re.Match[str]) -> str:
    start, end = found.span(found.lastindex or 0)
    return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]


def _known_keys() -> set[str]:
    return {key for key in _remembered.copy() if len(key) >= SHORTEST} | set(variables_with_keys().values())


def _suspect(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    # A reward may be called `secret`, and only a password is ever made of plain words with dots.
    is_code = IMPORT_PATH.fullmatch(value) and "passw" not in name
    by_name = _NAME.search(name) and not (_OTHER_NAME.search(name) or _OTHER_VALUE.fullmatch(value) or is_code)
    return bool(by_name or _LOOKS.search(value))
