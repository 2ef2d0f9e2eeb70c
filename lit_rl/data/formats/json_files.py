"""Reads the rows of JSON Lines and JSON files, each with the line that it starts on."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lit_rl.data.formats.conversations import is_conversation
from lit_rl.data.formats.text_files import line_error, read_lines
from lit_rl.data.table import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, NumberedRows, Row, fold
from lit_rl.errors import LitRLError, require, warn

AS_RECORDS = "Save the table with orient='records'."
NOT_AN_ARRAY = "not valid JSON. Put the rows in one [array], with commas between them."
GAP = re.compile(r"\s*+(,?)\s*+(\]?)\s*+")  # This is all that may come between two rows, or after the last.
ONE_ROW = "If it is a single row, put it in [brackets]."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def read_json_lines(path: Path, wanted: Sequence[str]) -> tuple[NumberedRows, str]:
    """Return the rows, and what their numbers count. A JSON array or pandas' table under this name is read as one."""
    rows = _lines(path)
    first = list(islice(rows, 2))
    if len(first) == 1 and _holds_numbered_columns(first[0][1]):
        return read_json(path, wanted)
    return chain(first, rows), "line"


def read_json(path: Path, wanted: Sequence[str]) -> tuple[NumberedRows, str]:
    """Return the rows, and what their numbers count. They are an array, one object of columns, or one after another."""
    text = "".join(read_lines(path, longest=2**62))
    array = re.match(r"\s*\[", text)
    rows = _values(path, text, array)
    if array:
        return rows, "line"
    match first := list(islice(rows, 2)):
        case [(_, dict(only))] if (table := _table_rows(only, wanted, path)) is not None:
            return enumerate(table, 1), "row"
    return _without_columns(path, chain(first, rows)), "line"


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if number == 1 and line.strip() == "[":
            yield from read_json(path, ())[0]
            return
        if text := line.strip():
            try:
                yield number, DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, error, "Each line must hold one whole row.") from None


def _without_columns(path: Path, rows: NumberedRows) -> Iterator[tuple[int, Any]]:
    for line, row in rows:
        if _holds_numbered_columns(row):
            raise line_error(path, line, f"this object, one of several, holds columns. {AS_RECORDS}")
        yield line, row


def _values(path: Path, text: str, array: re.Match | None) -> Iterator[tuple[int, Any]]:
    """Yield the items of the array that was opened, or else the values that follow each other, each after its line."""
    columns_hint = "" if array else f" An object of columns counts as one row. {AS_RECORDS}"
    line = 1
    start, end = 0, array.end() if array else 0
    while gap := GAP.match(text, end):
        comma, bracket = map(bool, gap.groups())
        needs_comma = bool(array and start)
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if start == len(text) and bracket == bool(array):
            return
        if start == len(text) or bracket or comma != needs_comma:
            raise line_error(path, line, NOT_AN_ARRAY)
        value, end = _value_at(path, text, start, line, TOO_LARGE + columns_hint)
        yield line, value


def _value_at(path: Path, text: str, start: int, line: int, too_large: str) -> tuple[Any, int]:
    """Return a value and its end. The decoder gets ever longer slices, so that it never builds a huge row."""
    size = 2**12
    while True:
        try:
            value, length = DECODER.raw_decode(text[start : start + size])
            return value, start + length
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError):
                is_cut = start + size < len(text)
                if is_cut and size <= MAX_ROW_SIZE:
                    size = min(8 * size, 2 * MAX_ROW_SIZE)
                    continue
                if is_cut and (error.pos > MAX_ROW_SIZE or error.msg.startswith("Unterminated")):
                    raise line_error(path, line, too_large) from None
                error = json.JSONDecodeError(error.msg, text, start + error.pos)
                line = error.lineno
            raise _invalid(path, line, error, "Mend it, or write the file again.") from None


def _invalid(path: Path, line: int, error: Exception, cure: str) -> LitRLError:
    if isinstance(error, RecursionError):
        return line_error(path, line, TOO_DEEP)
    cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return line_error(path, line, f"not valid JSON ({cause}). {cure}")


def _table_rows(table: Row, wanted: Sequence[str], path: Path) -> Iterable[Any] | None:
    """Return the rows of a table that pandas or `json.dump` saved as one object, or `None` if the object is a row."""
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
        if _holds_numbered_columns(table) or (has_wanted(table) and all(v.keys() == values[0].keys() for v in values)):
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


def _holds_numbered_columns(value: Any) -> bool:
    """Tell whether the value is a table as pandas writes it by default: `{"question": {"0": "...", "1": "..."}}`."""
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(
        isinstance(cells, dict) and cells and all(map(str.isdigit, cells)) for cells in columns
    )
