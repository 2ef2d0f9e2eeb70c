"""Reading a run's folder. Any of its files may be missing, or still growing."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import yaml

from lit_rl.credentials import hide
from lit_rl.errors import LitRLError, require
from lit_rl.report.episodes import read_episodes
from lit_rl.runs import journal

METRICS = "metrics.csv"
CONFIG = "config.yaml"
EVENTS = "events.out.tfevents.*"


@dataclass(frozen=True)
class Run:
    """What the page shows of a run.

    Attributes:
        name: The shortest end of its path that tells it from the other runs.
        settings: Its configuration, by dotted key, with credentials hidden.
        metrics: Each metric's (step, value) pairs, in order.
        findings: What `Health` found, or `None` if it didn't watch the run.
        episodes: Some of the saved episodes, by step and group.
    """

    name: str
    settings: dict[str, str]
    metrics: dict[str, list[tuple[int, float]]]
    findings: list[dict[str, Any]] | None
    episodes: dict[str, Any]


def read_runs(folders: list[Path]) -> list[Run]:
    require(folders, "Name at least one run's folder.")
    for folder in folders:
        _require_run(folder)
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [
        Run(
            name=Path(*path.parts[-depth:]).as_posix(),
            settings=_settings(path / CONFIG),
            metrics=_metrics(path),
            findings=list(journal.read(path / journal.HEALTH)) if (path / journal.HEALTH).exists() else None,
            episodes=read_episodes(path / journal.EPISODES),
        )
        for path in paths
    ]


def _is_run(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in (METRICS, CONFIG, EVENTS, journal.EPISODES, journal.HEALTH))


def _require_run(folder: Path) -> None:
    require(folder.is_dir(), f"{folder} is not a folder. Name a run's folder, which is its trainer.default_root_dir.")
    if not _is_run(folder):
        inside = sorted(str(path) for path in [*folder.glob("*/"), *folder.glob("*/*/")] if _is_run(path))
        cure = f"These inside it are: {' '.join(inside[:8])}" if inside else "Name its trainer.default_root_dir."
        raise LitRLError(f"{folder} is not a run's folder: it has no {METRICS}, {CONFIG} or TensorBoard events. {cure}")


def _settings(path: Path) -> dict[str, str]:
    def flatten(value: Any, keys: list[str]) -> Iterator[tuple[str, str]]:
        if not value or not isinstance(value, dict | list):
            yield ".".join(key for key in keys if key != "init_args"), str(value)
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(item, [*keys, str(key)])

    if not path.exists():
        return {}
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # every value stays the text that was written
    except yaml.YAMLError as error:
        raise LitRLError(f"{path} is not valid YAML. Mend it, or move it away.\n{error}") from error
    return dict(flatten(hide(config), [])) if config else {}


def _metrics(folder: Path) -> dict[str, list[tuple[int, float]]]:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for name, step, value in _table(folder / METRICS) if (folder / METRICS).exists() else _events(folder):
        if name not in ("step", "epoch", "hp_metric") and isfinite(value):
            series[name][step] = value
    return {name: sorted(values.items()) for name, values in series.items()}


def _table(path: Path) -> Iterator[tuple[str, int, float]]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())  # a last line without its end is being written
    for row in rows:
        try:
            step = int(float(row["step"]))
            yield from ((name, step, float(cell)) for name, cell in row.items() if cell)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise LitRLError(
                f"{path}, line {rows.line_num}, is not a row of numbers with a step. Mend or delete the line."
            ) from error


def _events(folder: Path) -> Iterator[tuple[str, int, float]]:
    """TensorBoard's scalars, which are all that a plain `Trainer` logs."""
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()
    return ((name, event.step, event.value) for name in events.Tags()[SCALARS] for event in events.Scalars(name))
