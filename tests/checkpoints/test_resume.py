"""Promise 4: a resumed run is the unbroken run."""

from pathlib import Path

import pytest
import torch

from lit_rl import PPO, EpisodeLimits, LitRLError, LoRA
from lit_rl.callbacks import Checkpoints, RefreshReference
from tests.support.parts import controller, recorded
from tests.support.runs import SAVING, Echo, early_letters, fit, make_data, make_module, tiny

STEPS = 5


def ppo():
    module = make_module(PPO, critic=tiny(seed=1), minibatches=2, lr_schedule="cosine", warmup_steps=1, group_size=2)
    return module, make_data(validate=True, batch_size=2), controller()


def multi_turn_lora():
    module = make_module(environment=Echo, rewards=None, lora=LoRA(rank=3), group_size=2)
    return module, make_data(), RefreshReference(2), controller()


def scarce_environments():
    return make_module(environment=Echo, limits=EpisodeLimits(max_open=3), group_size=2), make_data(validate=True)


def refreshed_reference():
    return make_module(group_size=2), make_data(), RefreshReference(2)


def names(folder="checkpoints"):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    "scenario",
    [ppo, multi_turn_lora, refreshed_reference, recorded, pytest.param(scarce_environments, marks=pytest.mark.slow)],
)
def test_a_run_resumes_bit_for_bit_from_every_step(scenario):
    options = {"max_steps": STEPS, "val_check_interval": 2}
    module, *rest = scenario()
    unbroken = fit(module, *rest, Checkpoints(every_n_steps=1, keep_last=None), **options | SAVING)
    for step in range(1, STEPS):
        again, *rest = scenario()
        resumed = fit(again, *rest, ckpt_path=f"checkpoints/step-{step:06d}.ckpt", **options)
        assert resumed.samples == unbroken.samples[step:]
        assert resumed.kl_coefs == unbroken.kl_coefs[step:]
        assert resumed.evaluations == unbroken.evaluations[step // 2 :]
        torch.testing.assert_close(resumed.metrics, unbroken.metrics[step:], rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_plain_trainer_saves_and_finds_its_last_checkpoint():
    unbroken = fit(make_module(), max_steps=3)
    assert fit(make_module(), max_steps=2, ckpt_path="last", **SAVING).samples == unbroken.samples[:2]
    assert fit(make_module(), max_steps=3, ckpt_path="last", **SAVING).samples == unbroken.samples[2:]
    assert names() == ["last.ckpt", "step-000002.ckpt", "step-000003.ckpt"]


def test_a_fresh_run_never_overwrites_an_old_one():
    fit(make_module(), max_steps=1, **SAVING)
    old = Path("checkpoints/last.ckpt").read_bytes()
    fit(make_module(seed=1), max_steps=1, **SAVING)
    assert Path("checkpoints/last.ckpt").read_bytes() == old
    assert names("checkpoints-2") == ["last.ckpt", "step-000001.ckpt"]


def test_the_last_few_and_the_best_are_kept():
    def peaks_at_step_2(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2.0)] * len(completions)

    data, saver = make_data(validate=True), Checkpoints(every_n_steps=1, keep_last=2)
    fit(make_module(rewards=peaks_at_step_2), data, saver, max_steps=6, val_check_interval=1, **SAVING)
    assert names() == ["best.ckpt", "last.ckpt", "step-000002.ckpt", "step-000005.ckpt", "step-000006.ckpt"]
    assert Path("checkpoints/best.ckpt").resolve().name == "step-000002.ckpt"


def test_a_tie_for_the_best_goes_to_the_later_step():
    def level_until_step_2(completions, trainer_state):
        return [float(trainer_state.global_step <= 2)] * len(completions)

    fit(make_module(rewards=level_until_step_2), make_data(validate=True), val_check_interval=1, **SAVING)
    assert Path("checkpoints/best.ckpt").resolve().name == "step-000002.ckpt"


@pytest.mark.parametrize("in_validation", [False, True])
def test_a_failing_reward_keeps_the_runs_progress(in_validation):
    mended = False

    def fails_late(completions, trainer_state):
        works = mended or trainer_state.global_step < 2
        return early_letters(completions) if works else [float("nan")] * len(completions)

    with pytest.raises(LitRLError, match="fails_late"):
        fit(make_module(rewards=fails_late), make_data(validate=in_validation), val_check_interval=2, **SAVING)
    mended = True
    assert fit(make_module(rewards=fails_late), ckpt_path="last", **SAVING).samples == fit(make_module()).samples[2:]
