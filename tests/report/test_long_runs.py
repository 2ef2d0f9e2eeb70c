"""A page stays small, and true, however long the run and its episodes."""

from math import nan
from random import Random

import pytest

from lit_rl.report import write_report
from lit_rl.report.excerpts import excerpt
from lit_rl.report.series import drawable
from lit_rl.runs import journal
from tests.report.folders import make_table
from tests.report.pages import chart, figures, texts


def record(step=1, tokens=10, turns=1, **fields):
    columns = {"id": list(range(tokens)), "text": [f" w{n}" for n in range(tokens)], "entropy": [0.12345] * tokens}
    turn = {"observation": None, "tokens": columns}
    usual = {"step": step, "group": 0, "prompt": "Go", "reward": 1.0, "rewards": {}, "stop_reason": "done"}
    return usual | {"turns": [turn] * turns} | fields


def test_a_mean_of_steps_keeps_their_extremes_and_their_gaps():
    series = [(step, nan if step == 5003 else 99.0 if step == 7007 else step % 2) for step in range(40_000)]
    points = drawable({"loss": series}, 1, ())["loss"]
    assert len(points) == 4001
    assert points[0] == [5, 0.5, 0, 1, 0, 9]
    assert points[500] == [5003, "NaN"]
    assert points[701] == [7005, 10.3, 0, 99, 7000, 7009]


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": 50_000},
        {"turns": 2000},
        {"prompt": "long " * 50_000},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "long " * 100}]}] * 1000},
        {"error": "ValueError: " + "long " * 50_000},
        {"references": ["long"] * 50_000},
    ],
    ids=lambda fields: str(fields)[:20],
)
def test_whatever_makes_an_episode_long_is_cut(fields):
    assert len(str(excerpt(record(**fields), 256))) < 10_000


@pytest.mark.slow
def test_a_long_run_makes_a_small_page_with_true_totals(browse, tmp_path):
    steps, noise = 30_000, Random(0)
    metrics = {f"train/metrics/m{n}": [noise.random() for _ in range(steps)] for n in range(25)}
    metrics["train/reward"] = [step / steps for step in range(steps)]
    metrics["train/episode_failures"] = [step % 7 == 0 for step in range(steps)]
    metrics["time/step"] = [3600] + [1.2] * (steps - 1)
    make_table(tmp_path, {name: list(map(float, values)) for name, values in metrics.items()})
    episodes = (record(step, 4000, 2, prompt="Rules. " * 20_000 + "Why?") for step in range(12) for _ in range(8))
    journal.append(tmp_path / "episodes.jsonl", episodes)

    page = browse(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 12e6
    card = figures(page, "#runs")
    assert (card["steps"], card["failed episodes"], card["in training steps"]) == ("30000", "4,286", "11 h")
    assert float(texts(chart(page, "Seconds a step"), ".levels span")[-1]) < 3
    chart(page, "Reward").locator(".area").hover()
    assert "train/reward, the mean of steps 1" in page.inner_text("#tip")
    turn = page.locator(".pane .action").first
    words = texts(turn, ".token")
    assert (words[0], words[-1]) == (" w0", " w3999")
    assert texts(turn, ".omitted") == [f"{4000 - len(words):,} tokens are left out"]
    assert texts(page, ".pane .prompt")[0].endswith("Why?")


def test_runs_share_the_pages_room(tmp_path, monkeypatch):
    monkeypatch.setattr("lit_rl.report.episodes.PAGE_BYTES", 100_000)
    for name in "abcd":
        journal.append(tmp_path / name / "episodes.jsonl", [record(step, 300) for step in range(12)])
    one, four = (write_report([tmp_path / name for name in names]).stat().st_size for names in ("a", "abcd"))
    assert four < 1.3 * one
