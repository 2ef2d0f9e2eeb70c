"""Reading the fit loop's position, and making a resumed fit go on from it."""

from typing import Any

from lightning import Trainer

from lit_rl.integration.logs import set_log_step


def finished(trainer: Trainer) -> tuple[int, int]:
    """Count the finished epochs, and the finished batches of the next, whichever hook asks."""
    loop: Any = trainer.fit_loop
    epochs = loop.epoch_progress.total
    batch = loop.epoch_loop.batch_progress.current.processed
    epoch = epochs.started - 1 if batch else epochs.processed
    return (epoch + 1, 0) if batch and batch >= trainer.num_training_batches else (epoch, batch)


def validation_due(trainer: Trainer) -> bool:
    """Say whether a validation follows this step and has not finished."""
    loop: Any = trainer.fit_loop.epoch_loop
    if trainer.validating and trainer.state.fn == "fit":
        progress = loop.val_loop.batch_progress
        return not (progress.is_last_batch and progress.current.ready == progress.current.completed)
    in_batch_end_hooks = loop.batch_progress.total.processed > loop.batch_progress.total.completed
    if not (in_batch_end_hooks and loop._should_check_val_fx(trainer.fit_loop._data_fetcher)):
        return False
    loop.val_loop.setup_data()  # only then does Lightning know whether there is any validation data
    return not loop.val_loop.skip


def set_position(checkpoint: dict[str, Any], step: int, epoch: int, batch: int) -> None:
    """Rewrite the fit loop's saved state, so that its next act is the batch after these."""

    def counters(count: int) -> dict[str, int]:
        return dict.fromkeys(("ready", "started", "processed", "completed"), count)

    epochs = counters(epoch) | {"ready": epoch + 1, "started": epoch + bool(batch)}
    batches = {"total": counters(step), "current": counters(batch), "is_last_batch": False}
    checkpoint["loops"]["fit_loop"] |= {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": batches,
        "epoch_loop.val_loop.batch_progress": batches | {"total": counters(0), "current": counters(0)},
    }


def recount_log_step(trainer: Trainer) -> None:
    """Correct the x after a resumed fit's first advance, which may have no batch though Lightning counts it."""
    loop: Any = trainer.fit_loop.epoch_loop

    def on_advance_end(fetcher: Any) -> None:
        del loop.on_advance_end
        loop.on_advance_end(fetcher)
        set_log_step(trainer, trainer.global_step + 1)

    loop.on_advance_end = on_advance_end


def validate_first(trainer: Trainer, ended_epoch: bool) -> None:
    """Make a resumed fit begin with the validation that it owes, even if it has no step left to take."""
    loop: Any = trainer.fit_loop

    def run() -> None:
        del loop.run
        loop.setup_data()
        if loop.skip:
            loop.reset()
            loop.on_run_start()
            loop.on_run_end()
        else:
            loop.run()

    def on_run_start() -> None:
        del loop.on_run_start
        loop.on_run_start()
        loop.epoch_progress.current.increment_by(-ended_epoch)  # then the validation belongs to the epoch before
        set_log_step(trainer, trainer.global_step)
        trainer.validating = True
        loop.epoch_loop.val_loop.run()
        trainer.training = True
        set_log_step(trainer, trainer.global_step + 1)
        loop.epoch_progress.current.increment_by(+ended_epoch)

    loop.run, loop.on_run_start = run, on_run_start
