from math import nan
from pathlib import Path

import lightning as L
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch.demos.boring_classes import BoringModel

from lit_rl.callbacks import AdaptiveKLController, FixedKLController, RefreshReference
from lit_rl.errors import LitRLError, LitRLWarning
from tests.support.runs import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(BoringModel):
    """Reports the given KL for each step (None if nothing was scored), and records what callbacks do to it."""

    def __init__(self, kl_coef=1.0, kls=(0.2, None, 0.05, 0.11, 0.2, 0.2)):
        super().__init__()
        self.kl_coef, self.kls = kl_coef, kls
        self.used, self.refreshed = [], []

    def configure_model(self):
        self.has_reference = self.kl_coef > 0

    def training_step(self, batch, batch_idx):
        self.used.append(self.kl_coef)
        kl = self.kls[self.global_step]
        metrics = {"train/episodes": 0} if kl is None else {"train/episodes": 50, "train/kl": kl}
        return {"loss": self.step(batch), "metrics": metrics}

    def refresh_reference(self):
        self.refreshed.append(self.global_step)


def fit(module, *callbacks, steps=5, resume=None):
    trainer = make_trainer(*callbacks, max_steps=steps, limit_val_batches=0)
    trainer.fit(module, ckpt_path=resume)
    return trainer


def adaptive(start=None):
    return AdaptiveKLController(start, target_kl=0.1, horizon=100)


@pytest.mark.parametrize(
    ("kl", "n", "expected"), [(0.2, 50, 1.1), (0.05, 50, 0.9), (0.11, 50, 1.05), (0.2, 5000, 1.2), (-1, 5000, 0.8)]
)
def test_reference_values(kl, n, expected):
    controller, fixed = adaptive(1.0), FixedKLController(0.3)
    assert controller.update(kl, n) is None
    assert fixed.update(kl, n) is None
    assert (controller.value, fixed.value) == pytest.approx((expected, 0.3))


def test_a_nan_kl_leaves_the_coefficient():
    controller = adaptive(1.0)
    with pytest.warns(LitRLWarning, match="NaN"):
        controller.update(nan, 50)
    assert controller.value == 1


def test_it_starts_from_the_module_and_steers_each_next_step():
    module = Module(kl_coef=2.0)
    fit(module, adaptive())
    assert module.used == pytest.approx([2, 2.2, 2.2, 1.98, 2.079])


def test_its_own_start_reaches_the_module_before_the_reference_is_built():
    module = Module(kl_coef=0.0)
    fit(module, FixedKLController(0.3))
    assert module.has_reference
    assert module.used == [0.3] * 5


def test_a_second_setup_does_not_start_again():
    module, controller = Module(), adaptive(1.0)
    fit(module, controller, steps=1).test(module, verbose=False)
    assert module.kl_coef == controller.value == pytest.approx(1.1)


def test_a_resumed_run_is_the_unbroken_run(tmp_path):
    whole, first, second = Module(), Module(), Module()
    fit(whole, adaptive(), RefreshReference(2), steps=6)
    fit(first, adaptive(), RefreshReference(2), steps=3).save_checkpoint(tmp_path / "3.ckpt")
    torch.load(tmp_path / "3.ckpt", weights_only=True)
    fit(second, adaptive(), RefreshReference(2), steps=6, resume=tmp_path / "3.ckpt")
    assert first.used + second.used == whole.used
    assert first.refreshed + second.refreshed == whole.refreshed == [2, 4, 6]


def test_a_restored_value_reaches_the_module_at_once_and_again_when_training_starts():
    module, controller = Module(), adaptive()
    trainer = fit(module, controller, steps=1)
    controller.load_state_dict({"value": 7.0})
    assert module.kl_coef == 7
    module.kl_coef = 1.0
    controller.on_train_start(trainer, module)
    assert module.kl_coef == 7


def test_a_fixed_controller_says_when_the_checkpoint_overrules_it():
    controller = FixedKLController(0.1)
    with pytest.warns(LitRLWarning, match=r"0\.3, not 0\.1"):
        controller.load_state_dict(FixedKLController(0.3).state_dict())
    assert controller.value == 0.3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: adaptive(0.0), "can't start at 0"),
        (lambda: fit(Module(kl_coef=0.0), adaptive()), "can't start at 0"),
        (lambda: fit(Module(), adaptive(), FixedKLController()), "Keep one"),
        (lambda: fit(BoringModel(), adaptive()), "has no kl_coef"),
        (lambda: fit(BoringModel(), RefreshReference(1)), "has no reference"),
        (lambda: adaptive().value, "Give it init_kl_coef"),
        (lambda: FixedKLController(-1), "init_kl_coef"),
        (lambda: AdaptiveKLController(target_kl=0), "target_kl"),
        (lambda: AdaptiveKLController(horizon=0), "horizon"),
        (lambda: RefreshReference(0), "every_n_steps"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(LitRLError, match=message):
        mistake()


def test_the_yaml_files_stack():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("-c", action="config")
    parser.add_argument("--trainer.callbacks", type=list[L.Callback])
    folder = Path(__file__).parents[2] / "callbacks"
    files = [folder / f"{name}.yaml" for name in ("adaptive_kl", "fixed_kl", "refresh_reference")]
    config = parser.parse_args([argument for file in files for argument in ("-c", str(file))])
    callbacks = parser.instantiate(config).trainer.callbacks
    assert [type(callback) for callback in callbacks] == [AdaptiveKLController, FixedKLController, RefreshReference]
