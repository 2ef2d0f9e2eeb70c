"""How a string becomes the value of a setting: as text if it is meant as text and the setting takes that."""

from argparse import Action
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any, get_args

from jsonargparse import Namespace
from jsonargparse._typehints import ActionTypeHint, accepts_any_value
from jsonargparse._util import NestedArg

from lit_rl.cli.config_text import Text, is_fragile, map_strings, protect, unmarked

# These settings take a string, but never one that looks like a list or a dict.
NOT_TEXT = ("trainer.devices", "trainer.max_time", "trainer.val_check_interval")


class Flag(Text):
    """The value of `--outer.inner`, kept unread on its way to the setting that knows its type."""


class Setting(ActionTypeHint):
    """jsonargparse's action for a typed setting. It has no public way to take another, nor to leave a string alone."""

    @classmethod
    def adopt(cls, action: Action) -> None:
        if type(action) is ActionTypeHint:
            action.__class__ = cls
            if NoneType in (kinds := get_args(action._typehint)) and len(kinds) == 2:
                # In `Any | None`, None is tried first, and would take the text "null".
                action._typehint = next(filter(accepts_any_value, kinds), action._typehint)

    def _check_type(
        self, value: Any, append: bool = False, cfg: Any = None, mode: Any = None, prior_init_args: Any = None
    ) -> Any:
        # In that mode, an interpolation passes for any type until the last flag has been read.
        check = partial(super()._check_type, append=append, cfg=cfg, mode="omegaconf+", prior_init_args=prior_init_args)
        nested = isinstance(value, NestedArg)
        text = value.val if nested else value
        if not nested and isinstance(text, dict | list) and _holds(text, Text):
            return _either(lambda: check(value), lambda: check(unmarked(value)))  # such as numbers in quotes
        if not isinstance(text, str) or not is_fragile(text):
            return check(value)

        def read(kind: type[str]) -> Any:
            return check(value._replace(val=kind(text)) if nested else kind(text))

        if nested:
            with suppress(TypeError):
                if not _holds(result := read(Flag), Flag):  # else it went into a dict, where no setting reads it
                    return result
        if self.dest not in NOT_TEXT and type(protect(str(text), quoted=type(text) is Text)) is Text:
            with suppress(TypeError):
                return read(Text)
            return read(str)
        return _either(lambda: read(str), lambda: read(Text))

    def instantiate_classes(self, value: Any) -> Any:
        return unmarked(super().instantiate_classes(_unmark_dict_kwargs(value)))  # a `Text` must reach no checkpoint


def _unmark_dict_kwargs(value: Any) -> Any:
    """Make plain strings of what lies under `dict_kwargs`, which goes to its class with no setting between."""
    if isinstance(value, Namespace):
        value = value.clone()
        vars(value).update(_unmark_dict_kwargs(vars(value)))
    elif type(value) is dict:
        return {key: unmarked(x) if key == "dict_kwargs" else _unmark_dict_kwargs(x) for key, x in value.items()}
    elif type(value) is list:
        return list(map(_unmark_dict_kwargs, value))
    return value


def _either(first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """Return the first function's result, or else the second's. If both fail, raise the first one's error."""
    try:
        return first()
    except TypeError:
        with suppress(TypeError):
            return second()
        raise


def _holds(value: Any, kind: type) -> bool:
    strings: list[str] = []
    map_strings(value, strings.append)
    return any(isinstance(text, kind) for text in strings)
