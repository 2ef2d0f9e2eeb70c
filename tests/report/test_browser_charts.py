"""The charts and the time section, in headless Chromium."""

from itertools import pairwise

import pytest

from tests.report.folders import make_table
from tests.report.pages import chart, figures, styles, texts

pytestmark = pytest.mark.slow


def middle(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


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


def test_slow_steps_are_counted_apart(browse, tmp_path):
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
    assert texts(page, "#time .card > .legend span") == usual
    assert list(figures(page, "#time").values()) == ["4 s", "250", "7.5 GB", "0.975"]
    assert page.inner_text("#time summary") == "Slow, and counted apart: steps 1, 21 took 6.67 min, 72% of the run"
    assert texts(page, "#time details .legend span")[2] == "updates 3.28 min (99%)"
    assert texts(chart(page, "Seconds a step"), ".levels span")[-1] == "6"
    assert chart(page, "Staleness, in steps").is_visible()


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([90], {"a step": "90 s"}),
        ([90, 3], {"a usual step": "3 s"}),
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
