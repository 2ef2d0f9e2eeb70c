"""Which checkpoint a plain Trainer resumes, where several runs share a root."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from lit_rl import LitRLError, RLDataModule, rewards
from lit_rl.checkpoints import files, resuming
from lit_rl.checkpoints.experiment import Experiment, code_names
from lit_rl.checkpoints.migrations import upgrade
from lit_rl.data import DataSource
from lit_rl.envs import RunningTotal, Tools
from lit_rl.runs.checkpoints import CheckpointFolder
from tests.checkpoints.parts import Judge, add
from tests.support.cli import snapshot
from tests.support.runs import SAVING, Echo, early_letters, fit, letters, make_data, make_module

RELEASED = Path(__file__).parents[1] / "released"


def experiment(train="a.jsonl", **settings):
    return Experiment.of(make_module(**settings), RLDataModule(train=train))


def subtract(a: int, b: int) -> int:
    """Subtract two numbers."""
    return a - b


@pytest.mark.parametrize(
    ("earlier", "later", "changed"),
    [
        ({}, {"rewards": {"named": rewards.Reward(early_letters, weight=2)}, "lr": 0.5}, []),
        ({"rewards": Judge(1, "old-key-1234")}, {"rewards": Judge(2, "new-key-1234", "http://other")}, []),
        ({"environment": RunningTotal}, {"environment": partial(RunningTotal, turns=2)}, []),
        ({}, {"train": ["./a.jsonl", "b.jsonl"]}, []),
        ({}, {"train": {"old": DataSource("a.jsonl", weight=2), "new": DataSource("b.csv", rewards=letters)}}, []),
        ({"train": "sums@train[:10]"}, {"train": "sums@train[:20]"}, []),
        ({"train": ["ab"]}, {"train": ["ab", "cd"]}, []),
        ({}, {"rewards": letters}, ["rewards"]),
        ({}, {"rewards": [early_letters, letters]}, ["rewards"]),
        ({"rewards": rewards.RegexFormat("a+")}, {"rewards": rewards.RegexFormat("b+")}, ["rewards"]),
        ({}, {"environment": Echo, "train": "b.jsonl"}, ["environment", "data"]),
        ({"environment": Tools([add])}, {"environment": Tools([subtract])}, ["environment"]),
        ({"train": ["a.jsonl", "b.jsonl"]}, {}, ["data"]),
        ({"train": DataSource("a.jsonl", rewards=letters)}, {}, ["data"]),
    ],
)
def test_what_makes_another_experiment(earlier, later, changed):
    assert list(experiment(**later).changes_since(experiment(**earlier))) == changed


def test_a_scripts_reward_is_the_same_in_a_spawned_process():
    parent, child = ({"import": f"{script}.reward"} for script in ("__main__", "__mp_main__"))
    assert code_names(parent) == code_names(child) == ["__main__.reward"]


def released_experiment(config=None, **keys):
    """That of the first release's checkpoint, with what the command line or the second release would have added."""
    checkpoint = torch.load(RELEASED / "ppo.ckpt") | keys
    if config:
        checkpoint["callbacks"]["Recorder"] = {"config": config}
    return Experiment.stored_in(upgrade(checkpoint))


def test_an_earlier_releases_checkpoint_tells_as_much_as_it_holds():
    assert experiment().changes_since(released_experiment()) == {}

    config = (RELEASED / "run/config.yaml").read_text()
    stored = released_experiment(config, hyper_parameters=dict(make_module().hparams))
    assert experiment(yaml.safe_load(config)["data"]["train"]).changes_since(stored) == {}
    assert list(experiment(rewards=letters).changes_since(stored)) == ["rewards", "data"]


@pytest.mark.parametrize(
    "train",
    [
        ["a.jsonl", "b.jsonl"],
        {"train": "a.jsonl", "test": "b.jsonl"},
        {"plain": "a.jsonl", "own": {"data": "b.jsonl", "weight": 2}},
    ],
)
def test_an_earlier_releases_config_names_its_data_in_any_form(train):
    config = yaml.safe_dump({"data": {"train": train}})
    assert released_experiment(config).data == experiment(train).data != []


@pytest.mark.parametrize("name", ["ppo.ckpt", "sharded.ckpt", "second/run/checkpoints/step-000002.ckpt"])
def test_an_earlier_releases_checkpoint_is_read_with_every_key_of_todays(name):
    fit(make_module(), max_steps=1, **SAVING)
    today, earlier = (files.read(path)["lit_rl"] for path in (Path("checkpoints/last.ckpt"), RELEASED / name))
    assert (earlier.keys(), earlier["format"]) == (today.keys(), today["format"])
    assert earlier["models"]["policy"].keys() == today["models"]["policy"].keys()
    assert earlier["began_with"].keys() == today["began_with"].keys()
    assert (earlier["loading"] == today["loading"] | {"keep_score": False}) == name.startswith("second")


def test_last_never_touches_another_experiments_checkpoints():
    fit(make_module(), max_steps=1, **SAVING)
    before = snapshot("checkpoints")
    with pytest.raises(LitRLError, match=r"another experiment, with environment none, not \S+\.Echo"):
        fit(make_module(environment=Echo), ckpt_path="last", **SAVING)
    with pytest.raises(LitRLError, match=r"another experiment, with rewards \S+early_letters, not \S+\.letters"):
        fit(make_module(rewards=letters), ckpt_path="last", **SAVING)
    given = fit(make_module(rewards=letters), max_steps=2, ckpt_path="checkpoints/last.ckpt", **SAVING)
    assert len(given.samples) == 1
    assert snapshot("checkpoints") == before
    assert Path("checkpoints-2/step-000002.ckpt").exists()

    # To validate in another environment, it takes the older run, which has the same reward.
    found = resuming.last(CheckpointFolder(Path("checkpoints")).versions(), experiment(environment=Echo), fitting=False)
    assert found == Path("checkpoints/step-000001.ckpt")


def test_rows_in_memory_go_on_in_place_unless_all_are_others():
    for steps, prompts in enumerate([["ab", "c"], ["ab", "d"], ["e", "f"]], start=1):
        fit(make_module(group_size=2), make_data(prompts), max_steps=steps, ckpt_path="last", **SAVING)
    assert [CheckpointFolder(Path(name)).steps() for name in ("checkpoints", "checkpoints-2")] == [[1, 2], [3]]


def test_a_requeued_job_resumes_each_of_its_own_runs(monkeypatch):
    def steps_taken(job, restarts, *runs):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        return [len(fit(make_module(seed=seed, group_size=2), max_steps=n, **SAVING).samples) for seed, n in runs]

    assert steps_taken("7", "0", (0, 2), (1, 1)) == [2, 1]
    assert steps_taken("8", "1", (2, 1)) == [1]  # another job, which was requeued before it saved
    assert steps_taken("7", "1", (0, 2), (1, 2)) == [0, 1]
    assert Path("checkpoints-2/step-000002.ckpt").exists()
    assert not Path("checkpoints-4").exists()
