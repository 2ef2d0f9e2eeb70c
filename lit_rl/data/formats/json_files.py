"""Reads JSON Lines and JSON a row at a time, so that a large file is never in memory twice."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lit_rl.data.formats.json_tables import holds_numbered_columns, table_rows
from lit_rl.data.formats.text_files import line_error, read_lines, read_pieces
from lit_rl.data.table import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, NumberedRows
from lit_rl.errors import LitRLError

SPACE = re.compile(r"\s*")
AS_RECORDS = "Save the table with orient='records'."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def read_json_lines(path: Path, wanted: Sequence[str]) -> tuple[NumberedRows, str]:
    """The rows, and what their numbers count."""
    rows = _lines(path)
    first = list(islice(rows, 2))
    if len(first) == 1 and holds_numbered_columns(first[0][1]):  # pandas' to_json without lines=True
        return read_json(path, wanted)
    return chain(first, rows), "line"


def read_json(path: Path, wanted: Sequence[str]) -> tuple[NumberedRows, str]:
    """The rows of an array or of one object that is a table, or rows that follow each other, as `datasets` writes."""
    scanner = _Scanner(path)
    if scanner.peek() == "[":
        return _array(scanner), "line"
    if not scanner.peek():
        return [], "line"
    line, first = scanner.line, scanner.value(f"{TOO_LARGE} An object of columns counts as one row. {AS_RECORDS}")
    if isinstance(first, dict) and not scanner.peek() and (rows := table_rows(first, wanted, path)) is not None:
        return enumerate(rows, 1), "row"
    return _sequence(scanner, line, first), "line"


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if number == 1 and line.strip() == "[":  # an array under the wrong name
            yield from _array(_Scanner(path))
            return
        if text := line.strip():
            try:
                yield number, DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, error, "Each line must hold one whole row.") from None


def _sequence(scanner: "_Scanner", line: int, row: Any) -> Iterator[tuple[int, Any]]:
    while True:
        if holds_numbered_columns(row):
            raise line_error(scanner.path, line, f"this object, one of several, holds columns. {AS_RECORDS}")
        yield line, row
        if not scanner.peek():
            return
        line, row = scanner.line, scanner.value()


def _array(scanner: "_Scanner") -> Iterator[tuple[int, Any]]:
    scanner.take("[")
    while scanner.peek() != "]":
        yield scanner.line, scanner.value()
        if not scanner.take(","):
            break
    if not scanner.take("]") or scanner.peek():
        cause = "not valid JSON. Put the rows in one [array], with commas between them."
        raise line_error(scanner.path, scanner.line, cause)


def _invalid(path: Path, line: int, error: Exception, cure: str) -> LitRLError:
    if isinstance(error, RecursionError):
        return line_error(path, line, TOO_DEEP)
    cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return line_error(path, line, f"not valid JSON ({cause}). {cure}")


class _Scanner:
    """A window on a file that always reaches further ahead than the largest row allowed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1
        self._pieces = read_pieces(path)
        self._text = ""
        self._at = 0
        self._more = True

    def peek(self) -> str:
        """Skip white space, and give the next character, or "" at the end."""
        while True:
            self._refill()
            space = SPACE.match(self._text, self._at)
            if not space or not space.group():
                return self._text[self._at : self._at + 1]
            self._advance(space.end())

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self, too_large: str = TOO_LARGE) -> Any:
        try:
            value, end = DECODER.raw_decode(self._text, self._at)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError):
                if self._more and (error.pos - self._at > MAX_ROW_SIZE or error.msg.startswith("Unterminated")):
                    raise line_error(self.path, self.line, too_large) from None
                self._advance(error.pos)
            raise _invalid(self.path, self.line, error, "Mend it, or write the file again.") from None
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _refill(self) -> None:
        if not self._more or len(self._text) - self._at > MAX_ROW_SIZE:
            return
        pieces = [self._text[self._at :]]
        size = len(pieces[0])
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size > 2 * MAX_ROW_SIZE:
                break
        else:
            self._more = False
        self._text, self._at = "".join(pieces), 0
