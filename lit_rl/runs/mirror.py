"""Writing to a store: files are written to the working folder as on any disk, and a `Mirror` uploads them."""

import os
import re
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lit_rl.errors import inform, warn
from lit_rl.runs import patches, store, workspace
from lit_rl.runs.lease import Lease, Superseded
from lit_rl.runs.store import RUNNING, StoreError, mirror_of
from lit_rl.runs.workspace import files_in, is_changed

INTERVAL = 10.0  # seconds between looks for changes, and between renewals of a lease
LONGEST_PAUSE = 300.0  # between attempts in the background, while a store is down
RETRIES = 1.0, 4.0  # seconds before each further attempt, when someone waits for it
LAST = store.INDEX, "config.json", "adapter_config.json"  # Without these, half a checkpoint or model can't be loaded.
# These are unfinished files, locks, and weights on their way to vLLM.
PRIVATE = re.compile(r"(^|/)(\.(?!slurm_job$)|lit_rl-\w+-[0-9a-f]{12}/)")
DELETABLE = re.compile(r"(validations/)?step-[0-9]+\.(ckpt|jsonl)(/[^/]+)?|shard-.*\.pt")
STEADY = threading.RLock()  # This is held while checkpoints appear or vanish on the disk.


class Mirror:
    """Keeps a file or a folder in the store equal to its working copy, until it is closed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._inner = [other for other in RUNNING if other.is_relative_to(root)]  # They have mirrors of their own.
        self._outlined = self._files()
        leases = (file for file in self._outlined if file.name.startswith(".lease-") and is_changed(file))
        self.leases = {file.parent: Lease(file) for file in leases}
        self.superseded: Superseded | None = None
        self._sent: dict[Path, tuple[int, ...]] = {}  # the store's files that are ours to delete, as they were sent
        self._logs: dict[Path, tuple[patches.Ending, int]] = {}  # each one's state there, and its size when whole
        self._retries = list(RETRIES)
        self._workspace = workspace.own()
        self._pushing = threading.Lock()
        self._wake, self._closed = threading.Event(), threading.Event()

    def start(self) -> None:
        RUNNING[self.root] = self
        for work in (self._keep_pushing, self._keep_leases):
            threading.Thread(target=work, name="lit_rl uploads", daemon=True).start()

    def take(self, folder: Path) -> bool:
        """Become the only writer of a folder, or return False if another has written there since it was outlined."""
        if folder not in self.leases and (lease := Lease.take(folder)):
            left = _deletable(folder)
            if all(file.exists() or file.name.startswith("shard-") for file in left):
                self.leases = self.leases | {folder: lease}
                self.adopt(left)
            else:
                lease.renew(ending=True)
        return folder in self.leases

    def adopt(self, files: list[Path]) -> None:
        """Answer for files that earlier writers left, so that the store loses any that the working copy lacks."""
        with self._pushing:
            self._sent = dict.fromkeys(files, ()) | self._sent

    def wake(self) -> None:
        self._wake.set()

    def flush(self, last: bool = False) -> None:
        """Upload all that has changed, and wait for that. Retries that one call has used up are gone for the next."""
        while True:
            try:
                return self._push(last)
            except StoreError:
                if self.superseded or not self._retries:
                    raise
                time.sleep(self._retries.pop(0))

    def release(self, file: Path) -> None:
        """Free the disk of a file that the store has, and that nothing is still writing."""
        with STEADY, suppress(FileNotFoundError):
            if not file.is_symlink() and _state(file) == self._sent.get(file):
                workspace.make_placeholder(file)

    def close(self) -> None:
        """Upload the rest, give up the leases and delete the working copy. What can't be uploaded stays on the disk."""
        try:
            try:
                self.flush(last=True)
            finally:
                self._stop()
        except StoreError as error:
            for lease in self.leases.values() if self.superseded else ():
                lease.file.unlink(missing_ok=True)
            later = f" The next fit on {store.address(self.root)} from this machine uploads it first."
            raise type(error)(
                f"{error}\nWhat was not uploaded lies on this machine, in {workspace.set_aside(self.root)}."
                + (later if self.leases and not self.superseded else "")
            ) from None
        with suppress(StoreError):  # A lease ends by itself too.
            for lease in self.leases.values():
                lease.renew(ending=True)
        if not any(root.is_relative_to(self.root) for root in RUNNING):
            shutil.rmtree(self.root) if self.root.is_dir() else self.root.unlink(missing_ok=True)

    def _stop(self) -> None:
        with self._pushing:
            RUNNING.pop(self.root, None)
            self._closed.set()
            self._wake.set()

    def _keep_pushing(self) -> None:
        pause = INTERVAL
        while not (self.superseded or self._closed.is_set()):
            self._wake.wait(pause)
            self._wake.clear()
            try:
                with suppress(Superseded, FileNotFoundError):  # The run may have deleted a file as it was listed.
                    self._push(last=False)
                pause = INTERVAL
            except (StoreError, OSError) as error:
                if pause == INTERVAL:
                    warn(f"{error} The run goes on, and keeps its files on the disk until they can be uploaded.")
                pause = min(2 * pause, LONGEST_PAUSE)

    def _keep_leases(self) -> None:
        while not self._closed.wait(INTERVAL):
            with suppress(StoreError):
                self._confirm(unless_within=0)

    def _confirm(self, unless_within: float) -> None:
        """Raise unless the folders are still ours."""
        try:
            self._raise_if_superseded()
            for lease in self.leases.values():
                lease.renew(unless_within)
        except Superseded as error:
            self.superseded = error
            raise

    def _raise_if_superseded(self) -> None:
        if self.superseded:
            raise self.superseded

    def _push(self, last: bool) -> None:
        """Upload the logs, then checkpoints from the newest back, then links, and only then delete what is gone."""
        with self._pushing, TemporaryDirectory(prefix=".", dir=self._workspace) as held:
            if self._closed.is_set():
                return
            with STEADY:  # Hard links keep what the run deletes or replaces in mid-upload.
                gone = [file for file in self._sent if not os.path.lexists(file)]
                due = {file: (Path(held, str(n)), _state(file)) for n, file in enumerate(self._due(last))}
                for file, (source, _) in due.items():
                    os.link(file, source, follow_symlinks=False)
            for file, (source, state) in due.items():
                self._confirm(unless_within=INTERVAL)
                self._send(file, source, last)
                self._sent[file] = state
                source.unlink()
                if _checkpoint_of(file):
                    self.release(file)
            # If the leases are missing too, then someone has cleared the disk, and the store has the only copy.
            if gone and self.root.exists() and all(lease.file.exists() for lease in self.leases.values()):
                self._confirm(unless_within=0)
                for file in sorted(gone, key=lambda file: file.name not in LAST):
                    store.remove(file)
                    del self._sent[file]
            self._retries = list(RETRIES)

    def _files(self) -> set[Path]:
        return {file for file in files_in(self.root) if not any(map(file.is_relative_to, self._inner))}

    def _due(self, last: bool) -> list[Path]:
        named = {file: file.relative_to(self.root).as_posix() for file in sorted(self._files())}
        files = [file for file, name in named.items() if file == self.root or not PRIVATE.search(name)]
        for file in set(files) - self._outlined - self._sent.keys():
            if file.lstat().st_size and not is_changed(file):  # A copy of a fetched file has kept its date.
                os.utime(file, follow_symlinks=False)
        due = [file for file in files if self._is_due(file, last)]
        due.sort(key=lambda file: (str(_checkpoint_of(file)), file.name not in LAST), reverse=True)
        return sorted(due, key=lambda file: (file.is_symlink(), bool(_checkpoint_of(file))))

    def _is_due(self, file: Path, last: bool) -> bool:
        """Whether a file has changed since it was sent. At the end, logs are made whole, a killed writer's too."""
        patched = last and patches.folder_of(file).exists() and not store.is_placeholder(file)
        if is_changed(file):
            return patched or _state(file) != self._sent.get(file)
        return patched and file.parent in self.leases

    def _send(self, file: Path, source: Path, last: bool) -> None:
        if source.is_symlink():
            store.write(store.link_of(file), source.readlink().name.encode())
        elif patches.suit(file, source.stat().st_size):
            self._send_log(file, source, last)
        else:
            store.upload(source, file, self._raise_if_superseded)

    def _send_log(self, file: Path, source: Path, last: bool) -> None:
        """Send a patch, or the whole log each time that it has doubled, so that the bytes sent grow only as it does."""
        folder = patches.folder_of(file)
        ending, whole = self._logs.pop(file, (None, 0))  # After a failure, the store's state is unknown.
        if ending and not last and source.stat().st_size < 2 * whole and (patch := ending.patch_to(source)):
            folder.mkdir(exist_ok=True)
            store.write(folder / ending.name, patch[0])
            self._logs[file] = patch[1], whole
            return
        copy = Path(shutil.copyfile(source, source.with_name("log")))  # The run still writes to the source.
        store.upload(copy, file, self._raise_if_superseded)
        if folder.exists():
            store.side_by_side(store.remove, store.listing(folder))
            shutil.rmtree(folder)
        self._logs[file] = patches.Ending.of(copy), copy.stat().st_size


def look(place: str | Path) -> Path:
    """Return a folder's local path, outlined once this machine has uploaded what an earlier run left of it."""
    path = store.local(place)
    if (url := store.url_of(path)) and not mirror_of(path):
        with workspace.leftovers(path) as copies:
            for copy in copies:
                store.URLS[copy] = url
                if (mirror := Mirror(copy)).leases:
                    inform(f"Uploading what an earlier run left of {path}.")
                    try:
                        mirror.start()  # This keeps its leases alive.
                        mirror.close()
                    except Superseded as error:
                        warn(str(error))
        store.outline(path)
    return path


def mirrored(place: str | Path) -> Path:
    """Return a local path to write to. If it stands for a URL, it is uploaded from now until the Trainer's run ends."""
    path = store.local(place)
    if store.url_of(path) and not mirror_of(path):
        Mirror(look(path)).start()
    return path


def flush_all() -> None:
    for mirror in RUNNING.values():
        mirror.flush()


def publish(place: str | Path) -> None:
    """Upload what was written at a URL's local path, and wait for that."""
    if store.url_of(path := store.local(place)):
        mirror = mirror_of(path) or Mirror(path)
        if (path / store.INDEX).exists():  # It may replace a checkpoint whose shards have other names.
            mirror.adopt(_deletable(path))
        mirror.flush() if mirror.root in RUNNING else mirror.close()
        for file in files_in(path):
            if file.suffix in store.WEIGHTS:
                mirror.release(file)


def _deletable(folder: Path) -> list[Path]:
    """Return the store's checkpoints and validations in a folder, with the halves of any."""
    return [file for file in store.listing(folder) if DELETABLE.fullmatch(file.relative_to(folder).as_posix())]


def _checkpoint_of(file: Path) -> Path | None:
    return next((path for path in (file, file.parent) if path.suffix == ".ckpt"), None)


def _state(file: Path) -> tuple[int, ...]:
    found = file.lstat()
    return found.st_ino, found.st_size, found.st_mtime_ns
