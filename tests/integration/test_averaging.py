"""The contracts of integration/averaging.py with Lightning. A failure says what has changed."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback

from lit_rl.integration import averaging
from tests.integration.plain import Plain, run
from tests.support.runs import make_trainer


def test_weight_averaging_takes_its_function_late():
    def prepare(trainer):
        averaging.spare_unchanged_weights(callback)

    run(callback := EMAWeightAveraging(decay=0.9), prepare=prepare)
    trainer = make_trainer(callback)
    assert [type(each) for each in averaging.averaged_modules(trainer)] == [Plain], "`_average_model` has moved"
    same = torch.linspace(1, 2, 99).bfloat16()
    assert torch.equal(callback._average_model.avg_fn(same, same, 1), same), "`avg_fn` no longer comes from `_kwargs`"


def test_weight_averagings_swaps_can_be_noted_and_undone():
    def look(trainer, module):
        averaged = module.weight.item()
        averaging.swap_back(callback, module)
        averaging.swap_back(callback, module)
        seen.append((averaged, module.weight.item()))

    seen, callback = [], EMAWeightAveraging(decay=0.5, update_starting_at_step=0)
    averaging.note_swaps(callback)
    run(callback, LambdaCallback(on_validation_epoch_start=look), max_steps=2)
    assert seen == [pytest.approx((0.85, 0.8))], "validation no longer goes through `_swap_models`"
