"""Lightning's own callbacks work, through a resume and an export, or are refused at the start."""

from datetime import timedelta
from pathlib import Path
from threading import Lock

import pytest
import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from transformers import AutoModelForCausalLM

from lit_rl import PPO, LitRLError, LoRA
from lit_rl.callbacks import Checkpoints
from lit_rl.checkpoints import export
from lit_rl.report.runs import read_runs
from tests.support.runs import (
    TOKENIZER,
    early_letters,
    fit,
    logits,
    make_data,
    make_module,
    make_trainer,
    tiny,
    validate,
)
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

CALLBACKS = {
    "ModelCheckpoint": lambda: stock.ModelCheckpoint("own", monitor="val/reward", mode="max", save_last=True),
    "EarlyStopping": lambda: stock.EarlyStopping("val/reward", mode="max", patience=9),
    "LearningRateMonitor": stock.LearningRateMonitor,
    "EMAWeightAveraging": lambda: stock.EMAWeightAveraging(decay=0.5),
    "WeightAveraging": stock.WeightAveraging,
    "Timer": lambda: stock.Timer(timedelta(hours=1)),
    "DeviceStatsMonitor": stock.DeviceStatsMonitor,
    "TQDMProgressBar": stock.TQDMProgressBar,
    "RichProgressBar": stock.RichProgressBar,
    "ModelSummary": lambda: stock.ModelSummary(max_depth=2),
}


def train(callback, steps, folder, ckpt_path=None, **settings):
    module = make_module(**{"lr": 1e-2, "warmup_steps": 2} | settings)
    options = {"logger": CSVLogger(folder, name="", version=""), "default_root_dir": folder, "val_check_interval": 1}
    options |= {"enable_checkpointing": True, "enable_progress_bar": isinstance(callback, stock.ProgressBar)}
    record = fit(module, make_data(validate=True), callback, max_steps=steps, ckpt_path=ckpt_path, **options)
    return module, record


def exported(checkpoint):
    export(checkpoint, folder := f"export-{len(list(Path().glob('export-*')))}")
    return logits(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("name", CALLBACKS)
def test_it_works_through_a_resume_and_an_export(name, capsys, caplog):
    caplog.set_level("INFO", "lightning.pytorch")
    unbroken, expected = train(callback := CALLBACKS[name](), 3, "unbroken")
    printed, logged = capsys.readouterr().out, read_runs([Path("unbroken")])[0].metrics
    train(CALLBACKS[name](), 2, "broken")
    _, found = train(CALLBACKS[name](), 3, "broken", "broken/checkpoints/last.ckpt")
    assert (found.samples, found.metrics) == (expected.samples[2:], expected.metrics[2:])
    assert found.evaluations == expected.evaluations[2:]
    assert torch.equal(exported("broken/checkpoints/last.ckpt"), logits(unbroken.networks.policy.model))

    rewards = [metrics["val/reward"] for metrics in expected.evaluations]
    match name:
        case "ModelCheckpoint" | "EarlyStopping":
            assert getattr(callback, "best_score", getattr(callback, "best_model_score", None)) == max(rewards)
        case "LearningRateMonitor":
            resumed = read_runs([Path("broken")])[0].metrics
            assert (logged["lr-AdamW"], resumed["lr-AdamW"][-1][0]) == (logged["train/lr"], 3)
        case "DeviceStatsMonitor":
            assert any("cpu_percent" in key for key in logged)
        case "Timer":
            assert callback.time_elapsed("train") > 0
        case "TQDMProgressBar" | "RichProgressBar":
            assert "train/reward" in printed
            assert "val/reward" in printed
        case "ModelSummary":
            assert "networks.policy" in caplog.text


def test_the_average_is_validated_and_exported_and_the_trained_weights_go_on():
    class Weights(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            history.append({name: x.clone() for name, x in module.networks.policy.model.state_dict().items()})

    history = []
    _, plain = train(Weights(), 2, "plain")
    _, averaged = train(stock.EMAWeightAveraging(decay=0.75), 2, "averaged")
    expected = tiny()
    expected.load_state_dict({name: 0.75 * history[0][name] + 0.25 * history[1][name] for name in history[0]})
    assert averaged.metrics == plain.metrics
    torch.testing.assert_close(exported("averaged/checkpoints/last.ckpt"), logits(expected))
    metrics = validate(make_module(policy=expected))
    assert metrics == pytest.approx(averaged.evaluations[-1])
    assert metrics != pytest.approx(plain.evaluations[-1])

    third = train(Callback(), 3, "on", "averaged/checkpoints/last.ckpt")[1]  # without the callback
    assert third.metrics == train(Callback(), 3, "unbroken")[1].metrics[2:]


def test_the_trainer_that_averaged_validates_the_checkpoint_that_it_is_given():
    saving = Checkpoints(every_n_steps=1, keep_last=None)
    module, data = make_module(lr=1e-2), make_data(validate=True)
    record = fit(
        module, data, stock.EMAWeightAveraging(decay=0.5), saving, val_check_interval=1, enable_checkpointing=True
    )
    (metrics,) = module.trainer.validate(module, data, "checkpoints/step-000001.ckpt", verbose=False)
    assert metrics == pytest.approx(record.evaluations[0])


def test_averaging_leaves_a_frozen_base_and_a_rewards_lock_alone():
    class Client:
        def __init__(self):
            self.lock = Lock()

        def __call__(self, completions):
            return early_letters(completions)

    settings = {"policy": save_model("base", "llama", TOKENIZER), "lora": LoRA(rank=2, base_dtype="bfloat16")}
    module, _ = train(stock.EMAWeightAveraging(decay=0.9), 3, "run", algorithm=PPO, rewards=Client(), **settings)
    embedding = module.networks.policy.model.get_input_embeddings().weight
    assert torch.equal(embedding, tiny().get_input_embeddings().weight.bfloat16())
    assert all(
        ".lora_" in name or "value_head" in name for name in torch.load("run/checkpoints/last.ckpt")["state_dict"]
    )
    assert not torch.allclose(exported("run/checkpoints/last.ckpt"), logits(tiny()), atol=0.05)


def test_a_failure_while_the_average_is_validated_saves_each_in_its_place():
    def fails_in_the_second_validation(completions, trainer_state):
        return [1 / (trainer_state.global_step - 2)] * len(completions)

    with pytest.raises(LitRLError, match="ZeroDivision"):
        train(stock.EMAWeightAveraging(decay=0.5), 3, "run", val_metrics=fails_in_the_second_validation)
    train(stock.EMAWeightAveraging(decay=0.5), 2, "sound")
    found, expected = (torch.load(f"{folder}/checkpoints/last.ckpt") for folder in ("run", "sound"))
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(found[key], expected[key], rtol=0, atol=0)


def test_stochastic_weight_averaging_is_refused_before_weights_load():
    with pytest.raises(LitRLError, match=r"StochasticWeightAveraging.*Use WeightAveraging"):
        fit(module := make_module(), None, stock.StochasticWeightAveraging(1e-3), max_epochs=2)
    assert not hasattr(module, "networks")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda trainer, module, data: Tuner(trainer).lr_find(module, datamodule=data), "lr_find.*short runs"),
        (lambda trainer, module, data: Tuner(trainer).scale_batch_size(module, datamodule=data), "lit-rl doctor"),
        (lambda trainer, module, data: trainer.fit(torch.compile(module), data), "its `compile` setting"),
    ],
    ids=["lr_find", "scale_batch_size", "compile"],
)
def test_what_cannot_work_is_refused_and_both_can_still_be_used(attempt, message):
    trainer, module = make_trainer(max_steps=1), make_module()
    with pytest.raises(LitRLError, match=message):
        attempt(trainer, module, make_data())
    trainer.fit(module, make_data())
    assert trainer.global_step == 1


@pytest.mark.parametrize("given", [True, False])
def test_only_the_trainers_own_model_checkpoint_gives_way(given):
    own = [stock.ModelCheckpoint()] if given else []
    trainer = make_trainer(*own, max_steps=1, enable_checkpointing=True)
    trainer.fit(make_module(), make_data())
    *others, ours = trainer.checkpoint_callbacks
    assert (others, type(ours)) == (own, Checkpoints)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_model_checkpoints_file_exports(weights_only):
    module, _ = train(
        callback := stock.ModelCheckpoint("own", every_n_train_steps=1, save_weights_only=weights_only), 1, "run"
    )
    assert torch.equal(exported(callback.best_model_path), logits(module.networks.policy.model))
