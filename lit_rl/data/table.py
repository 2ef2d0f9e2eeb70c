"""Holds rows compactly, wherever they came from, and sets the limits on them."""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import islice
from math import inf
from pathlib import Path
from pickletools import genops
from typing import Any, NamedTuple

from lit_rl.errors import LitRLError, did_you_mean, require, warn

MAX_ROW_SIZE = 16 * 2**20
MAX_ROW_DEPTH = 32
ROW_OVERHEAD = 64  # Even an empty row takes this many bytes to hold.
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB. Shorten it or remove it."
TOO_DEEP = f"the row is nested more deeply than the limit of {MAX_ROW_DEPTH} levels. Flatten it or remove it."

Row = dict[str, Any]
NumberedRows = Iterable[tuple[int, Any]]
_CONTAINERS = (dict, list, tuple)


class _Part(NamedTuple):
    """Where the rows from `start` on came from."""

    start: int
    name: str
    unit: str
    text_cells: bool
    folder: Path


class Table:
    """Rows with the line or place that each came from.

    Rows are kept pickled. That takes a fraction of the memory of dictionaries, and whoever gets a row gets a copy.
    `rows` gives each row after its number, which counts `unit`s. With `text_cells`, their file could hold nothing but
    text, as a CSV. They may take `max_bytes` of memory, and their relative paths count from `folder`. Each
    goes through `convert`, whose errors then name it.
    """

    def __init__(
        self,
        name: str,
        rows: NumberedRows,
        unit: str = "row",
        text_cells: bool = False,
        max_bytes: float = inf,
        folder: Path = Path(),
        convert: Callable[[Any], Any] = lambda row: row,
    ) -> None:
        self.name = name
        self._parts = [_Part(0, name, unit, text_cells, folder.absolute())]
        self._numbers = array("q")
        self._rows: list[bytes] = []
        seen: Row = {}
        size = 0
        for number, value in rows:
            self._numbers.append(number)
            try:
                row = _as_row(convert(value))
                self._rows.append(_pack(row))
            except LitRLError as error:
                raise self.error(-1, error) from None
            seen.update(row)
            size += len(self._rows[-1]) + ROW_OVERHEAD
            if size > max_bytes:
                cause = f"the rows so far take {size // 2**20:,} MiB, out of all proportion to the file's size."
                raise self.error(-1, f"{cause} If they are meant to, save them as JSON Lines, not gzipped.")
        require(self._rows, f"{name} has no rows. Give it at least one.")
        require(all(isinstance(key, str) for key in seen), f"{name} has columns whose names are not text. Rename them.")
        self.columns = tuple(seen)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return pickle.loads(self._rows[index])

    def extend(self, other: "Table") -> None:
        """Add another file's rows, which go on being named by their own file and line."""
        if unshared := set(self.columns) ^ set(other.columns):
            warn(
                f"{other.name} and the files before it don't all have the columns {sorted(unshared)!s:.200}, which "
                "are None where they are absent. If two names mean the same, use one in all the files."
            )
        self._parts += [part._replace(start=len(self) + part.start) for part in other._parts]
        self._numbers += other._numbers
        self._rows += other._rows
        self.columns = tuple(dict.fromkeys(self.columns + other.columns))
        names = [part.name for part in self._parts[:2]]
        self.name = " + ".join(names) if len(self._parts) == 2 else f"{names[0]} + {len(self._parts) - 1} more files"

    def has_text_cells(self, index: int) -> bool:
        return self._part(index).text_cells

    def folder(self, index: int) -> Path:
        return self._part(index).folder

    def where(self, index: int) -> str:
        part = self._part(index)
        return f"{part.name}, {part.unit} {self._numbers[index]}"

    def error(self, index: int, cause: object) -> LitRLError:
        return LitRLError(f"{self.where(index)}: {cause}")

    def find_column(self, name: str) -> str | None:
        """Return the column of this name, or else the only one that differs from it just in case and spacing."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if fold(column) == fold(name)]
        require(len(alike) < 2, f"{self.name} has the columns {alike}, and {name!r} could mean either. Rename one.")
        return alike[0] if alike else None

    def missing_column(self, name: str, setting: str, likely: Iterable[str] = ()) -> LitRLError:
        hint = did_you_mean(name, self.columns) or "".join(f" Did you mean {column!r}?" for column in islice(likely, 1))
        columns = ", ".join(column[:40] for column in self.columns[:20])
        return LitRLError(f"{self.name} has no column {name!r}. Its columns are: {columns}.{hint} Check {setting}.")

    def _part(self, index: int) -> _Part:
        return self._parts[bisect_right(self._parts, index, key=lambda part: part.start) - 1]


def fold(name: str) -> str:
    """Spell a column's name as a Python argument: `" Ground Truth"` gives `ground_truth`."""
    return "_".join(name.lower().split())


def _as_row(value: Any) -> Row:
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"prompt": value}
    raise LitRLError(f"a row must be an object with named columns, or a prompt, not {type(value).__name__}.")


def _pack(row: Row) -> bytes:
    _check_depth(row)
    try:
        packed = pickle.dumps(row)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise LitRLError(f"the row can't be pickled ({error}). Keep to plain data, which devices can share.") from None
    if len(packed) > MAX_ROW_SIZE:  # Bytes don't count, since pictures have a limit of their own.
        binary = sum(len(value) for _, value, _ in genops(packed) if isinstance(value, bytes))
        require(len(packed) - binary <= MAX_ROW_SIZE, TOO_LARGE)
    return packed


def _check_depth(row: Row) -> None:
    level: Iterable[Any] = (row,)
    for _ in range(MAX_ROW_DEPTH):
        children = {  # Keys are identities, so that a row that contains itself can't make the levels grow.
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        }
        if not children:
            return
        level = children.values()
    raise LitRLError(TOO_DEEP)
