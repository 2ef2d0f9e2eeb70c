"""The page as a whole, in headless Chromium."""

from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_rl import GRPO, RLDataModule
from lit_rl.callbacks import EpisodeLog
from lit_rl.losses import Supervised
from tests.report.folders import MARKUP, make_run, make_table
from tests.report.pages import chart, figures, texts
from tests.support.runs import TOKENIZER, fit, simple_module, tiny

pytestmark = pytest.mark.slow


def test_two_runs_are_drawn_and_their_text_stays_text(browse, tmp_path):
    page = browse(make_run(tmp_path / "a<i>", steps=30), make_run(tmp_path / "b", steps=1, lr=0.5))
    chart(page, "Reward by function").locator(".area").hover()
    assert "a<i> train/rewards/<b>" in page.inner_text("#tip")
    assert page.title() == "a<i>, b · lit_rl"
    assert page.locator("img, b b, h1 i, #tip i:not(.swatch)").count() == 0
    assert page.locator("script").count() == 2
    assert texts(page, "#curves h3") == ["Reward", "Entropy", "KL from the reference"]
    assert page.locator("#curves polyline.line").count() == 6
    assert texts(page, ".pane .source") == ["source" + MARKUP] * 2
    assert texts(page, ".pane .prompt") == ["prompt" + MARKUP] * 2
    assert texts(page, ".action")[0] == MARKUP + "turn reward 0.25"
    assert texts(page, ".pane:first-child .reading") == [
        "answer" + MARKUP,
        'call<b> {"x":1}',
        "invalid callit is empty",
    ]
    assert texts(page, ".pane:first-child .episode:nth-child(2) .above") == ["o"]
    assert [finding[:20] for finding in texts(page, ".finding")] == ["Step 3, logprob_gap."]
    assert texts(page, "#settings details[open] td") == ["model.lr", "1.0e-05", "0.5"]


def test_nothing_is_wider_than_a_phone(browse, tmp_path):
    long = "a_long_name" * 8
    other = make_table(tmp_path / "b", {f"val/{long}/reward": [1, 2], "time/step": [1, 1]})
    page = browse(make_run(tmp_path / long), other, phone=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_settings_break_between_words_on_a_phone(browse, tmp_path):
    for name, lr in (("a", "1.0e-05"), ("b", "2.5e-06"), ("c", "0.001")):
        settings = f"{{policy: HuggingFaceTB/SmolLM2, activation_checkpointing: true, lr: {lr}}}"
        (make_table(tmp_path / name, {"train/reward": [1]}) / "config.yaml").write_text(f"model: {settings}")
    page = browse(*(tmp_path / name for name in "abc"), phone=True)
    page.get_by_text("All", exact=True).click()
    lines_of_each_word = """(cells) => cells.flatMap((cell) => [...cell.childNodes]).map((node) => {
        const range = document.createRange();
        range.selectNode(node);
        return [node.data, range.getClientRects().length];
    }).filter(([word]) => word)"""
    lines = page.locator("#settings td").evaluate_all(lines_of_each_word)
    assert {"activation_checkpointing", "HuggingFaceTB/", "1.0e-05", "0.001"} < {word for word, _ in lines}
    assert {count for _, count in lines} == {1}
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_with_a_curriculum_the_comparable_reward_shows_progress(browse, tmp_path):
    metrics = {"train/reward": [0.5] * 20, "train/comparable_reward": [0.1] * 10 + [0.9] * 10}
    metrics |= {f"train/{name}": [0.5] * 20 for name in ("curriculum/seen", "hints/groups", "hints/pass_rate")}
    page = browse(make_table(tmp_path, metrics))
    changes = {label: text for label, text in figures(page, "#runs").items() if "→" in text}
    assert changes == {"train/comparable_reward, first and last 2 steps": "0.1 → 0.9"}
    assert texts(chart(page, "Reward"), "figcaption span") == ["train/reward", "train/comparable_reward"]
    assert texts(page, "#more summary") == ["Curriculum and hints"]


def test_a_run_that_has_only_begun(browse, tmp_path):
    (tmp_path / "config.yaml").write_text("trainer: {max_steps: 5}")
    page = browse(tmp_path)
    assert texts(page, ".figure b")[1:] == ["0 of 5", "not watched"]
    assert texts(page, "p.note")[0] == "No metrics have been logged."
    assert page.is_hidden("#zoom")


def test_a_run_of_the_first_release(browse):
    page = browse(Path(__file__).parents[1] / "released" / "run")
    assert figures(page, "#runs")["steps"] == "3"
    assert texts(page, "#curves h3") == ["Reward", "Entropy", "KL from the reference", "Completion length"]
    assert (page.locator(".episode").count(), page.locator(".action").count()) == (8, 16)
    assert list(figures(page, "#time")) == ["a step"]


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_a_real_runs_sources_and_validation_sets(browse, tmp_path):
    def topic(prompts):
        return [1.0 if prompt.startswith("a") else 3.0 for prompt in prompts]

    model = simple_module(rewards=topic)
    sets = {"one": [{"prompt": "ab"}, {"prompt": "ac"}], "three": [{"prompt": "de"}, {"prompt": "df"}]}
    settings = {
        "logger": CSVLogger(tmp_path, name="", version=""),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 2,
        "val_check_interval": 1,
    }
    fit(model, RLDataModule(train=sets, val=sets, batch_size=2), EpisodeLog(1, None), max_steps=2, **settings)

    page = browse(tmp_path)
    assert figures(page, ".sets") == {"val/one/reward": "1 → 1", "val/three/reward": "3 → 3"}
    assert texts(chart(page, "Reward by source"), "figcaption span") == ["train/one/reward", "train/three/reward"]
    assert texts(page, "#curves h3")[-2:] == ["Reward by source", "Reward by validation set"]
    assert sorted(texts(page, ".pane:first-child .source")) == ["sourceone", "sourcethree"]
    # What has no chart of its own shares one with the same statistic of the other sets.
    assert {"val/one/turns", "val/three/turns"} < set(texts(chart(page, "turns"), "figcaption span"))
    assert page.is_hidden("#failures")
    assert figures(page, "#runs")["failed episodes"] == "none"
    assert list(figures(page, "#time"))[1:] == ["tokens a second", "while sampling", "peak memory"]


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_a_supervised_run_leads_with_its_loss(browse, tmp_path):
    model = GRPO(tiny(), losses=[Supervised()], tokenizer=TOKENIZER)
    data = RLDataModule(train=[{"prompt": "ab", "completion": "cd"}], batch_size=1)
    fit(model, data, EpisodeLog(), max_steps=2, logger=CSVLogger(tmp_path, name="", version=""), log_every_n_steps=1)

    page = browse(tmp_path)
    assert "train/losses/supervised" in figures(page, "#runs")
    assert texts(page, "#curves h3")[0] == "Supervised or distillation loss"
    assert texts(page, ".verdict b") == ["no reward"] * 2
    assert (texts(page, ".switch :enabled"), texts(page, ".scale")) == ([], [""])
