"""A run's totals, which are taken from every step however few of them the charts hold."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import groupby
from math import ceil, isfinite
from statistics import median_low
from typing import Any

from lit_rl.report.dashboard import SET
from lit_rl.report.series import Metrics, spelled

PHASES = "sync", "sample", "wait", "reward", "score", "update"
MOST_MARKS = 300
MOST_RARE = 50


def progress(metrics: Metrics) -> dict[str, Any]:
    """Return the steps and episodes so far, and each headline metric's mean at the start and at the end."""
    # Where prompts are chosen or hinted by how they go, `train/reward` says little of the policy.
    reward = "train/comparable_reward" if "train/comparable_reward" in metrics else "train/reward"
    training = reward, "train/accuracy", "train/losses/supervised", "train/losses/distillation"
    sets = sorted(name for name in metrics if re.fullmatch(f"(val|test)/{SET}/reward", name))

    def change(name: str) -> dict[str, Any]:
        values = [value for _, value in metrics[name]]
        ends = max(1, round(len(values) / 10)) if name in training else 1
        means = [spelled(sum(part) / ends) for part in (values[:ends], values[-ends:])]
        return {"name": name, "ends": ends, "means": means[: len(values)]}

    return {
        "changes": [change(name) for name in ("val/reward", "val/accuracy", *training) if name in metrics],
        "sets": [change(name) for name in sets],
        "first": min((series[0][0] for series in metrics.values()), default=0),
        "last": max((series[-1][0] for series in metrics.values()), default=0),
        "episodes": sum(_played(metrics, "train").values()),
    }


def failure_totals(metrics: Metrics) -> dict[str, Any] | None:
    """Return how many episodes failed, how many in each way, and at which steps. `None` if no failures are logged."""
    ways: dict[str, int] = {}
    by_step = Counter[int]()
    for stage, where in (("train", ""), ("val", " in validation")):
        played = _played(metrics, stage)
        counts = Counter[int]()
        for name in metrics:
            if found := re.fullmatch(f"{stage}/(?:environment_failures|reward_failures/(.+))", name):
                label = f"the reward {found[1]}" if found[1] else "the environment"
                own = Counter({step: round(count) for step, count in _finite(metrics, name).items()})
                ways[f"failure{'s' * (own.total() != 1)} of {label}{where}"] = own.total()
                counts.update(own)
        for fate in ("forfeited", "unscored"):
            shares = _finite(metrics, f"{stage}/{fate}")
            ways[fate + where] = sum(round(share * played.get(step, 0)) for step, share in shares.items())
        # Earlier releases counted only the failures of each function, of which one episode may have several.
        episodes = {step: round(count) for step, count in _finite(metrics, f"{stage}/episode_failures").items()}
        by_step.update({**counts, **episodes})
    if not by_step:
        return None
    steps = sorted(+by_step)
    width = ceil(steps[-1] / MOST_MARKS) if len(steps) > MOST_MARKS else 1
    stretches = [list(members) for _, members in groupby(steps, lambda step: step // width)]
    return {
        "count": by_step.total(),
        "ways": {way: count for way, count in ways.items() if count},
        "marks": [[each[0], each[-1], sum(by_step[step] for step in each)] for each in stretches],
    }


def timing(metrics: Metrics) -> dict[str, Any] | None:
    """Return the time of all the steps, and of the usual and the slow ones apart. `None` if none was timed."""
    seconds = _finite(metrics, "time/step")
    if not seconds:
        return None
    # A step is slow only beside its neighbours, since steps may grow longer over a run.
    values = list(seconds.values())
    around = (median_low(values[max(0, place - 5) : place + 6]) for place in range(len(values)))
    slow = [step for step, usual in zip(seconds, around, strict=True) if seconds[step] > 2 * usual]
    staleness = _finite(metrics, "train/staleness").values()
    return {
        "all": _spent(metrics, seconds.keys()),
        "usual": _spent(metrics, seconds.keys() - slow),
        "slow": _spent(metrics, set(slow)),
        "rare": slow if len(slow) <= min(MOST_RARE, max(2, len(seconds) / 20)) else [],
        "memory": max(_finite(metrics, "perf/peak_memory_gb").values(), default=None),
        "staleness": sum(staleness) / (len(staleness) or 1),
    }


def _spent(metrics: Metrics, steps: Collection[int]) -> dict[str, Any]:
    def seconds(name: str) -> dict[int, float]:
        return {step: value for step, value in _finite(metrics, f"time/{name}").items() if step in steps}

    def rate(name: str, phase: str) -> float | None:
        """Return all the tokens over all the seconds."""
        rates = _finite(metrics, f"perf/{name}")
        timed = [(rates[step], each) for step, each in seconds(phase).items() if step in rates]
        total = sum(each for _, each in timed)
        return sum(speed * each for speed, each in timed) / total if total else None

    return {
        "steps": len(steps),
        "seconds": sum(seconds("step").values()),
        "phases": {name: sum(seconds(name).values()) for name in PHASES},
        "speed": rate("tokens_per_second", "step"),
        "sampling": rate("sampled_tokens_per_second", "sample"),
    }


def _played(metrics: Metrics, stage: str) -> dict[int, int]:
    """Return each step's episodes, with the unscored. A step with no scored one is taken to be as large as any."""
    unscored = _finite(metrics, f"{stage}/unscored")
    scored = _finite(metrics, f"{stage}/episodes")
    known = {step: round(count / (1 - share)) for step, count in scored.items() if (share := unscored.get(step, 0)) < 1}
    return dict.fromkeys(scored, max(known.values(), default=0)) | known


def _finite(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: value for step, value in metrics.get(name, ()) if isfinite(value)}
