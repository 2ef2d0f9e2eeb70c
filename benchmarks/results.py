"""What the long experiments share: results that outlast an interruption, tables and pictures."""

import json
from contextlib import contextmanager
from statistics import fmean

from lit_rl.errors import import_extra
from lit_rl.runs import atomic

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
BLUE, ORANGE, GREEN, GREY = "#2f5fdb", "#d9730d", "#1a936f", "#8a94a6"


def remembered(path, function, *arguments):
    """The function's result, which is kept in a JSON file. To run it again, delete that."""
    if not path.exists():
        atomic.write_text(path, json.dumps(function(*arguments), indent=1))
    return json.loads(path.read_text(encoding="utf-8"))


def cell(values, digits=2):
    """The mean, and the range if there is one."""
    mean, least, most = (f"{x:.{digits}f}" for x in (fmean(values), min(values), max(values)))
    return f"{mean} ({least}–{most})" if len(values) > 1 else mean


def print_table(columns, rows):
    lines = [" | ".join(map(str, row)) for row in (columns, *rows)]
    print("\n".join([f"| {lines[0]} |", "|---" * len(columns) + "|", *(f"| {line} |" for line in lines[1:])]))


@contextmanager
def picture(path, panels=1, **settings):
    """Axes to draw on, or an array of them, side by side. The last has the legend."""
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(7, 3), dpi=110, layout="constrained")
    yield figure.subplots(ncols=panels)
    for axes in figure.axes:
        axes.set(**settings)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
    print(f"The picture is in {path}")
