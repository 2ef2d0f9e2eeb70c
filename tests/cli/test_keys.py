"""An API key reaches the reward that needs it, and nothing that is logged or shared."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from lit_rl import credentials
from lit_rl.cli import main
from lit_rl.cli.training import parse

KEY = "made0up1for2this3test"
CODE = f"""
from lit_rl.envs import StepResult


class Judge:
    def __init__(self, api_key: str = "", url: str = "", ticket: str = ""):
        self.api_key, self.url, self.ticket = api_key, url, ticket
        assert "{KEY}" in api_key + url + ticket

    def __call__(self, completions, log_extra):
        log_extra("request", ["sent {KEY}"] * len(completions))
        return [len(text) for text in completions]


def expired(completions):
    raise PermissionError("The key {KEY} has expired")


class Refused:
    def reset(self, row, seed):
        pass

    def step(self, text):
        if len(text) % 2:
            raise PermissionError("The key {KEY} has expired")
        return StepResult(None, 0.0, done=True)
"""
LOGGER = ["--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "logs"]
IN_ITS_PLACE = "MODEL_REWARDS_KEY_POINTS_API_KEY"


@pytest.fixture(autouse=True)
def _judge(project):
    with Path("project_code.py").open("a") as file:
        file.write(CODE)


def judged(**arguments):
    reward = {"class_path": "project_code.Judge", "init_args": arguments}
    return ["--model.rewards", json.dumps({"key_points": reward}), "--trainer.max_steps", "1", "--data.val", "null"]


def files_with_the_key():
    files = [file for folder in ("out", "logs") for file in Path(folder).rglob("*") if file.is_file()]
    return [str(file) for file in files if KEY.encode() in file.read_bytes()]


def judges_arguments(config):
    return yaml.safe_load(config)["model"]["init_args"]["rewards"]["key_points"]["init_args"]


@pytest.mark.parametrize(
    ("variable", "name", "given", "saved"),
    [
        ("JUDGE", "api_key", "${oc.env:JUDGE}", "${oc.env:JUDGE}"),
        ("JUDGE", "ticket", "${oc.env:JUDGE}", "${oc.env:JUDGE}"),
        ("JUDGE", "url", "https://example.invalid/bot${oc.env:JUDGE}/", "https://example.invalid/bot${oc.env:JUDGE}/"),
        ("JUDGE", "api_key", "${oc.env:JUDGE,EMPTY}", "${oc.env:JUDGE,EMPTY}"),
        ("JUDGE_API_KEY", "ticket", f"id_{KEY}", "id_${oc.env:JUDGE_API_KEY}"),  # as the shell expands it in a flag
        (None, "api_key", KEY, f"${{oc.env:{IN_ITS_PLACE}}}"),
        (None, "api_key", f"${{oc.env:JUDGE,{KEY}}}", "${oc.env:JUDGE}"),
        (None, "url", f"https://me:{KEY}@a.invalid", "https://me:${oc.env:MODEL_REWARDS_KEY_POINTS_URL}@a.invalid"),
    ],
)
def test_a_saved_config_names_a_variable_for_each_key(monkeypatch, variable, name, given, saved):
    if variable:
        monkeypatch.setenv(variable, KEY)
    cli = parse("fit", "", ["-c", "run.yaml", *judged(**{name: given})])
    assert judges_arguments(cli.saved_config())[name] == saved
    assert KEY not in cli.saved_config() + cli.trainer.callbacks[0].config + repr(cli.model.hparams)


def test_every_interpolation_is_saved_as_typed_and_logged_by_its_value(monkeypatch, policy):
    monkeypatch.setenv("POLICY", policy)
    monkeypatch.setenv("RATE", "0.02")
    typed = {"policy": "${oc.env:POLICY}", "lr": "${oc.env:RATE}", "group_size": "${data.batch_size}"}
    cli = parse("fit", "", ["-c", "run.yaml", *(f"--model.{name}={text}" for name, text in typed.items())])
    assert yaml.safe_load(cli.saved_config())["model"]["init_args"].items() >= typed.items()
    for logged in (cli.model.hparams, yaml.safe_load(cli.trainer.callbacks[0].config)["model"]["init_args"]):
        assert [logged[name] for name in typed] == [policy, 0.02, 2]


@pytest.mark.parametrize("given", [{"api_key": KEY}, pytest.param({"ticket": "a${oc.env:T}"}, marks=pytest.mark.slow)])
def test_no_file_and_no_message_holds_a_key_that_code_quotes(cli, monkeypatch, given):
    monkeypatch.setenv("T", KEY)
    flags = [*judged(**given), "--model.environment", "project_code.Refused", "--model.sampling.max_new_tokens", 8]
    flags += ["--trainer.callbacks+", "EpisodeLog", "--trainer.callbacks.episodes", "null"]
    printed = cli("fit", *flags, *LOGGER)
    credentials._remembered.clear()  # as in another process
    assert main(["report", "out"]) == 0
    assert files_with_the_key() == []
    assert KEY not in printed.out + printed.err
    assert "The key <hidden> has expired" in Path("out/episodes.jsonl").read_text()
    logged = yaml.safe_load(next(Path("logs").rglob("hparams.yaml")).read_text())
    assert logged[f"model.rewards.key_points.{next(iter(given))}"] == "<hidden>"
    assert logged["model.rewards.key_points.class_path"] == "project_code.Judge"
    assert logged["trainer.enable_autolog_hparams"] is False


@pytest.mark.slow
def test_an_error_on_the_terminal_hides_the_key(cli):
    printed = cli("fit", *judged(api_key=KEY), "--model.rewards.other", "project_code.expired", status=1)
    assert "The key <hidden> has expired" in printed.err
    assert KEY not in printed.err


@pytest.mark.slow
def test_a_resume_takes_the_key_from_the_config_that_it_is_given(cli, monkeypatch, capsys):
    cli("fit", *judged(api_key=KEY))
    assert "after step 1" in cli("fit", *judged(api_key=KEY), "--ckpt_path", "last", "--trainer.max_steps", 2).out

    saved = ["fit", "-c", "out/config.yaml", "--ckpt_path", "last"]
    assert main(saved) == 1
    assert f"key_points.api_key comes from the environment variable {IN_ITS_PLACE}" in capsys.readouterr().err
    assert parse("fit", "", [*saved[1:], "--model.rewards.key_points.api_key", KEY]).checkpoint
    monkeypatch.setenv(IN_ITS_PLACE, KEY)
    assert parse("fit", "", saved[1:]).checkpoint


def test_a_released_run_that_holds_a_key_resumes_without_showing_or_keeping_it(cli):
    cli("fit", *judged(api_key=KEY))
    checkpoint = torch.load("out/checkpoints/last.ckpt")
    old_config = Path("out/config.yaml").read_text().replace(f"${{oc.env:{IN_ITS_PLACE}}}", KEY)
    Path("out/config.yaml").write_text(old_config)
    Path("out/episodes.jsonl").write_text(Path("out/episodes.jsonl").read_text().replace("<hidden>", KEY))
    checkpoint["callbacks"]["Recorder"]["config"] = old_config.replace("hparams: false", "hparams: true")
    checkpoint["lit_rl"].update(format=1, as_released=False)
    torch.save(checkpoint, "out/checkpoints/old.ckpt")
    credentials._remembered.clear()
    assert main(["report", "out"]) == 0

    credentials._remembered.clear()
    out = cli(
        "fit", *judged(api_key=f"{KEY}4"), "--ckpt_path", "out/checkpoints/old.ckpt", "--trainer.max_steps", 2
    ).out
    assert [line for line in out.splitlines() if "changed" in line] == ["  changed trainer.max_steps: 1 -> 2"]
    assert sorted(files_with_the_key()) == ["out/checkpoints/old.ckpt", "out/config.yaml", "out/episodes.jsonl"]
