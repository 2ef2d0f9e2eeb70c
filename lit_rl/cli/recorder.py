"""The callback that gives a run its folder, and keeps its config, metrics and validations there across resumes."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, cast

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rl.callbacks.summary import is_whole_validation
from lit_rl.checkpoints import resuming
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.checkpoints.migrations import CHANGED_DEFAULTS
from lit_rl.cli import config_text
from lit_rl.cli.loggers import Dashboard, MetricsCSV
from lit_rl.errors import inform, require
from lit_rl.integration.attaching import set_root_dir
from lit_rl.modules.base import RLModule
from lit_rl.modules.settings import OF_THE_CRITIC
from lit_rl.runs import atomic, store
from lit_rl.runs.folder import RunFolder, claim_run, run_to_continue
from lit_rl.runs.lock import FolderLock, in_use
from lit_rl.runs.metrics import read_history
from lit_rl.runs.outcomes import write_outcomes


class Recorder(Callback):
    """Records a run. It must be the first callback, since the others take its folder from `default_root_dir`.

    Args:
        root: The path or URL of the folder that holds the runs.
        config_file: The text of a config that repeats the run.
        settings: The value of every setting, with keys hidden.
        checkpoint: What the run resumes from, if anything.
        newest: Whether that was asked for as the newest one, and not by its path.
    """

    def __init__(
        self, root: str, config_file: str, settings: dict[str, Any], checkpoint: str | None, newest: bool
    ) -> None:
        self.given = root, checkpoint
        self.config_file = config_file
        self.config = self.saved_config = config_text.dump(settings)
        self.newest = newest
        self.lock = FolderLock()  # only the first rank takes it
        logger = settings["trainer"]["logger"]  # the user's own replaces TensorBoard, and `False` drops the CSV too
        self.wants_csv = logger is not False
        self.wants_dashboard = logger is None or logger is True
        self.claimed: RunFolder | None = None
        self.last_metrics: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        root, checkpoint = self.given
        self.root, self.checkpoint = store.local(root), store.local(checkpoint) if checkpoint else None
        # One rank chooses and tells the rest, which works under any launcher.
        folder, free = self._choose_folder(trainer) if trainer.is_global_zero else (RunFolder(self.root), False)
        place, free = trainer.strategy.broadcast((store.address(folder.path), free))
        self.folder = RunFolder(store.local(place))
        require(free, in_use(self.folder.path))
        set_root_dir(trainer, self.folder.path)
        self.csv = MetricsCSV(self.folder.path)
        self.dashboard = Dashboard(self.folder.path)
        if self.claimed:
            for logger in trainer.loggers:
                logger.log_hyperparams(dict(_settings(yaml.safe_load(self.config))))
        trainer.loggers = [*trainer.loggers, *[self.dashboard] * self.wants_dashboard, *[self.csv] * self.wants_csv]

    def _choose_folder(self, trainer: Trainer) -> tuple[RunFolder, bool]:
        """Return the run's folder, and whether it is free of other runs."""
        experiment = Experiment.of(trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
        own = self.checkpoint and not resuming.changes(self.checkpoint, experiment)
        folder = run_to_continue(self.root, self.checkpoint) if self.checkpoint and own else None
        # A run that is still going may have saved again since `last` was looked up.
        wanted = folder or (RunFolder.of_checkpoint(self.checkpoint) if self.checkpoint and self.newest else None)
        if wanted and not self.lock.take(wanted.path):
            return wanted, False
        if not folder:
            folder = self.claimed = claim_run(self.root, self.lock)
            atomic.write_text(folder.config, self.config_file)
        return folder, True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now is the checkpoint known to load, so a failed resume leaves the run's files as they were.
        if self.checkpoint is None or not trainer.is_global_zero:
            return
        inform(f"Resuming after step {trainer.global_step} from {self.checkpoint}, in {self.folder.path}")
        origin = RunFolder.of_checkpoint(self.checkpoint)
        for change in changed_settings(self.saved_config, self.config, _supplied(cast(RLModule, pl_module))):
            inform(f"  changed {change}")
        if origin and self.claimed:
            origin.fetch()
            self.folder.copy_journals(origin)  # their callbacks cut them short
        atomic.write_text(self.folder.config, self.config_file)
        self.folder.rewind_validations(origin or self.folder, trainer.global_step)
        if self.wants_csv:
            self._rewind(trainer, origin or self.folder)

    def _rewind(self, trainer: Trainer, origin: RunFolder) -> None:
        """Make the logs end at the checkpoint's step."""
        step = trainer.global_step
        history = {past: metrics for past, metrics in read_history(origin.path).items() if past <= step}
        self.csv.file.rewrite(history)
        if not self.claimed:
            self.dashboard.continue_after(step)
        elif self.wants_dashboard:
            for past, metrics in history.items():
                self.dashboard.log_metrics(metrics, past)

        # Lightning saves a step's checkpoint before it logs the step, and the process may have ended in between.
        unlogged = {name: value for name, value in self.last_metrics.items() if name not in history.get(step, {})}
        if unlogged:
            for logger in trainer.loggers:
                logger.log_metrics(unlogged, step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.last_metrics = {name: float(value) for name, value in outputs["metrics"].items() if name != "step"}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        outcomes = cast(RLModule, pl_module).last_outcomes
        if trainer.is_global_zero and is_whole_validation(trainer) and any(outcome.rewards for outcome in outcomes):
            write_outcomes(self.folder.validation(trainer.global_step), outcomes)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.lock.release()
        if self.claimed:
            self.claimed.give_back()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.lock.release()

    def state_dict(self) -> dict[str, Any]:
        return {"last_metrics": self.last_metrics, "config": self.config}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_metrics = state_dict["last_metrics"]
        self.saved_config = state_dict["config"]


def changed_settings(old_config: str, new_config: str, supplied: dict[str, Any]) -> list[str]:
    """Describe each setting that differs. One that is no longer given counts with the value `supplied` for it."""
    old, new = (dict(_settings(yaml.safe_load(config))) for config in (old_config, new_config))
    new |= {key: value for key, value in supplied.items() if old.get(key) is not None and new.get(key) is None}
    # A switch that the old config lacks changes nothing while it is off.
    keys = [key for key in old | new if key not in CHANGED_DEFAULTS and (key in old or new[key] is not False)]
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in keys if old.get(key) != new.get(key)]


def _supplied(module: RLModule) -> dict[str, Any]:
    """Return the settings that come from the checkpoint, or from other settings, unless they are given."""
    settings = module.settings
    model: dict[str, Any] = {name: asdict(getattr(settings, name)) for name in ("sampling", "val_sampling")}
    model |= {name: getattr(settings, name, None) for name in ("lr", *OF_THE_CRITIC)}
    model["advantage"] = settings.began_with.lambdas
    model["limits"] = {"max_turns": settings.limits.turns_for(settings.environment or object)}
    return dict(_settings({"model": model}))


def _settings(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each setting under the name that it has on the command line."""
    if isinstance(config, list) and any(isinstance(item, dict) for item in config):
        config = dict(enumerate(config))
    if isinstance(config, dict):
        for key, value in config.items():
            yield from _settings(value, path if key == "init_args" else (*path, str(key)))
    else:
        yield ".".join(path), config
