"""Tables for the terminal."""

from collections.abc import Sequence

from lit_rl.errors import printable


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the first column set to the left and the others to the right."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["   ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
