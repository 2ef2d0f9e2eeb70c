"""Writing and removing files and folders so that each is there whole or not at all, even after a kill."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden name to write to, which takes the place of `path` if all goes well."""
    partial = partial_path(path)
    remove(partial)
    try:
        yield partial
        replace(partial, path)
    finally:
        remove(partial)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which is flushed to the disk and then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def replace(new: Path, path: Path) -> None:
    if is_folder(new):  # a rename can't put a folder in place of a file, nor a file in place of a folder
        path.unlink(missing_ok=True)
    elif is_folder(path):
        shutil.rmtree(path)
    new.replace(path)
    with suppress(OSError):  # not every file system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove(path: Path) -> None:
    if not is_folder(path):
        path.unlink(missing_ok=True)
        return
    if path.suffix != ".partial":  # a kill must leave no half of a checkpoint under its name
        remove(partial_path(path))
        path = path.rename(partial_path(path))
    shutil.rmtree(path, ignore_errors=True)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
