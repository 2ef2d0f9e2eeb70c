"""A run's metrics file: a CSV table with a column for each metric and a row for each step."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from lit_rl.errors import LitRLError
from lit_rl.runs import atomic
from lit_rl.runs.folder import RunFolder

MetricsByStep = dict[int, dict[str, float]]


def read_history(folder: Path) -> MetricsByStep:
    """Return each step's metrics in a run's folder. Lightning's own CSV logger may have written them.

    A last line without its end is left out, since it is being written or was cut short by a kill or a full disk.
    """
    path = RunFolder(folder).metrics
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    rows = csv.DictReader(io.StringIO(text.rpartition("\n")[0]))
    history: MetricsByStep = {}
    for row in rows:
        try:
            step = int(float(row.pop("step")))
            history.setdefault(step, {}).update({name: float(cell) for name, cell in row.items() if cell})
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise LitRLError(
                f"{path}, line {rows.line_num}, is not a row of numbers with a step. Mend or delete the line."
            ) from error
    return history


def read_events(folder: Path) -> MetricsByStep:
    """Return each step's scalars in TensorBoard's events, which are all that a plain `Trainer` logs."""
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()
    history: MetricsByStep = {}
    for name in events.Tags()[SCALARS]:
        for event in events.Scalars(name):
            history.setdefault(event.step, {})[name] = event.value
    return history


class MetricsFile:
    """Writes the table, and changes only its last row unless there is a new column or an earlier step."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._history: MetricsByStep = {}
        self._columns: list[str] = []
        self._last_step = -1
        self._last_row = b""
        self._size: int | None = None  # of the file, as this object left it

    def add(self, metrics: Mapping[str, float], step: int | None) -> None:
        """Add metrics to a step's row, which by default is the last."""
        step = max(self._last_step, 0) if step is None else step
        self._history.setdefault(step, {}).update({name: float(value) for name, value in metrics.items()})
        as_left = self._path.exists() and self._path.stat().st_size == self._size
        if as_left and step >= self._last_step and set(metrics) <= set(self._columns):
            self._write_last_row(step)
        else:
            self.rewrite(self._history)

    def rewrite(self, history: MetricsByStep) -> None:
        steps = sorted(history)
        self._history = history
        self._columns = sorted({name for metrics in history.values() for name in metrics})
        self._size = None
        atomic.write_text(self._path, self._format(steps, header=True))
        self._last_step = max(steps, default=-1)
        self._last_row = self._format(steps[-1:]).encode()
        self._size = self._path.stat().st_size

    def _write_last_row(self, step: int) -> None:
        """Add or replace the last row. The old one is cut off first, so a kill never leaves a mix of the two."""
        row = self._format([step]).encode()
        replaced = self._last_row if step == self._last_step else b""
        start = self._path.stat().st_size - len(replaced)
        try:
            self._end_with(row, start)
        except OSError:  # a full disk still has room for what it held
            self._size = None
            self._end_with(replaced, start)
            raise
        self._last_step, self._last_row = step, row
        self._size = start + len(row)

    def _end_with(self, row: bytes, start: int) -> None:
        with self._path.open("ab") as file:
            file.truncate(start)
            file.write(row)

    def _format(self, steps: Iterable[int], header: bool = False) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, ["step", *self._columns], lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows({**self._history[step], "step": step} for step in steps)
        return text.getvalue()
