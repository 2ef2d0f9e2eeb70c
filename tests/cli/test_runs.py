from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lit_rl.cli.loggers import MetricsCSV
from lit_rl.cli.training import parse
from lit_rl.runs.folder import claim_run, list_runs
from lit_rl.runs.lock import FolderLock
from lit_rl.runs.metrics import read_history
from tests.support.cli import history, snapshot
from tests.support.locks import held_by_another_process

CRASH = ["--trainer.callbacks+", "project_code.Crash"]
EVERY_TWO = ["--trainer.callbacks+", "lit_rl.callbacks.Checkpoints", "--trainer.callbacks.every_n_steps", 2]


def chosen(*arguments):
    """The checkpoint that `fit` would resume from."""
    return parse("fit", "", ["-c", "run.yaml", *arguments]).checkpoint


def events(folder):
    accumulator = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    accumulator.Reload()
    return accumulator


def charted_steps(folder, tag="train/reward"):
    return [event.step for event in events(folder).Tensors(tag)]


def test_each_fresh_run_gets_its_own_folder(cli):
    first = cli("fit", "--model.max_grad_norm", "null")
    table = Path("out/metrics.csv").read_bytes()
    assert first.err == ""
    assert [row["step"] for row in history("out")] == charted_steps("out", "val/reward")[:1] + charted_steps("out")
    assert {"custom_scalars", "text"} <= set(events("out").ActivePlugins())
    assert Path("out/episodes.jsonl").exists()
    assert Path("out/checkpoints/last.ckpt").exists()

    assert "Files are in out/run-2" in cli("fit", "-c", "out/config.yaml").out
    assert Path("out/metrics.csv").read_bytes() == table
    assert history("out/run-2") == history("out")  # the saved config is the whole run
    assert Path("out/run-2/episodes.jsonl").exists()
    assert Path("out/run-2/checkpoints/last.ckpt").exists()


def test_racing_jobs_never_share_a_folder(tmp_path):
    with ThreadPoolExecutor(12) as pool:
        folders = {run.path for run in pool.map(claim_run, [tmp_path] * 12, [FolderLock() for _ in range(12)])}
    assert folders == {tmp_path, *(tmp_path / f"run-{number}" for number in range(2, 13))}
    assert list_runs(tmp_path)[0].name == "run-12"


def test_a_job_resubmitted_after_crashes_logs_what_the_unbroken_run_does(cli, monkeypatch):
    job = [
        "fit",
        "--ckpt_path",
        "last",
        "--trainer.max_steps",
        7,
        "--trainer.val_check_interval",
        3,
        *CRASH,
        *EVERY_TWO,
    ]
    unbroken = cli(*job, "--trainer.default_root_dir", "unbroken")
    for step in (4, 6):  # each time, one step past the checkpoint is logged already
        monkeypatch.setenv("CRASH_AT", str(step))
        with pytest.raises(RuntimeError, match="crash"):
            cli(*job)
    monkeypatch.delenv("CRASH_AT")
    resumed = cli(*job)

    assert "Resuming after step 4" in resumed.out
    assert "changed" not in resumed.out
    assert history("out") == history("unbroken")
    assert charted_steps("out") == [1, 2, 3, 4, 5, 6, 7]
    assert charted_steps("out", "val/reward") == [0, 3, 6, 7]
    summary = [run.out.rpartition("step 0  ")[2].partition("Files")[0] for run in (resumed, unbroken)]
    assert summary[0] == summary[1]

    cli(*job)  # a finished job does nothing more
    assert history("out") == history("unbroken")
    assert list_runs(Path("out")) == [Path("out")]


def test_a_resume_restores_the_row_that_was_lost_just_after_the_save_and_reports_changes(cli):
    cli("fit", "--data.val", "null")
    complete = history("out")
    MetricsCSV(Path("out")).file.rewrite({1: read_history(Path("out"))[1]})

    resumed = cli("fit", "--data.val", "null", "--ckpt_path", "out/checkpoints/last.ckpt", "--trainer.max_steps", 3)
    assert "changed trainer.max_steps: 2 -> 3" in resumed.out
    assert history("out")[1] == pytest.approx(complete[1], abs=1e-6)
    assert [row["step"] for row in history("out")] == [1, 2, 3]
    assert yaml.safe_load(Path("out/config.yaml").read_text())["trainer"]["max_steps"] == 3


def test_resuming_an_older_checkpoint_branches_and_keeps_the_later_history(cli):
    cli("fit", "--trainer.max_steps", 4, *EVERY_TWO, "--trainer.callbacks.keep_last", 4)
    original = Path("out/metrics.csv").read_bytes()
    older = next(Path("out/checkpoints").glob("*2.ckpt"))

    cli("fit", "--trainer.max_steps", 3, "--ckpt_path", older, *EVERY_TWO)
    assert Path("out/metrics.csv").read_bytes() == original
    assert history("out/run-2")[:3] == history("out")[:3]
    assert charted_steps("out/run-2") == [1, 2, 3]
    assert chosen("--ckpt_path", "last").parent == Path("out/run-2/checkpoints")


def test_a_requeued_slurm_job_resumes_its_own_run(cli, monkeypatch):
    for job in ("11", "12"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        cli("fit", "--trainer.max_steps", 1)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "11")
    assert "Resuming after step 1" in cli("fit").out
    assert (max(read_history(Path("out"))), max(read_history(Path("out/run-2")))) == (2, 1)

    monkeypatch.setenv("SLURM_JOB_ID", "13")  # requeued before it saved anything
    assert chosen() is None

    Path("out/run-2/checkpoints/.slurm_job").unlink()
    Path("out/run-2/.slurm_job").write_text("13")  # as earlier releases marked it
    assert chosen() == Path("out/run-2/checkpoints/step-000001.ckpt")


OTHER_EXPERIMENTS = {
    "rewards project_code.count_a, not project_code.brevity": ["--model.rewards.a", "project_code.brevity"],
    "data train.jsonl, not val.jsonl": ["--data.train", "val.jsonl"],
    "environment none, not lit_rl.envs.RunningTotal": ["--model.environment", "lit_rl.envs.RunningTotal"],
}
BRIEFLY = ["--data.val", "null", "--trainer.max_steps", 1]


def test_last_is_refused_for_another_experiment_and_resumes_an_edited_one(cli):
    cli("fit", *BRIEFLY)
    before = snapshot("out")
    for reason, flags in OTHER_EXPERIMENTS.items():
        assert f"another experiment, with {reason}." in cli("fit", "--ckpt_path", "last", *flags, status=1).err
    assert snapshot("out") == before

    with Path("train.jsonl").open("a") as file:
        file.write('{"prompt": "gag"}\n')
    more = ["--data.train", '["./train.jsonl", "val.jsonl"]', "--model.rewards", "{renamed: project_code.count_a}"]
    assert "Resuming after step 1" in cli("fit", *BRIEFLY, *more, "--ckpt_path", "last", "--trainer.max_steps", 2).out
    assert list_runs(Path("out")) == [Path("out")]


@pytest.mark.slow
def test_another_experiment_goes_on_from_a_path_in_a_new_folder_and_each_finds_its_own_last(cli):
    cli("fit", *BRIEFLY)
    before, other = snapshot("out"), ["--model.rewards.a", "project_code.brevity"]
    cli("fit", *BRIEFLY, *other, "--ckpt_path", "out/checkpoints/last.ckpt", "--trainer.max_steps", 2)
    assert before.items() < snapshot("out").items()
    assert chosen("--ckpt_path", "last") == Path("out/checkpoints/step-000001.ckpt")
    assert chosen("--ckpt_path", "last", *other) == Path("out/run-2/checkpoints/step-000002.ckpt")


def test_logger_false_writes_no_metrics(cli):
    cli("fit", "--trainer.logger", "false", "--trainer.max_steps", 1)
    assert not [*Path("out").glob("metrics*"), *Path("out").glob("events*")]


@pytest.mark.slow
def test_mlflow_gets_the_metrics_and_settings(cli, project, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    store = (project / "mlruns").as_uri()
    cli("fit", "--trainer.logger", "MLFlowLogger", "--trainer.logger.tracking_uri", store)

    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    logged = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "train/reward")}
    assert logged == {row["step"]: row["train/reward"] for row in history("out")[1:]}
    assert run.data.params["model.lr"] == "0.01"
    assert Path("out/episodes.jsonl").exists()
    assert Path("out/checkpoints/last.ckpt").exists()


@pytest.mark.parametrize("saves_again", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_that_is_still_going_is_not_resumed_until_it_dies(cli, monkeypatch, saves_again):
    cli("fit", "--data.val", "null", "--trainer.max_steps", 1)
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    with held_by_another_process("out"), monkeypatch.context() as patch:
        if saves_again:  # after `last` was looked up
            patch.setattr("lit_rl.cli.recorder.run_to_continue", lambda *_: None)
        assert "error: out is in use by a run" in cli("fit", "--ckpt_path", "last", status=1).err
        assert {path: path.read_bytes() for path in Path("out").glob("[!.]*.*")} == before
    assert "Resuming after step 1" in cli("fit", "--data.val", "null", "--ckpt_path", "last").out
    assert list_runs(Path("out")) == [Path("out")]
