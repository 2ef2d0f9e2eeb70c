"""What a run has trained on and held out, so that the two stay apart however its data changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_rl.data.fingerprints import Numbers
from lit_rl.data.mixture import Name
from lit_rl.data.prompts import Prompts
from lit_rl.errors import inform, require, warn

Sources = Mapping[Name, Prompts]


class Sides(NamedTuple):
    """A source's rows, as `val_split` divides them."""

    train: Numbers
    val: Numbers


class History:
    """The fingerprints of what was trained on and held out, which the DataModule keeps in each checkpoint.

    Args:
        saved: The DataModule's state in a checkpoint, or nothing for a new run. If the state has no history, its run
            held rows out by their place in the source, and goes on so for as long as the data stays the same.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        state = (saved or {}).get("history", {"by_place": bool(saved)})
        self._by_place: bool = state["by_place"]
        self._val_split: float | None = state.get("val_split")
        self._versions: dict[str, list[int]] = dict(state.get("versions", {}))
        self._held_out = {name: _numbers(each) for name, each in state.get("held_out", {}).items()}
        self._trained: list[Numbers] = [_numbers(state.get("trained"))]
        self._told: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {
            "by_place": self._by_place,
            "val_split": self._val_split,
            "versions": dict(self._versions),
            "held_out": {name: torch.tensor(each, dtype=torch.long) for name, each in self._held_out.items()},
            "trained": torch.tensor(self.trained),
        }

    @property
    def trained(self) -> Numbers:
        """Return the fingerprints of all the rows that training has drawn."""
        self._trained = [np.unique(np.concatenate(self._trained))]
        return self._trained[0]

    def add_trained(self, prompts: Prompts, rows: Any) -> None:
        self._trained.append(prompts.fingerprints.of(rows))

    def split(self, sources: Sources, val_split: float) -> dict[Name, Sides]:
        """Divide each source of `train`. A prompt that one holds out, none trains on."""
        same = self._val_split is None or (self._val_split == val_split and not self._changes("train", sources))
        self._by_place &= same
        sides = (self._split_by_place if self._by_place else self._split_by_prompt)(sources, val_split)
        for name, prompts in sources.items() if val_split else ():
            table = prompts.samples.table.name
            train, val = sides[name]
            require(len(train), f"{table} has only prompts that other sources hold out. Lower val_split.")
            held, total = (len(prompts.fingerprints.distinct(rows)) for rows in (val, prompts.rows))
            repeats = len(prompts.rows) - len(train) - len(val)
            rest = f" Another {repeats:,} of its rows repeat held-out prompts, and are left out." if repeats else ""
            self._tell(inform, f"{table}: {held:,} of {total:,} prompts are held out for validation.{rest}")
        self._held_out = {name or "": sources[name].fingerprints.prompts[each.val] for name, each in sides.items()}
        self._val_split = val_split
        return sides

    def check_overlap(self, train: Sources, val: Sources) -> None:
        """Say how many of an explicit validation set's prompts are trained on."""
        known = np.concatenate([self.trained, *(each.fingerprints.of(slice(None)) for each in train.values())])
        for prompts in val.values():
            rows = prompts.fingerprints.distinct(prompts.rows)
            shared = prompts.fingerprints.among(rows, known).sum()
            found = f"{prompts.samples.table.name}: {shared:,} of its {len(rows):,} prompts are also in train."
            cure = "Validation then partly measures what the policy has memorised. Remove them, or use val_split."
            self._tell(*((warn, f"{found} {cure}") if shared else (inform, found)))

    def note_versions(self, train: Sources, val: Sources, resumed: bool) -> None:
        """Remember this data. For a resumed run, first say how it differs from the checkpoint's."""
        effects = {
            "train": "Training goes on in a new order, so its present pass may repeat or skip rows.",
            "val": "Validation's scores can't be compared with the earlier ones.",
        }
        for stage, sources in (("train", train), ("val", val)) if resumed and self._versions else ():
            if changes := self._changes(stage, sources):
                warn(f"The {stage} data has changed since the checkpoint: {'; '.join(changes)}. {effects[stage]}")
        self._versions = _versions("train", train) | _versions("val", val)

    def _changes(self, stage: str, sources: Sources) -> list[str]:
        before = {name: version for name, version in self._versions.items() if name.partition(".")[0] == stage}
        now = _versions(stage, sources)
        changes = []
        for name in before | now if self._versions else ():
            if name not in before or name not in now:
                changes.append(f"{name} is {'new' if name in now else 'gone'}")
            elif before[name][0] != now[name][0]:
                changes.append(f"{name} had {before[name][0]:,} rows, and has {now[name][0]:,}")
            elif before[name] != now[name]:
                changes.append(f"{name} has edited or reordered rows")
        return changes

    def _split_by_prompt(self, sources: Sources, val_split: float) -> dict[Name, Sides]:
        val = {name: self._choose(name, prompts, val_split) for name, prompts in sources.items()}
        held_out = np.concatenate([sources[name].fingerprints.of(rows) for name, rows in val.items()])
        return {
            name: Sides(prompts.rows[~prompts.fingerprints.among(prompts.rows, held_out)], val[name])
            for name, prompts in sources.items()
        }

    def _choose(self, name: Name, prompts: Prompts, val_split: float) -> Numbers:
        """Choose a row for each prompt to hold out. The run's seed plays no part, so that runs can be compared."""
        if not val_split:
            return prompts.rows[:0]
        prints, table = prompts.fingerprints, prompts.samples.table.name
        rows = prints.distinct(prompts.rows)
        count = _count(val_split, len(rows), table)
        # Any of a prompt's rows may be the one that was trained on, under another prompt_template.
        trained = prints.prompts[prompts.rows[prints.among(prompts.rows, self.trained)]]
        unseen = rows[~np.isin(prints.prompts[rows], trained)]
        before = np.unique(self._held_out.get(name or "", rows[:0]))
        was_held = np.isin(prints.prompts[unseen], before)
        if was_held.any() and val_split == self._val_split:
            chosen = unseen[was_held]
        else:
            chosen = np.concatenate([unseen[was_held], unseen[~was_held]])[:count]
            if len(chosen) < count:
                lack = f"only {len(chosen):,} of its prompts have never been trained on"
                self._tell(warn, f"{table}: val_split asks for {count:,}, but {lack}. Add rows, or set val.")
        if len(before) and not len(before) == len(chosen) == was_held.sum():
            kept = min(len(chosen), was_held.sum())
            self._tell(
                warn,
                f"{table}: the checkpoint's run held out {len(before):,} prompts, and {kept:,} of those are among the "
                f"{len(chosen):,} held out now. Earlier validation scores are for the old set.",
            )
        return np.sort(chosen)

    def _split_by_place(self, sources: Sources, val_split: float) -> dict[Name, Sides]:
        sides = {}
        for name, prompts in sources.items():
            total = len(prompts.rows)
            count = _count(val_split, total, prompts.samples.table.name) if val_split else 0
            held_out = np.random.default_rng(0).permutation(total) < count
            sides[name] = Sides(prompts.rows[~held_out], prompts.rows[held_out])
            self.add_trained(prompts, sides[name].train)  # since nothing says which of them were drawn
        for name, prompts in sources.items() if val_split else ():
            table, val = prompts.samples.table.name, sides[name].val
            leaked = prompts.fingerprints.among(val, self.trained)
            sides[name] = sides[name]._replace(val=val[~leaked])
            if not self._versions:
                self._tell(inform, f"{table}: the checkpoint has no record of its rows, so they are taken as the same.")
            if leaked.any():
                self._tell(
                    warn,
                    f"{table}: {leaked.sum():,} of the {len(val):,} rows that the checkpoint's run held out have a "
                    "prompt that it also trained on, so they leave validation. Its earlier scores included them.",
                )
        return sides

    def _tell(self, how: Callable[[str], None], message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            how(message)


def saved_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the DataModule's state, which Lightning files under the name of its class, and so perhaps a subclass's."""
    states = (each for each in checkpoint.values() if isinstance(each, dict))
    return next((state for state in states if {"step", "position"} <= state.keys()), None)


def _numbers(saved: torch.Tensor | None) -> Numbers:
    return np.array([] if saved is None else saved.tolist(), dtype=np.int64)


def _count(val_split: float, total: int, table: str) -> int:
    count = int(val_split) if val_split >= 1 else max(1, round(val_split * total))
    require(count < total, f"val_split would hold out {count} prompts, and {table} has only {total}. Lower it.")
    return count


def _versions(stage: str, sources: Sources) -> dict[str, list[int]]:
    return {f"{stage}.{name}" if name else stage: prompts.fingerprints.version for name, prompts in sources.items()}
