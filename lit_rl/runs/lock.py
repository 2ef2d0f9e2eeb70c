"""Keeps two running jobs out of one folder."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from lit_rl.errors import warn

NAME = ".lock"


class FolderLock:
    """Holds one folder at a time. The system releases it when the process dies.

    A POSIX record lock, as that belongs to the process alone. A forked worker would inherit filelock's `flock`, and
    could hold it after the run was killed.
    """

    def __init__(self) -> None:
        self._held: tuple[Path, int] | None = None

    def take(self, folder: Path) -> bool:
        """False if another process holds the folder. One that can't be locked at all counts as free."""
        path = folder.absolute() / NAME
        if self._held and self._held[0] == path:
            return True
        self.release()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            while not self._held:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                if not _lock(descriptor, folder):
                    os.close(descriptor)
                    return False
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), path.stat()):  # else its last holder has just deleted it
                        self._held = path, descriptor
                        break
                os.close(descriptor)
        except OSError as error:
            _warn_unlocked(folder, error)
        return True

    def release(self) -> None:
        if self._held:
            (path, descriptor), self._held = self._held, None
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)


def in_use(folder: Path | None) -> str:
    return (
        f"{folder} is in use by a run that is still going. Wait for that one or stop it, and then resume. To run "
        "beside it, choose another folder."
    )


def _lock(descriptor: int, folder: Path) -> bool:
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except (OSError, AttributeError) as error:  # Windows has no lockf
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            return False
        _warn_unlocked(folder, error)
    return True


def _warn_unlocked(folder: Path, error: Exception) -> None:
    warn(f"Can't lock {folder} ({error}), so nothing keeps a second run from writing there. Start only one.")
