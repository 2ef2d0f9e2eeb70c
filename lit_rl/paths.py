"""Checks on the paths that users give to write to."""

import re
from collections.abc import Callable
from pathlib import Path

from lit_rl.errors import require

_URL = re.compile(r"[A-Za-z][\w+.-]+:[:/]")  # a `Path` keeps only one slash of `s3://`, and fsspec chains with `::`


def is_remote(path: str | Path) -> bool:
    return bool(_URL.match(str(path)))


def local_path(path: str | Path) -> Path:
    """Return the path with `~` expanded. Refuse a URL, which would become a local folder with a name such as `s3:`."""
    require(
        not is_remote(path),
        f"{path} is a URL, and lit_rl writes only to local or mounted folders. Write to one, and upload from there.",
    )
    return Path(path).expanduser()


def output_file(path: str | Path, kind: str, begins_one: Callable[[bytes], bool]) -> Path:
    """Return a local path for a file, which may replace only an earlier one of its kind, known by its first line."""
    path = local_path(path)
    require(not path.is_dir(), f"Can't write {kind} to {path}, which is a folder. Give the name of a file.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            replaceable = begins_one(file.readline())
        require(replaceable, f"Writing {kind} would overwrite {path}, which holds something else. Name another file.")
    return path
