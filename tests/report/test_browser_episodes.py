"""The episodes section, in headless Chromium."""

import pytest
import torch

from lit_rl import Sample
from tests.report.folders import make_run, save
from tests.report.pages import styles, texts
from tests.support.replay import TOKENIZER, make_episode, make_report, make_step

pytestmark = pytest.mark.slow


def test_what_is_left_out_is_said(browse, tmp_path):
    large = [make_episode(score=score) for score in [0.0] * 30 + [None, 1.0]]
    page = browse(save(tmp_path, [make_report([*large, make_episode(group=1)])] * 13))
    assert texts(page, ".pane:first-child .verdict b") == ["reward 1", *["reward 0"] * 14, "unscored"]
    assert texts(page, "#episodes p.note")[:3] == [
        "The page holds 12 of the 13 steps in episodes.jsonl.",
        "1 of the 2 groups that were saved, those whose rewards differ most.",
        "16 of 32 episodes, spread from best to worst. The whole group: rewards from 1 to 0, mean 0.0323; 1 unscored.",
    ]


def test_the_switch_colours_the_tokens(browse, tmp_path):
    page = browse(make_run(tmp_path))

    def hues():
        paints = styles(page, ".pane:first-child .action .token:first-child", "backgroundColor")
        return [paint.rpartition(",")[0] for paint in paints]

    assert texts(page, "button:disabled") == ["KL"]
    assert hues() == ["rgba(250, 160, 30"] * 3
    page.click("button[name=advantage]")
    assert hues() == ["rgba(30, 175, 160", "rgba(30, 175, 160", "rgba(240, 85, 95"]


def test_the_controls_keep_the_focus_the_scrolling_and_the_chosen_steps(browse, tmp_path):
    episodes = [make_episode("a\n" * 80, score=score) for score in (0.0, 1.0)]
    report = make_report(episodes, advantages=torch.ones(2, 160))
    runs = [save(tmp_path / "a", [report] * 8), save(tmp_path / "b", [report] * 8, every=2)]
    page = browse(*runs, save(tmp_path / "c", [report]))
    early, late, run = (page.get_by_label(label, exact=True) for label in ("Early step", "Late step", "Run"))
    page.set_viewport_size({"width": 1400, "height": 600})
    page.evaluate("document.getElementById('episodes').scrollIntoView()")
    top = page.evaluate("scrollY")
    long_turn = page.locator(".pane:last-child .turns").first
    long_turn.evaluate("(node) => node.scrollTo(0, 300)")

    def press(control, *keys):
        control.focus()
        for key in keys:
            page.keyboard.press(key)
        assert control.evaluate("(node) => node === document.activeElement")
        assert page.evaluate("scrollY") == top > 0
        return early.input_value(), late.input_value()

    assert press(page.locator("button[name=advantage]"), "Enter") == ("step 1", "step 8")
    assert press(early, *["ArrowDown"] * 3) == ("step 4", "step 8")
    assert long_turn.evaluate("(node) => node.scrollTop") == 300
    assert press(late, "ArrowUp") == ("step 4", "step 7")
    assert press(run, "ArrowDown") == ("step 4", "step 6")  # the nearest that it has
    assert press(run, "ArrowDown")[0] == "step 1"
    assert late.is_hidden()
    assert press(run, "Home") == ("step 4", "step 7")
    assert texts(page, "[aria-pressed=true]") == ["Advantage"]


def test_a_tap_gives_a_tokens_numbers(browse, tmp_path):
    page = browse(save(tmp_path, [make_report([make_episode("abc", score=2.0)])]), phone=True)
    page.locator(".token").nth(2).tap()
    assert texts(page, "#tip div")[1] == "1.5 entropy"
    assert page.is_visible("#tip")


def test_reasoning_calls_and_contexts(browse, tmp_path):
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": 2},
    ]
    turns = (
        make_step("<think>so</think>ok", message={"content": "ok", "reasoning_content": "so"}),
        make_step("b", 1, observation=history, parent=-1),
        make_step("c", 2, observation="more"),
        make_step("d", 3, observation="back", parent=0),
    )
    page = browse(save(tmp_path, [make_report([make_episode(steps=turns, score=1.0), make_episode(prompt="Mine")])]))
    agent, other = page.locator(".pane:first-child .episode").all()
    assert texts(agent, ".token.reasoning") == ["s", "o"]
    assert texts(agent, ".reading") == ["reasoning2 of 19 tokens, in italics", "answerok", 'calladd {"a": 1}']
    assert texts(agent, ".message")[1] == "tool add2"
    assert texts(agent, ".turn") == ["turn 0", "turn 1: a new context", "turn 2", "turn 3: continuing turn 0"]
    assert texts(other, ".turn, .message") == ["promptMine"]


RULES = "Follow the rules. " * 300
SHOTS = [{"role": role, "content": "An example."} for role in ("user", "assistant") * 20]
QUESTION = {"role": "user", "content": "What is 6 times 7?"}


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "system", "content": RULES}, QUESTION],
        [{"role": "system", "content": "Rule.\n" * 40}, *SHOTS, QUESTION],
        RULES + QUESTION["content"],
        QUESTION["content"] + RULES,
    ],
    ids=["system", "examples", "last", "first"],
)
def test_the_question_and_the_reference_are_in_view_however_long_the_prompt(browse, tmp_path, prompt):
    episode = make_episode(prompt=prompt, sample=Sample(0, prompt, references=["42"]))
    page = browse(save(tmp_path, [make_report([episode])]))
    pane = page.locator(".pane:first-child")
    box = pane.locator(".prompt")
    assert "What is 6 times 7?" in box.inner_text()
    assert box.evaluate("(node) => node.scrollHeight === node.clientHeight && node.clientHeight < 130")
    assert texts(pane, ".reference") == ["reference42"]
    for control in pane.locator("summary, .more").element_handles():
        control.click()
    assert (prompt if isinstance(prompt, str) else prompt[0]["content"]).strip() in box.inner_text()


def test_a_hint_starts_its_turn_and_is_marked_as_given(browse, tmp_path):
    message = {"content": "ok", "reasoning_content": "six is so"}
    first = make_step(" so</think>ok", message=message)
    hint = tuple(TOKENIZER.encode("<think>six is"))
    episode = make_episode(steps=(first, make_step("b", 1, observation="more")), hint_ids=hint)
    pane = browse(save(tmp_path, [make_report([episode])])).locator(".pane:first-child")
    assert texts(pane, ".action") == ["given<think>six is so</think>ok", "b"]
    assert texts(pane, ".hint") == ["given<think>six is"]
    assert "".join(texts(pane, ".token.reasoning")) == " so"
