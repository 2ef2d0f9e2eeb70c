"""Where runs lie, and which checkpoint a command means.

The first run lies in the root, `trainer.default_root_dir`, and later ones in `run-2`, `run-3`, ... inside it.
"""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from lit_rl.checkpoints import folders
from lit_rl.errors import require

CONFIG = "config.yaml"
CHECKPOINTS = "checkpoints"


def holds_run(folder: Path) -> bool:
    return (folder / CONFIG).exists() or holds_results(folder)


def holds_results(folder: Path) -> bool:
    return (folder / "metrics.csv").exists() or any((folder / CHECKPOINTS).glob("[!.]*"))


def list_runs(root: Path) -> list[Path]:
    """The newest first."""
    numbered = [folder for folder in root.glob("run-*") if re.fullmatch(r"run-[0-9]+", folder.name)]
    numbered.sort(key=_number, reverse=True)
    return [folder for folder in [*numbered, root] if holds_run(folder)]


def _number(folder: Path) -> int:
    return int(folder.name.removeprefix("run-"))


def claim_folder(root: Path) -> Path:
    """Take the next free folder by creating its config file, which only one of several racing jobs can do."""
    taken = [1 if folder == root else _number(folder) for folder in list_runs(root)]
    for number in itertools.count(max(taken, default=0) + 1):
        folder = root if number == 1 else root / f"run-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / CONFIG).touch(exist_ok=False)
            break
    return folder


def release_folder(folder: Path) -> None:
    """Undo a claim, so that a mistake at start-up doesn't use a folder up."""
    (folder / CONFIG).unlink(missing_ok=True)
    with suppress(OSError):  # it holds other files
        folder.rmdir()


def checkpoint_folders(root: Path) -> list[Path]:
    """The newest first. The root may itself be a folder of checkpoints, or that of a plain Trainer."""
    runs = [*list_runs(root), root]
    return list(dict.fromkeys([*(each for run in runs for each in folders.versions(run / CHECKPOINTS)), root]))


def named_checkpoint(ckpt_path: str) -> Path:
    path = Path(ckpt_path).expanduser()
    require(path.exists(), f"There is no checkpoint at {path}. Give --ckpt_path a checkpoint's path, or 'last'.")
    require(
        not holds_run(path),
        f"{path} is a run's folder, not a checkpoint. Try --ckpt_path {path / CHECKPOINTS / 'last.ckpt'}",
    )
    return path


def run_of(checkpoint: Path) -> Path | None:
    """The run that saved a checkpoint, unless it has been moved."""
    run = Path(os.path.normpath(checkpoint / ".." / ".."))
    return run if checkpoint.parent.name == CHECKPOINTS and (run / CONFIG).exists() else None


def run_to_continue(root: Path, checkpoint: Path) -> Path | None:
    """The checkpoint's run, if it is under this root and going on in it would overwrite no later checkpoint."""
    for run in list_runs(root):
        if checkpoint.parent.resolve() == (run / CHECKPOINTS).resolve():
            newest = folders.newest([run / CHECKPOINTS])
            return run if checkpoint.name == "last.ckpt" or (newest and newest.samefile(checkpoint)) else None
    return None
