"""Where runs lie, and what each one's folder holds.

The command line's first run lies in the root, `trainer.default_root_dir`, and later ones in `run-2`, `run-3`, and so
on inside it.
"""

import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lit_rl.runs import atomic, journal, patches, store
from lit_rl.runs.checkpoints import CheckpointFolder
from lit_rl.runs.lock import FolderLock

if TYPE_CHECKING:
    from lightning import Trainer


class RunFolder:
    """The files of one run. Any of them may be missing, or still growing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.episodes = self.path / "episodes.jsonl"
        self.health = self.path / "health.jsonl"
        self.validations = self.path / "validations"
        self.thumbnails = self.path / "thumbnails"
        self.checkpoints = CheckpointFolder(self.path / "checkpoints")

    @classmethod
    def of_trainer(cls, trainer: "Trainer") -> "RunFolder | None":
        """Return the folder of the CSV logger, else of another logger, else a root that the user chose."""
        from lightning.pytorch.loggers import CSVLogger  # here, so that the report needs no torch

        tables = [logger for logger in trainer.loggers if isinstance(logger, CSVLogger)]
        folders = [logger.log_dir for logger in [*tables[-1:], *trainer.loggers]]  # the command line adds its own last
        if Path(trainer.default_root_dir).resolve() != Path.cwd():
            folders.append(trainer.default_root_dir)
        return next((cls(folder) for folder in folders if folder and "://" not in str(folder)), None)

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunFolder | None":
        """Return the run that saved a checkpoint, unless the checkpoint has been moved."""
        run = cls(os.path.normpath(checkpoint / ".." / ".."))
        return run if checkpoint.parent.name == run.checkpoints.path.name and run.config.exists() else None

    def fetch(self) -> None:
        """Download the run's files if it lies in a store, with any log that a callback might add to, but no weights."""
        if store.url_of(self.path):
            others = [config.parent for config in self.path.glob(f"*/**/{self.config.name}")]
            logs = (file for file in self.path.glob("*/**/*") if patches.is_log(file))
            own = (file for file in logs if not any(map(file.is_relative_to, others)))
            files = [*self.path.glob("*"), *self.thumbnails.glob("*"), *own]
            store.fill(file for file in files if file.suffix not in store.WEIGHTS)

    def validation(self, step: int) -> Path:
        """Return the file of each prompt's outcome in the validation after a step."""
        return self.validations / f"step-{step:06d}.jsonl"

    def thumbnail(self, name: str) -> Path:
        """Return the file of the picture that `episodes` names by this hash."""
        return self.thumbnails / f"{name}.jpg"

    def validated_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([0-9]{6,})\.jsonl", path.name) for path in self.validations.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def is_taken(self) -> bool:
        return self.config.exists() or self.has_results()

    def has_results(self) -> bool:
        return self.metrics.exists() or self.validations.exists() or any(self.checkpoints.path.glob("[!.]*"))

    def has_events(self) -> bool:
        return any(self.path.glob("events.out.tfevents.*"))

    def can_be_reported(self) -> bool:
        return any(map(Path.exists, (self.config, self.metrics, self.episodes, self.health))) or self.has_events()

    def copy_journals(self, origin: "RunFolder") -> None:
        for theirs, ours in ((origin.episodes, self.episodes), (origin.health, self.health)):
            if theirs.exists():
                journal.append(ours, journal.read(theirs))
        if origin.thumbnails.exists():
            shutil.copytree(origin.thumbnails, self.thumbnails, dirs_exist_ok=True)

    def rewind_validations(self, origin: "RunFolder", step: int) -> None:
        """Keep the validations that a run had made by a step, and no later ones. The run may be this one."""
        for later in (each for each in self.validated_steps() if each > step):
            self.validation(later).unlink()
        for earlier in (each for each in origin.validated_steps() if each <= step):
            if not self.validation(earlier).exists():
                with atomic.writing(self.validation(earlier)) as file:
                    file.write(origin.validation(earlier).read_bytes())

    def give_back(self) -> None:
        """Undo `claim_run` if the run has no results, so that a mistake at start-up doesn't use a folder up."""
        if not self.has_results():
            self.config.unlink(missing_ok=True)
            with suppress(OSError):  # it holds other files
                self.path.rmdir()


def list_runs(root: Path) -> list[Path]:
    """Return the folders of the runs under a root, the newest first."""
    numbered = [folder for folder in root.glob("run-*") if re.fullmatch(r"run-[0-9]+", folder.name)]
    return [folder for folder in [*sorted(numbered, key=_number, reverse=True), root] if RunFolder(folder).is_taken()]


def claim_run(root: Path, lock: FolderLock) -> RunFolder:
    """Lock the next free folder and create its config file, which only one of several racing jobs can do."""
    taken = [1 if folder == root else _number(folder) for folder in list_runs(root)]
    for number in itertools.count(max(taken, default=0) + 1):
        run = RunFolder(root if number == 1 else root / f"run-{number}")
        with suppress(FileExistsError):
            if not run.config.exists() and lock.take(run.path):
                run.path.mkdir(parents=True, exist_ok=True)
                run.config.touch(exist_ok=False)
                break
    return run


def run_to_continue(root: Path, checkpoint: Path) -> RunFolder | None:
    """Return the checkpoint's run, if it is under this root and going on in it would overwrite no later checkpoint."""
    for run in map(RunFolder, list_runs(root)):
        if checkpoint.parent.resolve() == run.checkpoints.path.resolve():
            newest = run.checkpoints.newest()
            is_newest = checkpoint.name == run.checkpoints.last.name or (newest and newest.samefile(checkpoint))
            return run if is_newest else None
    return None


def checkpoint_folders(root: Path) -> list[CheckpointFolder]:
    """Return the folders of checkpoints under a root, the newest first. It may be one itself, or a plain Trainer's."""
    runs = map(RunFolder, [*list_runs(root), root])
    folders = {folder.path: folder for run in runs for folder in run.checkpoints.versions()}
    return [*folders.values(), CheckpointFolder(root)]


def _number(folder: Path) -> int:
    return int(folder.name.removeprefix("run-"))
