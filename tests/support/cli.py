"""Writing what the command line reads, running it, and reading what a run leaves on the disk."""

import csv
import json
from pathlib import Path

import yaml

from tests.support.processes import python


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_config(model, path="run.yaml", **sections):
    """Write a config of GRPO with these arguments."""
    Path(path).write_text(yaml.safe_dump({"model": {"class_path": "lit_rl.GRPO", "init_args": model}, **sections}))


def lit_rl(*arguments, env=None):
    """Run a command in a process of its own. `lit_rl.cli.main` runs one here, given the `command_line` fixture."""
    return python("-m", "lit_rl", *arguments, env=env)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def history(run):
    """Return the rows of a run's metrics.csv without their timings."""
    with Path(run, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        {name: float(cell) for name, cell in row.items() if cell and not name.startswith(("time/", "perf/"))}
        for row in rows
    ]
