"""Files that say how each prompt of a validation went: JSON Lines, with a line for each prompt.

`lit-rl validate --output` writes one with the episodes, and a run keeps one without them for each validation.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from math import isfinite
from pathlib import Path
from typing import Any

from lit_rl.errors import LitRLError, require, warn
from lit_rl.runs import atomic
from lit_rl.runs.journal import without_keys

VERSION = 1
MAKE_ONE = "Make one with `lit-rl validate --output`."


@dataclass(frozen=True)
class PromptOutcome:
    """How the episodes of one prompt went.

    Attributes:
        fingerprint: Its `Sample.fingerprint`.
        rewards: The total rewards of its scored episodes.
        id: Its `Sample.id`.
        source: The name of its validation set, if that has one.
        pass_rate: The share of those episodes that passed, unless several rewards leave open what passes.
        pass_rates: Likewise for each of several rewards.
        played: How many episodes it had, scored or not.
        cut_off: How many of those a token limit cut off.
        judges: The names of the rewards that scored it.
        relative: Whether one of those only ranks completions, so that the totals can't compare two policies.
    """

    fingerprint: int
    rewards: list[float]
    id: int | str | None = None
    source: str | None = None
    pass_rate: float | None = None
    pass_rates: dict[str, float] = field(default_factory=dict)
    played: int = 0
    cut_off: int = 0
    judges: list[str] = field(default_factory=list)
    relative: bool = False


# What each field of a line must be. Only the first two are needed.
FIELDS: dict[str, Any] = {
    "fingerprint": str,
    "rewards": list,
    "id": int | str | None,
    "source": str | None,
    "pass_rate": int | float | None,
    "pass_rates": dict,
    "played": int,
    "cut_off": int,
    "judges": list,
    "relative": bool,
}


def begins_outcomes(line: bytes) -> bool:
    """Whether a file's first line is one that `write_outcomes` wrote."""
    return bool(re.match(rb'\{"version": \d+, "fingerprint": "', line))


def write_outcomes(
    path: Path, outcomes: Sequence[PromptOutcome], episodes: Iterable[list[dict[str, Any]]] | None = None
) -> None:
    """Write the file whole or not at all. `episodes` has the records of each prompt's episodes."""
    with atomic.writing(path) as file:
        for outcome, played in zip(outcomes, episodes or repeat([]), strict=False):
            fields = without_keys(vars(outcome)) | {"fingerprint": f"{outcome.fingerprint:x}"}
            line = {"version": VERSION, **fields, "prompts": len(outcomes)}
            if played:
                records = list(map(without_keys, played))
                line |= {"prompt": records[0]["prompt"], "episodes": records}
            file.write(json.dumps(line).encode() + b"\n")


def read_outcomes(path: str | Path) -> list[PromptOutcome]:
    """Return each prompt's outcome, without its episodes."""
    path = Path(path).expanduser()
    require(path.is_file(), f"There is no file of validation results at {path}. {MAKE_ONE}")
    outcomes: list[PromptOutcome] = []
    record: dict[str, Any] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                record = _record(line, f"{path}, line {number},", ours=bool(outcomes))
                outcomes.append(_outcome(record, f"{path}, line {number},"))
    require(outcomes, f"{path} is empty, where a file of validation results is needed. {MAKE_ONE}")
    if isinstance(written := record.get("prompts"), int) and len(outcomes) < written:
        warn(f"{path} has only {len(outcomes):,} of the {written:,} prompts that were written to it.")
    return outcomes


def _record(line: str, where: str, ours: bool) -> dict[str, Any]:
    """Parse a line. `ours` says that earlier lines have shown what the file is."""
    try:
        record = json.loads(line)
    except ValueError:
        damaged = ours or begins_outcomes(line.encode())
        require(not damaged, f"{where} is cut short or damaged. Copy the file again, or delete that line.")
        record = None
    require(
        isinstance(record, dict) and {"version", "fingerprint"} <= record.keys(),
        f"{where} is not a prompt's validation result in UTF-8, so this is another kind of file. {MAKE_ONE}",
    )
    require(
        record["version"] == VERSION,
        f"{where} has format version {record['version']!r}, and this lit_rl reads {VERSION}. Upgrade lit_rl.",
    )
    return record


def _outcome(record: Mapping[str, Any], where: str) -> PromptOutcome:
    fields = {"rewards": None} | {name: record[name] for name in FIELDS if name in record}
    wrong = [name for name, value in fields.items() if not isinstance(value, FIELDS[name])]
    if not wrong and not re.fullmatch("-?[0-9a-fA-F]{1,16}", record["fingerprint"]):
        wrong = ["fingerprint"]
    if not wrong and not all(isinstance(each, int | float) and isfinite(each) for each in record["rewards"]):
        wrong = ["rewards"]
    if wrong:
        raise LitRLError(f"{where} has {record.get(wrong[0])!r:.60} as its {wrong[0]}. Mend or delete the line.")
    return PromptOutcome(**fields | {"fingerprint": int(record["fingerprint"], 16)})  # type: ignore[arg-type]
