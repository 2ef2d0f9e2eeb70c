"""The summary's gain, the validations that a run keeps, and `lit-rl compare`."""

import re
import shutil
from pathlib import Path

import pytest

from lit_rl import intervals
from lit_rl.cli import main
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.metrics import read_history
from lit_rl.runs.outcomes import PromptOutcome, read_outcomes, write_outcomes
from tests.support.cli import write_rows

RELEASED = Path(__file__).parents[1] / "released"
BY_STEP = """
def by_step(prompts, trainer_state):
    'Each step solves prompts of one more letter.'
    return [float(len(prompt) <= trainer_state.global_step) for prompt in prompts]
"""


@pytest.fixture
def compare(capsys):
    def run(*paths, status=0):
        assert main(["compare", *map(str, paths)]) == status
        out, err = capsys.readouterr()
        return re.sub(" +", " ", err if status else out)

    return run


@pytest.fixture
def fit(cli):
    """Fits for some steps, each of which solves 3 more of 12 prompts."""
    with Path("project_code.py").open("a") as file:
        file.write(BY_STEP)
    write_rows("val.jsonl", [{"prompt": letter * length} for length in (1, 2, 3, 4) for letter in "efg"])
    fixed = ["--model.rewards", "project_code.by_step", "--trainer.val_check_interval", 1]
    return lambda steps, *more: cli("fit", *fixed, "--trainer.max_steps", steps, *more).out


def solving(solved, prompts=range(20), **fields):
    return [PromptOutcome(each, [float(each < solved)], **fields) for each in prompts]


def make_run(path, solved, lr="0.1"):
    run = RunFolder(path)
    write_outcomes(run.validation(0), solving(0))
    write_outcomes(run.validation(5), solving(solved))
    run.config.write_text(f"model: {{init_args: {{lr: {lr}, group_size: 4}}}}\ntrainer: {{default_root_dir: {path}}}")


def test_the_summary_the_log_and_compare_agree_also_across_a_resume(fit, compare):
    fit(2)
    out = re.sub(" +", " ", fit(4, "--ckpt_path", "last"))
    assert "val/reward 0.000 [0.000, 0.242] 1.000 [0.758, 1.000]\n" in out
    gain = f"{intervals.paired_difference([[0]] * 12, [[1]] * 12):+}"
    assert f"val/reward moved by {gain}: better. Of 12 paired prompts, 12 rose and 0 fell." in out
    assert f"out 4 12 1.000 [0.758, 1.000] {gain} 12 0 better" in compare("out")
    last = read_history(Path("out"))[4]
    assert (last["val/reward_low"], last["val/reward_high"], last["val/reward_se"]) == pytest.approx(
        (0.7575, 1, 0), abs=1e-4
    )


def test_a_run_from_an_earlier_checkpoint_keeps_the_validations_up_to_it(fit):
    fit(3, "--trainer.callbacks+=Checkpoints", "--trainer.callbacks.keep_last=null")
    fit(2, "--ckpt_path", "out/checkpoints/step-000001.ckpt")
    run = RunFolder("out/run-2")
    solved = {
        step: sum(each.rewards[0] for each in read_outcomes(run.validation(step))) for step in run.validated_steps()
    }
    assert solved == {0: 0, 1: 3, 2: 6}


def test_a_resume_drops_the_validations_beyond_its_checkpoint():
    make_run("run", 9)
    RunFolder("run").rewind_validations(RunFolder("run"), 4)
    assert RunFolder("run").validated_steps() == [0]


def test_named_sets_have_their_own_intervals_and_gains(fit, compare):
    write_rows("hard.jsonl", [{"prompt": "hhhhh"}, {"prompt": "hhhhhh"}])
    out = fit(2, "--data.val", '{"easy": "val.jsonl", "hard": "hard.jsonl"}', "--model.val_samples", 2)
    assert re.search(r"val/easy/reward moved by \+0.500 .*Of 12 paired prompts, 6 rose", out)
    assert re.search(r"val/hard/reward moved by \+0.000 .*could be chance", out)
    assert re.search(r"val/hard/pass_at_2 +0.000 \[0.000, 0.658\]", out)
    assert read_history(Path("out"))[2]["val/hard/reward_high"] == pytest.approx(0.6576, abs=1e-4)
    assert re.search(r"val/hard/reward.*\nout 0 2 .*\nout 2 2 0.000 \[0.000, 0.658\]", compare("out"))


def test_prompts_stay_paired_under_another_template(fit, compare):
    fit(1)
    fit(2, "--data.prompt_template", "h {prompt}")
    assert re.search(r"-0.250 \S+ \S+ 0 3 ", compare("out", "out/run-2"))  # They are now too long to be solved.


def test_files_are_paired_by_prompt_in_any_order_and_the_rest_is_named(compare):
    write_outcomes(Path("a.jsonl"), solving(4))
    write_outcomes(Path("b.jsonl"), solving(12, range(22, 1, -1)))
    write_outcomes(Path("c.jsonl"), solving(0, range(30, 40)))
    out = compare("a.jsonl", "b.jsonl", "c.jsonl")
    assert re.search(r"b.jsonl - 21 0.476 \S+ \S+ \+0.444 \S+ \S+ 8 0 better", out)
    assert "b.jsonl is paired with a.jsonl on 18 prompts. That leaves out 3 of its own, and 2 of the other's." in out
    assert "c.jsonl shares no prompt with a.jsonl" in out
    assert re.search(r"c.jsonl - 10 .* -0.200 .*unpaired", out)


def test_a_folder_is_ranked_with_the_settings_that_differ(compare):
    for path, solved, lr in [("runs/a", 3, "0.1"), ("runs/a/run-2", 15, "0.2"), ("runs/b", 14, "0.3")]:
        make_run(path, solved, lr)
    Path("runs/new").mkdir()
    Path("runs/new/config.yaml").touch()
    header, *rows = compare("runs").splitlines()[:4]
    assert header.endswith("against the best rose fell model.lr")
    assert [row.split()[0] for row in rows] == ["runs/a/run-2", "runs/b", "runs/a"]
    assert rows[1].endswith("0 1 could be chance 0.3")
    assert rows[2].endswith("0 12 worse 0.1")
    assert "runs/new is left out" in compare("runs")
    assert re.search(r"\nruns/a 5 20 0.150 .*left out is runs/a/run-2", compare("runs/b", "runs/a"), re.S)
    assert "no val/reward in runs/new" in compare("runs/b", "runs/a", "runs/new", status=1)


def test_runs_that_differ_in_their_callbacks_are_told_apart(compare):
    given = "null", "[{class_path: lit_rl.callbacks.Curriculum}, {class_path: lit_rl.callbacks.Hints}]"
    for path, callbacks in zip("ab", given, strict=True):
        make_run(path, 3)
        RunFolder(path).config.write_text(f"trainer: {{callbacks: {callbacks}}}")
    ends = [row.split()[-1] for row in compare("a", "b").splitlines()[:3]]
    assert ends == ["trainer.callbacks", "none", "Curriculum+Hints"]


@pytest.mark.parametrize("released", ["run", "second/run"])
def test_a_run_of_an_earlier_release_is_compared_unpaired(compare, released):
    shutil.copytree(RELEASED / released, "old")
    make_run("new", 10)
    step, logged = max((step, row) for step, row in read_history(Path("old")).items() if "val/reward" in row)
    out = compare("old", "new")
    assert re.search(rf"old {step} \d+ {logged['val/reward']:.3f} \[", out)
    assert re.search(rf"new 5 20 .* \{0.5 - logged['val/reward']:+.3f} .*unpaired", out)
    assert f"old at step {step} did not keep each prompt's result" in out


def test_rewards_that_differ_or_only_rank_are_pointed_out(compare):
    write_outcomes(Path("a.jsonl"), solving(4, judges=["right"]))
    write_outcomes(Path("b.jsonl"), solving(4, judges=["judge"], relative=True))
    out = compare(".")
    assert "a.jsonl has right; b.jsonl has judge" in out
    assert "b.jsonl has a reward that only ranks" in out


def test_what_cannot_be_compared_is_explained(compare):
    Path("empty").mkdir()
    write_outcomes(Path("a.jsonl"), solving(4))
    assert "There is nothing at gone" in compare("a.jsonl", "gone", status=1)
    assert "empty holds no run" in compare("empty", status=1)
    assert "holds only one validation" in compare("a.jsonl", status=1)
