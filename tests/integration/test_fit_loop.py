"""The contracts of integration/fit_loop.py with Lightning. A failure says what has changed."""

import pytest
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback

from lit_rl.integration import fit_loop, logs
from tests.integration.plain import run
from tests.support.parts import History


def test_the_position_is_the_same_from_every_hook():
    def note(trainer, *_):
        seen.append((trainer.global_step, *fit_loop.finished(trainer), fit_loop.validation_due(trainer)))

    seen, hooks = (
        [],
        ("on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end", "on_train_end"),
    )
    run(LambdaCallback(**dict.fromkeys(hooks, note)))
    due, done, last = (2, 1, 0, True), (2, 1, 0, False), (3, 1, 1, False)
    assert seen == [(1, 0, 1, False), due, due, done, done, last, last, last], "the fit loop counts in another way"


@pytest.mark.parametrize(
    ("position", "owed", "events"),
    [
        ((1, 0, 1), False, ["train 0.1", "val 0", "train 1.0"]),
        ((2, 1, 0), False, ["train 1.0"]),
        ((2, 1, 0), True, ["val 0", "train 1.0"]),
    ],
)
def test_a_fit_goes_on_from_the_position_that_it_is_given(position, owed, events):
    class Resume(Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            fit_loop.set_position(checkpoint, *position)
            fit_loop.recount_log_step(trainer)
            if owed:
                fit_loop.validate_first(trainer, ended_epoch=True)

        def on_train_start(self, trainer, module):
            logs.set_log_step(trainer, trainer.global_step + 1)

    run(max_steps=position[0])[0].save_checkpoint("saved.ckpt")
    _, module = run(Resume(), ckpt_path="saved.ckpt", logger=(logger := History()))
    assert module.events == events, "the fit loop resumes from its counters in another way"
    assert logger.points["loss"][-1][0] == 3, "`on_advance_end` no longer counts the step"
