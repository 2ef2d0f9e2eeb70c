import math
import resource
import signal
from pathlib import Path

import pytest

from lit_rl.cli.loggers import MetricsCSV
from lit_rl.runs.metrics import MetricsFile, read_history


def test_a_step_has_one_row_and_columns_may_come_late(tmp_path):
    logger = MetricsCSV(tmp_path)
    logger.log_metrics({"a": 1}, 1)
    logger.log_metrics({"a": 2}, 2)
    assert (tmp_path / "metrics.csv").read_text() == "step,a\n1,1.0\n2,2.0\n"

    logger.log_metrics({"b,c": 0.5}, 2)
    logger.log_metrics({"a": math.inf}, 3)
    logger.log_metrics({"a": 0}, 0)
    assert (tmp_path / "metrics.csv").read_text() == 'step,a,"b,c"\n0,0.0,\n1,1.0,\n2,2.0,0.5\n3,inf,\n'
    assert read_history(tmp_path) == {0: {"a": 0}, 1: {"a": 1}, 2: {"a": 2, "b,c": 0.5}, 3: {"a": math.inf}}


def test_a_file_cut_anywhere_reads_as_its_whole_rows(tmp_path):
    text = "step,a\n1,1.25\n2,2.5e-08\n"
    for length in range(len(text) + 1):
        (tmp_path / "metrics.csv").write_text(text[:length])
        whole = max(text[:length].count("\n") - 1, 0)
        assert read_history(tmp_path) == dict([(1, {"a": 1.25}), (2, {"a": 2.5e-8})][:whole])


def test_once_the_columns_are_known_a_run_writes_only_its_last_row(cli, monkeypatch):
    rewritten, rewrite = [], MetricsFile.rewrite

    def noting(logger, history):
        rewritten.append(max(history))
        rewrite(logger, history)

    monkeypatch.setattr(MetricsFile, "rewrite", noting)
    monitor = ["--trainer.callbacks+", "LearningRateMonitor"]
    cli("fit", "--trainer.max_steps", 4, "--trainer.val_check_interval", 1, *monitor)
    assert max(rewritten) <= 2
    assert [line.partition(",")[0] for line in Path("out/metrics.csv").read_text().splitlines()] == ["step", *"01234"]
    assert {"train/reward", "val/reward"} <= read_history(Path("out"))[4].keys()


def test_the_last_row_may_shrink_and_survives_a_full_disk_and_a_deleted_file(tmp_path):
    logger, path = MetricsCSV(tmp_path), tmp_path / "metrics.csv"
    logger.log_metrics({"é": 1, "b": 1}, 1)
    logger.log_metrics({"é": 0.123}, 2)
    logger.log_metrics({"é": 2}, 2)
    whole = "step,b,é\n1,1.0,1.0\n2,,2.0\n".encode()
    assert path.read_bytes() == whole

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            logger.log_metrics({"b": 3}, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == whole

    logger.log_metrics({"b": 4}, 3)
    path.unlink()
    logger.log_metrics({"é": 5}, 3)
    assert read_history(tmp_path) == {1: {"b": 1, "é": 1}, 2: {"b": 3, "é": 2}, 3: {"b": 4, "é": 5}}
