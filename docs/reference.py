"""Writes reference.md from the signatures and docstrings: `python docs/reference.py`."""

import inspect
import re
from argparse import SUPPRESS
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path

from docstring_parser import DocstringStyle, parse

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Reference

Every argument of what you configure. `python docs/reference.py` writes this page from the docstrings. In a config, a
class is `{class_path: lit_rl.objectives.Clipped, init_args: {...}}`, and an argument is a flag such as `--model.lr`."""
PACKAGES = "", "data", "rewards", "envs", "advantages", "objectives", "aggregations", "losses", "samplers"
PACKAGES += "callbacks", "metrics", "checkpoints", "report"
# What lit_rl makes and hands to you, base classes, and functions that lit_rl calls.
NOT_CONFIGURED = {
    *("Episode", "Observation", "Rollout", "Sample", "Step", "StopReason", "RecordedBatch", "MicroBatch"),
    *("Completion", "samplers.Progress", "Request", "Environment", "EnvironmentFactory", "StepResult"),
    *("LitRLError", "LitRLWarning", "RewardError", "align_step_rewards", "exact_match", "last_number", "missing_stop"),
}


def page():
    parts, seen = [INTRODUCTION], set()
    for package in PACKAGES:
        module = import_module(f"lit_rl.{package}".rstrip("."))
        parts.append(f"## `{module.__name__}`")
        for name in module.__all__:
            item = getattr(module, name)
            if not ({name, f"{package}.{name}"} & NOT_CONFIGURED or inspect.isabstract(item) or item in seen):
                parts += section(name, item)
                seen.add(item)
    return "\n\n".join(parts) + "\n"


def section(name, item):
    description = re.split(r"^(?:Args:|Attributes:|Example|>>>)", inspect.getdoc(item), flags=re.MULTILINE)[0]
    parts, listed = [f"### `{name}`", description.strip()], rows(item)
    if name == "PPO":
        shared = rows(import_module("lit_rl").GRPO)
        parts.append("It takes all of `GRPO`'s arguments. These are its own, or have another default.")
        listed = [row for row in listed if row not in shared]
    return [*parts, "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *listed])] if listed else parts


def rows(item):
    owners = (
        [part for base in reversed(item.__mro__) for part in (base, base.__init__)] if inspect.isclass(item) else [item]
    )
    documented = (parse(owner.__doc__, DocstringStyle.GOOGLE) for owner in owners if owner.__doc__)
    meanings = {each.arg_name.lstrip("*"): each.description for docstring in documented for each in docstring.params}
    made = {field.name: field.default_factory for field in fields(item)} if is_dataclass(item) else {}
    found = []
    for name, parameter in inspect.signature(item).parameters.items():
        default = parameter.default if made.get(name, MISSING) is MISSING else made[name]()
        default = getattr(item, name) if default is SUPPRESS else default
        cells = f"`{name}`", shown(default), " ".join(meanings[name].split())
        found.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return found


def shown(default):
    if default is inspect.Parameter.empty:
        return ""
    if is_dataclass(default):
        return f"`{type(default).__name__}()`"
    return f"`{getattr(default, '__name__', None) or repr(default)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
