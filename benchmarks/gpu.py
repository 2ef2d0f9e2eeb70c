"""GRPO at the shapes of Qwen3-0.6B, then a smaller case beside its peers: `make bench-gpu`. It needs no network."""

import argparse
import tempfile
import time
from importlib.util import find_spec

import torch
import transformers

from benchmarks.bandwidth import decoding_bytes
from benchmarks.flops import best_matmul_rate, forward_flops
from benchmarks.measure import DEVICE, hardware, medians
from benchmarks.processes import JobFailed, run_job
from benchmarks.synthetic import random_rows, save_policy
from lit_rl.backends.hardware import bandwidth, describe

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151_936}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 |= {"tie_word_embeddings": True, "max_position_embeddings": 40_960, "dtype": "bfloat16"}
TOY_QWEN3 = QWEN3 | {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 1024}
TOY_QWEN3 |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}

GRPO = {"workload": "random", "group_size": 8, "kl_coef": 0.04, "lr": 1e-6}
# lit_rl compiles every shape by its first token, so a short step warms the full case up.
CASES = {
    "full": {"prompts": 64, "prompt_tokens": 200, "new_tokens": 1024, "warm_up_tokens": 32},
    "small": {"prompts": 16, "prompt_tokens": 200, "new_tokens": 128},
}
TOY_CASES = {
    "full": {"prompts": 8, "prompt_tokens": 20, "new_tokens": 64, "warm_up_tokens": 4},
    "small": {"prompts": 4, "prompt_tokens": 20, "new_tokens": 16},
}
# Case, name, script, its own settings, and its share of the time. What one leaves goes to those after it.
RUNS = [
    ("full", "lit_rl", "run_lit_rl", {}, 15),
    ("small", "lit_rl", "run_lit_rl", {}, 2),
    ("small", "portable", "run_lit_rl", {"options": {"compile": False}}, 1),
    ("small", "generate_batch", "run_generate_batch", {}, 1),
    ("small", "TRL", "run_trl", {"micro_batch": 32, "generation": "generate"}, 1),
]
SPARE_SECONDS = 20  # for this process's imports, and for ending the last job
COLUMNS = ["Case", "Run", "Seconds a step", "Sample", "Score", "Update", "Tokens a second", "While sampling"]
COLUMNS += ["Peak GB", "Of bandwidth", "Of matrix rate", "Start-up seconds", "Notes"]


def necessary_work(config, settings):
    """The tokens that a step draws, the bytes that sampling reads, and the FLOPs of scoring and the update."""
    dtype = torch.bfloat16 if "bf16" in settings["precision"] else torch.float32
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(config).to(dtype)
    prompts = [(number,) * settings["prompt_tokens"] for number in range(settings["prompts"])]
    completions = [(prompt, settings["new_tokens"]) for prompt in prompts] * settings["group_size"]
    return {
        "tokens": len(completions) * settings["new_tokens"],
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


def compare(config, cases, rates, deadline):
    """Print each run's row as it ends, and say whether lit_rl's all gave figures."""
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    sound = True
    for place, (case, name, script, own, share) in enumerate(RUNS):
        seconds = (deadline - time.monotonic()) * share / sum(run[-1] for run in RUNS[place:])
        try:
            if name == "TRL" and not (find_spec("trl") and find_spec("datasets")):
                raise JobFailed("trl or datasets is not installed")
            result = run_job(script, f"gpu-{case}-{name}", cases[case] | own, {"HF_HUB_OFFLINE": "1"}, seconds)
            cells = figures(result, necessary_work(config, cases[case]), rates)
        except JobFailed as failure:
            cells, sound = {"Notes": f"NO RESULT: {failure}"}, sound and name != "lit_rl"
        print_row(({"Case": case, "Run": name} | cells).get(column, "–") for column in COLUMNS)
    return sound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model and few tokens, which a CPU can run")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one of warm-up (default: 1)")
    parser.add_argument("--minutes", type=float, default=8, help="runs are stopped to end within this (default: 8)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. Pass --toy to try the benchmark at a size that a CPU can run.")
    deadline = time.monotonic() + 60 * arguments.minutes - SPARE_SECONDS
    shapes, sizes = (TOY_QWEN3, TOY_CASES) if arguments.toy else (QWEN3, CASES)
    config, shared = transformers.Qwen3Config(**shapes), GRPO | hardware() | {"steps": 1 + arguments.steps}
    rates = {"bytes": bandwidth(DEVICE), "flops": best_matmul_rate(DEVICE, shared["precision"])}
    print(
        f"{describe(DEVICE)}, {shared['precision']}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(
        f"Measured limits: memory at {rates['bytes'] / 1e9:,.0f} GB/s, products at {rates['flops'] / 1e9:,.0f} GFLOP/s"
    )
    print(f"{'A toy Qwen3' if arguments.toy else 'Qwen3-0.6B'} with random weights, all trained, with a KL term")
    with tempfile.TemporaryDirectory() as folder:
        save_policy(folder, config)
        cases = {}
        for case, size in sizes.items():
            rows = random_rows(config, shared["steps"] * size["prompts"], size["prompt_tokens"])
            cases[case] = shared | size | {"policy": folder, "rows": rows}
            work = necessary_work(config, cases[case])
            print(
                f"{case}: {size['prompts']} prompts of {size['prompt_tokens']} tokens × {shared['group_size']} samples "
                f"× {size['new_tokens']:,} new tokens. Sampling must read {work['bytes'] / 1e9:,.2f} GB, and the rest "
                f"takes {work['flops'] / 1e9:,.1f} GFLOP"
            )
        if not compare(config, cases, rates, deadline):
            raise SystemExit("lit_rl gave no result in a case. Its row says why.")


if __name__ == "__main__":
    main()
