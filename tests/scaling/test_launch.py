"""The shipped configs under real launchers, and the strategies that are refused."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_rl import LitRLError
from lit_rl.cli import main
from lit_rl.cli.training import CLI
from tests.scaling.scenarios import CONFIGS
from tests.support.files import history
from tests.support.runs import PROMPTS, TOKENIZER, make_data, make_module, make_trainer
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

DEMO = ["-c", str(CONFIGS / "grpo.yaml")]


@pytest.fixture(autouse=True)
def _undo_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3", "lightning.pytorch.strategies.DeepSpeedStrategy"])
def test_the_command_line_refuses_other_sharding_strategies(strategy, capsys):
    assert main(["fit", *DEMO, "--trainer.strategy", strategy]) == 1
    assert "configs/fsdp2.yaml" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def about_to_run(module, trainer):
    """Without the processes that a real start would launch."""
    trainer.state.fn, trainer.state.status, module.trainer = "fit", "running", trainer
    return module


def test_weight_averaging_is_refused_under_fsdp2():
    with pytest.raises(LitRLError, match="EMAWeightAveraging needs a whole copy"):
        about_to_run(make_module(), make_trainer(EMAWeightAveraging(), strategy="fsdp2")).configure_model()


def test_the_module_refuses_them_before_any_weights_load():
    module = about_to_run(make_module(), make_trainer())
    module.trainer._accelerator_connector.strategy = FSDPStrategy()  # the Trainer takes it only with a GPU
    with pytest.raises(LitRLError, match=r"configs/fsdp2\.yaml"):
        module.configure_model()
    assert not hasattr(module, "networks")


def test_weights_that_were_loaded_whole_are_not_passed_off_as_sharded():
    module = make_module()
    make_trainer().validate(module, make_data(validate=True), verbose=False)
    about_to_run(module, make_trainer(strategy="fsdp2"))
    with pytest.raises(LitRLError, match="Make a new module"):
        module.configure_model()


def test_the_fsdp2_config_stacks_on_the_demo():
    trainer = CLI("fit", "", [*DEMO, "-c", str(CONFIGS / "fsdp2.yaml"), "--trainer.accelerator=cpu"]).trainer
    assert isinstance(trainer.strategy, ModelParallelStrategy)
    assert trainer.max_steps == 60


def one_node(fit, port):
    return [([*fit, "--trainer.devices=2"], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})]


def torchrun(fit, port):
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [([*launcher, f"--node-rank={node}", *fit, "--trainer.num_nodes=2"], {}) for node in range(2)]


def slurm(fit, port):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "rl", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_NTASKS": "2"}
    job |= {"SLURM_NTASKS_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [([*fit, "--trainer.devices=2"], job | {"SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"]


def launch(jobs):
    with Path("log.txt").open("w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        processes = [subprocess.Popen([sys.executable, *words], env=os.environ | env, **options) for words, env in jobs]
    try:
        return [process.wait(timeout=250) for process in processes]
    finally:
        for process in processes:
            process.terminate()  # torchrun ends its workers, which have sessions of their own
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("launcher", "config"),
    [(one_node, "ddp"), (one_node, "fsdp2"), (torchrun, "ddp"), (torchrun, "fsdp2"), (slurm, "fsdp2")],
)
def test_a_launched_run_logs_what_one_process_logs(launcher, config):
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    Path("mine.py").write_text("def count_a(completions):\n    return [text.count('a') for text in completions]\n")
    settings = [f"--model.policy={save_model('tiny', tokenizer=TOKENIZER)}", "--model.rewards=mine.count_a"]
    settings += ["--model.lr=1e-3", "--model.kl_coef=0.1", "--model.sampling.max_new_tokens=5"]
    settings += ["--data.train=rows.jsonl", "--data.val=rows.jsonl", "--data.batch_size=3"]
    settings += ["--trainer.max_steps=2", "--trainer.val_check_interval=2"]
    settings += ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    assert main(["fit", *DEMO, *settings, "--trainer.default_root_dir=one"]) == 0

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    fit = ["-m", "lit_rl", "fit", *DEMO, "-c", str(CONFIGS / f"{config}.yaml"), *settings]
    statuses = launch(launcher([*fit, "--trainer.default_root_dir=two"], port))

    assert set(statuses) == {0}, Path("log.txt").read_text()
    assert [row["step"] for row in history("two")] == [0, 1, 2]
    assert history("two") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in history("one")]
