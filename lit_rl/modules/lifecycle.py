"""How a module joins a Trainer. It works through a callback, so that its own hooks are free for subclasses."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging
from lightning.pytorch.cli import SaveConfigCallback

from lit_rl.callbacks import Checkpoints
from lit_rl.credentials import hide
from lit_rl.data import RecordedBatch
from lit_rl.data.rows import rows_of
from lit_rl.errors import Ignoring, summarise, warn
from lit_rl.integration import internals
from lit_rl.models.lora import is_adapted
from lit_rl.modules.strategies import autocast_dtype
from lit_rl.observation import Observation

FALSE_ALARMS = (
    r"Found \d+ module\(s\) in eval mode",  # dropout is off on purpose
    "You called `self.log.* no logger",  # `validate` returns only what is logged
    "You're using the WeightAveraging callback with a model that overrides",  # sharding is refused with it
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # torch, to Lightning
)

internals.let_flags_win()  # on import, since LightningCLI reads a checkpoint before it makes the module


def join(trainer: Any) -> None:
    """As the Trainer takes the module. `configure_callbacks` comes after ckpt_path="last" is looked up."""
    for old in (callback for callback in trainer.callbacks if isinstance(callback, Lifecycle)):
        old.filters.close()
    for saver in (callback for callback in trainer.callbacks if isinstance(callback, SaveConfigCallback)):
        saver.config = hide(saver.config)  # which Lightning's own command line writes to the run's folder
    saving, stock = trainer.checkpoint_callbacks, internals.take_stock_checkpoint(trainer)
    if saving and not any(isinstance(callback, Checkpoints) for callback in saving):
        saving = [*(callback for callback in saving if callback is not stock), Checkpoints()]
    others = [callback for callback in trainer.callbacks if not isinstance(callback, Checkpoint | Lifecycle)]
    trainer.callbacks = [*others, Lifecycle(), *saving]
    trainer.log_every_n_steps = min(1, trainer.log_every_n_steps)  # a rollout is rare enough to log each
    internals.keep_loaders_whole(trainer)  # the ranks share each batch themselves
    internals.note_checkpoints(trainer)
    internals.after_spawned_run(trainer, _keep_trained_policy)


def _keep_trained_policy(trainer: Trainer) -> None:
    """The parent of spawned ranks gets their fp32 weights, and never ran at their precision."""
    module: Any = trainer.lightning_module
    if trainer.state.fn == "fit" and (half := autocast_dtype(trainer)) and not is_adapted(module.networks.policy.model):
        module._contents.trained_in = half
        module._contents.keep_policy()


class Lifecycle(Callback):
    """Tells an `RLModule` how its run goes on. It has no state to save."""

    def __init__(self) -> None:
        self.filters = Ignoring(*FALSE_ALARMS)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        _ = pl_module._run
        for callback in _averaging(trainer):
            internals.note_swaps(callback)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._run.start_fit()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._run.learner.rates.start()
        pl_module._contents.trained_in = pl_module.networks.policy_dtype
        internals.set_log_step(trainer, trainer.global_step + 1)  # so that `self.log` counts as the module does

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        pl_module._run.raise_postponed()
        rows = batch if isinstance(batch, Observation | RecordedBatch) else rows_of(batch)
        internals.set_log_batch_size(trainer, len(rows))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        internals.set_log_step(trainer, trainer.global_step)
        pl_module._run.raise_postponed()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._run.start_evaluation()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._run.end_evaluation()

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        for callback in _averaging(trainer):
            internals.swap_back(callback, pl_module)  # so that the trained weights are the ones saved
        try:
            self.teardown(trainer, pl_module, "")
        except Exception as error:  # `Checkpoints` has yet to save
            warn(f"The run's rewards, environments or sampler failed to close: {summarise(error)}")

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.filters.close()
        if run := getattr(pl_module, "_running", None):
            pl_module._running = None
            run.close()


def _averaging(trainer: Any) -> list[WeightAveraging]:
    return [callback for callback in trainer.callbacks if isinstance(callback, WeightAveraging)]
