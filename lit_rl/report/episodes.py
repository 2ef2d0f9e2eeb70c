"""Choosing which saved episodes go on the page. It stays small however much was saved, and knows what it left out."""

import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, groupby, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from lit_rl.errors import require
from lit_rl.report.excerpts import Record, excerpt
from lit_rl.runs import journal
from lit_rl.runs.failures import failures_of
from lit_rl.runs.folder import RunFolder

MAX_STEPS = 12
MAX_EPISODES = 16  # of each step
MAX_KINDS = 12
MAX_EXAMPLES = 4  # of each kind of failure
PAGE_BYTES = 5_000_000  # for all the runs' groups. Their failures get a fifth as much, and thumbnails as much.
# What is tried until it fits: the share of the steps or examples, and the tokens that an episode may keep.
SIZES = (1, 8192), (1, 4096), (1 / 2, 4096), (1 / 2, 2048), (1 / 4, 2048), (0, 2048), (0, 1024), (0, 256), (0, 64)

T = TypeVar("T")


def read_episodes(path: Path, share: float = 1) -> Record:
    """Return some of the saved steps and some failures of each kind, within a share of the page's room."""
    saved = set()
    lines: dict[str, list[int]] = defaultdict(list)  # of each kind of failure
    for line, record in enumerate(journal.read(path)):
        if "failed_in" not in _checked(record, path):
            saved.add(record["step"])
        for kind in failures_of(record):
            lines[kind].append(line)

    chosen = _spread(sorted(saved), MAX_STEPS)
    by_step = groupby(journal.read(path), itemgetter("step"))
    steps = [_step(step, list(records)) for step, records in by_step if step in chosen]
    commonest = sorted(lines, key=lambda kind: -len(lines[kind]))[:MAX_KINDS]
    examples = {kind: _spread(lines[kind], MAX_EXAMPLES) for kind in commonest}
    wanted = {line for each in examples.values() for line in each}
    failed = {
        n: journal.without_keys(each) for n, each in enumerate(journal.read(path) if wanted else ()) if n in wanted
    }

    def some_steps(part: float, room: int) -> Iterable[Record]:
        for step in _spread(steps, max(2, round(part * MAX_STEPS))):
            yield step | {"groups": [_excerpts(group, room) for group in step["groups"]]}

    def some_failures(part: float, room: int) -> Iterable[Record]:
        for kind, each in examples.items():
            shown = [excerpt(failed[line], room) for line in _spread(each, max(2, round(part * MAX_EXAMPLES)))]
            yield {"kind": kind, "saved": len(lines[kind]), "episodes": shown}

    return {
        "steps": _fitted(some_steps, share * PAGE_BYTES),
        "saved": len(saved),
        "failures": _fitted(some_failures, share * PAGE_BYTES / 5),
        "kinds": len(lines),
    }


def read_thumbnails(run: RunFolder, episodes: Record, share: float) -> dict[str, str]:
    """Return the pictures of what `read_episodes` chose, as far as they fit. Each step's first ones come first."""
    parts = [*episodes["steps"], episodes["failures"]]
    names = [dict.fromkeys(re.findall(r'"hash": "([0-9a-f]{16})"', json.dumps(part))) for part in parts]
    thumbnails, room = {}, share * PAGE_BYTES
    for name in dict.fromkeys(filter(None, chain(*zip_longest(*names)))):
        if (path := run.thumbnail(name)).is_file() and (size := path.stat().st_size * 4 / 3) <= room:
            thumbnails[name] = f"data:image/jpeg;base64,{b64encode(path.read_bytes()).decode()}"
            room -= size
    return thumbnails


def _checked(record: Record, path: Path) -> Record:
    require(
        isinstance(record.get("group"), int) and isinstance(record.get("reward", ""), int | float | None),
        f"{path} has a line at step {record['step']} whose group or reward is not a number. Mend or delete the line.",
    )
    return record


def _step(step: int, records: list[Record]) -> Record:
    """Return a step's first group, and the next ones as long as they fit whole."""
    groups: dict[int, list[Record]] = {record["group"]: [] for record in records if "failed_in" not in record}
    for record in records:
        if record["group"] in groups and record.get("failed_in") != "val":  # It may have been saved before its group.
            groups[record["group"]].append(record)
    shown: list[Record] = []
    count = 0
    for members in groups.values():
        count += len(members)
        if shown and count > MAX_EPISODES:
            break
        shown.append(_group(members))
    threshold = next((each.get("entropy_threshold") for each in records if "failed_in" not in each), None)
    return {"step": step, "groups": shown, "saved": len(groups), "entropy_threshold": threshold}


def _group(members: list[Record]) -> Record:
    """Return every member's reward, and some episodes in order of reward, always with the best and the worst."""
    scored = sorted((each for each in members if each["reward"] is not None), key=itemgetter("reward"), reverse=True)
    unscored = _spread([each for each in members if each["reward"] is None], max(2, MAX_EPISODES - len(scored)))
    episodes = _spread(scored, MAX_EPISODES - len(unscored)) + unscored
    episodes = [journal.without_keys(each) for each in episodes]  # a page is shared, whoever wrote the file
    return {"episodes": episodes, "rewards": [each["reward"] for each in members]}


def _excerpts(group: Record, room: int) -> Record:
    """Return a group's episodes cut to size. Only the first has the prompt, and any whose own differs."""
    first, *others = [excerpt(episode, room) for episode in group["episodes"]]
    for episode in others:
        if episode["prompt"] == first["prompt"]:
            episode["prompt"] = None
    return group | {"episodes": [first, *others]}


def _fitted(make: Callable[[float, int], Iterable[Record]], most_bytes: float) -> list[Record]:
    """Return what is made at the largest of the `SIZES` that fits, or else at the smallest."""
    for size in SIZES[:-1]:
        made, used = [], 0
        for item in make(*size):
            made.append(item)
            used += len(json.dumps(item, separators=(",", ":")).replace("<", "\\u003c"))
            if used > most_bytes:
                break
        else:
            return made
    return list(make(*SIZES[-1]))


def _spread(items: list[T], count: int) -> list[T]:
    """Return at most `count` items, at even gaps from the first to the last."""
    if len(items) <= count:
        return items
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]
