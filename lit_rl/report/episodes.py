"""Choosing which saved episodes go on the page. It stays small however much was saved, and knows what it left out."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from lit_rl.errors import require
from lit_rl.runs import journal

MAX_STEPS = 12
MAX_EPISODES = 16  # of each step

T = TypeVar("T")
Record = dict[str, Any]


def read_episodes(path: Path) -> Record:
    """Return some of the saved steps, and how many there are."""
    saved = sorted({_checked(record, path)["step"] for record in journal.read(path)})
    chosen = _spread(saved, MAX_STEPS)
    by_step = groupby(journal.read(path), itemgetter("step"))
    steps = {step: _step(step, records) for step, records in by_step if step in chosen}
    return {"steps": [steps[step] for step in sorted(steps)], "saved": len(saved)}


def _checked(record: Record, path: Path) -> Record:
    require(
        isinstance(record.get("group"), int) and isinstance(record.get("reward", ""), int | float | None),
        f"{path} has a line at step {record['step']} whose group or reward is not a number. Mend or delete the line.",
    )
    return record


def _step(step: int, records: Iterable[Record]) -> Record:
    """Return a step's first group, and the next ones as long as they fit whole."""
    groups = defaultdict(list)
    for record in records:
        record.pop("metadata", None)  # the page shows no data columns, and they can be large or private
        groups[record["group"]].append(record)
    shown: list[Record] = []
    count = 0
    for members in groups.values():
        count += len(members)
        if shown and count > MAX_EPISODES:
            break
        shown.append(_group(members))
    return {"step": step, "groups": shown, "saved": len(groups)}


def _group(members: list[Record]) -> Record:
    """Return every member's reward, and some episodes in order of reward, always with the best and the worst."""
    scored = sorted((each for each in members if each["reward"] is not None), key=itemgetter("reward"), reverse=True)
    unscored = _spread([each for each in members if each["reward"] is None], max(2, MAX_EPISODES - len(scored)))
    episodes = _spread(scored, MAX_EPISODES - len(unscored)) + unscored
    episodes = [journal.without_keys(each) for each in episodes]  # a page is shared, whoever wrote the file
    return {"episodes": episodes, "rewards": [each["reward"] for each in members]}


def _spread(items: list[T], count: int) -> list[T]:
    """Return at most `count` items, at even gaps from the first to the last."""
    if len(items) <= count:
        return items
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]
