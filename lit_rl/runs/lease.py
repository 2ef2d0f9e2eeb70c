"""What takes the place of a lock in a store.

Each writer of a folder creates the next of `.lease-000001`, `.lease-000002` and so on, with a conditional write that
only one can win, and then keeps writing the time into it. A successor waits for no more than `TERM` seconds of silence.
A writer that comes back after that finds the next lease, and writes no more. Clocks decide only how long anyone waits.
"""

import os
import threading
import time
from pathlib import Path
from uuid import uuid4

from lit_rl.runs import store
from lit_rl.runs.workspace import VERSIONS

TERM = 30.0


class Superseded(store.StoreError):
    """Another process has taken over a folder."""


class Lease:
    """A lease that this machine took. Its local file holds the token that the store's must have."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._token = file.read_bytes().split()[0]
        self._renewed = 0.0
        self._renewing = threading.Lock()

    @classmethod
    def take(cls, folder: Path) -> "Lease | None":
        """Take a folder, unless someone else has written to it since it was outlined, or still does."""
        seen = max(folder.glob(".lease-*"), default=folder / ".lease-000000")
        if seen.exists() and not _falls_silent(seen):
            return None
        file, text = _after(seen), b"%b %f" % (uuid4().hex.encode(), time.time())
        try:
            store.write(file, text, mode="create")
        except store.StoreError:
            if (found := store.read(file)) is None:
                raise
            if found != text:  # else the request went through, and only its answer was lost
                return None
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text)
        os.utime(file, (VERSIONS + 1, VERSIONS + 1))  # Whatever clears the disk of old placeholders must take it too.
        return cls(file)

    def renew(self, unless_within: float = 0.0, ending: bool = False) -> None:
        """Show that this writer is alive, or that it is `ending`. Raise if it has a successor."""
        if 0 <= (now := time.time()) - self._renewed < unless_within:
            return
        with self._renewing:
            if store.read(_after(self.file)) is not None or self._token not in (store.read(self.file) or b""):
                raise Superseded(f"Another run has taken over {store.address(self.file.parent)}, or it was deleted.")
            store.write(self.file, b"%b %f" % (self._token, 0 if ending else now))
        self._renewed = now


def _falls_silent(seen: Path) -> bool:
    text = seen.read_bytes()
    deadline = time.monotonic() + min(TERM, float(text.partition(b" ")[2] or 0) + TERM - time.time())
    while store.read(seen) == text:
        if time.monotonic() >= deadline:
            return True
        time.sleep(TERM / 30)
    return False


def _after(file: Path) -> Path:
    return file.with_name(f".lease-{int(file.name.removeprefix('.lease-')) + 1:06d}")
