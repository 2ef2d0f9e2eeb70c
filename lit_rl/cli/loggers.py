"""A run's two loggers. Unlike Lightning's own, they hold every step once, however often the run is resumed."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl._lightning import LazyTensorBoard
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
    """Writes `metrics.csv` at every step, with one row a step for training and validation alike."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="")
        self.folder = folder
        self.history: History = {}
        self._columns: list[str] = []

    @property
    def experiment(self) -> Any:
        return self  # Lightning's writer deletes the file that it finds

    def save(self) -> None:
        """Nothing is buffered."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        last = max(self.history, default=-1)
        step = max(last, 0) if step is None else step
        self.history.setdefault(step, {}).update({name: float(value) for name, value in metrics.items()})
        if step > last and set(metrics) <= set(self._columns):
            with (self.folder / METRICS).open("a", encoding="utf-8", newline="") as file:
                file.write(self._format([step], header=False))
        else:
            self.rewrite(self.history)

    @rank_zero_only
    def rewrite(self, history: History) -> None:
        self.history = history
        self._columns = sorted({name for metrics in history.values() for name in metrics})
        write_atomically(self.folder / METRICS, self._format(sorted(history), header=True))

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
