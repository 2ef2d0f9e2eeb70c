"""How a module joins a Trainer. It works through a callback, so that its own hooks are free for subclasses."""

from typing import Any, Protocol, cast, runtime_checkable

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rl.callbacks import Checkpoints
from lit_rl.callbacks.uploads import Uploads
from lit_rl.data import RecordedBatch
from lit_rl.data.rows import rows_of
from lit_rl.errors import Ignoring, summarise, warn
from lit_rl.integration import attaching, averaging, command_line, launching, logs
from lit_rl.integration.ckpt_path import note_checkpoints
from lit_rl.integration.running import bracket_runs
from lit_rl.modules.run import Run
from lit_rl.observation import Observation

FALSE_ALARMS = (
    r"Found \d+ module\(s\) in eval mode",  # Dropout is off on purpose.
    "You called `self.log.* no logger",  # `validate` returns only what is logged.
    "You're using the WeightAveraging callback with a model that overrides",  # Sharding is refused with it.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # torch says this to Lightning.
)


@runtime_checkable
class RunOwner(Protocol):
    """What `Lifecycle` calls on a module, in the order of a run."""

    def open_run(self) -> Run: ...

    def start_fit(self) -> None: ...

    def start_evaluation(self) -> None: ...

    def end_evaluation(self) -> None: ...

    def close_run(self) -> None: ...

    def end_spawned_fit(self, trainer: Trainer) -> None: ...


def join(trainer: Trainer) -> None:
    """Prepare a Trainer as it takes the module. `configure_callbacks` comes after ckpt_path="last" is looked up."""
    callbacks = attaching.callbacks_of(trainer)
    for old in (callback for callback in callbacks if isinstance(callback, Lifecycle)):
        old.filters.close()
    saving = trainer.checkpoint_callbacks
    stock = attaching.take_stock_checkpoint(trainer)
    if saving and not any(isinstance(callback, Checkpoints) for callback in saving):
        saving = [*(callback for callback in saving if callback is not stock), Checkpoints()]
    others = [callback for callback in callbacks if not isinstance(callback, Checkpoint | Lifecycle)]
    uploads = Uploads(trainer)
    attaching.set_callbacks(trainer, [*others, Lifecycle(uploads), *saving])
    attaching.keep_loaders_whole(trainer)  # The ranks share each batch themselves.
    logs.log_every_step(trainer)  # A rollout is rare enough to log each.
    command_line.hide_saved_keys(trainer)
    note_checkpoints(trainer)
    bracket_runs(trainer, uploads)


class Lifecycle(Callback):
    """Tells a module how its run goes on. It has no state to save."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self.filters = Ignoring(*FALSE_ALARMS)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._uploads.fetch_logs()
        _owner(pl_module).open_run()
        for callback in averaging.averagers(trainer):
            averaging.note_swaps(callback)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _owner(pl_module).start_fit()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._uploads.free_disk()
        _owner(pl_module).open_run().start_training()
        logs.set_log_step(trainer, trainer.global_step + 1)  # Then `self.log` counts as the module does.

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        _owner(pl_module).open_run().raise_postponed()
        self._uploads.check()
        rows = batch if isinstance(batch, Observation | RecordedBatch) else rows_of(batch)
        logs.set_log_batch_size(trainer, len(rows))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logs.set_log_step(trainer, trainer.global_step)
        _owner(pl_module).open_run().raise_postponed()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _owner(pl_module).start_evaluation()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _owner(pl_module).end_evaluation()

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for callback in averaging.averagers(trainer):
            averaging.swap_back(callback, pl_module)  # The trained weights are the ones to save.
        try:
            self.teardown(trainer, pl_module, "")
        except Exception as error:  # `Checkpoints` has yet to save.
            warn(f"The run's rewards, environments or sampler failed to close: {summarise(error)}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.filters.close()
        _owner(pl_module).close_run()


def _owner(module: LightningModule) -> RunOwner:
    return cast(RunOwner, module)


def _end_spawned_run(trainer: Trainer) -> None:
    if trainer.state.fn == "fit" and isinstance(trainer.lightning_module, RunOwner):
        trainer.lightning_module.end_spawned_fit(trainer)


# No module is there to ask for these. LightningCLI reads a checkpoint before it makes one, and a Trainer that spawns
# its ranks takes the module only in those.
command_line.let_flags_win()
launching.after_spawned_runs(_end_spawned_run)
