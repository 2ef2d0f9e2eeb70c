"""A run's two loggers. Unlike Lightning's own, they hold every step once, however often the run is resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.integration.logs import LazyTensorBoard
from lit_rl.report.dashboard import LAYOUT
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.metrics import MetricsFile


class MetricsCSV(CSVLogger):
    """Writes `metrics.csv` at every step, with one row a step for training and validation alike."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="")
        self.file = MetricsFile(RunFolder(folder).metrics)

    @property
    def experiment(self) -> Any:
        return self  # Lightning's writer deletes the file that it finds

    def save(self) -> None:
        """Do nothing, since nothing is buffered."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since `config.yaml` holds the settings."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.file.add(metrics, step)


class Dashboard(LazyTensorBoard):
    """Writes TensorBoard's events in the run's folder, with the charts grouped, once something is logged."""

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
