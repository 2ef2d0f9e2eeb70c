"""The health and episode callbacks on real training of tiny models."""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_rl import GRPO, PPO, RLDataModule, Sampling
from lit_rl.callbacks import EpisodeLog, Health
from lit_rl.report.runs import read_runs
from lit_rl.runs import journal
from lit_rl.samplers import LocalSampler
from tests.support.cli import lit_rl, write_config, write_rows
from tests.support.processes import ROOT
from tests.support.runs import fit
from tests.support.tiny import FEW_CHARACTERS, make_model, make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

ROWS = [{"prompt": prompt} for prompt in ("ab", "cde", "f", "gh a")]


def train(steps, *callbacks, algorithm=GRPO, characters=FEW_CHARACTERS, tokens=4, trainer=None, **settings):
    tokenizer = make_tokenizer(characters)
    settings |= {"tokenizer": tokenizer, "sampling": Sampling(max_new_tokens=tokens)}
    model = algorithm(make_model("llama", tokenizer), **settings)
    data = RLDataModule(train=ROWS, val=ROWS, batch_size=4)
    options = {"max_steps": steps, "log_every_n_steps": 1, "limit_val_batches": 0, "num_sanity_val_steps": 2} | (
        trainer or {}
    )
    return fit(model, data, *callbacks, **options).trainer


def found(steps, *callbacks, window=3, **settings):
    health = Health(window=window)
    train(steps, health, *callbacks, **settings)
    return [finding["check"] for finding in health.findings]


def share_of_a(completions):
    return [completion.count("a") / 4 for completion in completions]


def by_place(completions):
    """Differs within a group, whatever the policy does."""
    return [float(place % 2) for place in range(len(completions))]


def test_a_run_that_solves_its_task_stays_quiet():
    health = Health(window=3)
    metrics = train(20, health, rewards=share_of_a, lr=1e-2).callback_metrics
    assert metrics["train/truncated"] > 0.9
    assert metrics["train/entropy"] < 0.1
    assert health.findings == []


def test_it_is_on_by_default():
    with pytest.warns(match="Health check 'unscored', step 3"):
        train(3, rewards=lambda completions: [None] * len(completions))


def test_equal_groups():
    assert found(3, rewards=lambda completions: [0.7] * len(completions)) == ["equal_groups"]


def test_truncated():
    def long_answer(completions):
        return [float(len(completion) > 50) for completion in completions]

    assert "truncated" in found(3, rewards=long_answer, characters=[chr(code) for code in range(32, 500)], tokens=2)


def test_entropy():
    assert "entropy" in found(9, rewards=by_place, lr=0.3)


def test_kl():
    assert "kl" in found(6, rewards=share_of_a, lr=0.1, kl_coef=1e-6, tokens=24)


def test_logprob_gap():
    class Hotter(LocalSampler):
        def submit(self, request):
            super().submit(replace(request, sampling=replace(request.sampling, temperature=3.0)))

    assert found(3, sampler=Hotter(), rewards=share_of_a) == ["logprob_gap"]
    assert found(3, rewards=share_of_a, trainer={"precision": "bf16-mixed"}) == []


def test_critic():
    assert "critic" in found(12, algorithm=PPO, rewards=by_place, value_head_lr=0.0, window=2)


@pytest.mark.parametrize(("algorithm", "fraction"), [(GRPO, 0.25), (PPO, 1.0)])
def test_saved_tokens_add_up_to_the_logged_metrics(tmp_path, algorithm, fraction):
    settings = {"rewards": share_of_a, "lr": 1e-2, "kl_coef": 0.05, "top_entropy_fraction": fraction}
    trainer = {"logger": CSVLogger(tmp_path, name="", version="")}
    train(3, EpisodeLog(episodes=None), algorithm=algorithm, trainer=trainer, **settings)

    (run,) = read_runs([tmp_path])
    logged = {name: dict(points)[3] for name, points in run.metrics.items()}
    last = [record["turns"][0] for record in journal.read(tmp_path / "episodes.jsonl") if record["step"] == 3]
    tokens = [turn["tokens"] for turn in last]
    assert run.findings == []
    assert [re.sub("<.*?>", "", "".join(row["text"])) for row in tokens] == [turn["action"] for turn in last]
    assert fmean(sum(row["reward"]) for row in tokens) == pytest.approx(logged["train/reward"])
    assert fmean(sum(row["kl"]) for row in tokens) == pytest.approx(logged["train/kl"], rel=1e-3)
    assert fmean(x for row in tokens for x in row["entropy"]) == pytest.approx(logged["train/entropy"], rel=1e-3)
    marks = [mark for row in tokens for mark in row.get("above_threshold", ())]
    assert fmean(marks) == pytest.approx(fraction, abs=0.08) if fraction < 1 else marks == []


def test_the_glossary_names_every_logged_metric(tmp_path):
    trainer = {"logger": CSVLogger(tmp_path, name="", version=""), "limit_val_batches": 1, "val_check_interval": 1}
    train(1, algorithm=PPO, rewards=share_of_a, val_metrics=by_place, val_samples=2, group_size=2, trainer=trainer)

    glossary = (ROOT / "docs/reference/metrics.md").read_text(encoding="utf-8")
    patterns = [
        re.sub(r"<\w+>", ".+", name)
        for name in re.findall(r"`((?:train|val|time|perf)/[^`]+)`", glossary)
        if "<set>" not in name
    ]
    logged = read_runs([tmp_path])[0].metrics
    assert {"train/value_loss", "val/pass_at_2_se", "time/step"} <= set(logged)
    assert [name for name in logged if not any(re.fullmatch(pattern, name) for pattern in patterns)] == []


@pytest.mark.slow
def test_two_processes_write_and_warn_once_under_the_callback_files():
    Path("mine.py").write_text("def same(completions):\n    return [0.0] * len(completions)\n")
    write_rows("rows.jsonl", ROWS)
    write_config(
        {"policy": save_model("tiny"), "rewards": "mine.same", "sampling": {"max_new_tokens": 2}},
        data={"train": "rows.jsonl", "val": "rows.jsonl", "batch_size": 2},
        trainer={"max_steps": 11, "accelerator": "cpu", "devices": 2, "default_root_dir": "run"},
    )
    files = [f"--config={ROOT}/callbacks/{name}.yaml" for name in ("health", "samples", "episodes")]
    done = lit_rl("fit", "-c", "run.yaml", *files, "--trainer.callbacks.every_n_steps", 4)

    (run,) = read_runs([Path("run")])
    assert (done.stdout + done.stderr).count("Health check 'equal_groups'") == 1
    assert [finding["check"] for finding in run.findings].count("equal_groups") == 1
    saved = journal.read(Path("run/episodes.jsonl"))
    assert [episode["step"] for episode in saved] == [step for step in (1, 4, 8, 11) for _ in range(8)]
