"""The experiment that counts the episodes to plain GRPO's final accuracy."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import efficiency
from benchmarks.mixed_tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


@pytest.mark.parametrize("name", TASKS)
def test_a_task_has_equal_levels_right_solutions_and_no_held_out_prompt_in_training(name):
    task = TASKS[name]
    training, held_out = task.split()
    for rows, count in zip((training, held_out), task.rows, strict=True):
        assert [*Counter(row["level"] for row in rows).values()] == [count] * len(task.levels)
        solutions, answers = ([row[key] for row in rows] for key in ("solution", "answer"))
        assert all(task.reward(solutions, answer=answers))
        assert not any(task.reward([text + "1" for text in solutions], answer=answers))
    assert not {str(row["prompt"]) for row in training} & {str(row["prompt"]) for row in held_out}


def test_one_lucky_validation_does_not_reach_the_target():
    accuracies = [0.0, 0.0, 0.6, 0.0, 0.3, 0.6, 0.9]
    run = {"points": [{"episodes": 100 * place, "accuracy": each} for place, each in enumerate(accuracies)]}
    curve = efficiency.smoothed(run, np.arange(7) * 100)
    assert efficiency.reach(curve, 0.45) == pytest.approx(450)  # halfway from 0.3 at 400 to 0.6 at 500
    assert efficiency.reach(curve, 0.0) == 0
    assert efficiency.reach(curve, 0.7) is None


@pytest.mark.slow
def test_every_method_gets_the_same_episodes_spares_included_and_no_run_is_repeated(monkeypatch, capsys):
    monkeypatch.setitem(TASKS, "reversal", replace(TASKS["reversal"], rows=(2, 4), episodes=384, validations=3))

    def run():
        efficiency.main(["--tasks=reversal", "--seeds=0"])
        table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return table, {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.json")}

    first = run()
    assert len(first[0]) == 1 + len(efficiency.METHODS)
    assert run() == first
    for method in efficiency.METHODS:
        result = json.loads(Path(f"runs/efficiency/reversal/{method}-0.json").read_text(encoding="utf-8"))
        steps, played = len(result["equal_groups"]), [point["episodes"] for point in result["points"]]
        if method == "spares":
            assert steps < 6
            assert 384 <= played[-1] < 384 + 128
        else:
            assert (steps, played) == (6, [0, 128, 256, 384])
