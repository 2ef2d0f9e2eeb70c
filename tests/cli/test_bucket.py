"""The commands, with URLs for their paths."""

from pathlib import Path

import pytest
import yaml

from lit_rl.cli import main
from lit_rl.runs import lease, mirror, store
from tests.support.cli import history
from tests.support.stores import new_machine

ROOT = "--trainer.default_root_dir"
URL = "memory://b/run"
STEPS = "--trainer.max_steps"


def test_every_command_takes_urls(cli, bucket, monkeypatch, capsys):
    bucket.files.put("train.jsonl", "b/data/train.jsonl")
    bucket.files.pipe("b/more.yaml", b"data:\n  train: memory://b/data/*.jsonl\ntrainer:\n  val_check_interval: 2\n")
    more = "-c", "memory://b/more.yaml"
    cli("fit", *more, STEPS, 4)
    out = cli("fit", *more, ROOT, URL, "--ckpt_path", "last").out
    assert f"lit-rl export {URL}/checkpoints/best.ckpt" in out
    new_machine(monkeypatch)
    assert (
        f"from {URL}/checkpoints/step-000002.ckpt" in cli("fit", *more, ROOT, URL, "--ckpt_path", "last", STEPS, 4).out
    )

    bucket.files.get("b/run", "run", recursive=True)
    assert history("run") == history("out")
    for name in ("episodes.jsonl", "validations/step-000004.jsonl"):
        assert Path("run", name).read_text().splitlines()[-1] == Path("out", name).read_text().splitlines()[-1]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["default_root_dir"] == URL

    new_machine(monkeypatch)
    bucket.requests.clear()
    assert main(["report", URL]) == main(["compare", URL, "out"]) == 0
    assert not any(".ckpt" in key for key in bucket.asked("get_file"))
    assert f"Wrote {URL}/report.html" in (out := capsys.readouterr().out)
    assert f"\n{URL} " in out
    assert main(["report", "run"]) == 0
    assert bucket.files.cat("b/run/report.html") == Path("run/report.html").read_bytes()
    assert main(["report", "out", "-o", f"{URL}/metrics.csv"]) == 1

    best = ROOT, URL, *more, "--ckpt_path", "best"
    assert "to memory://b/a.jsonl" in cli("validate", *best, "-o", "memory://b/a.jsonl").out
    cli("predict", "--ckpt_path", f"{URL}/checkpoints/last.ckpt", "-o", "memory://b/p.jsonl")
    assert len(bucket.files.cat("b/p.jsonl").splitlines()) == 3
    assert main(["compare", "memory://b/a.jsonl", URL]) == 0
    assert main(["export", URL, "memory://b/model", "--ckpt_path", "best"]) == 0
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(bucket.names("b/model"))
    assert not list(Path().glob("*:*"))


@pytest.mark.slow
def test_runs_under_one_root_keep_out_of_each_others_way(cli, bucket, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 20.0)
    monkeypatch.setattr(mirror, "INTERVAL", 0.05)
    quick = ROOT, URL, STEPS, 1, "--trainer.limit_val_batches", 0
    cli("fit", *quick)
    before = bucket.files.cat("b/run/metrics.csv")
    with monkeypatch.context() as elsewhere:  # A job that has begun, and has written nothing but its lease.
        new_machine(elsewhere)
        other = mirror.mirrored(f"{URL}/run-2")
        assert store.mirror_of(other).take(other)
    cli(
        "fit",
        *quick,
        STEPS,
        2,
        "--ckpt_path",
        f"{URL}/checkpoints/last.ckpt",
        "--model.rewards.a",
        "project_code.brevity",
    )
    assert bucket.names("b/run/run-2") == [".lease-000001"]
    assert bucket.files.cat("b/run/metrics.csv") == before
    assert len(bucket.files.cat("b/run/run-3/metrics.csv").splitlines()) == 3
    assert bucket.files.cat("b/run/run-3/episodes.jsonl").startswith(bucket.files.cat("b/run/episodes.jsonl"))


def test_a_run_that_goes_on_in_another_folder_takes_its_history_along(cli, bucket):
    cli("fit", ROOT, URL, STEPS, 1)
    cli("fit", "--ckpt_path", f"{URL}/checkpoints/last.ckpt", "--trainer.limit_val_batches", 0)
    assert [row["step"] for row in history("out")] == [0, 1, 2]
    for name in ("episodes.jsonl", "validations/step-000000.jsonl"):
        assert Path("out", name).read_bytes().startswith(bucket.files.cat(f"b/run/{name}"))


def test_a_password_in_a_url_is_stored_nowhere(cli, bucket, policy):
    root = "memory://me:hunter2hunter2@b"
    bucket.files.put(policy, "me:hunter2hunter2@b/policy", recursive=True)
    bucket.files.put("train.jsonl", "me:hunter2hunter2@b/train.jsonl")
    given = ROOT, f"{root}/run", "--model.policy", f"{root}/policy", "--data.train", f"{root}/train.jsonl"
    said = [cli("fit", *given, "--ckpt_path", "last", STEPS, steps) for steps in (1, 2)]
    assert "Resuming after step 1" in said[1].out
    assert "hunter2" not in "".join(each.out + each.err for each in said)
    assert [name for name in bucket.files.find("") if b"hunter2" in bucket.files.cat_file(name)] == []
