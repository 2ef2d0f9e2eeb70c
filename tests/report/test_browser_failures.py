"""Finding out why episodes failed, from real runs to headless Chromium."""

from collections import Counter

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_rl import StopReason
from lit_rl.callbacks import EpisodeLog
from lit_rl.envs import StepResult
from lit_rl.rewards import Reward
from lit_rl.runs import journal
from tests.report.folders import make_table, save
from tests.report.pages import chart, figures, texts
from tests.support.replay import make_episode, make_report, make_step
from tests.support.runs import fit, letters, make_data, simple_module

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")]
KEY = "a1b2c3d4e5f6g7h8" * 3


def train(folder, module, data=None, **settings):
    return fit(module, data, EpisodeLog(), logger=CSVLogger(folder, name="", version=""), **settings)


def test_rare_failures_between_the_saved_steps_are_counted_marked_and_explained(browse, tmp_path):
    turns = iter(range(1000))

    class Flaky:
        def reset(self, row, seed):
            pass

        def step(self, text):
            if (turn := next(turns)) in (20, 21):  # A step has nine episodes.
                raise ZeroDivisionError("no moves")
            if turn == 40:
                raise ConnectionError("the server went away")
            return StepResult("", done=True)

    def judge(completions, trainer_state, prompts):
        if trainer_state.global_step == 6 and prompts[0] == "ab":
            raise KeyError("answer")
        return letters(completions)

    module = simple_module(environment=Flaky, rewards=Reward(judge, on_failure=0.0, per_group=True))
    train(tmp_path, module, make_data(["ab", "cd", "ef"]), max_steps=9)

    page = browse(tmp_path)
    card = figures(page, "#runs")
    assert (card["failed episodes"], card["training episodes"]) == ("6", "81")
    ways = {"failures of the environment": "3", "failures of the reward judge": "3", "forfeited": "2", "unscored": "1"}
    assert figures(page, ".ways") == ways
    assert texts(page, "#failures > .note") == ["Episodes failed at steps 3 (2), 5, 7 (3)."]
    assert texts(page, ".kind > summary") == [
        "The environment raised ZeroDivisionError · 2 shown of 2 saved",
        "The reward judge raised KeyError · 2 shown of 2 saved",
        "The environment raised ConnectionError · 1 shown of 1 saved",
    ]
    assert texts(page, ".example h3") == ["Step 3", "Step 3", "Step 7", "Step 7", "Step 5"]
    crash, _, judged, _, lost = texts(page, "#failures .failure")
    assert crash.endswith("ZeroDivisionError: no movesThe episode was forfeited, and its reward is a stand-in.")
    assert "It raised KeyError in judge, line" in judged
    assert judged.endswith("0 stands in for that reward.")
    assert lost.endswith("ConnectionError: the server went awayThe episode was left out.")
    marks = chart(page, "Reward").locator(".failed")
    assert [mark.get_attribute("x") for mark in marks.all()] == ["25%", "50%", "75%"]
    chart(page, "Reward").locator(".area").hover()
    assert texts(page, "#tip div")[-1] == "1 failed at step 5"


def test_failures_in_validation_and_in_replaced_groups_are_shown_without_their_keys(browse, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)

    def judge(completions, prompts):
        if prompts[0] == "g":
            raise PermissionError(f"sk-{KEY[-20:]} is not valid")  # which only looks like a key
        return [KEY if prompts[0] == "fad" else float(place) for place in range(len(completions))]

    module = simple_module(rewards=Reward(judge, on_failure=0.0, per_group=True), spare_prompts=1)
    data = make_data(["g", "ab", "cd"], val=[{"prompt": "fad"}], batch_size=3, shuffle=False)
    run = train(tmp_path, module, data, max_steps=1, num_sanity_val_steps=-1, val_check_interval=1)
    assert Counter(episode.sample.prompt for episode in run.episodes) == {"ab": 3, "cd": 3}

    page = browse(tmp_path)
    assert figures(page, "#runs")["failed episodes"] == "4"
    assert texts(page, ".example h3") == ["Validation at step 0", "Validation at step 1", "Step 1", "Step 1"]
    assert texts(page, ".reason")[-1].endswith("<hidden> is not valid")
    assert not [path for path in tmp_path.iterdir() if KEY[-10:] in path.read_text()]


@pytest.mark.parametrize("phone", [False, True])
def test_a_crash_at_the_limit_is_a_crash_and_its_exception_is_in_view(browse, tmp_path, phone):
    stack = "Traceback (most recent call last):\n" + '  File "game.py", line 3, in step\n    self.move()\n' * 50
    turns = (make_step("a\n" * 100, stop_reason=StopReason.LENGTH),)
    fields = {"stop_reason": StopReason.ENVIRONMENT_ERROR, "error": stack + "IndexError: off the board\n"}
    page = browse(save(tmp_path, [make_report([make_episode(steps=turns, forfeited=True, **fields)])]), phone=phone)
    for card in (page.locator(".pane .episode").first, page.locator("#failures .episode")):
        assert texts(card, ".verdict span") == ["environment error, last turn cut off"]
        reason = card.get_by_text("IndexError: off the board", exact=True)
        assert 0 < reason.bounding_box()["y"] - card.bounding_box()["y"] < 100
        card.get_by_text("Traceback", exact=True).click()
        assert "game.py" in card.inner_text()
    assert page.get_by_label("Early step").input_value() == "step 1 ▲ with a failure"


def test_an_earlier_releases_failures_are_counted_and_shown_as_far_as_it_kept_them(browse, tmp_path):
    save(tmp_path, [make_report([make_episode(score=None, error="ValueError: no")])])
    old = [
        {k: v for k, v in each.items() if k not in ("forfeited", "reward_failures")}
        for each in journal.read(tmp_path / "episodes.jsonl")
    ]
    journal.rewrite(tmp_path / "episodes.jsonl", old)
    page = browse(make_table(tmp_path, {"train/environment_failures": [1, 0, 2], "train/reward_failures/a": [0, 0, 1]}))
    assert figures(page, "#runs")["failed episodes"] == "4"
    assert texts(page, "#failures .reason") == ["ValueError: no"]
