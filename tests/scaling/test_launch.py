"""The shipped configs under real launchers, and the strategies that are refused."""

from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_rl import LitRLError
from lit_rl.cli import main
from lit_rl.cli.training import CLI
from tests.scaling.scenarios import CONFIGS
from tests.support.cli import history, write_rows
from tests.support.processes import by_lightning, by_slurm, by_torchrun, launch
from tests.support.runs import PROMPTS, TOKENIZER, make_module, make_trainer, validate
from tests.support.tiny import save_model

pytestmark = [pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning"), pytest.mark.usefixtures("command_line")]

DEMO = ["-c", str(CONFIGS / "grpo.yaml")]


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
    validate(module)
    about_to_run(module, make_trainer(strategy="fsdp2"))
    with pytest.raises(LitRLError, match="Make a new module"):
        module.configure_model()


def test_the_fsdp2_config_stacks_on_the_demo():
    trainer = CLI("fit", "", [*DEMO, "-c", str(CONFIGS / "fsdp2.yaml"), "--trainer.accelerator=cpu"]).trainer
    assert isinstance(trainer.strategy, ModelParallelStrategy)
    assert trainer.max_steps == 60


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("launcher", "config"),
    [(by_lightning, "ddp"), (by_lightning, "fsdp2"), (by_torchrun, "ddp"), (by_torchrun, "fsdp2"), (by_slurm, "fsdp2")],
)
def test_a_launched_run_logs_what_one_process_logs(launcher, config):
    write_rows("rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    Path("mine.py").write_text("def count_a(completions):\n    return [text.count('a') for text in completions]\n")
    settings = [f"--model.policy={save_model('tiny', tokenizer=TOKENIZER)}", "--model.rewards=mine.count_a"]
    settings += ["--model.lr=1e-3", "--model.kl_coef=0.1", "--model.sampling.max_new_tokens=5"]
    settings += ["--data.train=rows.jsonl", "--data.val=rows.jsonl", "--data.batch_size=3"]
    settings += ["--trainer.max_steps=2", "--trainer.val_check_interval=2"]
    settings += ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    assert main(["fit", *DEMO, *settings, "--trainer.default_root_dir=one"]) == 0

    fit = ["-m", "lit_rl", "fit", *DEMO, "-c", str(CONFIGS / f"{config}.yaml"), *settings]
    statuses, log = launch(*launcher([*fit, "--trainer.default_root_dir=two"]))

    assert set(statuses) == {0}, log
    assert [row["step"] for row in history("two")] == [0, 1, 2]
    assert history("two") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in history("one")]
