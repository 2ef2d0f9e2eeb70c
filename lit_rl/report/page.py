"""Writing the page: a template, its style and scripts, and the runs as JSON."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from pathlib import Path
from string import Template

from lit_rl.errors import LitRLError
from lit_rl.paths import output_file
from lit_rl.report.dashboard import CHARTS, SET
from lit_rl.report.runs import read_runs

SCRIPTS = "elements.js", "tip.js", "charts.js", "curves.js", "transcript.js", "episodes.js", "time.js", "page.js"
PREFIX = f"(train|val|test)/({SET}/)?"  # of a metric's name, before its statistic


def write_report(runs: list[Path], output: str | Path | None = None) -> Path:
    """Write one self-contained HTML page about one or more runs, and return its path.

    Args:
        runs: The runs' folders. A run may still be in progress.
        output: The file to write. `None` is `report.html` in the first run's folder. It may replace only an
            HTML page.
    """
    read = read_runs([Path(run) for run in runs])
    data = json.dumps({"layout": CHARTS, "prefix": PREFIX, "runs": [vars(run) for run in read]}, separators=(",", ":"))
    script = "\n".join(map(_asset, SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        title=html.escape(", ".join(run.name for run in read)),
        style=_asset("style.css"),
        data=data.replace("<", "\\u003c"),  # so that no completion can close the element that holds it
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    output = output or Path(runs[0], "report.html")
    path = output_file(output, "the report", lambda line: line.lower().startswith(b"<!doctype html"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise LitRLError(f"Can't write the report to {path}: {error.strerror}. Name another output file.") from error
    return path


def _asset(name: str) -> str:
    return (files("lit_rl.report") / "assets" / name).read_text(encoding="utf-8")
