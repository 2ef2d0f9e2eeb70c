"""Running each measurement in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

OUTPUT = Path("runs/bench")
OLD_TRL = "trl==1.9.2"


def run_job(script, label, settings, environment=None):
    """The job's steps and peak memory, or `None` if it failed. What it printed is kept in a log."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    job, log = OUTPUT / f"{label}.json", OUTPUT / f"{label}.log"
    job.write_text(json.dumps(settings), encoding="utf-8")
    print(f"running {label}", file=sys.stderr, flush=True)
    with log.open("w") as output:
        command = [sys.executable, "-m", f"benchmarks.{script}", str(job)]
        status = subprocess.run(command, stdout=output, stderr=output, env=os.environ | (environment or {})).returncode
    if status:
        print(f"  failed with status {status}: see {log}", file=sys.stderr, flush=True)
        return None
    return json.loads(job.with_suffix(".result.json").read_text(encoding="utf-8"))


def old_trl_environment():
    """Put TRL 1.9.2 ahead of the installed one, over the same torch and transformers."""
    folder = OUTPUT / "trl-1.9.2"
    if not (folder / "trl").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, OLD_TRL], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder.resolve()), os.environ.get("PYTHONPATH")]))}
