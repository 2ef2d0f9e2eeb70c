import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rl import GRPO
from lit_rl.cli import main
from lit_rl.runs.metrics import read_history
from tests.support.cli import snapshot
from tests.support.processes import python


def test_help_lists_the_commands_without_importing_torch():
    result = python("-X", "importtime", "-m", "lit_rl", "--help")
    for command in ("fit", "validate", "test", "predict", "init", "export", "report"):
        assert f"    {command} " in result.stdout
    assert "lit_rl.cli" in result.stderr
    assert "torch" not in result.stderr


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert main(["fitt"]) == 1
    assert "Did you mean 'fit'?" in capsys.readouterr().err


def test_the_commands_after_fit_use_its_checkpoint_and_leave_its_files_alone(cli, policy):
    cli("fit", "--model.lr", 0.05, "--trainer.max_steps", 4)
    history, files = read_history(Path("out")), snapshot("out")
    before, after = history[0]["val/reward"], history[4]["val/reward"]
    assert before != after

    assert f"{after:.3f}" in cli("validate", "--ckpt_path", "last").out.partition("val/reward")[2].splitlines()[0]
    assert f"{before:.3f}" in cli("test").out.partition("test/reward")[2].splitlines()[0]
    cli("predict", "--ckpt_path", "out/checkpoints/last.ckpt", "--model.rewards", "null", "--output", "new/p.jsonl")
    episodes = [json.loads(line) for line in Path("new/p.jsonl").read_text().splitlines()]
    assert [episode["prompt"] for episode in episodes] == ["ha", "bed", "fad"]
    assert sum(episode["completion"].count("a") for episode in episodes) / 3 == pytest.approx(after)
    assert snapshot("out") == files

    assert main(["report", "out", "-o", "page.html"]) == 0
    assert "val/reward" in Path("page.html").read_text()
    assert main(["export", "out/checkpoints/last.ckpt", "exported"]) == 0
    trained, plain = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("exported", policy))
    assert not torch.equal(trained.lm_head.weight, plain.lm_head.weight)


def test_predict_needs_no_checkpoint_or_rewards_and_makes_no_run(cli):
    assert "Wrote 3 episodes to predictions.jsonl" in cli("predict", "--model.rewards", "null").out
    assert len(Path("predictions.jsonl").read_text().splitlines()) == 3
    assert not Path("out").exists()


def test_predict_refuses_to_overwrite_its_data(cli):
    assert "would overwrite the data" in cli("predict", "--output", "./val.jsonl", status=1).err
    assert "ha" in Path("val.jsonl").read_text()


@pytest.mark.slow
def test_predict_replaces_only_its_own_output(cli):
    cli("predict")
    episode = json.loads(Path("predictions.jsonl").read_text().splitlines()[0])
    Path("episodes.jsonl").write_text(json.dumps({"version": 1, "step": 1} | episode))
    for output in ("episodes.jsonl", "run.yaml"):
        assert f"would overwrite {output}" in cli("predict", "-o", output, status=1).err
    cli("predict")
    assert len(Path("predictions.jsonl").read_text().splitlines()) == 3


def test_validating_last_without_a_checkpoint_is_an_error(cli):
    assert "no checkpoint under out" in cli("validate", "--ckpt_path", "last", status=1).err


def test_predict_takes_prompts_that_lack_the_rewards_labels(cli):
    Path("project_code.py").write_text("def labelled(completions, gold): ...\ndef count_a(completions): return [2]")
    rewards = ["--model.rewards.gold=project_code.labelled", "--model.rewards.last=lit_rl.rewards.last_number"]
    Path("new.txt").write_text("abc")
    assert "'gold' is left out" in cli("predict", "--data.test=new.txt", *rewards).err
    assert json.loads(Path("predictions.jsonl").read_text())["rewards"] == {"a": 2, "last": None}


def test_checkpoints_stay_where_last_looks(cli):
    elsewhere = ["--trainer.callbacks+=Checkpoints", "--trainer.callbacks.dirpath=big"]
    assert "Set trainer.default_root_dir" in cli("fit", *elsewhere, status=1).err


def test_a_csv_logger_of_the_users_leaves_the_episodes_with_the_run(cli):
    cli("fit", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=mine")
    assert Path("out/episodes.jsonl").exists()


def test_validate_prints_no_warnings(cli):
    assert cli("validate").err == ""


def test_losses_metrics_and_an_environment_come_from_yaml_and_back_from_the_checkpoint(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    parts = {
        "losses": [
            {"class_path": "examples.custom_loss.SelfImitation", "init_args": {"weight": 0.5, "pass_reward": 0}}
        ],
        "metrics": {"h": {"class_path": "lit_rl.metrics.MaskedEntropy"}},
        "environment": {"class_path": "lit_rl.envs.RunningTotal", "init_args": {"turns": 1}},
    }
    Path("parts.yaml").write_text(json.dumps({"model": {"init_args": parts}}))
    cli("fit", "-c", "parts.yaml")
    last = read_history(Path("out"))[2]
    assert {"train/losses/self_imitation", "train/losses/self_imitation/share", "train/metrics/h"} < set(last)
    assert last["val/metrics/h"] == last["val/entropy"]
    loaded = GRPO.load_from_checkpoint("out/checkpoints/last.ckpt", trusted=True)
    assert (loaded.lacking, loaded.settings.environment().turns) == ({}, 1)
    assert loaded.hparams.losses[0]["init_args"]["weight"] == 0.5


def test_a_mixture_comes_from_yaml_and_its_saved_config_repeats_it(cli):
    own = {
        "data": "val.jsonl",
        "weight": 3,
        "prompt_template": "# h: {prompt}",
        "rewards": {"b": "project_code.count_a"},
    }
    data = {"train": {"plain": ["ab", "cd"], "own": own}, "val": {"own": "val.jsonl", "other": "rows.json"}}
    Path("rows.json").write_text('{"prompt": "ab"}')  # which is no config
    Path("mix.yaml").write_text(json.dumps({"data": data | {"batch_size": 4}}))
    assert "val/own/reward" in cli("fit", "-c", "mix.yaml").out
    last = read_history(Path("out"))[2]
    assert (last["train/own/episodes"], last["train/plain/episodes"], last["val/own/episodes"]) == (12, 4, 3)
    assert {"train/own/rewards/b", "train/plain/rewards/a", "val/own/rewards/b"} < set(last)
    episodes = map(json.loads, Path("out/episodes.jsonl").read_text().splitlines())
    assert all(("# h: " in str(episode)) == (episode["source"] == "own") for episode in episodes)
    assert "would overwrite" in cli("predict", "-c", "mix.yaml", "-o", "rows.json", status=1).err
    cli("fit", "-c", "out/config.yaml", "--data.train.own.weight", "1", "--data.val", "rows.json")
    assert read_history(Path("out/run-2"))[2]["train/own/episodes"] == 8
    Path("more.yaml").write_text("data: {train: {own: {weight: 1}}}")
    cli("fit", "-c", "mix.yaml", "-c", "more.yaml")
    assert read_history(Path("out/run-3"))[2]["train/plain/episodes"] == 8
