import re
import shlex
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import Qwen3Config

from lit_rl.backends.cpu.softmax import KernelHead, SmallHead
from lit_rl.backends.cuda import attention
from lit_rl.cli import doctor, main
from lit_rl.cli.doctor import ranks
from lit_rl.cli.doctor.checks import Checks
from lit_rl.samplers.turn import Turn
from tests.support import families
from tests.support.tiny import QWEN3

FSDP2 = str(Path(__file__).parents[2] / "configs/fsdp2.yaml")


@pytest.fixture
def examine(capsys, monkeypatch):
    """Gives the exit status and the output. `only` has the first words of the trials' sections that are wanted."""
    sections = Checks.sections

    def run(*arguments, only=("",)):
        monkeypatch.setattr(Checks, "sections", lambda c: {k: v for k, v in sections(c).items() if k.startswith(only)})
        return main(["doctor", *arguments]), "".join(capsys.readouterr())

    return run


def test_a_sound_machine_passes_offline_and_leaves_nothing_behind(examine, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it reached for the network"))
    status, output = examine()
    assert status == 0, output
    assert output.count("\n  ok ") == 6
    for expected in (f"torch {torch.__version__}", "decoding kernels: o", "TFLOP/s", "tokens a second", "No faults."):
        assert expected in output
    assert "warning" not in output
    assert not list(Path.cwd().iterdir())


def skewed_logprobs(monkeypatch):
    def completion(turn, version, usual=Turn.completion):
        return replace(usual(turn, version), logprobs=tuple(0.9 * x for x in usual(turn, version).logprobs))

    monkeypatch.setattr(Turn, "completion", completion)
    monkeypatch.setattr("lit_rl.samplers.local.check_decoding", lambda *_: None)


def skewed_gradients(monkeypatch):
    for kind in (KernelHead, SmallHead):
        monkeypatch.setattr(kind, "gradient", lambda *args, usual=kind.gradient: usual(*args).roll(1, dims=1))
    monkeypatch.setattr("lit_rl.modules.learner.warm_up", lambda *_: None)


def lost_momentum(monkeypatch):
    monkeypatch.setattr("lit_rl.checkpoints.tensors.restore_optimizer", lambda *_: None)


def crash(monkeypatch):
    monkeypatch.setattr("lit_rl.samplers.local.Progress", lambda *_: torch.ones(2) @ torch.ones(3))


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (skewed_logprobs, "Sampled log-probabilities"),
        (skewed_gradients, "2 updates differ"),
        (lost_momentum, "Its updates differ"),
        (crash, "RuntimeError: inconsistent(?s:.*)Traceback(?s:.*)needs the GRPO run"),
    ],
)
def test_a_fault_is_named_and_ends_it_with_an_error(examine, monkeypatch, fault, line):
    fault(monkeypatch)
    status, output = examine(only=("GRPO", "Resuming") if fault in (lost_momentum, crash) else ("GRPO",))
    assert status == 1
    assert re.search(f"FAULT {line}", output)
    assert "There are faults under" in output


@pytest.mark.usefixtures("project")
def test_it_says_why_a_fast_path_is_off_which_is_no_fault(examine):
    status, output = examine("-c", "run.yaml", "--model.compile", "false", only=("GRPO", "Fast"))
    assert status == 0, output
    assert "scoring kernels: off, as compile is false" in output


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_it_checks_the_kernels_at_each_head_size_of_the_policy(examine, monkeypatch, on_backend):
    def fitting_only_small_heads(layout, layer, query, *others, usual=attention._attend):
        assert query.shape[-1] == 8, "out of shared memory"
        return usual(layout, layer, query, *others)

    on_backend("cuda")
    monkeypatch.setattr(attention, "_attend", fitting_only_small_heads)
    monkeypatch.setattr("lit_rl.backends.cuda.compiler._compiled", lambda function, device: function)
    status, output = examine(
        "-c", "run.yaml", f"--model.policy={families.save_model('two', 'Gemma 4')}", only="Kernels"
    )
    assert status == 0, output
    small, large = output.split("ok    4 heads of ")[1:]
    assert (small[:2], "flex attention: off" in small) == ("8,", False)
    assert re.match("16,.*\n(.*\n)* +flex attention: off, as .*out of shared memory", large)


@pytest.mark.usefixtures("project")
@pytest.mark.slow
def test_it_names_settings_that_fit_and_they_do(examine, policy):
    Qwen3Config(**QWEN3["8B"]).save_pretrained("large")
    given = ["-c", "run.yaml", "--model.policy=large", "--model.kl_coef=0.1", "--trainer.precision=bf16-mixed"]
    given += ["--model.cache_gb=30", "--memory_gb=40", f"--model.tokenizer={policy}"]
    status, output = examine(*given, only=())
    assert status == 1
    assert "8.19B weights" in output
    assert "114.7 GB for weights" in output  # 4 + 8 + 2 bytes each
    cures = [shlex.split(cure.replace("configs/fsdp2.yaml", FSDP2)) for cure in re.findall("would with: (.*)", output)]
    assert ["--model.cache_gb", "null", "--model.lora.base_dtype", "bfloat16"] in cures
    assert any(FSDP2 in cure for cure in cures)
    for cure in cures:
        status, output = examine(*given, *cure, only=())
        assert (status, "ok    It fits in 40.0 GB" in output) == (0, True), output


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory_gb=24"], "needs -c CONFIG"),
        (["-c", "run.yaml", "--reward_rows=-1"], "--reward_rows must be 0 or more"),
        (["-c", "run.yaml", "--model.lrr=1"], "no setting 'lrr'"),
        (["-c", "run.yaml", "--model.policy=."], "Can't load the policy"),
    ],
)
def test_a_mistake_gets_a_message(examine, arguments, message):
    status, output = examine(*arguments, only=())
    assert (status, message in output, "Traceback" in output) == (1, True, False), output


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_several_devices_are_compared_with_one_and_a_hang_is_ended(examine, monkeypatch):
    status, output = examine("-c", "run.yaml", "--trainer.devices=2", only=("GRPO", "Several"))
    assert status == 0, output
    assert all(text in output for text in ("all-reduce sums", "ok    DDP's updates", "ok    FSDP2's updates"))

    monkeypatch.setattr(ranks, "PATIENCE_SECONDS", 0)
    status, output = examine("-c", "run.yaml", "--trainer.devices=2", only=("GRPO", "Several"))
    assert (status, "all-reduce had not ended" in output) == (1, True)
    assert not torch.multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "precision"), [("cuda", "32-true"), ("portable", "bf16-mixed")])
def test_what_a_gpu_would_run_passes(examine, monkeypatch, on_backend, backend, precision):
    on_backend(backend)
    monkeypatch.setattr(doctor.hardware, "default_precision", lambda: precision)
    status, output = examine(only=("GRPO", "PPO", "Resuming", "Fast"))
    assert status == 0, output
    assert re.findall(" +(.*): off", output) == (["CUDA graphs"] if backend == "cuda" else [])


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_a_gpu_passes_with_every_fast_path_on(examine):
    status, output = examine()
    assert (status, "CUDA graphs: on" in output, " off, as" in output) == (0, True, False), output
