"""A run's two loggers. Unlike Lightning's own, they hold every step once, however often the run is resumed."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.integration.internals import LazyTensorBoard
from lit_rl.report.dashboard import LAYOUT

METRICS = "metrics.csv"
History = dict[int, dict[str, float]]


def read_history(folder: Path) -> History:
    """Each step's metrics. A last line that a kill or a full disk cut short is left out."""
    path = folder / METRICS
    whole_lines = path.read_bytes().rpartition(b"\n")[0].decode() if path.exists() else ""
    return {
        int(row.pop("step")): {name: float(value) for name, value in row.items() if value}
        for row in csv.DictReader(io.StringIO(whole_lines))
    }


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class MetricsCSV(CSVLogger):
    """Writes `metrics.csv` at every step, with one row a step for training and validation alike.

    Only a new column, or a step before the last, makes it write more than the last row.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="")
        self.path = folder / METRICS
        self.history: History = {}
        self._columns: list[str] = []
        self._last_step, self._last_row = -1, b""
        self._size: int | None = None  # of the file, as this logger left it

    @property
    def experiment(self) -> Any:
        return self  # Lightning's writer deletes the file that it finds

    def save(self) -> None:
        """Nothing is buffered."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = max(self._last_step, 0) if step is None else step
        self.history.setdefault(step, {}).update({name: float(value) for name, value in metrics.items()})
        as_left = self.path.exists() and self.path.stat().st_size == self._size
        if as_left and step >= self._last_step and set(metrics) <= set(self._columns):
            self._write_last_row(step)
        else:
            self.rewrite(self.history)

    @rank_zero_only
    def rewrite(self, history: History) -> None:
        self.history = history
        self._size, steps = None, sorted(history)
        self._columns = sorted({name for metrics in history.values() for name in metrics})
        write_atomically(self.path, self._format(steps, header=True))
        self._last_step, self._last_row = max(steps, default=-1), self._format(steps[-1:], header=False).encode()
        self._size = self.path.stat().st_size

    def _write_last_row(self, step: int) -> None:
        """Add or replace it. The old one is cut off first, so a kill never leaves a mix of the two."""
        row = self._format([step], header=False).encode()
        replaced = self._last_row if step == self._last_step else b""
        start = self.path.stat().st_size - len(replaced)
        try:
            self._end_with(row, start)
        except OSError:  # a full disk still has room for what it held
            self._size = None
            self._end_with(replaced, start)
            raise
        self._last_step, self._last_row, self._size = step, row, start + len(row)

    def _end_with(self, row: bytes, start: int) -> None:
        with self.path.open("ab") as file:
            file.truncate(start)
            file.write(row)

    def _format(self, steps: Iterable[int], header: bool) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, ["step", *self._columns], lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows({**self.history[step], "step": step} for step in steps)
        return text.getvalue()


class Dashboard(LazyTensorBoard):
    """TensorBoard events in the run's folder, with the charts grouped. Writes nothing until something is logged."""

    def __init__(self, folder: Path) -> None:
        # Readers honour a purge only if the first session marked its start too.
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=0)

    def continue_after(self, step: int) -> None:
        """Make TensorBoard forget what an earlier process logged beyond this step."""
        self.writer_options["purge_step"] = step + 1

    @property
    def experiment(self) -> Any:
        first_use = not self.opened
        writer = super().experiment
        if first_use and self.writer_options["purge_step"] == 0:
            writer.add_custom_scalars(LAYOUT)
        return writer

    def save(self) -> None:
        if self.opened:
            self.experiment.flush()
