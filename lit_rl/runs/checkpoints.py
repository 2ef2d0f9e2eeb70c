"""The folder of a run's checkpoints."""

import itertools
import re
from pathlib import Path

from lit_rl.errors import warn
from lit_rl.runs import atomic
from lit_rl.runs.lock import FolderLock
from lit_rl.runs.mirror import look

UNFINISHED = ".step-"  # what a save leaves behind if it is killed begins so, and ends in .partial


class CheckpointFolder:
    """Holds `step-000020.ckpt` and so on, and the links `last.ckpt` and `best.ckpt`. It needn't exist yet.

    Where several runs share a root, the later ones take the versions `checkpoints-2`, `checkpoints-3`, and so on.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "last.ckpt"
        self.best = path / "best.ckpt"
        self.slurm_job = path / ".slurm_job"  # names the start of the job that took the folder

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:06d}.ckpt"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([0-9]{6,})\.ckpt", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def newest(self) -> Path | None:
        if steps := self.steps():  # a kill can leave the link one checkpoint behind
            return self.of_step(steps[-1])
        return self.last if self.last.exists() else None

    def look_up(self) -> None:
        """Outline this folder and its later versions, if they lie in a store."""
        next(number for number in itertools.count(1) if not look(self._version(number).path).is_dir())

    def versions(self) -> list["CheckpointFolder"]:
        """Return this folder and the versions that later runs took, the newest first."""
        found = [self]
        while (later := self._version(len(found) + 1)).path.is_dir():
            found.insert(0, later)
        return found

    def claim(self, lock: FolderLock) -> "CheckpointFolder":
        """Lock and return the first version that comes after every run's."""
        later = map(self._version, itertools.count(len(self.versions())))
        # The steps are checked again under the lock, since a run may just have saved there and left.
        return next(each for each in later if not each.steps() and lock.take(each.path) and not each.steps())

    def tidy(self, step: int, best: int | None, keep: int | None) -> None:
        """Move the links to these steps, and only then delete all but the best and the `keep` newest checkpoints."""
        _link(self.last, self.of_step(step))
        if best is not None:
            _link(self.best, self.of_step(best))
        steps = [saved for saved in self.steps() if saved <= step]
        for old in steps[:-keep] if keep else []:
            if old != best:
                atomic.remove(self.of_step(old))

    def remove_unfinished(self) -> None:
        """Free the space of saves that were killed."""
        for path in self.path.glob(f"{UNFINISHED}*.partial"):
            atomic.remove(path)

    def _version(self, number: int) -> "CheckpointFolder":
        return CheckpointFolder(self.path.with_name(f"{self.path.name}-{number}")) if number > 1 else self


def _link(path: Path, checkpoint: Path) -> None:
    """Give a checkpoint a second name, unless a real checkpoint, such as a ModelCheckpoint's, has that name."""
    if path.is_symlink() or not path.exists():
        try:
            with atomic.staged(path) as partial:
                partial.symlink_to(checkpoint.name)
        except OSError as error:
            warn(f"Can't make the link {path} ({error.strerror}). ckpt_path='last' works without it.")
