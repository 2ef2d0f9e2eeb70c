"""What a run trains on. It tells a run's own checkpoints from those of another experiment under the same root."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from lightning import LightningModule

from lit_rl.checkpoints import hparams
from lit_rl.credentials import redact
from lit_rl.data import RLDataModule
from lit_rl.data.history import History, saved_state
from lit_rl.data.reading import names_file
from lit_rl.runs.store import plain_name


@dataclass(frozen=True)
class Experiment:
    """An experiment is known by names alone, so it stays the same when its code, its settings or its rows are edited.

    A part that is `None` is unknown, and matches any.
    """

    rewards: list[str] | None = None  # their import paths
    environment: list[str] | None = None  # its import path, and those of its tools or tasks
    data: list[str] | None = None  # the training data's files and data sets, and their own rewards' import paths

    @classmethod
    def of(cls, module: LightningModule, data: object) -> Self:
        settings: Any = module.settings
        sources = data.sources("train").values() if isinstance(data, RLDataModule) else ()
        names = [name for source in sources for name in (*data_names(source.data), *_code(source.rewards))]
        return cls(_code(settings.rewards), _code(settings.environment), sorted(set(names)))

    @classmethod
    def stored_in(cls, checkpoint: dict[str, Any]) -> Self:
        return cls(**checkpoint["lit_rl"]["experiment"])

    def changes_since(self, earlier: "Experiment") -> dict[str, str]:
        """Return each part that makes this another experiment, and how. Data may be added, but not taken away."""
        same = {
            "rewards": earlier.rewards is None or set(earlier.rewards) == set(self.rewards or ()),
            "environment": earlier.environment is None or set(earlier.environment) == set(self.environment or ()),
            "data": _absolute(earlier.data) <= _absolute(self.data),
        }
        return {
            part: f"{part} {_listed(getattr(earlier, part))}, not {_listed(getattr(self, part))}"
            for part in same
            if not same[part]
        }


def has_other_rows(data: object, checkpoint: dict[str, Any]) -> bool:
    """Whether data that has been read holds none of the rows that the checkpoint's run trained on."""
    trained = History(saved_state(checkpoint)).trained
    sources = data.read_so_far("train").values() if isinstance(data, RLDataModule) and len(trained) else ()
    return bool(sources) and not any(np.isin(trained, each.fingerprints.of(slice(None))).any() for each in sources)


def _absolute(names: list[str] | None) -> set[str]:
    """Give each file one spelling. A relative one counts from today's directory, so a project can be moved."""
    return set(map(os.path.realpath, map(os.path.expanduser, names or ())))


def _listed(names: list[str]) -> str:
    return " and ".join(names[:4] + ["more"] * (len(names) > 4)) or "none"


def data_names(data: Any) -> list[str]:
    """Return the files, the task or the data set that a source names. Rows in memory name none."""
    if isinstance(data, Mapping):  # of splits
        return data_names(data.get("train"))
    if isinstance(data, list | tuple):
        names = [plain_name(each) for each in data if names_file(each)]
    elif isinstance(data, str | Path):
        names = [plain_name(data) if names_file(data) else str(data).partition("@")[0]]  # a split may be a slice
    else:
        names = [getattr(getattr(data, "info", None), "dataset_name", None) or ""]
    return [redact(name, by_looks=True) for name in names if name]


def code_names(description: Any) -> list[str]:
    """Return the names of the functions and classes in what `hparams.describe` gave."""
    # A spawned process, as under ddp_spawn, has another name for the script.
    return sorted({name.replace("__mp_main__.", "__main__.", 1) for name in _names(description)})


def _code(given: Any) -> list[str]:
    return code_names(hparams.describe(given))


def _names(description: Any) -> Iterator[str]:
    match description:
        case {"import": str(name)} | {"unnamed": str(name)}:
            yield name
        case {"partial": inner, "keywords": _}:
            yield from _names(inner)
        case {"class_path": "lit_rl.rewards.Reward", "init_args": {"function": inner}}:
            yield from _names(inner)
        case {"class_path": str(name), "init_args": dict(arguments)}:
            yield name
            if name.startswith("lit_rl.") and arguments and name != "lit_rl.rewards.Judge":  # a rubric is a setting
                yield from _subjects(next(iter(arguments.values())))
        case Mapping() | list() | tuple():
            for inner in description.values() if isinstance(description, Mapping) else description:
                yield from _names(inner)


def _subjects(first: Any) -> list[str]:
    """Return the tools, tasks or model that the first argument of one of lit_rl's parts names, but no address."""
    if code := list(_names(first)):
        return [name for name in code if name != hparams.CREDENTIAL]
    texts = first if isinstance(first, Mapping | list | tuple) else [first]
    return [text for text in texts if isinstance(text, str) and "://" not in text]
