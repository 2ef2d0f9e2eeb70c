"""The recipes for each size of card run with a tiny model of their family, and quote the package's own estimate."""

import re

import pytest
import torch

from lit_rl.cli import main
from lit_rl.cli.doctor.memory import memory_findings
from lit_rl.cli.training import parse
from tests.support import families
from tests.support.cli import history, lit_rl, write_rows
from tests.support.processes import ROOT
from tests.support.recipes import RECIPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning"),
    pytest.mark.usefixtures("command_line"),
]


def arguments(recipe, policy):
    rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(6)]
    write_rows("rows.jsonl", rows)
    given = [f"--model.policy={policy}", "--data.train=rows.jsonl", "--trainer.accelerator=cpu"]
    given += ["--trainer.precision=bf16-mixed"]  # a GPU's default
    return ["-c", f"{ROOT}/configs/{recipe}.yaml", *given]


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_fits_its_card_by_the_estimate_that_it_quotes(recipe):
    _, card, config = RECIPES[recipe]
    config.save_pretrained("large")
    cli = parse("doctor", "", arguments(recipe, "large"))
    findings = list(memory_findings(cli.model, cli.datamodule, cli.trainer, card * 1e9))
    assert findings[-1].sound
    estimated = [float(finding.text.split()[0]) for finding in findings[2:5]]
    quoted = re.findall(r"(\d+) GB (?:for|in) ", (ROOT / f"configs/{recipe}.yaml").read_text(encoding="utf-8"))
    assert list(map(float, quoted)) == pytest.approx(estimated, abs=1)


def test_the_smallest_fits_a_t4_in_fp16(monkeypatch):
    monkeypatch.setattr("lit_rl.modules.strategies.autocast_dtype", lambda _: torch.float16)  # no CPU Trainer has it
    RECIPES["gpu_16gb"].config.save_pretrained("large")
    cli = parse("doctor", "", arguments("gpu_16gb", "large"))
    findings = list(memory_findings(cli.model, cli.datamodule, cli.trainer, 15e9))
    assert findings[-1].sound
    assert "micro_batch_tokens 512," not in findings[4].text  # the least, which it takes when there is no room


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_trains_a_tiny_model_of_its_family(recipe):
    family = RECIPES[recipe].family
    families.make_model(family).bfloat16().save_pretrained("tiny")
    small = ["--model.sampling.max_new_tokens=4", "--data.batch_size=2", "--data.val_split=2", "--trainer.max_steps=1"]
    small += [f"--model.tokenizer={families.save_model('tokenizer', 'Llama')}", "--model.entropy_coef=0.1"]
    command = ["fit", *arguments(recipe, "tiny"), *small, "--trainer.default_root_dir=run"]
    if recipe == "gpu_8x80gb":
        lit_rl(*command, "--trainer.devices=2")
    else:
        assert main(command) == 0
    assert [row["train/grad_norm"] > 0 for row in history("run") if "train/grad_norm" in row] == [True]
    assert main(["export", "run/checkpoints/last.ckpt", "out"]) == 0
    assert type(families.FAMILIES[family].auto.from_pretrained("out")) is type(families.make_model(family))
