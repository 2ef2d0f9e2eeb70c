"""The recipes for each size of card run with a tiny model of their family, and quote the package's own estimate."""

import re

import pytest
import torch
import transformers

from lit_rl.cli import main
from lit_rl.cli.doctor.memory import memory_findings
from lit_rl.cli.doctor.task import data_findings
from lit_rl.cli.training import parse
from tests.support import families, vision
from tests.support.cli import history, lit_rl, write_rows
from tests.support.processes import ROOT
from tests.support.recipes import FOR_IMAGES, RECIPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning"),
    pytest.mark.usefixtures("command_line"),
]


def arguments(recipe, policy):
    rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(6)]
    if recipe == "gpu_images":
        for n in range(6):
            vision.make_image(n, (1200, 900) if policy == "large" else (24, 16)).save(f"{n}.png")
        rows = [{"problem": "<image>Find x.", "images": [f"{n}.png"], "answer": str(n)} for n in range(6)]
    write_rows("rows.jsonl", rows)
    given = [f"--model.policy={policy}", "--data.train=rows.jsonl", "--trainer.accelerator=cpu"]
    given += ["--trainer.precision=bf16-mixed"]  # a GPU's default
    return ["-c", f"{ROOT}/configs/{recipe}.yaml", *given]


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_fits_its_card_by_the_estimate_that_it_quotes(recipe):
    _, card, config = RECIPES[recipe]
    config.save_pretrained("large")
    cli = parse("doctor", "", arguments(recipe, "large"))
    assert_quoted(recipe, list(memory_findings(cli.model, cli.datamodule, cli.trainer, card * 1e9)))


def assert_quoted(recipe, findings):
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


@vision.needs_torchvision
def test_the_recipe_for_images_fits_its_card_by_the_estimate_that_it_quotes():
    FOR_IMAGES.config.save_pretrained("large")
    processor = vision.make_processor("Qwen3-VL")
    sizes = {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}  # the published ones
    processor.image_processor = transformers.Qwen2VLImageProcessorPil(**sizes)
    processor.save_pretrained("large")
    cli = parse("doctor", "", [*arguments("gpu_images", "large"), "--data.val_split=2"])
    assert "take 768 to 768 tokens" in str(list(data_findings(cli.model, cli.datamodule, cli.trainer)))
    findings = list(memory_findings(cli.model, cli.datamodule, cli.trainer, FOR_IMAGES.card_gb * 1e9))
    assert "4.06B weights" in findings[0].text  # with the adapter, and without the tower
    assert "0.8 GB for the vision tower" in findings[5].text
    assert_quoted("gpu_images", findings)


@pytest.mark.parametrize("family", ["Idefics3", pytest.param("Qwen3-VL", marks=vision.needs_torchvision)])
def test_the_recipe_for_images_trains_a_tiny_model(family):
    small = ["--model.sampling.max_new_tokens=4", "--data.batch_size=2", "--data.val_split=2", "--trainer.max_steps=1"]
    small += ["--model.entropy_coef=0.1", *["--model.processor_kwargs=null"] * (family != FOR_IMAGES.family)]
    given = arguments("gpu_images", vision.save_model("tiny", family))
    assert main(["fit", *given, *small, "--trainer.default_root_dir=run"]) == 0
    assert [row["train/grad_norm"] > 0 for row in history("run") if "train/grad_norm" in row] == [True]
