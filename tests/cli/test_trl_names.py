"""TRL's names are answered with ours, by a table that the manual, our settings and TRL itself agree with."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from lightning import Trainer

from lit_rl import GRPO, PPO, EpisodeLimits, LitRLError, RLDataModule, Sampling
from lit_rl.trl_names import TRL_NAMES
from tests.support.processes import ROOT

KEYS = {name: answer.partition(",")[0] for name, answer in TRL_NAMES.items()}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--learning_rate", "1e-5"], "no setting 'learning_rate'. TRL's learning_rate is model.lr."),
        (["--model.num_generations=4"], "TRL's num_generations is model.group_size."),
        (["--model.init_args.beta", "0.1"], "TRL's beta is model.kl_coef."),
        (["--model.temperature", "0.7"], "is model.sampling.temperature."),
        (["--model.sampling.max_completion_length", "9"], "is model.sampling.max_new_tokens."),
        (["--model.val_sampling.max_completion_length", "9"], "is model.sampling.max_new_tokens."),
        (["--trainer.output_dir", "x"], "is trainer.default_root_dir."),
        (["--max_steps", "3"], "is trainer.max_steps, which counts rollouts"),
        (["--bf16"], "is trainer.precision, as bf16-mixed."),
        (["-c", "{model: {init_args: {beta: 0.1}}}"], "TRL's beta is model.kl_coef."),
        (["-c", "{data: {generation_batch_size: 64}}"], "is data.batch_size, which counts prompts"),
        (["--model.objective", "DPPO", "--model.objective.beta", "1"], "Did you mean 'delta'?"),
    ],
    ids=str,
)
def test_a_flag_or_a_key_is_answered(cli, arguments, expected):
    assert expected in cli("fit", *arguments, status=1).err


def test_a_config_written_for_trl_is_answered(cli):
    Path("run.yaml").write_text("model_name_or_path: Qwen/Qwen3-0.6B\nlearning_rate: 1.0e-6\n")
    assert "TRL's model_name_or_path is model.policy." in cli("fit", status=1).err


class Passing(GRPO):
    def __init__(self, **settings):
        super().__init__("unread", **settings)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: GRPO(model="m", beta=0.1), "GRPO takes no model, beta. .* module's policy. .* module's kl_coef."),
        (lambda: PPO("m", max_steps=3), "PPO takes no max_steps. TRL's max_steps is the Trainer's max_steps"),
        (lambda: Passing(resume_from_checkpoint="x"), "Passing takes no .* Trainer.fit's ckpt_path."),
        (lambda: RLDataModule(train_dataset=["a"]), "TRL's train_dataset is RLDataModule's train."),
        (lambda: Sampling(max_completion_length=9), "sampling.max_new_tokens"),
        (lambda: GRPO("m", sampling={"max_completion_length": 9}), "sampling.max_new_tokens"),
    ],
)
def test_a_keyword_is_answered(make, expected):
    with pytest.raises(LitRLError, match=expected):
        make()


def test_our_own_keywords_and_plain_mistakes_are_left_to_python():
    assert Sampling(temperature=0.5).temperature == 0.5
    with pytest.raises(TypeError, match="unexpected keyword argument 'betta'"):
        GRPO("m", betta=0.1)


def test_each_answer_is_a_setting():
    owners = {"model": GRPO, "data": RLDataModule, "trainer": Trainer, "": Trainer.fit}
    owners |= {"model.sampling": Sampling, "model.limits": EpisodeLimits}
    for key in KEYS.values():
        owner, _, name = key.rpartition(".")
        assert name in inspect.signature(owners[owner]).parameters, key


def test_the_manual_has_the_same_table():
    page = (ROOT / "docs/reference/trl.md").read_text(encoding="utf-8")
    table = page.partition("## Option names")[2].partition("##")[0]
    documented = {}
    for theirs, ours in re.findall(r"^\| (.*) \| (.*) \|$", table, re.MULTILINE):
        for name in re.findall(r"`(\w+)[`=]", theirs):
            documented.setdefault(name, set()).update(re.findall(r"`([\w.]+)[`=]", ours))
    for name, key in KEYS.items():
        assert key.removeprefix("model.") in documented.pop(name), name
    assert documented.keys() <= inspect.signature(GRPO).parameters.keys()  # These have one name in both.


@pytest.mark.slow
def test_each_name_is_trls():
    trl = pytest.importorskip("trl")
    names = {field.name for each in (trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments) for field in fields(each)}
    assert TRL_NAMES.keys() <= names | inspect.signature(trl.GRPOTrainer).parameters.keys()
