"""Checks on the paths that users give to write to."""

from collections.abc import Callable
from pathlib import Path

from lit_rl.errors import require
from lit_rl.runs import store


def local_path(path: str | Path) -> Path:
    """Return the path with `~` expanded. Refuse a URL, which would become a local folder with a name such as `s3:`."""
    require(not store.is_remote(path), f"{path} is a URL, where a folder on this machine is needed. Name one.")
    return Path(path).expanduser()


def output_file(place: str | Path, kind: str, begins_one: Callable[[bytes], bool]) -> Path:
    """Return a local path for a file, which may replace only an earlier one of its kind, known by its first line."""
    path = store.outline(place)
    require(not path.is_dir(), f"Can't write {kind} to {path}, which is a folder. Give the name of a file.")
    if path.is_file():
        with store.opened(path) as file:
            replaceable = not (line := file.readline()) or begins_one(line)
        require(replaceable, f"Writing {kind} would overwrite {path}, which holds something else. Name another file.")
    return path
