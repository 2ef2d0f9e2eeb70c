"""An API key reaches the reward that needs it, and nothing that is logged or shared."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from lit_rl.cli import main

KEY = "made0up1for2this3test"
CODE = f"""
class Judge:
    def __init__(self, api_key: str):
        assert api_key.startswith("{KEY}")

    def __call__(self, completions):
        return [len(text) for text in completions]
"""
LOGGER = ["--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "logs"]


@pytest.fixture(autouse=True)
def _judge(project):
    with Path("project_code.py").open("a") as file:
        file.write(CODE)


def judged(key):
    reward = {"class_path": "project_code.Judge", "init_args": {"api_key": key}}
    return ["--model.rewards", json.dumps({"key_points": reward}), "--trainer.max_steps", 1, "--data.val", "null"]


def files_with_the_key():
    files = [file for folder in ("out", "logs") for file in Path(folder).rglob("*") if file.is_file()]
    return [str(file) for file in files if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("variable", "given", "saved"),
    [
        ("JUDGE", "${oc.env:JUDGE}", "${oc.env:JUDGE}"),
        ("JUDGE_API_KEY", KEY, "${oc.env:JUDGE_API_KEY}"),  # as the shell expands it in a flag
        (None, KEY, KEY),
    ],
)
def test_only_a_literal_key_is_written_and_only_to_the_config(cli, monkeypatch, variable, given, saved):
    if variable:
        monkeypatch.setenv(variable, KEY)
    assert KEY not in cli("fit", *judged(given), *LOGGER).out
    assert main(["report", "out"]) == 0
    assert files_with_the_key() == ([] if variable else ["out/config.yaml"])
    assert saved in Path("out/config.yaml").read_text()
    logged = yaml.safe_load(next(Path("logs").rglob("hparams.yaml")).read_text())
    assert logged["model.rewards.key_points.api_key"] == "<hidden>"
    assert logged["model.rewards.key_points.class_path"] == "project_code.Judge"
    assert logged["trainer.enable_autolog_hparams"] is False

    assert main(["fit", "-c", "out/config.yaml", "--ckpt_path", "last"]) == 0  # the judge gets its key again


def test_a_checkpoint_that_holds_a_key_resumes_without_showing_or_keeping_it(cli):
    cli("fit", *judged(KEY))
    checkpoint = torch.load("out/checkpoints/last.ckpt")
    old_config = Path("out/config.yaml").read_text().replace("autolog_hparams: false", "autolog_hparams: true")
    checkpoint["callbacks"]["Recorder"]["config"] = old_config
    torch.save(checkpoint, "old.ckpt")

    out = cli("fit", *judged(f"{KEY}4"), "--ckpt_path", "old.ckpt", "--trainer.max_steps", 2).out
    assert [line for line in out.splitlines() if "changed" in line] == ["  changed trainer.max_steps: 1 -> 2"]
    assert sorted(files_with_the_key()) == ["out/config.yaml", "out/run-2/config.yaml"]
