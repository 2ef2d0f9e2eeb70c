"""The lock that keeps two running jobs out of one folder."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from lit_rl.errors import warn
from lit_rl.runs.mirror import mirrored
from lit_rl.runs.store import mirror_of


class FolderLock:
    """Holds one folder at a time. The system releases it when the process dies, even if a forked worker lives on."""

    def __init__(self) -> None:
        self._lock: BaseFileLock | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a copy of the Trainer holds nothing

    def take(self, folder: Path) -> bool:
        """Lock the folder, or return False if another process holds it. One that can't be locked counts as free."""
        self.release()
        if mirror := mirror_of(mirrored(folder)):  # In a store a lease does the job, until the last upload.
            return mirror.take(folder)
        # A singleton lets a process take over from a run of its own that never got to release the folder.
        lock = FileLock(folder.resolve() / ".lock", thread_local=False, is_singleton=True, fallback_to_soft=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            return False
        except OSError as error:
            warn(f"Can't lock {folder} ({error}), so nothing keeps a second run from writing there. Start only one.")
        self._lock = lock
        return True

    def release(self) -> None:
        if self._lock:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            self._lock.release(force=True)
            self._lock = None


def in_use(folder: Path) -> str:
    """Return the message for a folder that another process holds."""
    return (
        f"{folder} is in use by a run that is still going. Wait for that one or stop it, and then resume. To run "
        "beside it, choose another folder."
    )
