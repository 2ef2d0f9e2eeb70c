"""The folder of a run's checkpoints: `step-000020.ckpt` and so on, and the links `last.ckpt` and `best.ckpt`."""

import itertools
import re
from pathlib import Path

from lit_rl.checkpoints import files
from lit_rl.errors import warn
from lit_rl.runs.lock import FolderLock

LAST = "last.ckpt"
BEST = "best.ckpt"


def find_last_checkpoint(root: str | Path) -> Path | None:
    """The newest checkpoint in a folder of them, or in the `checkpoints` folders of a Trainer's `default_root_dir`.

    Args:
        root: Where to look. It needn't exist.
    """
    root = Path(root)
    return newest([root, *versions(root / "checkpoints")])


def newest(folders: list[Path]) -> Path | None:
    """The newest checkpoint of the first folder that has any."""
    for folder in folders:
        if steps := saved_steps(folder):  # not the link, which a kill can leave one behind
            return step_path(folder, steps[-1])
        if (folder / LAST).exists():
            return folder / LAST
    return None


def step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.ckpt"


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-([0-9]{6,})\.ckpt", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def versions(folder: Path) -> list[Path]:
    """`folder` and the `folder-2`, `folder-3`, ... that later runs took, the newest first."""
    found = [folder]
    while (later := _version(folder, len(found) + 1)).is_dir():
        found.insert(0, later)
    return found


def claim(folder: Path, lock: FolderLock) -> Path:
    """Lock the first version of a folder that comes after every run's."""
    for number in itertools.count(len(versions(folder))):
        found = _version(folder, number)
        if not saved_steps(found) and lock.take(found) and not saved_steps(found):  # a run may just have left it
            break
    return found


def link(name: str, checkpoint: Path) -> None:
    """Give a checkpoint a second name, unless a real one (a ModelCheckpoint's) has it."""
    path = checkpoint.with_name(name)
    if path.is_symlink() or not path.exists():
        try:
            with files.staged(path) as partial:
                partial.symlink_to(checkpoint.name)
        except OSError as error:
            warn(f"Can't make the link {path} ({error.strerror}). ckpt_path='last' works without it.")


def remove_unfinished(folder: Path) -> None:
    """Free the space of saves that were killed."""
    for path in folder.glob(".step-*.partial"):
        files.remove(path)


def _version(folder: Path, number: int) -> Path:
    return folder.with_name(f"{folder.name}-{number}") if number > 1 else folder
