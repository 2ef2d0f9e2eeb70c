"""`lit-rl compare`: whether one run or validation is better than another, and which of many runs is the best."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lit_rl.errors import printable, require
from lit_rl.report.runs import read_settings
from lit_rl.runs import store
from lit_rl.runs.comparison import Difference, Validation, difference, prefix_of
from lit_rl.runs.folder import RunFolder, list_runs
from lit_rl.runs.metrics import read_events, read_history
from lit_rl.runs.outcomes import begins_outcomes, read_outcomes
from lit_rl.tables import table

MOST_SETTINGS = 4  # Each takes a column.
MOST_CHARACTERS = 24  # of a setting's value
# These settings don't change what is learned.
NO_SETTINGS = "trainer.default_root_dir", "trainer.logger", "trainer.enable_"


@dataclass(frozen=True)
class Entry:
    """One row of the table: a file of outcomes, or one validation of a run."""

    name: str
    validation: Validation
    step: int | None = None
    settings: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name} at step {self.step}"


def compare(places: Sequence[str | Path]) -> Iterator[str]:
    """Yield the lines that compare these runs and files with the first, or rank those in one folder."""
    paths = list(map(store.outline, places))
    alone = len(paths) == 1
    found = [each for path in paths for each in _expand(path, alone)]
    histories = {path: _entries(path) for path in found}
    lacking = [str(path) for path, entries in histories.items() if not entries]
    entries = [histories[path][-1] for path in found if histories[path]]
    require(
        entries and (alone or all(histories.get(path, True) for path in paths)),
        f"There is no val/reward in {', '.join(lacking)}. Score a checkpoint with `lit-rl validate --output FILE`, "
        "and compare that file. If the run had no reward, as on pairs, give that command one with --model.rewards.",
    )
    ranked = alone and len(entries) > 1
    if len(entries) == 1:
        (history,) = filter(None, histories.values())
        require(len(history) > 1, f"{entries[0].name} holds only one validation. Name another to compare it with.")
        entries = [history[0], history[-1]]
    sets = list(dict.fromkeys(name for entry in entries for name in entry.validation.sets))
    for source in [None, *sets] if len(sets) > 1 else [None]:
        yield from _section(entries, source, ranked)
        yield ""
    yield "In brackets are 95% intervals. They allow for the choice of prompts, and not for the luck of a seed."
    notes = [*_cautions(entries), *(f"{name} is left out, as it has no val/reward." for name in lacking)]
    for path in () if alone else paths:
        if later := [run for run in list_runs(path) if run not in found and run != path]:
            notes.append(f"{path} stands for its first run. The newest that was left out is {later[0]}.")
    yield from map(printable, notes)


def _expand(path: Path, alone: bool) -> list[Path]:
    """Return the runs and files that an argument stands for. Beside others, a run stands only for itself."""
    require(path.exists(), f"There is nothing at {path}. Name a run's folder, or a file of `lit-rl validate --output`.")
    if not path.is_dir() or (RunFolder(path).can_be_reported() and not alone):
        return [path]
    found = []
    for folder, inner, files in os.walk(path):
        run = RunFolder(folder)
        if run.can_be_reported():
            found.append(run.path)
            inner[:] = (name for name in inner if name not in (run.validations.name, run.checkpoints.path.name))
        else:
            found += (run.path / name for name in files if _holds_outcomes(run.path / name))
        inner[:] = (name for name in inner if not name.startswith("."))
    require(found, f"{path} holds no run, and no file of `lit-rl validate --output`. Name a trainer.default_root_dir.")
    return sorted(found)


def _holds_outcomes(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    with store.opened(path) as file:
        return begins_outcomes(file.readline(100))


def _entries(path: Path) -> list[Entry]:
    """Return a file's validation, or a run's first and last. Only those with a reward count."""
    name = printable(str(path))
    if not path.is_dir():
        store.fill([path])
        validation = Validation(outcomes=read_outcomes(path))
        return [Entry(name, validation)] if validation.reward() else []
    run = RunFolder(path)
    store.fill([run.config, *([run.metrics] if run.metrics.exists() else path.glob("events.*"))])
    history = read_history(path) if run.metrics.exists() else read_events(path)
    kept = run.validated_steps()
    steps = sorted({*kept, *(step for step, metrics in history.items() if "val/reward" in metrics)})
    entries = []
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        store.fill([run.validation(step)])
        outcomes = read_outcomes(run.validation(step)) if step in kept else ()
        entries.append(Entry(name, Validation(history.get(step, {}), outcomes), step, _settings(run)))
    return entries


def _settings(run: RunFolder) -> dict[str, str]:
    """Return a run's settings, with its callbacks' names as one that every run has."""
    settings = read_settings(run.config)
    classes = [key for key in settings if re.fullmatch(r"trainer\.callbacks\.\d+\.class_path", key)]
    names = "+".join(settings.pop(key).rpartition(".")[2] for key in classes)
    return settings | {"trainer.callbacks": names or "none"} if run.config.exists() else {}


def _section(entries: list[Entry], source: str | None, ranked: bool) -> Iterator[str]:
    """Yield the table of one validation set or of all, and what could not be paired in it."""
    scored = [(entry, reward) for entry in entries if (reward := entry.validation.reward(source))]
    if ranked:
        scored.sort(key=lambda pair: -pair[1].value)
    first, _ = scored[0]
    settings = _differing(entries)[:MOST_SETTINGS] if source is None else []
    against = "against the best" if ranked else "against the first"
    rows = [["", "step", "prompts", f"{prefix_of(source)}/reward", against, "rose", "fell", "", *settings]]
    notes: list[str] = []
    for place, (entry, reward) in enumerate(scored):
        found = difference(first.validation, entry.validation, source) if place else None
        own = [_text(entry.step), f"{entry.validation.prompts(source):,}", f"{reward}"]
        rows.append([entry.name, *own, *_cells(found), *(_text(entry.settings.get(key)) for key in settings)])
        notes += _unpaired(first, entry, found, source) if found else []
    yield from table(rows)
    yield from map(printable, dict.fromkeys(notes))


def _cells(found: Difference | None) -> list[str]:
    if found is None:
        return [""] * 4
    if not found.paired:
        return [f"{found.gain:+}", "-", "-", f"{found.verdict}, unpaired"]
    return [f"{found.gain:+}", f"{found.better:,}", f"{found.worse:,}", found.verdict]


def _unpaired(first: Entry, entry: Entry, found: Difference, source: str | None) -> Iterator[str]:
    bare = [each for each in (first, entry) if not each.validation.scored(source)]
    for each in bare:
        yield f"{each} did not keep each prompt's result, so it is compared unpaired. To pair, see `validate --output`."
    theirs, own = (each.validation.prompts(source) - found.paired for each in (first, entry))
    if not bare and not found.paired:
        yield f"{entry} shares no prompt with {first}, so their means are compared unpaired."
    elif not bare and (theirs or own):
        yield (
            f"{entry} is paired with {first} on {found.paired:,} prompts. That leaves out {own:,} of its own, and "
            f"{theirs:,} of the other's."
        )


def _cautions(entries: list[Entry]) -> Iterator[str]:
    judged: dict[str, str] = {}
    for entry in entries:
        if entry.validation.relative:
            yield f"{entry} has a reward that only ranks completions, so its mean can't compare two policies."
        if judges := entry.validation.judges:
            judged.setdefault(", ".join(judges), entry.name)
    if len(judged) > 1:
        listed = "; ".join(f"{name} has {judges}" for judges, name in judged.items())
        yield f"The rewards differ, so their totals may not compare: {listed}."
    if others := _differing(entries)[MOST_SETTINGS:]:
        yield f"The runs also differ in {', '.join(others[:8])}{' and more' * (len(others) > 8)}."


def _differing(entries: list[Entry]) -> list[str]:
    """Return the settings in which the runs differ. One that only some have follows from another, or is new."""
    values: dict[str, set[str]] = {}
    for entry in entries:
        for key, value in entry.settings.items():
            values.setdefault(key, set()).add(value)
    keys = [key for key, found in values.items() if len(found) > 1 and not key.startswith(NO_SETTINGS)]
    return sorted(keys, key=lambda key: key.startswith("trainer."))


def _text(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= MOST_CHARACTERS else "..." + text[3 - MOST_CHARACTERS :]
