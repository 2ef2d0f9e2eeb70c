"""Telling API keys and the like from other settings, so that they stay out of what is logged and shared."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

HIDDEN = "<hidden>"
_WORDS = "key|token|secret|password|passwd|passphrase|credential|auth|authorization|header|cookie"
# A name that ends in one of the words, or in one and a list's index, and all that lies inside headers and the like.
_NAME = re.compile(
    rf"(^|[\W_]|api|access)({_WORDS})s?([._]?\d+)?$|(^|[\W_])(auth|credentials|secrets|keys|headers|cookies)\."
)
_OTHER_NAME = re.compile(r"(^|[\W_])((eos|bos|pad|stop|start|end|special)_token|(answer|column|sort)_key)s?(\.\d+)?$")
# Switches, small numbers and special tokens.
_OTHER_VALUE = re.compile(r"(null|true|false|[\d.]{1,7}|<.*>|\[.*\])?")
_IMPORT_PATH = re.compile(r"[a-z_]+\d*[a-z_]*(\.[A-Za-z_]+(\d+[A-Za-z_]*)?)+")
_LOOKS = re.compile(
    r"\b(sk-|Bearer |AIza)[\w.-]{16}|\b(hf|gh[pos]|gsk)_[A-Za-z0-9]{30}"
    rf"|://[^/\s]*:[^/\s]*@|://\S*[?&][\w-]*(?i:{_WORDS})="  # in a URL
)


def is_credential(name: str, value: object) -> bool:
    """By its name, which may be a dotted path, by its looks, or by a key from the environment in it. Only text is."""
    return isinstance(value, str) and (_suspect(name, value) or any(key in value for key in _variables().values()))


def hide(settings: Any, stand_in: Callable[[str], str] = lambda value: HIDDEN, name: str = "") -> Any:
    """A copy of nested dicts and lists, with a stand-in for each credential."""
    if isinstance(settings, dict):
        return {key: hide(item, stand_in, f"{name}.{key}") for key, item in settings.items()}
    if isinstance(settings, list):
        return [hide(item, stand_in, f"{name}.{index}") for index, item in enumerate(settings)]
    return stand_in(settings) if is_credential(name, settings) else settings


def refer_to_environment(value: str, named: Collection[str]) -> str:
    """Put `${oc.env:NAME}` for what came from a variable: one of those `named`, or one that holds a key."""
    variables = _variables() | {name: os.environ[name] for name in sorted(named) if os.environ.get(name)}
    names = {text: name for name, text in variables.items()}
    texts = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)({texts})(?!\w)", lambda found: f"${{oc.env:{names[found[0]]}}}", value) if names else value


def _suspect(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    # A reward may be called `secret`, and only a password is ever made of plain words with dots.
    is_code = _IMPORT_PATH.fullmatch(value) and "passw" not in name
    by_name = _NAME.search(name) and not (_OTHER_NAME.search(name) or _OTHER_VALUE.fullmatch(value) or is_code)
    return bool(by_name or _LOOKS.search(value))


def _variables() -> dict[str, str]:
    """Those that hold a credential which is too long to turn up elsewhere by chance."""
    return {name: value for name, value in os.environ.items() if len(value) >= 16 and _suspect(name, value)}
