"""lit_rl against TRL, in turn, on this machine: `make bench ARGS="--data gsm8k.jsonl"`."""

import argparse
import json
import sys
from dataclasses import asdict

from benchmarks.flops import best_matmul_rate
from benchmarks.measure import DEVICE, hardware, medians
from benchmarks.processes import OUTPUT, JobFailed, old_trl_environment, run_job
from benchmarks.workloads import WORKLOADS, make_rows
from lit_rl.backends.hardware import describe

# Sampling time depends on the mode alone and the rest on the micro-batch alone, so one trial tries one of each.
TRIALS = [(8, "generate"), (2, "continuous_batching"), (4, "static_cache")]
SMALL_TRIALS = [(32, "generate"), (16, "continuous_batching"), (8, "static_cache")]
# Fresh pages are slow, and lit_rl has glibc keep freed ones. TRL gets the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def run_trl(name, label, settings):
    if name == "ppo":
        return run_job("run_trl_ppo", label, settings, KEEP_FREED_MEMORY | old_trl_environment())
    return run_job("run_trl", label, settings, KEEP_FREED_MEMORY)


def best_trl_settings(name, settings):
    """TRL's fastest micro-batch size and generation mode, found by trials once and then remembered."""
    path = OUTPUT / f"{name}-trl-trials-{'cuda' if settings['cuda'] else 'cpu'}-{settings['precision']}.json"
    if not path.exists():
        small = name in ("demo", "ppo") or settings["cuda"]
        trials, fewer = [], {} if small else {"prompts": 1}  # a whole step takes minutes on a CPU
        for micro_batch, generation in SMALL_TRIALS if small else TRIALS:
            for mode in dict.fromkeys(["generate" if name == "ppo" else generation, "generate"]):
                choice = {"micro_batch": micro_batch, "generation": mode}
                label = f"{name}-trl-{micro_batch}-{mode}"
                try:
                    trials.append(choice | run_trl(name, label, settings | choice | {"steps": 2} | fewer)["steps"][-1])
                    break
                except JobFailed as failure:
                    print(f"  {failure}", file=sys.stderr, flush=True)
        path.write_text(json.dumps(trials, indent=1), encoding="utf-8")
    trials = json.loads(path.read_text(encoding="utf-8"))
    return {
        "micro_batch": min(trials, key=lambda trial: trial["seconds"] - trial["sample"])["micro_batch"],
        "generation": min(trials, key=lambda trial: trial["sample"])["generation"],
    }


def table_row(name, trainer, result, flops, rate):
    step, seconds = medians(result), [step["seconds"] for step in result["steps"][1:]]
    return (
        f"| {name} | {trainer} | {step['seconds']:.1f} ({min(seconds):.1f}–{max(seconds):.1f}) | {step['tokens']:,.0f} "
        f"| {step['sample']:.1f} | {step['score']:.1f} | {step['update']:.1f} | {result['peak_gb']:.2f} "
        f"| {flops / step['seconds'] / rate:.0%} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", help="GSM8K as JSON Lines; by default it comes from the hub")
    arguments = parser.parse_args()
    machine = hardware()
    rate = best_matmul_rate(DEVICE, machine["precision"])
    print(f"{describe(DEVICE)}, {machine['precision']}, products at {rate / 1e9:,.0f} GFLOP/s\n")
    print("| Workload | Trainer | Seconds a step | Tokens sampled | Sample | Score | Update | Peak GB | Of peak rate |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    ratios = [""]
    for name in arguments.workloads:
        settings = asdict(WORKLOADS[name]) | machine | {"workload": name, "steps": 1 + WORKLOADS[name].steps}
        settings["rows"] = make_rows(name, arguments.data)
        best = best_trl_settings(name, settings)
        ours, theirs = run_job("run_lit_rl", f"{name}-lit_rl", settings), run_trl(name, f"{name}-trl", settings | best)
        flops = medians(ours)["flops"]
        for trainer, result in (("lit_rl", ours), ("TRL", theirs)):
            print(table_row(name, trainer, result, flops, rate), flush=True)
        ratios.append(
            f"{name}: {medians(theirs)['seconds'] / medians(ours)['seconds']:.1f}× as fast; "
            f"{flops / 1e12:.2f} necessary TFLOP; "
            f"TRL had {best}"
        )
    print("\n".join(ratios))


if __name__ == "__main__":
    main()
