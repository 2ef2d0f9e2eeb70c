"""Writing the page: a template, its style and scripts, and the runs as JSON."""

import base64
import hashlib
import html
import json
import os
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from lit_rl.errors import LitRLError
from lit_rl.paths import output_file
from lit_rl.report.dashboard import CHARTS, SET
from lit_rl.report.runs import ReportedRun, read_runs
from lit_rl.report.series import drawable, with_intervals
from lit_rl.report.totals import failure_totals, progress, timing
from lit_rl.runs import mirror, store

SCRIPTS = "elements", "tip", "lines", "charts", "curves", "transcript", "episodes", "failures", "time", "page"
PREFIX = f"(train|val|test)/({SET}/)?"  # of a metric's name, before its statistic


def write_report(runs: str | Path | Iterable[str | Path], output: str | Path | None = None) -> Path | str:
    """Write one self-contained HTML page about one or more runs, and return its path or its URL.

    The page holds up to 12 saved steps a run, 16 episodes a step and 4,000 points a metric, and says what it left out.
    Any of a run's files may be missing. Without `metrics.csv`, the curves come from TensorBoard's events.

    Args:
        runs: A run's folder or its URL, or several. A run may still be in progress.
        output: The file to write. `None` is `report.html` in the first run's folder. It may replace only an
            HTML page.
    """
    folders = [store.outline(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    read = read_runs(folders)
    shown = [_shown(run, 1 / len(read)) for run in read]
    data = json.dumps({"layout": CHARTS, "prefix": PREFIX, "runs": shown}, separators=(",", ":"))
    script = "\n".join(_asset(f"{name}.js") for name in SCRIPTS)
    page = Template(_asset("page.html")).substitute(
        title=html.escape(", ".join(run.name for run in read)),
        style=_asset("style.css"),
        data=data.replace("<", "\\u003c"),  # so that no completion can close the element that holds it
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    output = output or folders[0] / "report.html"
    path = output_file(output, "the report", lambda line: line.lower().startswith(b"<!doctype html"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise LitRLError(f"Can't write the report to {path}: {error.strerror}. Name another output file.") from error
    mirror.publish(path)
    return store.url_of(path) or path


def _shown(run: ReportedRun, share: float) -> dict[str, Any]:
    """Return what the page holds of a run that has this share of its room. Totals are of the whole run."""
    time = timing(run.metrics)
    return vars(run) | {
        "metrics": drawable(with_intervals(run.metrics), share, time["rare"] if time else ()),
        "progress": progress(run.metrics),
        "failures": failure_totals(run.metrics),
        "time": time,
    }


def _asset(name: str) -> str:
    return (files("lit_rl.report") / "assets" / name).read_text(encoding="utf-8")
