"""The contracts of integration/command_line.py with Lightning. A failure says what has changed."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback

from lit_rl.integration import command_line
from tests.integration.plain import Plain, run


class Sized(Plain):
    def __init__(self, size: int = 0):
        super().__init__()


@pytest.mark.parametrize(("keys", "size"), [({}, 1), ({"lit_rl": {}}, 2)])
def test_the_command_line_takes_settings_only_from_other_packages_checkpoints(monkeypatch, keys, size):
    torch.save({"hyper_parameters": {"size": 1}} | keys, "saved.ckpt")
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--model.size=2", "--ckpt_path=saved.ckpt"])
    monkeypatch.setattr(LightningCLI, "_run_subcommand", lambda *_: None)
    assert LightningCLI(Sized, seed_everything_default=False).config.fit.model.size == size


def test_the_config_that_the_command_line_saves_can_be_changed_late():
    parser = LightningArgumentParser()
    parser.add_argument("--api_key", type=str)
    saver = SaveConfigCallback(parser, parser.parse_object({"api_key": "a-made-up-secret"}))
    run(saver, prepare=command_line.hide_saved_keys, default_root_dir=".")
    assert "<hidden>" in Path("config.yaml").read_text(), "SaveConfigCallback no longer writes its `config` at setup"
