"""Which checkpoint a run goes on from, when it was not given one by its path. Folders are listed newest first."""

import os
from pathlib import Path

from lit_rl.checkpoints import files, migrations
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.errors import LitRLError, inform, require
from lit_rl.runs import store
from lit_rl.runs.checkpoints import CheckpointFolder
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.mirror import look


def find_last_checkpoint(root: str | Path) -> Path | None:
    """The newest checkpoint in a folder of them, or in the `checkpoints` folders of a Trainer's `default_root_dir`.

    Args:
        root: Where to look. It needn't exist. For a URL, the result is a path that only this process can load.
    """
    root = look(root)
    folders = [CheckpointFolder(root), *RunFolder(root).checkpoints.versions()]
    return next(filter(None, (folder.newest() for folder in folders)), None)


def locate(place: str | Path) -> Path:
    """Return a checkpoint's local path. In a store, it is outlined with the run that saved it."""
    path = store.local(place)
    if path.parent.name == RunFolder(path).checkpoints.path.name:
        look(path.parent.parent)
    return store.outline(path)


def changes(checkpoint: Path, experiment: Experiment) -> dict[str, str]:
    """Return how the experiment differs from the checkpoint's. If that can't be read, its loader will say why."""
    try:
        return experiment.changes_since(Experiment.stored_in(files.peek(checkpoint)))
    except store.StoreError:
        raise
    except LitRLError:
        return {}


def last(candidates: list[CheckpointFolder], experiment: Experiment, fitting: bool) -> Path | None:
    """Return the experiment's newest checkpoint, or else the closest of other experiments', which a fit refuses."""
    others = {}
    for checkpoint in filter(None, (folder.newest() for folder in candidates)):
        if not (found := changes(checkpoint, experiment)):
            return checkpoint
        others[checkpoint] = found
    if not others:
        return None
    closest = min(others, key=lambda checkpoint: len(others[checkpoint]))
    message = f"The last checkpoint, {closest}, is from another experiment, with {'; '.join(others[closest].values())}."
    require(
        not fitting,
        f"{message} To start afresh, give this one its own default_root_dir. To go on from those weights in a new "
        "folder, set ckpt_path to that path.",
    )
    inform(message)
    return closest


def best(newest: Path) -> Path:
    """Return the best checkpoint of the run whose newest is this one."""
    folder = CheckpointFolder(newest.parent)
    # The checkpoint knows better than the link, which a kill can leave behind and some file systems can't make.
    noted = files.peek(newest).get("callbacks", {}).get("Checkpoints", {}).get("best")
    found = folder.of_step(noted["step"]) if noted else folder.best
    require(
        found.exists(),
        f"{folder.path} has no best checkpoint. A run keeps one only if its validation logs what Checkpoints "
        "monitors, which is val/reward by default. Set ckpt_path to 'last'.",
    )
    inform(f"The best checkpoint is {found}")
    return found


def of_run(path: Path, which: str | None) -> Path:
    """Return the "best" or the "last" checkpoint of a run's folder, or without `which`, a checkpoint's own path."""
    newest = RunFolder(path).checkpoints.newest()
    if which is None:
        require(not newest, f"{path} is a run's folder. Add --ckpt_path best, or --ckpt_path last.")
        unplaced = str(path) in ("best", "last") and not path.exists()
        require(not unplaced, f"Name the run's folder in place of '{path}', and add --ckpt_path {path}.")
        return path
    if newest is None:
        raise LitRLError(f"{path} is no run's folder with a checkpoint. Name one, or a checkpoint without --ckpt_path.")
    return best(newest) if which == "best" else newest


def note_slurm_job(folder: CheckpointFolder) -> None:
    """Mark a folder of checkpoints as taken by this start of this job."""
    if "SLURM_JOB_ID" in os.environ:
        folder.slurm_job.write_text(" ".join(_this_start()))


def requeued(candidates: list[CheckpointFolder], experiment: Experiment) -> Path | None:
    """Return the newest checkpoint of this very run, if SLURM has restarted its job.

    Other jobs may share the root, and a job may hold several runs, which take their folders again in the same order.
    """
    job, restarts = _this_start()
    for folder in reversed(candidates) if restarts != "0" else ():
        its_job, _, its_restarts = migrations.slurm_job(folder).partition(" ")
        checkpoint = folder.newest()
        if checkpoint and its_job == job and its_restarts != restarts and not changes(checkpoint, experiment):
            return checkpoint
    return None


def _this_start() -> tuple[str, str]:
    return os.environ.get("SLURM_JOB_ID", "none"), os.environ.get("SLURM_RESTART_COUNT", "0")
