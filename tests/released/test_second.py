"""What the second release stored opens whole, and goes on with the rate, the lengths and the rows that it had."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from transformers import AutoModelForCausalLM

from lit_rl import GRPO, LitRLError, LitRLWarning, RLDataModule
from lit_rl.cli import main
from lit_rl.report.runs import read_runs
from tests.released import second
from tests.released.runs import assert_logs, letters

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
CHECKPOINT = "run/checkpoints/step-000002.ckpt"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    second.enter_project(tmp_path)
    shutil.copytree(second.DATA, tmp_path, dirs_exist_ok=True)


def changes(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.removeprefix("  changed ") for line in lines if line.startswith("  changed ")]


@pytest.mark.slow
def test_a_run_goes_on_in_its_folder_from_its_own_config(capsys):
    assert_logs(second.resume("run/config.yaml"), "second/run-resumed")
    assert changes(capsys) == ["trainer.max_steps: 2 -> 4"]


def test_a_run_goes_on_in_its_folder_from_its_users_config(capsys):
    logged = second.resume("mine.yaml")
    # With several rewards, pass@k is now each one's, unless `pass_reward` asks for the total's.
    assert_logs(logged, "second/run-resumed", but="val/pass_at_")
    assert [step for step, _ in logged["val/pass_at_2"] + logged["val/pass_at_2/letters"]] == [0, 2, 4]
    assert changes(capsys) == ["trainer.max_steps: 2 -> 4", "model.pass_reward: 1.0 -> None"]
    today = GRPO.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert (today.lr, today.sampling.max_new_tokens, today.settings.val_sampling.max_new_tokens) == (1e-5, 256, 256)


@pytest.mark.slow
def test_a_plain_trainer_goes_on_twice_and_validates_on_nothing_that_it_trained_on():
    with pytest.warns(LitRLWarning, match="1 of the 3 rows that the checkpoint's run held out"):
        logged = second.play(second.module(), 4, "last")
    assert_logs(logged, "second/python-resumed", but="val/")  # which had "dab" too, a prompt that it trains on
    later = second.play(second.module(), 6, "last")
    for each in (logged, later):
        found = [each[name][-1][1] for name in ("train/lr", "val/completion_length", "val/metrics/prompt")]
        assert found == [1e-5, 256, sum(second.which_prompt(["g", "cab"])) / 2]
    assert not Path("checkpoints-2").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "lr"), [(["last"], 1e-5), ([CHECKPOINT, "--model.lr=0.003"], 0.003)])
def test_lightnings_own_command_line_goes_on_and_its_flags_win(monkeypatch, flags, lr):
    config = yaml.safe_load(second.CONFIG)
    Path("stock.yaml").write_text(yaml.safe_dump(config | {"model": config["model"]["init_args"]}))
    monkeypatch.setattr(
        sys, "argv", ["main.py", "fit", "-c=stock.yaml", "--trainer.max_steps=3", "--ckpt_path", *flags]
    )
    trainer = LightningCLI(GRPO, RLDataModule, seed_everything_default=0).trainer
    assert trainer.callback_metrics["train/lr"] == pytest.approx(lr)
    assert Path("run/checkpoints/step-000003.ckpt").exists()


def test_another_experiment_does_not_take_its_checkpoint():
    with pytest.raises(LitRLError, match=r"another experiment, with rewards \S+length and \S+letters, not \S+letters"):
        second.play(GRPO("model", rewards=letters), 4, "last")


def test_a_checkpoint_loads_with_its_arguments():
    module = GRPO.load_from_checkpoint(CHECKPOINT, trusted=True)
    assert (module.lr, module.sampling.max_new_tokens, module.settings.val_sampling.temperature) == (1e-5, 256, 0.6)
    assert module.hparams.rewards["letters"] == {"import": "tests.released.runs.letters"}


def test_a_checkpoint_exports():
    assert main(["export", CHECKPOINT, "exported"]) == 0
    exported = AutoModelForCausalLM.from_pretrained("exported").state_dict(prefix="policy.")
    torch.testing.assert_close(exported, torch.load(CHECKPOINT)["state_dict"], rtol=0, atol=0)


def test_a_run_is_reported_on():
    assert main(["report", "run"]) == 0
    (run,) = read_runs([Path("run")])
    assert (run.settings["model.lr"], run.metrics["train/lr"]) == ("1.0e-05", [(1, 1e-5), (2, 1e-5)])
    assert '"val/reward":[[0,4.76' in Path("run/report.html").read_text()
