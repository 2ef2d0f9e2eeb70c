"""Running each measurement in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

OUTPUT = Path("runs/bench")
OLD_TRL = "trl==1.9.2"


class JobFailed(Exception):
    pass


def run_job(script, label, settings, environment=None, seconds=None):
    """The job's steps and peak memory. It is stopped after so many `seconds`. What it printed is kept in a log."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    job, log = OUTPUT / f"{label}.json", OUTPUT / f"{label}.log"
    job.write_text(json.dumps(settings), encoding="utf-8")
    print(f"running {label}", file=sys.stderr, flush=True)
    command, environment = [sys.executable, "-m", f"benchmarks.{script}", str(job)], os.environ | (environment or {})
    try:
        with log.open("w") as output:
            subprocess.run(command, stdout=output, stderr=output, env=environment, timeout=seconds, check=True)
    except subprocess.TimeoutExpired:
        reason = f"stopped at its limit of {max(0, seconds):.0f} s"
    except subprocess.CalledProcessError as error:
        reason = f"failed with status {error.returncode}"
    else:
        return json.loads(job.with_suffix(".result.json").read_text(encoding="utf-8"))
    last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
    raise JobFailed(f"{reason}; {log} " + (f"ends: {last[:300]}" if last else "is empty"))


def old_trl_environment():
    """Put TRL 1.9.2 ahead of the installed one, over the same torch and transformers."""
    folder = OUTPUT / "trl-1.9.2"
    if not (folder / "trl").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, OLD_TRL], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder.resolve()), os.environ.get("PYTHONPATH")]))}
