"""Lightning's own `LightningCLI`, with nothing of lit_rl's command line."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lit_rl import GRPO, RLDataModule

LAST = "out/checkpoints/last.ckpt"
KEY = "made0up1for2this3test"
JUDGE = {"class_path": "tests.cli.texts.Judge", "init_args": {"api_key": KEY}}


@pytest.mark.parametrize(
    ("rewards", "logged"),
    [
        ({"a": "project_code.count_a", "judge": JUDGE}, "train/rewards/judge"),
        pytest.param("project_code.brevity", "train/rewards/brevity", marks=pytest.mark.slow),
    ],
)
def test_it_resumes_from_a_file_and_its_flags_win(project, monkeypatch, rewards, logged):
    def fit(*flags):
        monkeypatch.setattr(sys, "argv", ["main.py", "fit", "-c", "stock.json", *flags])
        return LightningCLI(GRPO, RLDataModule, seed_everything_default=0).trainer

    monkeypatch.syspath_prepend(project)
    config = yaml.safe_load(Path("run.yaml").read_text())
    config["model"], config["data"]["val"] = config["model"]["init_args"] | {"rewards": rewards}, None
    Path("stock.json").write_text(json.dumps(config))
    fit("--trainer.max_steps=1")
    trainer = fit("--ckpt_path", LAST, "--model.lr=0.003")

    assert trainer.callback_metrics["train/lr"] == pytest.approx(0.003)
    assert logged in trainer.callback_metrics
    assert {state["step"].item() for state in torch.load(LAST)["optimizer_states"][0]["state"].values()} == {2}
    assert Path(trainer.log_dir, "config.yaml").exists()
    assert [path for path in Path("out").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
