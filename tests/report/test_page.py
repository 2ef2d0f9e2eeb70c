import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl import LitRLError
from lit_rl.report import write_report
from lit_rl.runs import journal
from tests.report.folders import MARKUP, make_run
from tests.support.processes import python
from tests.support.replay import make_episode, make_report, replay


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("finished"), steps=30)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def shown(*runs):
    page = write_report(list(runs)).read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page).group(1))["runs"]


def test_the_page_holds_the_run(run):
    (data,) = shown(run)
    assert data["metrics"]["train/reward"] == [[step, step / 4] for step in range(1, 31)]
    first = data["episodes"]["steps"][0]["groups"][0]["episodes"][0]
    assert "metadata" not in first
    assert data["metrics"]["mine"][0] == [1, "NaN"]  # JSON has no such number
    assert data["settings"]["model.policy"] == first["prompt"] == MARKUP
    assert [finding["check"] for finding in data["findings"]] == ["logprob_gap"]
    steps = [each["step"] for each in data["episodes"]["steps"]]
    assert (steps[0], steps[-1], len(steps), data["episodes"]["saved"]) == (1, 30, 12, 30)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=40), min_size=1, max_size=4))
@example([[0] * 20 + [1] + [0] * 11])
@example([[1] * 30 + [0, None]])
@example([[None] * 30 + [0, 1]])
@example([[0] * 12, [1] * 12])
def test_a_group_is_whole_or_keeps_its_extremes(tmp_path_factory, groups):
    folder = tmp_path_factory.mktemp("groups")
    records = ({"step": 1, "group": n, "reward": reward} for n, rewards in enumerate(groups) for reward in rewards)
    journal.append(folder / "episodes.jsonl", records)
    (step,) = shown(folder)[0]["episodes"]["steps"]
    assert step["saved"] == len(groups)
    assert 0 < sum(len(group["episodes"]) for group in step["groups"]) <= 16
    for group, rewards in zip(step["groups"], groups, strict=False):
        kept = [episode["reward"] for episode in group["episodes"]]
        scored, everyone = ([reward for reward in each if reward is not None] for each in (kept, rewards))
        assert (group["rewards"], len(kept), None in kept) == (rewards, min(16, len(rewards)), None in rewards)
        assert kept[: len(scored)] == sorted(scored, reverse=True)
        assert not everyone or (scored[0], scored[-1]) == (max(everyone), min(everyone))


def test_a_run_of_the_first_release_is_read_whole(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "released" / "run", tmp_path / "run")
    (data,) = shown(run)
    logged = set((run / "metrics.csv").read_text().splitlines()[0].split(","))
    assert set(data["metrics"]) == logged - {"step", "val/reward_se"} | {"val/reward_low", "val/reward_high"}
    kept = [each for step in data["episodes"]["steps"] for group in step["groups"] for each in group["episodes"]]
    saved = journal.read(run / "episodes.jsonl")

    def tokens(episodes):
        return sorted(str([(turn["observation"], turn["tokens"]) for turn in each["turns"]]) for each in episodes)

    assert tokens(kept) == tokens(saved)


def test_the_page_needs_nothing_else(run, tmp_path):
    page = write_report([run], tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert page.count("</script>") == 2
    assert not re.search(r"<link|<img|<script[^>]*src|@import|url\(", page)


def test_lines_still_being_written_are_left_out(run):
    before = shown(run)
    for name in ("metrics.csv", "episodes.jsonl", "health.jsonl"):
        with (run / name).open("a") as file:
            file.write((run / name).read_text().splitlines()[-1][:9])
    assert shown(run) == before


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("metrics.csv", "metrics"),
        ("config.yaml", "settings"),
        ("episodes.jsonl", "episodes"),
        ("health.jsonl", "findings"),
    ],
)
def test_any_file_may_be_empty_or_missing(run, name, part):
    nothing = None, [], {}, {"steps": [], "saved": 0, "failures": [], "kinds": 0}
    (run / name).write_text("")
    assert shown(run)[0][part] in nothing
    (run / name).unlink()
    assert shown(run)[0][part] in nothing


def test_a_plain_trainers_curves_come_from_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path, name="", version="")
    replay([make_report([make_episode()], {"train/reward": 0.5})] * 2, logger=logger)
    assert shown(tmp_path)[0]["metrics"] == {"train/reward": [[1, 0.5], [2, 0.5]]}


@pytest.mark.parametrize("given", [str, Path, lambda run: iter([run])])
def test_one_path_will_do(run, given):
    assert write_report(given(run)) == run / "report.html"


def test_runs_get_names_that_tell_them_apart(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other" / "run")
    assert [data["name"] for data in shown(run, other, run)] == [f"{tmp_path.name}/run", "other/run"]


def test_what_is_no_run_is_refused(run, tmp_path):
    with pytest.raises(LitRLError, match=f"not a run's folder.*inside it are: {re.escape(str(run))}"):
        write_report([tmp_path])
    with pytest.raises(LitRLError, match="missing is not a folder"):
        write_report([run, tmp_path / "missing"])
    with pytest.raises(LitRLError, match="at least one"):
        write_report([])
    with pytest.raises(LitRLError, match="Can't write the report"):
        write_report([run], tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.csv", "step,a\n1,2\n2,x\n", "metrics.csv, line 3"),
        ("metrics.csv", "a\n1\n", "with a step"),
        ("episodes.jsonl", '{"version": 1, "step": 7, "group": 0, "reward": "1"}', "step 7.*not a number"),
        ("config.yaml", "a: [", "not valid YAML"),
    ],
)
def test_a_damaged_file_is_named(run, name, text, message):
    (run / name).write_text(text)
    with pytest.raises(LitRLError, match=message):
        write_report([run])


def test_the_report_needs_no_torch(run):
    script = "import sys, lit_rl.report; lit_rl.report.write_report(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    python("-c", script, run)
    assert (run / "report.html").exists()
