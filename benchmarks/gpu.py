"""GRPO at real shapes, with long tails and beside its peers: `make bench-gpu`. It needs no network."""

import argparse
import re
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.bandwidth import decoding_bytes
from benchmarks.flops import best_matmul_rate, forward_flops
from benchmarks.measure import DEVICE, hardware, medians
from benchmarks.processes import JobFailed, run_job
from benchmarks.synthetic import random_rows, save_policy
from lit_rl.backends.hardware import bandwidth, describe

QWEN3 = {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
QWEN3 |= {"tie_word_embeddings": True, "max_position_embeddings": 40_960, "dtype": "bfloat16"}
HYBRID = QWEN3 | {"model_type": "qwen3_5_text", "intermediate_size": 3584, "num_hidden_layers": 24}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
TOY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 1024}
TOY_QWEN3 = QWEN3 | TOY | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TOY_HYBRID = HYBRID | TOY | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}

GRPO = {"workload": "random", "group_size": 8, "kl_coef": 0.04, "lr": 1e-6, "prompt_tokens": 200}
# lit_rl compiles every shape by its first token, so a short step warms a large case up.
CASES = {
    "full": {"model": QWEN3, "prompts": 64, "new_tokens": 1024, "warm_up_tokens": 32},
    # Its cache holds about half of what it samples, so turns wait and step aside.
    "long": {"model": QWEN3, "prompts": 16, "new_tokens": 4096, "warm_up_tokens": 32, "median": 1024, "cache_gb": 12},
    "hybrid": {"model": HYBRID, "prompts": 16, "new_tokens": 512, "warm_up_tokens": 32},
    "small": {"model": QWEN3, "prompts": 16, "new_tokens": 128},
}
TOY_CASES = {
    "full": {"model": TOY_QWEN3, "prompts": 8, "prompt_tokens": 20, "new_tokens": 64, "warm_up_tokens": 4},
    "long": {"model": TOY_QWEN3, "prompts": 4, "prompt_tokens": 20, "new_tokens": 96, "median": 24, "cache_gb": 0.02},
    "hybrid": {"model": TOY_HYBRID, "prompts": 2, "prompt_tokens": 20, "new_tokens": 16},
    "small": {"model": TOY_QWEN3, "prompts": 4, "prompt_tokens": 20, "new_tokens": 16},
}
# Case, name, script, its own settings, and its share of the time.
RUNS = [
    ("full", "lit_rl", "run_lit_rl", {}, 16),
    ("long", "lit_rl", "run_lit_rl", {"draft_tokens": 0}, 6),
    ("long", "lit_rl, 3 drafts", "run_lit_rl", {"draft_tokens": 3}, 6),
    ("hybrid", "lit_rl", "run_lit_rl", {}, 8),
    ("long", "vLLM", "run_lit_rl", {"vllm": True}, 8),
    ("small", "lit_rl", "run_lit_rl", {}, 2),
    ("small", "portable", "run_lit_rl", {"options": {"compile": False}}, 1),
    ("small", "generate_batch", "run_generate_batch", {}, 1),
    ("small", "TRL", "run_trl", {"micro_batch": 32, "generation": "generate"}, 1),
]
NEEDS = {"vLLM": ["vllm"], "TRL": ["trl", "datasets"]}
OVERRUN = 1.5  # times its share of what is left, so that a slow machine costs the last runs and not all of them
SPARE_SECONDS = 20  # for this process's imports, and for ending the last job
COLUMNS = ["Case", "Run", "Seconds a step", "Sample", "Score", "Update", "Tokens a second", "While sampling"]
COLUMNS += ["Peak GB", "Of bandwidth", "Of matrix rate", "Start-up seconds", "Notes"]


def turn_lengths(settings):
    """`[prompts, group_size]`. Around a `median` they are long-tailed, and a group's vary together."""
    shape, limit = (settings["prompts"], settings["group_size"]), settings["new_tokens"]
    if "median" not in settings:
        return np.full(shape, limit)
    rng = np.random.default_rng(0)
    lengths = settings["median"] * np.exp(rng.normal(0, 0.7, (shape[0], 1)) + rng.normal(0, 0.5, shape))
    return lengths.clip(1, limit).astype(int)


def necessary_work(settings):
    """The tokens that a step draws, the bytes that sampling reads, and the FLOPs of scoring and the update."""
    dtype = torch.float32 if settings["precision"] == "32-true" else torch.bfloat16
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings["model"])).to(dtype)
    groups = enumerate(turn_lengths(settings).tolist())
    completions = [((number,) * settings["prompt_tokens"], length) for number, group in groups for length in group]
    return {
        "tokens": sum(length for _, length in completions),
        "bytes": decoding_bytes(model, completions),
        "flops": 4 * forward_flops(model, completions),  # the reference's pass, and three for training
    }


def figures(result, work, rates):
    step = medians(result)
    if step["tokens"] != work["tokens"]:
        raise JobFailed(f"drew {step['tokens']:,.0f} tokens a step, not {work['tokens']:,}")
    cells = {
        "Sample": f"{step['sample']:.2f}",
        "While sampling": f"{work['tokens'] / step['sample']:,.0f}",
        "Peak GB": f"{result['peak_gb']:.1f}",
        "Of bandwidth": f"{work['bytes'] / step['sample'] / rates['bytes']:.1%}",
        "Start-up seconds": f"{result['start_up']:.0f}",
        "Notes": "; ".join(result["notes"]),
    }
    if "score" not in step:  # it only samples
        return cells
    return cells | {
        "Seconds a step": f"{step['seconds']:.2f}",
        "Score": f"{step['score']:.2f}",
        "Update": f"{step['update']:.2f}",
        "Tokens a second": f"{work['tokens'] / step['seconds']:,.0f}",
        "Of matrix rate": f"{work['flops'] / (step['score'] + step['update']) / rates['flops']:.1%}",
    }


def print_row(cells):
    print("|", " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells), "|", flush=True)


def compare(cases, rates, deadline):
    """Print each run's row as it ends, and say whether lit_rl's all gave figures."""
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    sound, runs = True, [run for run in RUNS if run[0] in cases]
    missing = {name: " and ".join(needs) for name, needs in NEEDS.items() if not all(map(find_spec, needs))}
    for place, (case, name, script, own, share) in enumerate(runs):
        try:
            if name in missing:
                raise JobFailed(f"it needs {missing[name]}, not installed here")
            shares = sum(run[-1] for run in runs[place:] if run[1] not in missing)
            seconds = (deadline - time.monotonic()) * min(1, OVERRUN * share / shares)
            label = "-".join(re.findall(r"\w+", f"gpu {case} {name}"))
            result = run_job(script, label, cases[case] | own, {"HF_HUB_OFFLINE": "1"}, seconds)
            cells = figures(result, necessary_work(cases[case]), rates)
        except JobFailed as failure:
            cells, sound = {"Notes": f"NO RESULT: {failure}"}, sound and not name.startswith("lit_rl")
        print_row(({"Case": case, "Run": name} | cells).get(column, "–") for column in COLUMNS)
    return sound


def prepare(case, settings, folder):
    """Add the policy, the prompts and the turns' lengths to a case's settings, and describe it."""
    config = AutoConfig.for_model(**settings["model"])
    policy, work = Path(folder, config.model_type), necessary_work(settings)
    if not policy.exists():
        save_policy(policy, config)
    print(
        f"{case}: {config.model_type}, {settings['prompts']} prompts of {settings['prompt_tokens']} tokens × "
        f"{settings['group_size']} samples, {work['tokens']:,} new tokens. Sampling must read "
        f"{work['bytes'] / 1e9:,.2f} GB at a token a pass, and the rest takes {work['flops'] / 1e9:,.1f} GFLOP"
    )
    rows = random_rows(config, settings["steps"] * settings["prompts"], settings["prompt_tokens"])
    lengths = {"lengths": turn_lengths(settings).tolist()} if "median" in settings else {}
    return settings | lengths | {"policy": str(policy), "rows": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model and few tokens, which a CPU can run")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="(default: all)")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one of warm-up (default: 1)")
    parser.add_argument("--minutes", type=float, default=8, help="runs are stopped to end within this (default: 8)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. Pass --toy to try the benchmark at a size that a CPU can run.")
    deadline = time.monotonic() + 60 * arguments.minutes - SPARE_SECONDS
    sizes, shared = TOY_CASES if arguments.toy else CASES, GRPO | hardware() | {"steps": 1 + arguments.steps}
    rates = {"bytes": bandwidth(DEVICE), "flops": best_matmul_rate(DEVICE, shared["precision"])}
    print(
        f"{describe(DEVICE)}, {shared['precision']}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(
        f"Measured limits: memory at {rates['bytes'] / 1e9:,.0f} GB/s, products at {rates['flops'] / 1e9:,.0f} GFLOP/s"
    )
    print(f"{'Toy models' if arguments.toy else 'Models'} with random weights, all trained, with a KL term")
    with tempfile.TemporaryDirectory() as folder:
        cases = {case: prepare(case, shared | sizes[case], folder) for case in arguments.cases}
        if not compare(cases, rates, deadline):
            raise SystemExit("lit_rl gave no result in a case. Its row says why.")


if __name__ == "__main__":
    main()
