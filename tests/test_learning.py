"""The shipped configs teach real models, run as a user runs them."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from examples.draw_shapes import write_task
from lit_rl.data.tasks import arithmetic
from lit_rl.rewards import last_number
from tests.support.cli import history, lit_rl
from tests.support.processes import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.fixture(autouse=True)
def _with_every_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def train(*files, settings=()):
    """A function that gives a logged metric's values."""
    lit_rl("fit", *(f"--config={ROOT / file}" for file in files), *settings, "--trainer.default_root_dir=run")
    findings = Path("run/health.jsonl")
    assert not findings.exists() or not findings.read_text(encoding="utf-8")
    return lambda name: [row[name] for row in history("run") if name in row]


def demo_accuracy(model, folder):
    """In plain transformers."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows = arithmetic("val")
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options)
    replies = model.generate(**inputs, max_new_tokens=20, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    answers = [[row["answer"]] for row in rows]
    return fmean(last_number(tokenizer.batch_decode(replies, skip_special_tokens=True), answers))


def test_the_demo_learns_and_its_export_scores_what_validation_reported():
    accuracy = train("configs/grpo.yaml", settings=["--trainer.val_check_interval=1000"])("val/reward")
    assert accuracy[-1] - accuracy[0] >= 0.35

    lit_rl("export", "run/checkpoints/last.ckpt", "model")
    model = AutoModelForCausalLM.from_pretrained("model")
    assert demo_accuracy(model, "model") == pytest.approx(accuracy[-1], abs=0.03)  # rounding can flip a few answers


def test_the_demo_learns_with_qlora_and_its_adapter_scores_what_validation_reported():
    logged = train("configs/grpo.yaml", "configs/qlora.yaml", settings=["--trainer.val_check_interval=1000"])
    accuracy = logged("val/reward")
    assert accuracy[-1] - accuracy[0] >= 0.25

    lit_rl("export", "run/checkpoints/last.ckpt", "adapter", "--adapter")
    packing = BitsAndBytesConfig.from_dict(json.loads(Path("adapter/quantization_config.json").read_text()))
    model = AutoModelForCausalLM.from_pretrained("adapter", quantization_config=packing, dtype="float32")
    assert demo_accuracy(model, "adapter") == pytest.approx(accuracy[-1], abs=0.03)


def test_ppo_reaches_its_reward_at_its_kl_with_a_critic_that_learns():
    logged = train("configs/ppo.yaml", "callbacks/adaptive_kl.yaml")
    assert logged("val/reward")[-1] >= 0.85
    assert fmean(logged("train/kl")[-20:]) == pytest.approx(4, rel=0.3)
    assert fmean(logged("train/explained_variance")[-10:]) > 0


def test_pairs_teach_a_reward_model_which_teaches_the_policy_what_the_labeller_wanted():
    python(ROOT / "examples/rlhf.py")
    accuracy = [row["val/accuracy"] for row in history("runs/rlhf/reward") if "val/accuracy" in row]
    positive = [row["val/metrics/positive"] for row in history("runs/rlhf/ppo") if "val/metrics/positive" in row]
    assert accuracy[-1] >= 0.75
    assert positive[-1] - positive[0] >= 0.3


def test_a_policy_learns_to_count_by_looking():
    write_task()
    accuracy = train("configs/images.yaml", settings=["--trainer.val_check_interval=1000"])("val/reward")
    assert accuracy[-1] - accuracy[0] >= 0.3

    swapped = "--data.val=runs/shapes/swapped.jsonl"
    lit_rl("validate", "--config=run/config.yaml", "--ckpt_path=last", swapped, "--output=swapped.jsonl")
    assert fmean(json.loads(line)["pass_rate"] for line in Path("swapped.jsonl").read_text().splitlines()) <= 0.35


@pytest.mark.parametrize(("config", "rise"), [("multi_turn", 1.0), ("seq2seq", 0.15)])
def test_the_held_out_reward_rises(config, rise):
    rewards = train(f"configs/{config}.yaml")("val/reward")
    assert rewards[-1] - rewards[0] >= rise
