"""The config parser: Lightning's, with text kept as typed, and errors that fit on a line or two."""

import inspect
import re
import sys
from argparse import SUPPRESS, Action, ArgumentError
from typing import Any, NoReturn

from jsonargparse import Namespace
from jsonargparse._common import lenient_check, parser_context
from lightning.pytorch.cli import LightningArgumentParser

from lit_rl.cli import api_keys, config_text
from lit_rl.cli.help import Formatter
from lit_rl.cli.setting import Setting
from lit_rl.errors import did_you_mean
from lit_rl.modules import GRPO, PPO
from lit_rl.trl_names import in_a_config

SOURCES = "data.train", "data.val", "data.test"
OUR_PARSERS = {"data.train", "kl_coef", "max_new_tokens"}  # They have one of these. To an optimizer, `beta` is a typo.
UNKNOWN_KEY = re.compile(
    r"unrecognized arguments: --(?P<flag>[^\s=]+)"
    r"|Option '(?P<key>[^']+)' is not accepted"
    r"|Group '(?P<group>[^']+)' does not accept option '(?P<member>[^']+)'"
)

# jsonargparse reports how a value failed each type of each union on the way down to it. Most of that is scaffolding.
KEY = re.compile(r'Parser key "([^"]+)":\s*')
SCAFFOLDING = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Problem with given class_path|Expected a path but"
    r"|Subclass types expect|a class path \(str\)|a dict with|Expected an instantiatable|Dict must include a class_path"
    r"|Expected a <class 'NoneType'>|full_key:|object_type="
)
CALLABLE = re.compile(r"Type \S+Callable.* expects a function or a callable class: ")
WRONG_TYPE = re.compile(
    r"(?:Expected an? (?=<class|typing\.)|Not a valid subclass of |Does not implement protocol )(.*)"
)
REWORDED = {
    r"the following arguments are required: model": "No model is set. Give a config: -c configs/grpo.yaml, or a run's "
    "config.yaml.",
    r"the following arguments are required: .*kl_in.*": "Choose the algorithm: --model GRPO or --model PPO, or "
    "class_path: lit_rl.GRPO in a config.",
    r"unrecognized arguments: (\S+\.ya?ml)$": r"A config needs -c before it: -c \1",
    r"There is no setting 'class_path'\.": "Beside class_path, the settings belong under init_args.",
    r"Expected a dot import path string: (\S+)": r"'\1' is not a known name. Give its whole path, as in module.name.",
    r"(No module named '[^']+').*": r"\1, either installed or in the working directory.",
}


class Parser(LightningArgumentParser):
    """Parses one class's settings. jsonargparse makes one for each class, so the one that fails knows the names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False  # a typo must not pass for another setting
        kwargs["parser_mode"] = config_text.MODE
        kwargs.setdefault("usage", SUPPRESS)  # it would list every setting of a class a second time
        super().__init__(*args, formatter_class=Formatter, **kwargs)
        self._typed: dict[str, Any] = {}  # the settings before their interpolations were resolved, if they had any

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        try:
            return super().parse_path(path, *args, **kwargs)
        except ArgumentError as error:
            if str(error).startswith("Unexpected config"):
                self.error(f"{path} holds no settings. A config is YAML with model, data or trainer at its top.", error)
            self.error(str(error).replace('"<unicode string>"', str(path)), error)

    def _parse_common(self, cfg: Namespace, *args: Any, **kwargs: Any) -> Namespace:
        if self._is_outermost and not lenient_check.get():  # after the last flag, and only once
            self._typed = {}
            if "${" in str(cfg):
                cfg = self._resolve(cfg)
        return super()._parse_common(cfg, *args, **kwargs)

    def _resolve(self, cfg: Namespace) -> Namespace:
        with parser_context(lenient_check=True):
            Setting.add_sub_defaults(self, cfg)  # an interpolation may name one
        with parser_context(parent_parser=self, path_dump_preserve_relative=True):
            self._typed = config_text.load(super().dump(cfg, skip_validation=True, skip_unset=False))
            api_keys.remember_variables(self._typed)
            return self._apply_actions(config_text.resolve(self._typed))

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """Return text that parses to the same settings, with interpolations as typed and any other `${` escaped."""
        text = super().dump(*args, **kwargs)
        if self._is_outermost and (self._typed or "${" in text):
            return config_text.dump(config_text.as_typed(config_text.load(text), self._typed))
        return text

    def resolved(self, cfg: Namespace) -> dict[str, Any]:
        """Return every setting as plain data, with the value that it has."""
        return config_text.unmarked(config_text.load(super().dump(cfg, skip_unset=False)))

    @property
    def _is_outermost(self) -> bool:
        return not getattr(self, "_inner_parser", False)

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        Setting.adopt(action)
        return "--" if arg_strings == ["--"] else super()._get_values(action, arg_strings)  # argparse would drop it

    def _check_value_key(self, action: Any, value: Any, key: str, cfg: Namespace | None, append: bool = False) -> Any:
        Setting.adopt(action)
        # `rewards.name:` in a file adds to the dict, as `--model.rewards.name` does. jsonargparse would refuse it.
        earlier = cfg.get(key) if cfg else None
        if isinstance(value, Namespace) and isinstance(earlier, dict) and "class_path" not in value:
            value = earlier | value.as_dict()
        if key in SOURCES and isinstance(earlier, dict) and isinstance(value, dict) and _amends(earlier, value):
            value = earlier | value
        return super()._check_value_key(action, value, key, cfg, append)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := UNKNOWN_KEY.match(message):
            key = ".".join(part for part in unknown.groups() if part)
            message = f"There is no setting '{key}'.{self._suggest(key)}"
        super().error(message, ex)

    def _suggest(self, key: str) -> str:
        names = [action.dest for action in self._actions]
        if OUR_PARSERS & set(names) and (answer := in_a_config(key.rpartition(".")[2])):
            return answer
        if "model" in names:  # a parser of their own reads the model's settings
            names += [f"model.{name}" for kind in (GRPO, PPO) for name in inspect.signature(kind).parameters]
        first = key.partition(".")[0]
        misplaced = [name for name in names if name.endswith(f".{key}")]
        if not misplaced and first not in names and f"model.{first}" in names:
            misplaced = [f"model.{key}"]
        if not misplaced:
            return did_you_mean(key, names)
        where = " In a config, that goes under the model's init_args." * misplaced[0].startswith("model.")
        return f" Did you mean '{misplaced[0]}'?{where}"


def _amends(earlier: dict[str, Any], sources: dict[str, Any]) -> bool:
    """Whether `sources` gives settings but no data for an earlier source, and so isn't meant to replace the others."""
    return any(name in earlier and isinstance(each, dict) and "data" not in each for name, each in sources.items())


def shorten(message: str) -> str:
    """Reduce jsonargparse's message to the setting's name and what is wrong with its value."""
    keys = list(dict.fromkeys(KEY.findall(message)))
    lines = [CALLABLE.sub("", KEY.sub("", line).strip().removeprefix("- ")) for line in message.splitlines()]
    lines = [line.partition(". Got value:")[0] for line in lines if line and not SCAFFOLDING.match(line)]
    reasons = [_reword(line) for line in lines if not WRONG_TYPE.match(line)]
    if not reasons:
        types = [
            re.sub(r"<class '|'>|typing\.Literal", "", match[1]) for match in map(WRONG_TYPE.match, lines) if match
        ]
        value = re.search(r"(?:Got|Given) value: (.{1,80})", message)
        reasons = [f"Expected {' or '.join(dict.fromkeys(types))}" + (f", not {value[1]}." if value else ".")]
    return (f"{'.'.join(keys)}: " if keys else "") + "\n  ".join(dict.fromkeys(reasons))


def _reword(reason: str) -> str:
    if missing := re.match(r"module '([^']+)' has no attribute '([^']+)'", reason):
        module, name = missing.groups()
        return f"{module} has no '{name}'.{did_you_mean(name, dir(sys.modules.get(module)))}"
    for pattern, wording in REWORDED.items():
        reason = re.sub(pattern, wording, reason)
    return reason
