"""`fit`, `validate`, `test` and `predict`: LightningCLI, with defaults that suit reinforcement learning."""

import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_rl.backends.hardware import default_precision
from lit_rl.callbacks import Checkpoints, EpisodeLog, Progress, SampleLog, Summary
from lit_rl.checkpoints import resuming
from lit_rl.checkpoints.experiment import Experiment
from lit_rl.cli import api_keys, config_text
from lit_rl.cli.mistakes import causes
from lit_rl.cli.noise import quiet_libraries
from lit_rl.cli.parsing import Parser, shorten
from lit_rl.cli.predictions import PredictionWriter, begins_predictions
from lit_rl.cli.recorder import Recorder
from lit_rl.cli.survey import SurveyWriter
from lit_rl.credentials import hide
from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import SOURCES
from lit_rl.data.reading import names_file
from lit_rl.errors import LitRLError, require
from lit_rl.modules.base import RLModule
from lit_rl.modules.checks import check_strategy_name
from lit_rl.paths import output_file
from lit_rl.runs import mirror, store
from lit_rl.runs.folder import RunFolder, checkpoint_folders
from lit_rl.runs.outcomes import begins_outcomes

TRAINER_DEFAULTS = {
    "default_root_dir": "runs/default",
    "log_every_n_steps": 1,
    "num_sanity_val_steps": -1,  # all of it: the sanity check is the validation before training
    "check_val_every_n_epoch": None,  # so that an integer val_check_interval counts rollouts across epochs
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # the Recorder logs the settings, and not only the module's
}


def run(command: str, description: str, arguments: list[str]) -> None:
    with quiet_libraries():
        cli = parse(command, description, arguments)
        try:
            cli.run()
        except MisconfigurationException as error:
            raise LitRLError(str(error)) from error
        except ValueError as error:
            if "`val_check_interval`" not in str(error):  # the one setting that Lightning checks this late
                raise
            raise LitRLError(str(error).strip()) from error


def parse(command: str, description: str, arguments: list[str], kind: "type[CLI] | None" = None) -> "CLI":
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # the user's rewards and environments, as under `python -m`
    try:
        return (kind or CLI)(command, description, _with_local_configs(arguments))
    except Exception as error:  # nothing has run yet, so the config is at fault
        ours = next((cause for cause in causes(error) if isinstance(cause, LitRLError)), None)
        raise LitRLError(str(ours) if ours else shorten(str(error))) from error


def _with_local_configs(arguments: list[str]) -> list[str]:
    """Return the arguments with a downloaded file in place of each config's URL."""
    parts = [part for each in arguments for part in (each.split("=", 1) if each.startswith("--config=") else [each])]
    return [
        str(store.fetch(part)) if flag in ("-c", "--config") and store.is_remote(part) else part
        for flag, part in pairwise(["", *parts])
    ]


class CLI(LightningCLI):
    """Parses the arguments of one command and builds its module, data and Trainer. Loads and writes nothing."""

    def __init__(self, command: str, description: str, arguments: list[str]) -> None:
        self.command = command
        super().__init__(
            RLModule,
            RLDataModule,
            subclass_mode_model=True,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lit-rl {command}",
                "usage": "%(prog)s -c CONFIG [-c CONFIG ...] [--SETTING VALUE ...]",
                "description": f"{description} `--model.help GRPO` and `--model.help PPO` list the model's settings, "
                "and `--SETTING.help CLASS` those of another class.",
                "exit_on_error": False,
                "dump_header": None,
            },
            args=arguments,
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, or 'last' or 'best' for that of this experiment's newest run under "
            "trainer.default_root_dir. With 'last' and no checkpoint yet, fit starts afresh.",
        )
        if self.command == "predict":
            parser.add_argument("-o", "--output", type=str, default="predictions.jsonl", help="The file to write.")
        elif self.command in ("validate", "test"):
            parser.add_argument(
                "-o", "--output", type=str | None, help="A file for each prompt's episodes and pass rate."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning's warns whenever `args` is given

    def before_instantiate_classes(self) -> None:
        strategy = self.config.trainer.strategy
        check_strategy_name(getattr(strategy, "class_path", str(strategy)))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = dict(self.config_init.trainer.items(branches=True, nested=False))
        root = mirror.look(settings["default_root_dir"] or ".")
        self.checkpoint = self._find_checkpoint(root)

        if settings["precision"] is None and not _includes(settings["plugins"], Precision):
            precision = default_precision(settings["accelerator"])
            refused = precision == "16-mixed" and isinstance(settings["strategy"], ModelParallelStrategy)
            settings["precision"] = self.config.trainer.precision = "32-true" if refused else precision
        interval = settings["val_check_interval"]
        require(
            not isinstance(interval, int) or interval >= 1,
            "trainer.val_check_interval must be at least 1. For no validation, set trainer.limit_val_batches to 0.",
        )
        if isinstance(interval, float | None):  # a share of an epoch
            settings["check_val_every_n_epoch"] = settings["check_val_every_n_epoch"] or 1

        settings["callbacks"] = self._callbacks(root, settings)
        if settings["logger"] is None or settings["logger"] is True:
            settings["logger"] = False  # the Recorder adds ours, once the run has a folder
        return Trainer(**settings)

    def _find_checkpoint(self, root: Path) -> Path | None:
        given = self.config.ckpt_path
        fitting = self.command == "fit"
        folders = checkpoint_folders(root)
        experiment = Experiment.of(self.model, self.datamodule)
        if fitting and (checkpoint := resuming.requeued(folders, experiment)):
            return checkpoint
        if given not in ("last", "best"):
            return None if given is None else _named_checkpoint(given)
        checkpoint = resuming.last(folders, experiment, fitting)
        require(
            checkpoint or (fitting and given == "last"),
            f"There is no checkpoint under {root}. Set --trainer.default_root_dir, or give --ckpt_path a path.",
        )
        return resuming.best(checkpoint) if checkpoint and given == "best" else checkpoint

    def _callbacks(self, root: Path, settings: dict[str, Any]) -> list[Callback]:
        given = _as_list(settings["callbacks"])
        defaults: list[type[Callback]] = [Summary, EpisodeLog, SampleLog] if self.command == "fit" else [Summary]
        if settings["enable_progress_bar"] is not False and not _includes(given, ProgressBar):
            defaults.insert(0, Progress)
        callbacks = [*given, *(default() for default in defaults if not _includes(given, default))]

        require(
            not any(isinstance(callback, Checkpoints) and callback.dirpath for callback in given),
            "A run's checkpoints lie in its folder, where --ckpt_path last looks. Set trainer.default_root_dir instead "
            "of Checkpoints' dirpath.",
        )
        # Every command does this, since hiding the keys also makes them known in any later text.
        shown = hide(self.parser.resolved(self._run_config()))  # type: ignore[attr-defined]
        if self.command == "fit":
            newest = self.config.ckpt_path in (None, "last")
            return [Recorder(store.address(root), self.saved_config(), shown, self._ckpt_path, newest), *callbacks]
        if self.command == "predict":
            return [*callbacks, PredictionWriter(self._output("predictions", begins_predictions))]
        if self.config.get("output"):
            return [*callbacks, SurveyWriter(self._output("validation results", begins_outcomes))]
        return callbacks

    def saved_config(self) -> str:
        """Return the text of a config that repeats this run from its beginning, and holds no key."""
        text = self.parser.dump(self._run_config(), skip_unset=False)  # a null may stand in place of another default
        return config_text.dump(api_keys.without_keys(config_text.load(text)))

    def _run_config(self) -> Namespace:
        config = self.config.clone()
        config.pop("ckpt_path")
        return config

    @property
    def _ckpt_path(self) -> str | None:
        """The checkpoint's path or URL, which holds for a spawned process too."""
        return store.address(self.checkpoint) if self.checkpoint else None

    def _output(self, kind: str, begins_one: Callable[[bytes], bool]) -> str:
        output = store.local(self.config.output)
        given = (source.data for stage in SOURCES for source in self.datamodule.sources(stage).values())
        names = (name for each in given for name in (each if isinstance(each, list) else [each]))
        data = [store.local(name).resolve() for name in names if names_file(name)]
        require(output.resolve() not in data, f"--output would overwrite the data in {output}. Name another file.")
        return store.address(output_file(output, kind, begins_one))

    def run(self) -> None:
        options = {"fit": {}, "predict": {"return_predictions": False}}.get(self.command, {"verbose": False})
        method = getattr(self.trainer, self.command)
        method(self.model, datamodule=self.datamodule, ckpt_path=self._ckpt_path, **options)


def _named_checkpoint(ckpt_path: str) -> Path:
    path = resuming.locate(ckpt_path)
    require(path.exists(), f"There is no checkpoint at {path}. Give --ckpt_path a checkpoint's path, 'last' or 'best'.")
    run = RunFolder(path)
    require(not run.is_taken(), f"{path} is a run's folder, not a checkpoint. Try --ckpt_path {run.checkpoints.last}")
    return path


def _as_list(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [] if items is None else [items]


def _includes(items: Any, kind: type) -> bool:
    return any(isinstance(item, kind) for item in _as_list(items))
