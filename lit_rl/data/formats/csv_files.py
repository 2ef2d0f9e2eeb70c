"""Reads CSV and TSV as spreadsheets and people write them. Cells stay text, exactly as typed."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Final

from lit_rl.data.formats.text_files import line_error, read_lines
from lit_rl.data.table import MAX_ROW_SIZE, TOO_LARGE, Row, fold
from lit_rl.errors import LitRLError, warn

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
HEADER_SEARCH_SIZE = 2**22
MAX_CELLS = 100_000
# Only a program that quotes cells puts quotes around a column's name, or doubles them inside a cell.
QUOTED_CELL, ESCAPED_CELL = re.compile(r'".*"'), re.compile(r'"[^"]*+(?:""[^"]*+)++"')
QUOTING = 'Put a cell that holds a separator, a quote or a line break in "quotes", and double the quotes inside it.'
CONSTANTS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
# Where Python's and numpy's spelling differs from JSON's. numpy puts no commas between an array's objects.
PYTHON = re.compile(
    r"""(?P<text>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)"""
    r"|(?P<gap>\}(?=\s++\{))"
    r"|\b(?:None|nan|True|False)\b"
    r"|\b(?:array|np\.\w++)\(|(?:,\s*+dtype=[^()]{1,20})?\)"
)


@dataclass(frozen=True)
class _Header:
    """A record near the top of the file, read as if it were the header."""

    line: int
    delimiter: str
    names: list[str]
    spaced: bool

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @cached_property
    def needed(self) -> int:
        """Return how many cells a row must have. Unnamed ones after them are a spreadsheet's padding."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.needed and not any(map(str.strip, cells[len(self.names) :]))


def read_csv(path: Path, wanted: Sequence[str], delimiter: str) -> Iterator[tuple[int, Row]]:
    """Yield the rows under the header with the `wanted` columns. The file's name suggests the `delimiter`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = read_lines(path)
    head = _head(lines)
    header = _find_header(head, wanted, delimiter)
    if header is None:
        return
    if len(header.names) > MAX_CELLS:
        raise _too_wide(path, header.line)
    above = [line.strip() for line in head[: header.line - 1] if line.strip(DELIMITERS + " \n")]
    if titles := [line for line in above if not line.startswith("sep=")]:
        warn(f"{path}: the header is on line {header.line}. What is above it was left out: {' / '.join(titles):.200}")
    # A column without a header, such as pandas' index, is named by its place.
    names = [name or f"column_{place}" for place, name in enumerate(header.names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise line_error(path, header.line, f"{count} columns are named {name!r}. Give each its own name.")
    named = set(header.names)

    # In a file typed as "a, b, c", the spaces belong to the separators.
    top = _candidates(head[header.line :], header.delimiter)
    spaced = header.spaced and sum(record.spaced for record in top) > len(top) / 2

    quoted = header.delimiter != "\t" or _quotes_enclose_cells(path, header, spaced)
    for line, cells, _ in islice(_records(path, chain(head, lines), header, spaced, quoted), 1, None):
        if not header.fits(cells):
            cure = "Complete the row, or remove it." if len(cells) < header.needed else QUOTING
            cause = f"the row has {len(cells)} cell(s), but the header on line {header.line} has {header.needed}."
            raise line_error(path, line, f"{cause} {cure}")
        if all(fold(cell) == name for cell, name in zip(cells, header.names, strict=False)):
            warn(f"{path}, line {line} repeats the header, and was left out.")
            continue
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in named}


def _head(lines: Iterator[str]) -> list[str]:
    head = []
    size = 0
    for line in islice(lines, HEADER_SEARCH_LINES):
        head.append(line)
        if (size := size + len(line)) > HEADER_SEARCH_SIZE:
            break
    return head


def _too_wide(path: Path, line: int) -> LitRLError:
    return line_error(path, line, f"the row has more than the limit of {MAX_CELLS:,} cells. Remove unused columns.")


def _records(
    path: Path, lines: Iterable[str], header: _Header, spaced: bool, quoted: bool
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each record from the header on that is not blank, as its first line's number, its cells and its lines."""
    line = header.line
    size = 0
    taken: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size
        for text in islice(lines, header.line - 1, None):
            taken.append(text)
            if (size := size + len(text)) > 2 * MAX_ROW_SIZE:  # Quoted line breaks make a record of any size.
                raise line_error(path, line, TOO_LARGE)
            yield text

    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    try:
        for cells in csv.reader(
            feed(), delimiter=header.delimiter, skipinitialspace=spaced, quoting=quoting, strict=True
        ):
            if len(cells) > MAX_CELLS:
                raise _too_wide(path, line)
            if any(map(str.strip, cells)):
                yield line, cells, taken
            line = line + len(taken)
            size = 0
            taken = []
    except csv.Error as error:
        if "field limit" in str(error):
            raise line_error(path, line, TOO_LARGE) from None
        raise _StrayQuote(path, line) from None


class _StrayQuote(LitRLError):
    """A record's quotes can't be read. The arguments are the file and the line."""

    def __str__(self) -> str:
        return f"{self.args[0]}, line {self.args[1]}: a quote is out of place or never closed. {QUOTING}"


def _quotes_enclose_cells(path: Path, header: _Header, spaced: bool) -> bool:
    """Tell whether a TSV is quoted, as spreadsheets save it. In one that was typed or joined, quotes are text."""
    try:
        records = _records(path, read_lines(path), header, spaced, True)
        doubt = next((line for line, _, lines in records if _are_rows(lines, header)), None)
        stray = False
    except _StrayQuote as error:
        doubt, stray = error.args[1], True
    if doubt is None:
        return True
    plain = header.needed > 1 and all(
        header.fits(cells) and not any(map((QUOTED_CELL if line == header.line else ESCAPED_CELL).fullmatch, cells))
        for line, cells, _ in _records(path, read_lines(path), header, spaced, False)
    )
    if plain:
        warn(
            f"{path}: every line is a whole row, so quotes are kept as text, like the one on line {doubt}. "
            "If they enclose cells instead, save the file as CSV."
        )
    elif not stray:
        warn(
            f"{path}, line {doubt}: quotes join this line and later ones into one row, though each could be a row. "
            f"If they are rows, quote their cells. {QUOTING}"
        )
    return not plain


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Tell whether the lines that quotes joined would each be a row. Code that is indented by tabs only seems so."""
    return any(line[0] not in "\t\n" for line in lines[1:]) and all(
        header.fits(line.split("\t")) for line in lines if line.strip()
    )


def _find_header(head: list[str], wanted: Sequence[str], delimiter: str) -> _Header | None:
    """Return the first record with all the wanted columns, or else the first that is as wide as most records."""
    readings = [_candidates(head, candidate) for candidate in dict.fromkeys(delimiter + DELIMITERS)]
    names = set(map(fold, wanted))
    if matches := [record for records in readings for record in records if names and names <= set(record.names)]:
        return min(matches, key=lambda record: (record.line, -record.width))
    best, agreeing = next(iter(readings[0]), None), 0
    for records in readings:
        for width, count in Counter(len(record.names) for record in records).most_common(1):
            if width > 1 and count > agreeing:
                alike = [record for record in records if len(record.names) == width]
                best, agreeing = next((record for record in alike if record.width > 1), alike[0]), count
    return best


def _candidates(head: list[str], delimiter: str) -> list[_Header]:
    reader = csv.reader(head, delimiter=delimiter)
    records = []
    line = 1
    with suppress(csv.Error):  # It is reported with its line if this turns out to be the delimiter.
        for cells in reader:
            del cells[MAX_CELLS + 1 :]
            if any(cell.strip(DELIMITERS + " ") for cell in cells):
                spaced = len(cells) > 1 and cells[1].startswith(" ")
                records.append(_Header(line, delimiter, [fold(cell) for cell in cells], spaced))
            line = reader.line_num + 1
    return records


def parse_cell(text: str) -> Any:
    """Return the list or dictionary that the text spells in JSON or Python, or else `None`."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, RecursionError):
        return json.loads(PYTHON.sub(_as_json, text))  # Python's own parser takes gigabytes for a long list.
    return None


def _as_json(match: re.Match[str]) -> str:
    if match["text"]:
        return json.dumps(ast.literal_eval(match[0]))
    return "}," if match["gap"] else CONSTANTS.get(match[0], "")
