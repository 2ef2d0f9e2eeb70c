"""A config as text: YAML with OmegaConf's interpolations, each read only once.

jsonargparse reads a string as YAML again whenever it checks it, and resolves what it has resolved before.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml
from jsonargparse import Namespace, get_loader, set_dumper, set_loader
from jsonargparse.typing import register_type
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_rl.errors import LitRLError

MODE = "lit_rl"
_load_yaml = get_loader("yaml")
# What is meant as other than text, though it has no quotes to tell by: a list or dict in brackets, or one bare word.
_DATA = re.compile(r"\s*[\[{].*|~|[-+.]*\w[\w.+:-]*", re.DOTALL)
_BASIC = re.compile(r"true|false|null|[\d.e-]+")  # jsonargparse converts these before YAML sees them


class Text(str):
    """A string that has been read. jsonargparse reads only those whose type is exactly `str`."""


def is_fragile(text: str) -> bool:
    """Whether reading it as YAML would give anything but a string."""
    try:
        return bool(_BASIC.fullmatch(text.strip())) or not isinstance(_load_yaml(text), str)
    except Exception:  # not only YAMLError: `0x_` is a ValueError
        return True


def protect(text: str, quoted: bool) -> str:
    """Mark what must stay text. The rest may yet prove to be a number, a list or the path of another config."""
    return Text(text) if is_fragile(text) and (quoted or not _DATA.fullmatch(text)) else text


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of nested settings, with each string changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Namespace):
        value = value.clone()
        vars(value).update(map_strings(vars(value), change))
    elif type(value) is dict:
        return {key: map_strings(item, change) for key, item in value.items()}
    elif type(value) in (list, tuple, set):
        return type(value)(map_strings(item, change) for item in value)
    return value


def unmarked(value: Any) -> Any:
    return map_strings(value, lambda text: str(text) if isinstance(text, Text) else text)


def load(source: str) -> Any:
    if isinstance(source, Text) or isinstance(value := _load_yaml(str(source)), str):
        return source
    events = yaml.parse(str(source), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    quoted = {event.value for event in events if isinstance(event, yaml.ScalarEvent) and not event.implicit[0]}
    return map_strings(value, lambda text: protect(text, text in quoted))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave 1e3 bare, and write a line break such as U+0085 in a way that it reads as a space.
        style = '"' if not text.isprintable() else "'" if is_fragile(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Text, _Dumper.represent_text)


def dump(settings: Any) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def resolve(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace each interpolation by its value, and unescape the escaped ones."""
    try:
        return _merge(settings, OmegaConf.to_container(OmegaConf.create(unmarked(settings)), resolve=True))
    except OmegaConfBaseException as error:
        key, reason = str(error.full_key).replace(".init_args", ""), str(error).partition("\n")[0]
        raise LitRLError(f"{key}: {reason}. `${{` begins an interpolation. If it is text, write `\\${{`.") from error


def _merge(given: Any, resolved: Any) -> Any:
    if isinstance(given, dict):
        return {key: _merge(item, resolved[key]) for key, item in given.items()}
    if isinstance(given, list):
        return [_merge(*pair) for pair in zip(given, resolved, strict=True)]
    if not isinstance(given, str) or "${" not in given:
        return given
    from_variable = re.fullmatch(r"\$\{oc\.env:.*\}", given)  # which, like a flag, has no quotes
    return map_strings(resolved, lambda text: protect(str(text), quoted=not from_variable))


def escape(text: str, original: str | None = None) -> str:
    """What resolves to this text. References to variables stay live if they were not in the `original`."""

    def replace(found: re.Match[str]) -> str:
        live = original is not None and found[3] and found[2] not in original
        return found[1] * 2 + ("" if live else "\\") + found[2]

    return re.sub(r"(\\*)(\$\{(oc\.env:\w+\})?)", replace, text) if "${" in text else text


register_type(Text, serializer=Text)
set_loader(MODE, load, (yaml.YAMLError,))
set_dumper(MODE, dump)
