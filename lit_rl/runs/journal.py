"""A run's JSON Lines files, which callbacks write and the report reads. Each line has a `version` and a `step`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lit_rl.credentials import redact
from lit_rl.errors import require

VERSION = 1
FROM_USERS_CODE = "error", "reward_failures", "extras", "observation", "final_observation"


def append(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps({"version": VERSION, **without_keys(record)}) + "\n" for record in records)


def rewrite(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.unlink(missing_ok=True)
    append(path, records)


def without_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that quotes no known key. In what users' code raised or reported, look-alikes are hidden too."""
    clean = redact(record)
    for part in (clean, *clean.get("turns", ())):
        part.update(redact({name: part[name] for name in FROM_USERS_CODE if name in part}, by_looks=True))
        tokens = part.get("tokens", {})
        if (text := "".join(tokens.get("text", ()))) != redact(text):  # the policy has repeated a key, in pieces
            rest = len(tokens["text"]) - 1
            tokens.update(id=[None] * (rest + 1), text=[redact(text), *[""] * rest])
    return clean


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a file, which may be missing or still growing."""
    return (record for record, _ in _scan(path))


def set_aside(path: Path) -> None:
    """Keep what an earlier run wrote in this folder, as `episodes-1.jsonl` and so on."""
    if path.exists() and path.stat().st_size:
        names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists())).touch()  # Only what is new gets uploaded.


def rewind(path: Path, step: int) -> None:
    """Cut the file after the last line of `step`, so that a resumed run holds each step once."""
    if path.exists():
        size = max((end for record, end in _scan(path) if record["step"] <= step), default=0)
        with path.open("r+b") as file:
            file.seek(size)
            file.write(b"\n" if size else b"")
            file.truncate()


def _scan(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each record, with the offset at which its text ends."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = 0
        for number, line in enumerate((line for part in file for line in part.splitlines(keepends=True)), start=1):
            start, end = end, end + len(line)
            text = line.rstrip(b"\r\n")
            if not text.strip():
                continue
            try:
                record = json.loads(text)
            except ValueError:
                if text == line:  # the line is being written, or was torn by a crash
                    return
                record = None
            require(
                isinstance(record, dict) and isinstance(record.get("step"), int),
                f"{path}, line {number}, is not a record that lit_rl wrote. Delete the line, or move the file away.",
            )
            require(
                record.get("version") == VERSION,
                f"{path}, line {number}, has format version {record.get('version')!r}, and this lit_rl reads "
                f"{VERSION}. Upgrade lit_rl, or move the file away.",
            )
            yield record, start + len(text)
