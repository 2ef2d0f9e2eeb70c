"""The charts and the time section, in headless Chromium."""

from itertools import pairwise
from math import inf, nan

import pytest

from tests.report.folders import make_table, save
from tests.report.pages import chart, figures, styles, texts
from tests.support.replay import make_episode, make_report

pytestmark = pytest.mark.slow


def middle(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, area, start, end):
    _, y = middle(area)
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * start, y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * end, y, steps=3)
    page.mouse.up()


def shapes(card, selector):
    """Each shape's corners, in the chart's own steps and values."""
    levels = [float(text.replace("−", "-").rstrip("%")) for text in texts(card, ".levels span")]
    ticks = card.locator(".steps span").evaluate_all(
        "(nodes) => nodes.map((n) => [+n.textContent, parseFloat(n.style.left)])"
    )
    (first, left), (last, right) = ticks[0], ticks[-1]

    def corner(x, y):
        step = first + (last - first) * (float(x) - left) / (right - left)
        return round(step, 1), round(levels[-1] - (levels[-1] - levels[0]) * float(y) / 100, 2)

    drawn = card.locator(selector).evaluate_all("(nodes) => nodes.map((n) => n.getAttribute('points'))")
    return [[corner(*pair.split(",")) for pair in points.split()] for points in drawn]


@pytest.mark.parametrize("phone", [False, True])
def test_pointing_at_a_dot_gives_its_value(browse, tmp_path, phone):
    page = browse(make_table(tmp_path, {"train/reward": [step**2 for step in range(1, 21)]}), phone=phone)
    for step in (2, 10, 19):  # of a lone chart, which is far wider than it is high
        (page.touchscreen.tap if phone else page.mouse.move)(*middle(page.locator("circle").nth(step - 1)))
        assert page.inner_text("#tip") == f"{step**2} train/reward, step {step}"
        box = page.locator("#tip").bounding_box()
        assert 0 <= box["x"] <= page.viewport_size["width"] - box["width"]
    (page.tap if phone else page.hover)("h1")
    assert page.is_hidden("#tip")
    assert page.is_hidden("#zoom")


@pytest.mark.parametrize("phone", [False, True])
def test_a_drag_zooms_every_chart(browse, tmp_path, phone):
    steps = range(1, 3002)
    page = browse(make_table(tmp_path, {"train/reward": steps, "train/lr": [2 * step for step in steps]}), phone=phone)
    area = chart(page, "Reward").locator(".area")
    _, y = middle(area)
    box = area.bounding_box()
    start, end = (box["x"] + box["width"] * share for share in (0.69, 0.51))
    if phone:
        touch = page.context.new_cdp_session(page)
        for kind, xs in [("Start", [start]), ("Move", [start - 20]), ("Move", [end]), ("End", [])]:
            touch.send(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y} for x in xs]}
            )
    else:
        page.mouse.move(start, y)
        page.mouse.down()
        page.mouse.move(end, y, steps=3)
        page.mouse.up()
    assert [int(word) for word in page.inner_text("#zoom").split()[1:4:2]] == pytest.approx([1531, 2071], abs=1)
    other = chart(page, "Learning rate")
    assert texts(other, ".steps span") == ["1600", "1800", "2000"]
    assert texts(other, ".levels span") == ["3000", "3500", "4000", "4500"]
    page.click("#zoom")
    assert texts(other, ".steps span") == ["1000", "2000", "3000"]


@pytest.mark.parametrize("phone", [False, True])
def test_axis_labels_are_whole_distinct_and_true(browse, tmp_path, phone):
    ranges = [(1.2345e-7, 1.2349e-7), (-0.00123, -0.00121), (123456.1, 123458.2), (-3e12, 5e12), (0, 0), (0.1, 0.7)]
    page = browse(make_table(tmp_path, {f"m{n}": pair for n, pair in enumerate(ranges)}, first=99999), phone=phone)
    page.click("summary")
    for n, pair in enumerate(ranges):
        card = chart(page, f"m{n}")
        card.scroll_into_view_if_needed()
        frame, labels = card.bounding_box(), card.locator(".levels span")
        for label in card.locator(".plot span").all():
            box = label.bounding_box()
            assert frame["x"] < box["x"] < frame["x"] + frame["width"] - box["width"]
        levels = [float(text.replace("−", "-")) for text in labels.all_text_contents()]
        assert all(low < high for low, high in pairwise(levels))
        bottom, top = labels.first.bounding_box()["y"], labels.last.bounding_box()["y"]
        for dot, value in zip(card.locator("circle").all(), pair, strict=True):
            box = dot.bounding_box()
            expected = bottom + (top - bottom) * (value - levels[0]) / (levels[-1] - levels[0])
            assert box["y"] + box["height"] / 2 == pytest.approx(expected, abs=1)


def test_every_chart_names_its_runs_and_no_two_lines_look_alike(browse, tmp_path):
    metrics = {f"train/rewards/{name}": [0, 1] for name in "abcde"}
    runs = [make_table(tmp_path / f"run{n}", metrics | ({"train/kl": [0, 1]} if n == 9 else {})) for n in range(10)]
    page = browse(*runs)
    colours = dict(zip(texts(page, ".run .name b"), styles(page, ".run .swatch", "backgroundColor"), strict=True))
    assert len(set(colours.values())) == 10
    looks = []
    for card in page.locator("figure").all():
        legend = zip(texts(card, "span:has(.swatch)"), styles(card, ".swatch", "backgroundColor"), strict=True)
        strokes = styles(card, "polyline", "stroke")
        assert dict(legend) == {name: colour for name, colour in colours.items() if colour in strokes}
        looks.append(len(set(zip(strokes, styles(card, "polyline", "strokeDasharray"), strict=True))))
    assert looks == [1, 30, 20]


def test_slow_steps_count_and_are_also_shown_apart(browse, tmp_path):
    compiling = [196 if step in (1, 21) else 0 for step in range(1, 41)]  # at the start, and on resuming
    metrics = {
        "time/step": [4 + extra for extra in compiling],
        "time/wait": [2] * 40,
        "time/sync": [0.8] * 40,
        "time/update": [1 + extra for extra in compiling],
        "perf/tokens_per_second": [1000 / (4 + extra) for extra in compiling],
        "perf/peak_memory_gb": [7] * 39 + [7.5],
        "train/staleness": [0] + [1] * 39,
    }
    page = browse(make_table(tmp_path, metrics))
    usual = ["sending weights 0.8 s (20%)", "waiting 2 s (50%)", "updates 1 s (25%)", "the rest 0.2 s (5%)"]
    assert texts(page, "#time .card > .legend span")[2] == "updates 11 s (78%)"
    assert list(figures(page, "#time").values()) == ["14 s", "4 s", "72.5", "7.5 GB", "0.975"]
    assert page.inner_text("#time summary") == "Slow: steps 1, 21 took 6.67 min, 72% of the run"
    assert texts(page, "#time details .note")[0] == "A usual step: 4 s, 250 tokens a second"
    assert texts(page, "#time details .legend span")[:4] == usual
    assert texts(page, "#time details .legend span")[6] == "updates 3.28 min (99%)"
    assert texts(chart(page, "Seconds a step"), ".levels span")[-1] == "6"
    assert chart(page, "Staleness, in steps").is_visible()


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([90], {"a step": "90 s"}),
        ([90, 3], {"a step": "47 s", "a usual step": "3 s"}),
        (range(1, 60), {"a step": "30 s"}),
        ([1] * 40 + [5] * 20, {"a step": "2.3 s"}),
    ],
)
def test_a_step_is_slow_only_beside_its_neighbours(browse, tmp_path, seconds, expected):
    assert figures(browse(make_table(tmp_path, {"time/step": seconds})), "#time") == expected


def test_throughput_is_all_the_tokens_over_all_the_seconds(browse, tmp_path):
    metrics = {"time/step": [2, 3], "perf/tokens_per_second": [100, 200]}
    metrics |= {"time/sample": [0.5, 2], "perf/sampled_tokens_per_second": [400, 300]}
    shown = figures(browse(make_table(tmp_path, metrics)), "#time")
    assert (shown["tokens a second"], shown["while sampling"]) == ("160", "320")


def test_a_reward_that_is_slow_at_every_fourth_step_gets_its_share(browse, tmp_path):
    rewards = [0.1, 0.1, 0.1, 19.3] * 10
    metrics = {"time/step": [1 + each for each in rewards], "time/sample": [1] * 40, "time/reward": rewards}
    page = browse(make_table(tmp_path, metrics))
    assert texts(page, "#time .card > .legend span")[:2] == ["sampling 1 s (17%)", "rewards 4.9 s (83%)"]
    sampling, rewarding, _ = (each.bounding_box()["width"] for each in page.locator("#time .card > .bar i").all())
    assert rewarding / sampling == pytest.approx(4.9, rel=0.01)
    assert texts(chart(page, "Seconds by phase"), ".levels span")[-1] == "20"


def test_zooming_between_two_validations_keeps_their_line(browse, tmp_path):
    ends = {"val/reward": (0, 1), "val/reward_low": (-0.2, 0.8), "val/reward_high": (0.1, 1.1)}
    metrics = {name: [first, *[None] * 99, last] for name, (first, last) in ends.items()}
    page = browse(make_table(tmp_path, metrics, first=0))
    card = chart(page, "Reward")
    drag(page, card.locator(".area"), 0.405, 0.595)
    assert shapes(card, "polyline.line") == [[(40, 0.4), (60, 0.6)]]
    assert shapes(card, ".band") == [[(40, 0.2), (60, 0.4), (60, 0.7), (40, 0.5)]]
    card.locator(".area").hover(position={"x": 5, "y": 5})
    assert page.inner_text("#tip") == "0 val/reward, step 0 (95%: −0.2 to 0.1)"


def test_an_interval_is_the_logged_one_or_else_comes_from_the_standard_error(browse, tmp_path):
    resumed = {"reward": [1, 0.5], "reward_se": [0, 0.1], "reward_low": [None, 0.3], "reward_high": [None, 0.6]}
    resumed |= {"episodes": [12, 12], "pass_at_1": [1, 0], "pass_at_1_se": [0, 0]}
    metrics = {f"val/{where}{name}": values for where in ("", "hard/") for name, values in resumed.items()}
    page = browse(make_table(tmp_path, metrics))
    wilson = round(12 / (12 + 1.96**2), 2)  # the low end for 12 of 12
    for title in ("Reward", "Reward by validation set"):
        assert shapes(chart(page, title), ".band") == [[(1, wilson), (2, 0.3), (2, 0.6), (1, 1)]]
    assert shapes(chart(page, "Pass@k"), ".band") == [[(1, wilson), (2, 0), (2, round(1 - wilson, 2)), (1, 1)]]
    assert not [name for name in texts(page, "figcaption span") if name.endswith(("_se", "_low", "_high"))]


def test_a_source_a_reward_and_a_phase_keep_their_colours(browse, tmp_path):
    names = "train/code/reward", "train/maths/reward", "val/maths/reward", "train/maths/equal_groups", "val/maths/turns"
    names += "train/rewards/correct", "train/rewards/format", "val/rewards/format", "val/pass_at_2/format"
    names += "train/reward", "val/reward", "val/entropy", "time/step", "time/reward", "time/update"
    page = browse(make_table(tmp_path, dict.fromkeys(names, (1, 2))))
    paints = dict(zip(texts(page, "figcaption span"), styles(page, "figcaption path", "stroke"), strict=True))
    subjects = "code", "maths", "correct", "format"
    found = [{paint for name, paint in paints.items() if subject in name} for subject in subjects]
    assert [len(each) for each in found] == [1] * 4
    assert len(set.union(*found, {paints["train/reward"], paints["val/reward"]})) == 6
    assert paints["val/entropy"] == paints["val/reward"]
    assert [paints["time/reward"], paints["time/update"]] == styles(page, ".bar i", "backgroundColor")[:2]
    for card in page.locator("figure").all():
        looks = list(zip(styles(card, "polyline", "stroke"), styles(card, "polyline", "strokeDasharray"), strict=True))
        assert len(set(looks)) == len(looks)


@pytest.mark.parametrize(("lacking", "word"), [(nan, "NaN"), (-inf, "−∞"), (None, None)])
@pytest.mark.parametrize("half", [5, 50])
def test_a_line_breaks_where_its_value_is_lacking(browse, tmp_path, lacking, word, half):
    page = browse(make_table(tmp_path, {"train/reward": [1] * half + [lacking] + [3] * half}))
    card = chart(page, "Reward")
    ends = [(line[0], line[-1]) for line in shapes(card, "polyline.line")]
    assert ends == [((1, 1), (half, 1)), ((half + 2, 3), (2 * half + 1, 3))]
    assert card.locator(".not-finite").count() == bool(word)
    card.locator(".area").hover()
    assert not word or page.inner_text("#tip") == f"{word} train/reward, step {half + 1}"


def test_a_run_that_ends_in_nan_says_so_on_its_card(browse, tmp_path):
    page = browse(make_table(tmp_path, {"train/losses/supervised": [2, 1, nan], "train/kl": [nan] * 3}))
    assert figures(page, "#runs")["train/losses/supervised"] == "2 → NaN"
    assert chart(page, "KL from the reference").locator(".not-finite").count() == 3


@pytest.mark.parametrize("source", ["config.yaml", "hparams.yaml", "episodes.jsonl"])
@pytest.mark.parametrize("fraction", [0.2, 1.0])
def test_the_entropy_threshold_is_drawn_only_when_it_is_on(browse, tmp_path, source, fraction):
    if source == "episodes.jsonl":
        save(tmp_path, [make_report([make_episode()], entropy_threshold=1.0 if fraction < 1 else 0.5)])
    else:
        setting = f"top_entropy_fraction: {fraction}"
        (tmp_path / source).write_text(f"model: {{init_args: {{{setting}}}}}" if source == "config.yaml" else setting)
    page = browse(make_table(tmp_path, {"train/entropy": [1, 2], "train/entropy_threshold": [0.5, 0.5]}))
    assert ("train/entropy_threshold" in texts(page, "figcaption span")) == (fraction < 1)


def test_the_shares_of_prompts_by_pass_rate_are_stacked_for_each_run(browse, tmp_path):
    shares = {"always": [0, 0.5], "mostly": [0.1, 0.25], "seldom": [0.3, 0.25], "never": [0.6, 0]}
    runs = [make_table(tmp_path / run, {f"train/solved_{name}": each for name, each in shares.items()}) for run in "ab"]
    page = browse(*runs, make_table(tmp_path / "c", {"train/reward": [0, 1]}))
    assert texts(page, "#curves h3") == ["Reward", "Prompts by pass rate: a", "Prompts by pass rate: b"]
    card = chart(page, "Prompts by pass rate").first
    layers = shapes(card, ".layer")
    assert [layer[:2] for layer in layers] == [[(1, a), (2, b)] for a, b in [(0, 50), (10, 75), (40, 100), (100, 100)]]
    assert all(upper[:1:-1] == lower[:2] for lower, upper in pairwise(layers))
    assert texts(card, "figcaption span") == ["always solved", "half or more", "under half", "never"]
