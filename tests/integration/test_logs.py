"""The contracts of integration/logs.py with Lightning. A failure says what has changed."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lit_rl.integration import logs
from tests.integration.plain import Plain, run
from tests.support.parts import History
from tests.support.runs import make_trainer


def test_the_step_of_what_is_logged_can_be_set():
    run(
        LambdaCallback(on_train_start=lambda trainer, _: logs.set_log_step(trainer, 7)),
        logger=(logger := History()),
    )
    assert [step for step, _ in logger.points["loss"]] == [7, 8, 9], "loggers no longer get `_batches_that_stepped`"
    assert [step for step, _ in logger.points["size"]] == [8], "a validation no longer comes before the count goes up"


def test_the_batch_size_of_what_is_logged_can_be_set():
    tell = LambdaCallback(
        on_validation_batch_start=lambda trainer, _, batch, *__: logs.set_log_batch_size(trainer, batch)
    )
    (metrics,) = make_trainer(tell).validate(Plain(), range(1, 4), verbose=False)
    assert metrics["size"] == pytest.approx(14 / 6), "`self.log` no longer reads `_results.batch_size`"


def test_tensorboards_writer_is_made_late_from_its_options():
    logger = logs.LazyTensorBoard("logs")
    logger.writer_options["max_queue"] = 5
    assert (logger.opened, logger.experiment.max_queue, logger.opened) == (False, 5, True), "`_kwargs` or `_experiment`"
    logger.finalize("success")


def test_every_step_can_be_logged():
    run(prepare=logs.log_every_step, log_every_n_steps=50, logger=(logger := History()))
    assert len(logger.points["loss"]) == 3, "`log_every_n_steps` is no longer read at each step"
