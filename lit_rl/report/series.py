"""The points that the charts draw: few enough for a small page, and with a gap wherever a value is lacking.

A point is `[step, value]`. Where it stands for several steps, it is their mean, followed by their lowest value, their
highest, and the first and last of them. At a gap, the value is a word: "NaN", "∞", "−∞" or "absent".
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby, pairwise
from math import ceil, isfinite, isnan
from typing import Any

from lit_rl.report.dashboard import SET
from lit_rl.runs.comparison import Validation

PAGE_POINTS = 120_000  # of all the runs' metrics together
MOST_POINTS = 4000  # of one metric
FEWEST_POINTS = 50
ESTIMATED = re.compile(rf"(val|test)/({SET}/)?(reward|pass_at_\d+(/.+)?)")  # the metrics that have an interval

Series = list[tuple[int, float]]
Metrics = Mapping[str, Series]


def drawable(metrics: Metrics, share: float, slow: Collection[int]) -> dict[str, list[list[Any]]]:
    """Return each metric's points, within a share of the page's. The times of `slow` steps stay out of any mean."""
    dense = sum(len(series) > FEWEST_POINTS for series in metrics.values())
    room = min(MOST_POINTS, max(FEWEST_POINTS, int(share * PAGE_POINTS / (dense or 1))))
    steps = [series[end][0] for series in metrics.values() for end in (0, -1)]
    width = ceil((max(steps) - min(steps) + 1) / room) if steps else 1  # One width keeps related metrics in step.
    return {name: list(_points(name, each, width if len(each) > room else 1, slow)) for name, each in metrics.items()}


def with_intervals(metrics: Metrics) -> Metrics:
    """Return the metrics with a `_low` and a `_high` in place of each standard error, as the summary prints them."""
    estimated = [name for name in metrics if ESTIMATED.fullmatch(name) and f"{name}_se" in metrics]
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for name in filter(re.compile("(val|test)/").match, metrics):
        for step, value in metrics[name]:
            by_step[step] |= {name: value} if isfinite(value) else {}
    ends = defaultdict(list)
    for step, logged in sorted(by_step.items()):
        for name in estimated:
            if name in logged and logged.keys() & {f"{name}_se", f"{name}_low"}:
                _, low, high = Validation(logged).logged(name)
                ends[f"{name}_low"].append((step, low))
                ends[f"{name}_high"].append((step, high))
    errors = {f"{name}_se" for name in estimated}
    return {name: series for name, series in metrics.items() if name not in errors} | ends


def spelled(value: float) -> float | str:
    """Return a number as JSON can hold it, to the digits that fp32 has."""
    return float(f"{value:.7g}") if isfinite(value) else "NaN" if isnan(value) else "∞" if value > 0 else "−∞"


def _points(name: str, series: Series, width: int, slow: Collection[int]) -> Iterator[list[Any]]:
    apart = slow if name.startswith(("time/", "perf/")) else ()
    # A metric that most steps have is lacking at the others, unless it is of one source or reward, which may sit out.
    in_a_row = sum(later - step == 1 for (step, _), (later, _) in pairwise(series))
    usually_there = name.count("/") == 1 and 2 * in_a_row > len(series)
    previous = None
    for stretch, members in groupby(series, lambda point: point[0] // width):
        if usually_there and previous is not None and stretch > previous + 1:
            yield [(previous + 1) * width, "absent"]
        previous = stretch
        yield from _merged(list(members), apart)


def _merged(series: Series, apart: Collection[int]) -> list[list[Any]]:
    """Return the mean of some points, with those that stay apart and the first that is not finite."""
    kept = [point for point in series if not isfinite(point[1])][:1]
    kept += [(step, value) for step, value in series if step in apart and isfinite(value)]
    points: list[list[Any]] = [[step, spelled(value)] for step, value in kept]
    if rest := [(step, value) for step, value in series if step not in apart and isfinite(value)]:
        steps, values = zip(*rest, strict=True)
        extent = [spelled(min(values)), spelled(max(values)), steps[0], steps[-1]] if len(rest) > 1 else []
        points.append([steps[len(steps) // 2], spelled(sum(value / len(values) for value in values)), *extent])
    return sorted(points, key=lambda point: point[0])
