"""What a run leaves on the disk."""

import csv
from pathlib import Path


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def history(run):
    with Path(run, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        {name: float(cell) for name, cell in row.items() if cell and not name.startswith(("time/", "perf/"))}
        for row in rows
    ]
