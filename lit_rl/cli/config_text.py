"""A config as text: YAML with OmegaConf's interpolations, each read only once.

jsonargparse reads a string as YAML again whenever it checks it, and resolves what it has resolved before.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml
from jsonargparse import Namespace, _typehints, get_loader, set_dumper, set_loader
from jsonargparse._loaders_dumpers import load_value
from jsonargparse.typing import register_type
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_rl.errors import LitRLError

MODE = "lit_rl"
_load_yaml = get_loader("yaml")
# What is meant as other than text, though it has no quotes to tell by: a list or dict in brackets, or one bare word.
_DATA = re.compile(r"\s*[\[{].*|~|[-+.]*\w[\w.+:-]*", re.DOTALL)
_BASIC = re.compile(r"true|false|null|[\d.e-]+")  # jsonargparse converts these before YAML sees them
INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")  # one that is not escaped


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
    """Return a copy of nested settings, with each string changed."""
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


def load(document: str) -> Any:
    if isinstance(document, Text) or isinstance(value := _load_yaml(str(document)), str):
        return document
    events = yaml.parse(str(document), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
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
        key = str(error.full_key).replace(".init_args", "")
        reason = str(error).partition("\n")[0]
        if unset := re.search(r"Environment variable '(\w+)' not found", reason):
            raise LitRLError(
                f"{key} comes from the environment variable {unset[1]}, which is not set. Set it, or give the setting "
                "in a flag or in another config. A run's config.yaml names a variable in place of each key."
            ) from error
        raise LitRLError(f"{key}: {reason}. `${{` begins an interpolation. If it is text, write `\\${{`.") from error


def _merge(given: Any, resolved: Any) -> Any:
    if isinstance(given, dict):
        return {key: _merge(item, resolved[key]) for key, item in given.items()}
    if isinstance(given, list):
        return [_merge(*pair) for pair in zip(given, resolved, strict=True)]
    if not isinstance(given, str) or "${" not in given:
        return given
    from_variable = re.fullmatch(r"\$\{oc\.env:.*\}", given)  # like a flag, a variable has no quotes
    return map_strings(resolved, lambda text: protect(str(text), quoted=not from_variable))


def escape(text: str) -> str:
    """Return what resolves to this text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if "${" in text else text


def as_typed(settings: Any, typed: Any) -> Any:
    """Return what resolves to these settings, with each interpolation of `typed`, which they were resolved from."""
    if isinstance(typed, str) and INTERPOLATION.search(typed):
        return typed
    if isinstance(settings, dict) and isinstance(typed, dict):
        return {key: as_typed(item, typed.get(key)) for key, item in settings.items()}
    if isinstance(settings, list) and isinstance(typed, list) and len(settings) == len(typed):
        return list(map(as_typed, settings, typed))
    return map_strings(settings, escape)


def _load_unless_text(value: str, **options: Any) -> Any:
    return value if isinstance(value, Text) else load_value(value, **options)


# Under dict_kwargs, jsonargparse converts numbers and switches before it asks the loader, and has no setting for that.
_typehints.load_value = _load_unless_text  # type: ignore[assignment]
register_type(Text, serializer=Text)
set_loader(MODE, load, (yaml.YAMLError,))
set_dumper(MODE, dump)
