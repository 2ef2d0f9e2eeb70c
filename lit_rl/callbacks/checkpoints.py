"""When to save a run, and which of its checkpoints to keep."""

from functools import partial
from math import isnan
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import LightningModule, Trainer

from lit_rl.callbacks.rescue import Rescue
from lit_rl.chat import PromptTooLong
from lit_rl.checkpoints import files, resuming
from lit_rl.checkpoints.experiment import Experiment, has_other_rows
from lit_rl.checkpoints.position import Position
from lit_rl.errors import LitRLError, RolloutAbandoned, inform, require, summarise, warn
from lit_rl.integration import fit_loop
from lit_rl.integration.ckpt_path import LastFinder
from lit_rl.ranks import Ranks
from lit_rl.runs import mirror, store
from lit_rl.runs.checkpoints import CheckpointFolder
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.lock import FolderLock, in_use


class Checkpoints(LastFinder):
    """Saves between rollouts: at regular steps, at a best validation, at the end, and when a run is cut short.

    It is a ModelCheckpoint only so that the Trainer's `ckpt_path="last"` and `"best"` ask it.

    Args:
        every_n_steps: Rollouts between regular checkpoints. None saves only on the other occasions.
        keep_last: How many of the newest checkpoints to keep, besides the best. None keeps all.
        monitor: The validation metric that decides the best checkpoint. None keeps no best. Where validation scores
            preference pairs, the default stands for `val/accuracy`.
        mode: Whether the best is the highest or the lowest.
        dirpath: The folder, or its URL. By default, `checkpoints` in the Trainer's `default_root_dir`. If it holds
            another run's checkpoints, this run takes `checkpoints-2`, and so on.
    """

    def __init__(
        self,
        every_n_steps: int | None = 20,
        keep_last: int | None = 2,
        monitor: str | None = "val/reward",
        mode: Literal["max", "min"] = "max",
        dirpath: str | Path | None = None,
    ) -> None:
        for name, count in (("every_n_steps", every_n_steps), ("keep_last", keep_last)):
            require(count is None or count >= 1, f"{name} must be at least 1, or None, not {count}.")
        require(mode in ("max", "min"), f"mode must be 'max' or 'min', not {mode!r}.")
        super().__init__(monitor=monitor, mode=mode)
        self.dirpath = dirpath and store.address(store.local(dirpath).resolve())
        self.every_n_steps = every_n_steps
        self.keep_last = keep_last
        self._given_folder = self.dirpath
        self._folder: CheckpointFolder | None = None  # chosen at the first save, unless the run goes on in its old one
        self._lock = FolderLock()  # only the first rank takes it
        self._holds_folder = False
        self._saved: Position | None = None
        self._attempted: Position | None = None
        self._updating: tuple[int, int] | None = None  # the finished epochs and batches at the latest update
        self._rescue: Rescue | None = None  # while the module holds a run that is worth saving
        self._best: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return "Checkpoints"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        best = state_dict["best"]
        comparable = best and (best["monitor"], best["mode"]) == (self.monitor, self.mode)
        if comparable and self._folder and best["step"] in self._folder.steps():
            self._best = best
            self._publish_paths()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Settle the default monitor, and leave out ModelCheckpoint's choice of a folder."""
        if self.monitor == "val/reward" and getattr(pl_module, "validates_on_pairs", False):
            self.monitor = "val/accuracy"

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._lock.release()
        self._holds_folder = False
        self._attempted = self._updating = self._rescue = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Go on in the checkpoint's folder, unless that would overwrite later ones or another experiment's."""
        path = store.local(trainer.ckpt_path or "")
        position = Position(**checkpoint["lit_rl"]["position"])
        folder = CheckpointFolder(path.parent.resolve())
        ours = any(folder.path == version.path for version in self._first_folder(trainer).versions())
        steps = folder.steps()
        experiment = _experiment(trainer)
        changes = experiment.changes_since(Experiment.stored_in(checkpoint))
        if not experiment.data and has_other_rows(getattr(trainer, "datamodule", None), checkpoint):
            changes.setdefault("data", "other rows")  # rows in memory have no name to compare
        if changes:
            inform(f"{path} is from a run with {'; '.join(changes.values())}. This one saves to a folder of its own.")
        newest = path.name == folder.last.name or position.step >= max(steps, default=0)
        goes_on = trainer.strategy.broadcast(ours and newest and not changes)
        self._folder = self._hold(trainer, folder) if goes_on else None
        self._saved = position if goes_on and position.step in steps else None
        self._best = {}
        self._publish_paths()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rescue = Rescue(trainer)
        if store.is_remote(self._given_folder or store.address(Path(trainer.default_root_dir))):
            self._own_folder(trainer)  # At the first save, the store may be down.

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._updating = fit_loop.finished(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # A save waits for a validation that follows its step. A timed validation may be due on one rank's clock only.
        if self._regular(trainer) and not trainer.strategy.broadcast(Position.of(trainer).validation_due):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            saved_before_it = self._saved is not None and self._saved.step == trainer.global_step
            if self._note_best(trainer) or self._regular(trainer) or saved_before_it:
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save if the run ends here, since in `on_train_end` WeightAveraging overwrites the trained weights."""
        limits = {trainer.max_steps - trainer.global_step, (trainer.max_epochs or -1) - trainer.current_epoch - 1}
        if trainer.strategy.broadcast(trainer.should_stop or 0 in limits):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save, unless a step's updates have begun and not ended."""
        collecting = trainer.validating or getattr(pl_module, "collecting", False)
        on_every_rank = isinstance(exception, RolloutAbandoned | (LitRLError if collecting else PromptTooLong))
        try:
            if self._rescue and self._updating != fit_loop.finished(trainer):
                save = partial(self._save_at_last, trainer)
                if on_every_rank:
                    save()
                else:
                    self._rescue.attempt(save)
        except Exception as error:  # it must not hide why the run ends
            warn(str(error) if isinstance(error, LitRLError) else f"Can't save the run as it ends: {summarise(error)}")
        finally:
            self.teardown(trainer, pl_module, "")

    def find_last(self, trainer: Trainer) -> Path | None:
        if self._folder:
            mirror.look(self._folder.path)
            return self._folder.newest()
        candidates = self._first_folder(trainer).versions()
        return resuming.last(candidates, _experiment(trainer), fitting=trainer.state.fn == "fit")

    def find_best(self, trainer: Trainer) -> Path | None:
        if self.best_model_path:  # This Trainer has run, and Lightning takes that.
            return None
        if (newest := self.find_last(trainer)) is None:
            folder = self._first_folder(trainer).path
            raise LitRLError(f"There is no checkpoint in {folder}. Set default_root_dir, or give ckpt_path a path.")
        return resuming.best(newest)

    def find_requeued(self, trainer: Trainer) -> Path | None:
        if trainer.global_step:  # this Trainer goes on with its own fit
            return None
        return resuming.requeued(self._first_folder(trainer).versions(), _experiment(trainer))

    def _first_folder(self, trainer: Trainer) -> CheckpointFolder:
        path = self._given_folder or RunFolder(mirror.look(trainer.default_root_dir)).checkpoints.path
        folder = CheckpointFolder(store.local(path).resolve())
        if self._given_folder:
            folder.look_up()
        return folder

    def _own_folder(self, trainer: Trainer) -> CheckpointFolder:
        if not (self._folder and self._holds_folder):
            self._folder = self._hold(trainer, self._folder)
        return self._folder

    def _hold(self, trainer: Trainer, folder: CheckpointFolder | None) -> CheckpointFolder:
        """Lock that folder, or else a new one, until the run ends. Every rank must call it."""
        first = Ranks.of_process().rank == 0
        if folder:
            require(trainer.strategy.broadcast(first and self._lock.take(folder.path)), in_use(folder.path))
        else:
            folder = self._first_folder(trainer)
            folder = folder.claim(self._lock) if first else folder
        folder = CheckpointFolder(mirror.mirrored(trainer.strategy.broadcast(store.address(folder.path))))
        files.on_first_rank(partial(resuming.note_slurm_job, folder), folder.path)
        self._holds_folder = True
        return folder

    def _regular(self, trainer: Trainer) -> bool:
        return self.every_n_steps is not None and trainer.global_step % self.every_n_steps == 0

    def _note_best(self, trainer: Trainer) -> bool:
        """Remember this validation if it is the best so far, and return whether it is."""
        if self.monitor is None:
            return False
        if self.monitor not in trainer.callback_metrics:
            logged = ", ".join(name for name in trainer.callback_metrics if name.startswith("val/"))
            warn(f"Checkpoints keeps no best, as validation logged no {self.monitor}. Set monitor to one of: {logged}")
            return False
        if not self._best and self.monitor in getattr(trainer.lightning_module, "relative_metrics", ()):
            warn(
                f"Checkpoints keeps no best, as {self.monitor} includes a reward with per_group or whole_batch, and "
                "ranks can't tell two policies apart. Set monitor to an absolute score: val/metrics/<name> for one of "
                "val_metrics, or val/rewards/<name> for a reward that grades each completion on its own merits."
            )
            return False
        score = float(trainer.callback_metrics[self.monitor])
        sign = 1 if self.mode == "max" else -1
        if isnan(score) or (self._best and sign * score < sign * self._best["score"]):  # a tie goes to the later step
            return False
        self._best = {"step": trainer.global_step, "score": score, "monitor": self.monitor, "mode": self.mode}
        return True

    def _save(self, trainer: Trainer) -> None:
        position = Position.of(trainer)
        if position.step == 0 or position == self._saved or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._attempted = position
        folder = self._own_folder(trainer)
        self.dirpath = str(folder.path)
        path = folder.of_step(position.step)
        files.on_first_rank(folder.remove_unfinished, path)
        trainer.save_checkpoint(path, weights_only=False)
        self._saved = position
        self._publish_paths()
        with mirror.STEADY:
            files.on_first_rank(partial(folder.tidy, position.step, self._best.get("step"), self.keep_last), path)
        if uploader := store.mirror_of(path):
            uploader.wake()
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)

    def _save_at_last(self, trainer: Trainer) -> None:
        position = Position.of(trainer)
        if position != self._attempted:  # else it is saved, or that save is what failed
            self._save(trainer)
        mirror.flush_all()  # The other ranks wait only until this returns.
        if position == self._saved:
            inform(f"Step {position.step} is saved. To go on, resume with ckpt_path 'last'.")

    def _publish_paths(self) -> None:
        """Set the attributes that Lightning and its loggers read."""
        folder = self._folder
        self.dirpath = store.address(folder.path) if folder else self._given_folder
        self.last_model_path = store.address(folder.of_step(self._saved.step)) if folder and self._saved else ""
        self.best_model_path = self.last_model_path  # as in Lightning, while no metric has chosen another
        self.best_model_score = None
        if folder and self._best:
            self.best_model_path = store.address(folder.of_step(self._best["step"]))
            self.best_model_score = torch.tensor(self._best["score"], device="cpu")


def _experiment(trainer: Trainer) -> Experiment:
    return Experiment.of(trainer.lightning_module, getattr(trainer, "datamodule", None))
