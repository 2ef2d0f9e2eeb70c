"""What the page shows of each run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_rl.credentials import hide
from lit_rl.errors import LitRLError, require
from lit_rl.report.episodes import read_episodes, read_thumbnails
from lit_rl.runs import journal
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.metrics import read_events, read_history


@dataclass(frozen=True)
class ReportedRun:
    name: str  # the shortest end of its path that tells it from the other runs
    settings: dict[str, str]  # by dotted key, with credentials hidden
    metrics: dict[str, list[tuple[int, float]]]  # each one's steps and values, in order, NaN included
    findings: list[dict[str, Any]] | None  # `None` if `Health` didn't watch the run
    episodes: dict[str, Any]  # some of the saved ones, by step and group, and by kind of failure
    thumbnails: dict[str, str]  # those episodes' pictures as data URLs, by hash
    keeps_every_token: bool  # If so, the logged entropy threshold is just the lowest entropy.


def read_runs(folders: list[Path]) -> list[ReportedRun]:
    require(folders, "Name at least one run's folder.")
    for folder in folders:
        _require_run(folder)
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [_read(RunFolder(path), Path(*path.parts[-depth:]).as_posix(), 1 / len(paths)) for path in paths]


def _read(run: RunFolder, name: str, share: float) -> ReportedRun:
    run.fetch()
    settings = read_settings(run.config)
    episodes = read_episodes(run.episodes, share)
    findings = list(journal.read(run.health)) if run.health.exists() else None
    thumbnails, keeps_every_token = read_thumbnails(run, episodes, share), _keeps_every_token(run, settings, episodes)
    return ReportedRun(name, settings, _metrics(run), findings, episodes, thumbnails, keeps_every_token)


def _keeps_every_token(run: RunFolder, settings: dict[str, str], episodes: dict[str, Any]) -> bool:
    """Whether `top_entropy_fraction` is off, by the config, a plain Trainer's hyperparameters or else the episodes."""
    arguments = settings or read_settings(run.path / "hparams.yaml")
    if fraction := arguments.get("model.top_entropy_fraction", arguments.get("top_entropy_fraction")):
        return fraction in ("1", "1.0")
    return bool(episodes["steps"]) and all(step["entropy_threshold"] is None for step in episodes["steps"])


def _require_run(folder: Path) -> None:
    require(folder.is_dir(), f"{folder} is not a folder. Name a run's folder, which is its trainer.default_root_dir.")
    if not (run := RunFolder(folder)).can_be_reported():
        inner = [*folder.glob("*/"), *folder.glob("*/*/")]
        runs = sorted(str(path) for path in inner if RunFolder(path).can_be_reported())
        cure = f"These inside it are: {' '.join(runs[:8])}" if runs else "Name its trainer.default_root_dir."
        files = f"{run.metrics.name}, {run.config.name} or TensorBoard events"
        raise LitRLError(f"{folder} is not a run's folder: it has no {files}. {cure}")


def read_settings(path: Path) -> dict[str, str]:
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


def _metrics(run: RunFolder) -> dict[str, list[tuple[int, float]]]:
    series = defaultdict(list)
    for step, metrics in sorted((read_history(run.path) if run.metrics.exists() else read_events(run.path)).items()):
        for name, value in metrics.items():
            if name not in ("step", "epoch", "hp_metric"):
                series[name].append((step, value))
    return dict(series)
