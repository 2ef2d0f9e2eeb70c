"""Reads a table that is one JSON object, as pandas' `to_json` and `json.dump` of a dictionary of lists save it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lit_rl.data.formats.conversations import is_conversation
from lit_rl.data.table import Row, fold
from lit_rl.errors import require, warn

ONE_ROW = "If it is a single row, put it in [brackets]."


def table_rows(table: Row, wanted: Sequence[str], path: Path) -> Iterable[Any] | None:
    """Return the rows of a file's only object, or `None` if it is itself a row."""
    names = set(map(fold, wanted))
    values = list(table.values())

    def has_wanted(keys: Iterable[str]) -> bool:
        return not names.isdisjoint(map(fold, keys))

    match table:
        case {"columns": list(columns), "data": list(data), **rest} if rest.keys() <= {"index"} and all(
            isinstance(cells, list) and len(cells) == len(columns) for cells in data
        ):
            columns = [str(column) for column in columns]
            require(len(set(columns)) == len(columns), f"{path} has a column twice. Give each its own name.")
            return (dict(zip(columns, cells, strict=True)) for cells in data)
        case {"schema": {"fields": _, "pandas_version": _}, "data": list(data)}:
            return data

    if values and all(isinstance(value, dict) for value in values):
        if not has_wanted(table) and all(map(has_wanted, values)):
            return values
        if holds_numbered_columns(table) or (has_wanted(table) and all(v.keys() == values[0].keys() for v in values)):
            rows: dict[str, Row] = {}
            for name, cells in table.items():
                for label, cell in cells.items():
                    rows.setdefault(label, {})[name] = cell
            return list(rows.values())
        return values if all(map(str.isdigit, table)) else None

    if not values or not all(isinstance(value, list) for value in values) or any(map(is_conversation, values)):
        return None
    if len(set(map(len, values))) > 1:
        sizes = ", ".join(f"{name!r} has {len(cells)}" for name, cells in table.items())
        require(not has_wanted(table), f"{path} holds columns of unequal length ({sizes:.200}). Mend them. {ONE_ROW}")
        return None
    if not has_wanted(table):  # An environment's one row may hold nothing but lists.
        warn(f"{path} holds one object of lists, which was read as the columns of {len(values[0]):,} rows. {ONE_ROW}")
    return (dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True))


def holds_numbered_columns(value: Any) -> bool:
    """Tell whether the value is a table as pandas writes it by default: `{"question": {"0": "...", "1": "..."}}`."""
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(
        isinstance(cells, dict) and cells and all(map(str.isdigit, cells)) for cells in columns
    )
