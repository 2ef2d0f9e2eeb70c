"""What is on disk after a run has failed."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rl import LitRLError
from lit_rl.callbacks import Checkpoints
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.samplers import LocalSampler
from tests.checkpoints.job import last_saved
from tests.support.parts import controller
from tests.support.runs import SAVING, fit, make_data, make_module


def failing(hook, step=2, error=RuntimeError):
    def fail(trainer, *args, **kwargs):
        if trainer.global_step == step:
            raise error("a bug")

    return LambdaCallback(**{hook: fail})


class Unreachable(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if step == 2:
            raise ConnectionError("a bug")


def train(*callbacks, sampler=None, **options):
    """The weights after three steps, in a run with a KL controller and an average that validation swaps in."""
    module, data = make_module(minibatches=2, group_size=2, sampler=sampler), make_data(["ab", "c"], validate=True)
    fit(module, data, controller(), EMAWeightAveraging(decay=0.5), *callbacks, val_check_interval=2, **options)
    return module.state_dict()


@pytest.fixture(scope="module")
def unbroken():
    return train()


@pytest.mark.parametrize(
    "mishap",
    [
        lambda: train(failing("on_train_batch_end", error=SystemExit), **SAVING),
        lambda: train(failing("on_validation_epoch_start"), **SAVING),
        lambda: train(logger=Unreachable("logs"), **SAVING),
        *(
            pytest.param(lambda hook=hook: train(failing(hook), **SAVING), marks=pytest.mark.slow, id=hook)
            for hook in ("on_train_batch_start", "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
        ),
    ],
)
def test_whatever_ends_a_run_between_updates_it_resumes_as_the_unbroken_one(unbroken, mishap):
    with pytest.raises(BaseException, match="a bug"):
        mishap()
    assert last_saved(".")[0] == 2
    torch.testing.assert_close(train(ckpt_path="last", **SAVING), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_a_sampler_that_fails_to_close_costs_no_checkpoint():
    class Stuck(LocalSampler):
        def teardown(self):
            raise OSError("gone")

    with pytest.raises(RuntimeError, match="a bug"), pytest.warns(match="failed to close: OSError: gone"):
        train(failing("on_train_batch_start", step=1), sampler=Stuck(), **SAVING)
    assert last_saved(".")[0] == 1


def test_a_step_with_half_of_its_updates_is_not_saved():
    with pytest.raises(RuntimeError, match="a bug"):
        train(failing("on_before_backward", step=1), **SAVING)  # the first update has counted the step already
    assert find_last_checkpoint(".") is None


@pytest.mark.parametrize(
    "saver", [partial(Checkpoints, 1, keep_last=1), partial(ModelCheckpoint, "checkpoints", every_n_train_steps=1)]
)
def test_weights_that_are_not_finite_replace_no_sound_checkpoint(saver):
    def ruin(trainer, module, *_):
        if trainer.global_step == 2:
            next(module.parameters()).data[0, 0] = torch.inf

    module = make_module()
    with pytest.raises(LitRLError, match=r"At step 2, policy\.\S+ is no longer finite"):
        fit(module, None, LambdaCallback(on_train_batch_end=ruin), saver(), **SAVING)
    (kept,) = {path.resolve() for path in Path("checkpoints").iterdir()}
    assert torch.load(kept)["global_step"] == 1
    with pytest.raises(LitRLError, match="not finite, so nothing is written"):
        module.save_pretrained("model")
    assert not Path("model").exists()
