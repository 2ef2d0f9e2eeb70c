"""Held-out accuracy against time on the demo's task, for lit_rl and TRL: `python -m benchmarks.beside_trl`.

Both get the demo's settings and the same prompts in the same order. A finished run is kept and not repeated.
"""

import argparse
import random
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import yaml

from benchmarks.__main__ import best_trl_settings, run_trl
from benchmarks.measure import hardware
from benchmarks.processes import run_job
from benchmarks.results import BLUE, ORANGE, cell, picture, print_table, remembered
from benchmarks.workloads import SMOL, WORKLOADS
from lit_rl.data.tasks import arithmetic

DEMO = yaml.safe_load((Path(__file__).parents[1] / "configs/grpo.yaml").read_text(encoding="utf-8"))
TRAINERS = {"lit_rl": BLUE, "TRL": ORANGE}


def job_settings(policy, seed, toy):
    model, rows = DEMO["model"]["init_args"], arithmetic("train")
    random.Random(seed).shuffle(rows)
    return (
        asdict(WORKLOADS["demo"])
        | hardware()
        | {key: model[key] for key in ("lr", "lr_schedule", "group_size")}
        | {"new_tokens": model["sampling"]["max_new_tokens"], "prompts": DEMO["data"]["batch_size"]}
        | {"workload": "demo", "policy": policy, "seed": seed, "rows": rows}
        | {"steps": 2 if toy else DEMO["trainer"]["max_steps"]}
    )


def curve(trainer, label, settings, toy):
    if trainer == "TRL":
        settings |= {"micro_batch": 8, "generation": "generate"} if toy else best_trl_settings("demo", settings)
    every = 1 if toy else DEMO["trainer"]["val_check_interval"]
    held_out = {"held_out": arithmetic("val")[: 4 if toy else None], "every": every}
    job = f"beside-trl-{label}", settings | held_out
    result = run_trl("demo", *job) if trainer == "TRL" else run_job("run_lit_rl", *job)
    return {"points": result["held_out"], "notes": result["notes"]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default=SMOL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--toy", action="store_true", help="two steps, four held-out problems, and no tuning of TRL")
    parser.add_argument("--output", type=Path, help="by default runs/beside-trl, or runs/beside-trl-toy")
    options = parser.parse_args(arguments)
    root, curves = options.output or Path("runs/beside-trl" + "-toy" * options.toy), {name: [] for name in TRAINERS}
    for seed in options.seeds:
        for name in TRAINERS:
            label, settings = f"{name}-{seed}", job_settings(options.policy, seed, options.toy)
            result = remembered(root / f"{label}.json", curve, name, label, settings, options.toy)
            curves[name].append(result["points"])
            print(f"{label}: {result['points'][-1]}, {'; '.join(result['notes'])}", flush=True)

    def row(name, runs):
        before, after = (cell([run[place]["accuracy"] for run in runs]) for place in (0, -1))
        return name, before, after, cell([run[-1]["minutes"] for run in runs], 1)

    print_table(["Trainer", "Held out, before", "After", "Minutes"], [row(*each) for each in curves.items()])
    with picture(root / "beside-trl.png", xlabel="minutes", ylabel="held-out accuracy", ylim=(0, 1)) as axes:
        for name, runs in curves.items():
            lines = [[[point[key] for point in run] for run in runs] for key in ("minutes", "accuracy")]
            for line in zip(*lines, strict=True):
                axes.plot(*line, color=TRAINERS[name], alpha=0.25, linewidth=1)
            means = ([fmean(values) for values in zip(*axis, strict=True)] for axis in lines)
            axes.plot(*means, "o-", color=TRAINERS[name], label=name)


if __name__ == "__main__":
    main()
