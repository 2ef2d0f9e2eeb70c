"""`ckpt_path` "best", from the command line and from Python."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rl import LitRLError
from lit_rl.cli import main
from tests.support.runs import SAVING, make_data, make_module, make_trainer

BEST = "out/checkpoints/step-000002.ckpt"


def peaking(completions, trainer_state):
    """Is highest after step 2."""
    return [text.count("a") - 100 * abs(trainer_state.global_step - 2) for text in completions]


def test_every_command_takes_the_best_checkpoint_even_without_its_link(cli, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    own = [
        "--model.rewards",
        "tests.cli.test_best.peaking",
        "--trainer.val_check_interval",
        1,
        "--trainer.max_steps",
        3,
    ]
    cli("fit", *own)
    Path("out/checkpoints/best.ckpt").unlink()
    for command in ("validate", "test", "predict"):
        assert f"The best checkpoint is {BEST}" in cli(command, *own, "--ckpt_path", "best").out
    assert f"Resuming after step 2 from {BEST}, in out/run-2" in cli("fit", *own, "--ckpt_path", "best").out

    assert main(["export", "out", "exported", "--ckpt_path", "best"]) == 0
    exported = AutoModelForCausalLM.from_pretrained("exported").state_dict(prefix="policy.")
    torch.testing.assert_close(exported, torch.load(BEST)["state_dict"], rtol=0, atol=0)
    for checkpoint in ("out", "best"):
        assert main(["export", checkpoint, "other"]) == 1
        assert "--ckpt_path best" in capsys.readouterr().err


def test_without_a_best_checkpoint_the_error_says_why(cli):
    assert "no checkpoint under out" in cli("fit", "--ckpt_path", "best", status=1).err
    cli("fit", "--data.val", "null", "--trainer.max_steps", 1)
    assert "has no best checkpoint" in cli("validate", "--ckpt_path", "best", status=1).err


@pytest.mark.filterwarnings("ignore:.*also in train")
def test_a_new_trainer_finds_an_earlier_runs_best():
    def validate():
        trainer = make_trainer(**SAVING)
        trainer.validate(make_module(rewards=peaking), make_data(validate=True), ckpt_path="best", verbose=False)
        return Path(trainer.ckpt_path).name

    with pytest.raises(LitRLError, match="no checkpoint"):
        validate()
    make_trainer(**SAVING, val_check_interval=1).fit(make_module(rewards=peaking), make_data(validate=True))
    assert validate() == "step-000002.ckpt"
