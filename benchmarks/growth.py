"""How a step's cost grows, on a small random Llama: `python -m benchmarks.growth`."""

import argparse
import tempfile
from collections import defaultdict
from statistics import median

from transformers import LlamaConfig

from benchmarks.measure import hardware
from benchmarks.processes import run_job
from benchmarks.synthetic import random_rows, save_policy

BASE = {"prompts": 4, "group_size": 8, "prompt_tokens": 64, "new_tokens": 64, "vocabulary": 8192, "width": 256}
BASE |= {"layers": 4, "workload": "random", "kl_coef": 0.04, "lr": 1e-5, "options": {"cache_gb": 4.0}}
CASES = {
    "base": {},
    "10× prompts": {"prompts": 40},
    "10× prompts, cache_gb=0.05": {"prompts": 40, "options": {"cache_gb": 0.05}},
    "10× group size": {"group_size": 80},
    "10× prompt length": {"prompt_tokens": 640},
    "10× completion length": {"new_tokens": 640},
    "2,048 new tokens, vocabulary 150,000": {"prompts": 1, "group_size": 4, "new_tokens": 2048, "vocabulary": 150_000},
}
TURNS = 3  # the cases take turns, so that a machine's slow minutes fall on all of them
LONG_RUN = BASE | {"prompt_tokens": 8, "new_tokens": 16, "vocabulary": 64, "width": 64, "layers": 2, "steps": 1000}


def measure(label, settings, stops=False):
    config = LlamaConfig(
        vocab_size=settings["vocabulary"],
        hidden_size=settings["width"],
        intermediate_size=4 * settings["width"],
        num_hidden_layers=settings["layers"],
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    rows = random_rows(config, 10 * settings["prompts"], settings["prompt_tokens"])
    with tempfile.TemporaryDirectory() as folder:
        save_policy(folder, config, stops)
        return run_job("run_lit_rl", label, settings | hardware() | {"policy": folder, "rows": rows})


def growth():
    print("| Case | Seconds a step | Time, × base | Necessary FLOPs, × base | Peak GB |\n|---|---|---|---|---|")
    steps, peaks = defaultdict(list), defaultdict(float)
    for turn in range(TURNS):
        for number, (name, change) in enumerate(CASES.items()):
            if not (turn and "vocabulary" in change):  # that one is there for its memory, and takes minutes
                result = measure(f"growth-{number}", BASE | {"steps": 2 if change else 8} | change)
                steps[name] += result["steps"][1:]
                peaks[name] = max(peaks[name], result["peak_gb"])
    base_seconds, base_flops = (median(step[key] for step in steps["base"]) for key in ("seconds", "flops"))
    for name, timed in steps.items():
        seconds, flops = sorted(step["seconds"] for step in timed), median(step["flops"] for step in timed)
        print(
            f"| {name} | {median(seconds):.1f} ({seconds[0]:.1f}–{seconds[-1]:.1f}) "
            f"| {median(seconds) / base_seconds:.1f} | {flops / base_flops:.1f} | {peaks[name]:.2f} |"
        )


def long_run():
    steps = measure("long-run", LONG_RUN, stops=True)["steps"]
    print(
        "\nPeak GB by step:", ", ".join(f"{n}: {steps[n - 1]['peak_gb']:.3f}" for n in (10, 100, 250, 500, 750, 1000))
    )


if __name__ == "__main__":
    parts = {"growth": growth, "long_run": long_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    for part in parser.parse_args().parts:
        parts[part]()
