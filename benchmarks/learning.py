"""Variants of a shipped run over three seeds: `python -m benchmarks.learning algorithms` or `credit`.

Finished runs are kept and not repeated, so an interrupted comparison carries on.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.results import cell, print_table
from lit_rl.runs.metrics import read_history

COMPARISONS = {
    "algorithms": (
        ["-c", "configs/grpo.yaml", "--trainer.max_steps=40", "--model.lr=1e-5", "--model.lr_schedule=constant"],
        {
            "grpo": [],
            "dapo": ["-c", "configs/dapo.yaml"],
            "dr_grpo": ["-c", "configs/dr_grpo.yaml"],
            "rloo": ["-c", "configs/rloo.yaml"],
            "top_entropy": ["--model.top_entropy_fraction", "0.2"],
        },
    ),
    "credit": (
        ["-c", "configs/multi_turn.yaml"],
        {credit: ["--model.advantage.credit", credit] for credit in ("turn", "episode")},
    ),
}
# Validate once, at the end, and save no checkpoint.
BRIEFLY = [
    "--trainer.num_sanity_val_steps=0",
    "--trainer.val_check_interval=1000",
    "--trainer.enable_checkpointing=false",
]


def result(folder):
    """A finished run's validation reward and its mean training reward over all steps, or `None`."""
    history = list(read_history(folder).values())
    if not history or "val/reward" not in history[-1]:
        return None
    return history[-1]["val/reward"], fmean(step["train/reward"] for step in history)


def train(config, arguments, seed, root):
    for _ in range(2):
        if finished := next(filter(None, map(result, (root, *root.glob("run-*")))), None):
            return finished
        command = ["fit", *config, *arguments, f"--seed_everything={seed}", f"--trainer.default_root_dir={root}"]
        subprocess.run([sys.executable, "-m", "lit_rl", *command, *BRIEFLY], check=True, stdout=sys.stderr)
    raise SystemExit(f"{root} holds no validation result.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("variants", nargs="*", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    config, variants = COMPARISONS[arguments.comparison]
    rows = []
    for name in arguments.variants or variants:
        folder = arguments.output / arguments.comparison
        results = [train(config, variants[name], seed, folder / f"{name}-{seed}") for seed in arguments.seeds]
        rows.append((name, *map(cell, zip(*results, strict=True))))
    print_table(["Variant", "Held out, at the end", "In training, over all steps"], rows)


if __name__ == "__main__":
    main()
