"""This machine's working folders for stores, one for each process, in `LIT_RL_WORK_DIR` or else under `~/.cache`.

A file that came from a store is dated back to the 1970s, to a second that stands for its version there. Any write gives
it today's date, so the disk alone tells what has yet to be uploaded, even after a kill.
"""

import atexit
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout

from lit_rl.runs import atomic

VERSIONS = 2**28
HOST = f"+{socket.gethostname()}"  # Nodes may share a home folder, and yet not see each other's locks.


def own() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lit_rl/stores")
    return _made_by(os.getpid(), Path(os.environ.get("LIT_RL_WORK_DIR") or usual))[0]


@cache
def _made_by(process: int, home: Path) -> tuple[Path, FileLock]:
    """Make a process's folder, with the lock that shows it to be alive, and clear away what others have left."""
    home = home.expanduser().resolve()
    home.mkdir(parents=True, exist_ok=True)
    with _abandoned(home) as others:
        for other in others:
            _remove_if_uploaded(other)
        folder = Path(mkdtemp(HOST, "lit_rl-work-", dir=home))
        lock = FileLock(folder / ".lock", thread_local=False)
        lock.acquire()
    atexit.register(lambda: _remove_if_uploaded(folder) if os.getpid() == process else None)
    return folder, lock


@contextmanager
def leftovers(path: Path) -> Iterator[list[Path]]:
    """Yield the copies of a path that processes which have ended left behind. Other processes wait meanwhile."""
    with _abandoned(own().parent) as others:
        yield [copy for other in others if (copy := other / path.relative_to(own())).exists()]


def set_aside(path: Path) -> Path:
    """Move what could not be uploaded to a folder of its own, without the placeholders, and return its new path."""
    home = own().parent
    for file in files_in(path):
        if not is_changed(file) and not file.lstat().st_size:
            file.unlink()
    moved = Path(mkdtemp(prefix="lit_rl-unsent-", dir=home), *path.relative_to(home).parts[1:])
    os.renames(path, moved)
    return moved


@contextmanager
def filling(path: Path, shared: bool) -> Iterator[Path]:
    """Yield where to download a placeholder's contents. A `shared` file is there already if another process has it."""
    version, name = int(path.stat().st_mtime), path.relative_to(own())
    with (
        FileLock(own().parent / f".lit_rl-{version % 16}.lock") if shared else nullcontext(),
        atomic.staged(path) as partial,
    ):
        for other in own().parent.glob("lit_rl-work-*") if shared else ():
            with suppress(OSError):
                if (found := (other / name).stat()).st_size and found.st_mtime == version:
                    partial.hardlink_to(other / name)
        yield partial
        os.utime(partial, (version, version))


def make_placeholder(path: Path, version: int = 0, link: str = "") -> None:
    """Put an empty file, or a link to that name, in a file's place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = atomic.partial_path(path)
    partial.symlink_to(link) if link else partial.touch()
    os.utime(partial, (version, version), follow_symlinks=False)
    partial.replace(path)


def is_changed(path: Path) -> bool:
    """Whether a file was written on this machine, and not taken from the store."""
    return os.path.lexists(path) and path.lstat().st_mtime > VERSIONS


def files_in(path: Path) -> list[Path]:
    """Return the files and links at or under a path."""
    found = path.rglob("*") if atomic.is_folder(path) else [path]
    return [each for each in found if each.is_symlink() or each.is_file()]


@contextmanager
def _abandoned(home: Path) -> Iterator[list[Path]]:
    with FileLock(home / ".lit_rl.lock"):
        folders = []
        for folder in [*home.glob(f"lit_rl-work-*{HOST}"), *home.glob("lit_rl-unsent-*")]:
            with suppress(Timeout), FileLock(folder / ".lock", blocking=False):
                folders.append(folder)
        yield folders


def _remove_if_uploaded(folder: Path) -> None:
    if not any(is_changed(file) and not file.name.startswith(".") for file in files_in(folder)):
        shutil.rmtree(folder, ignore_errors=True)
