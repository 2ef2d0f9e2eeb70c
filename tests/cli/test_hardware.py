import pytest
import torch

from lit_rl.backends.hardware import default_precision
from lit_rl.cli.training import CLI


@pytest.mark.parametrize(
    ("accelerator", "gpu_bf16", "cpu", "expected"),
    [
        ("auto", None, {"avx2": True, "avx512_bf16": False}, "32-true"),
        ("auto", None, {"avx512_bf16": True}, "bf16-mixed"),
        ("cpu", None, {"amx_bf16": True}, "bf16-mixed"),
        ("auto", None, {"bf16": True}, "bf16-mixed"),
        ("auto", True, {}, "bf16-mixed"),
        ("auto", False, {"amx_bf16": True}, "16-mixed"),
        ("cpu", True, {}, "32-true"),
        ("mps", None, {"bf16": True}, "32-true"),
    ],
)
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, accelerator, gpu_bf16, cpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_bf16 is not None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: gpu_bf16)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert default_precision(accelerator) == expected


def test_the_trainer_gets_that_choice_unless_the_config_has_one(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert CLI("fit", "", ["-c", "run.yaml", "--trainer.precision", "null"]).trainer.precision == "bf16-mixed"
    assert CLI("fit", "", ["-c", "run.yaml"]).trainer.precision == "32-true"


def test_fsdp2_gets_fp32_on_a_gpu_without_bf16_since_lightning_refuses_fp16_there(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr("lit_rl.cli.training.default_precision", lambda accelerator: "16-mixed")
    unset = ["-c", "run.yaml", "--trainer.precision", "null"]
    sharded = ["--trainer.strategy", "{class_path: lightning.pytorch.strategies.ModelParallelStrategy}"]
    assert CLI("fit", "", [*unset, *sharded]).config.trainer.precision == "32-true"
    with pytest.warns(match="not supported on CPU"):
        assert CLI("fit", "", unset).config.trainer.precision == "16-mixed"
