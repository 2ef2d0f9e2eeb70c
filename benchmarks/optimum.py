"""Whether PPO and RLOO reach the known optimum of a KL-penalised reward: `python -m benchmarks.optimum`.

The model is so small that every completion can be listed, so rates and distances are exact.
"""

import argparse
import tempfile
from itertools import product
from math import exp
from pathlib import Path

import torch
from lightning import Trainer
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.results import BLUE, GREY, ORANGE, QUIET, cell, picture, print_table, remembered
from benchmarks.synthetic import save_policy
from lit_rl import GRPO, PPO, RLDataModule, Sampling
from lit_rl.advantages import RLOO

WORDS, LENGTH, PROMPT, WANTED = 24, 3, 2, 7
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG = LlamaConfig(vocab_size=WORDS, initializer_range=0.05, eos_token_id=None, **SIZES)
COMPLETIONS = torch.cartesian_prod(*[torch.arange(WORDS)] * LENGTH)
SUCCEEDS = (COMPLETIONS == WANTED).any(dim=1)
ALGORITHMS = {"PPO": (PPO, {}), "RLOO": (GRPO, {"advantage": RLOO(), "kl_in": "reward"})}


def has_the_word(completion_ids):
    return [float(WANTED in ids) for ids in completion_ids]


def best_rate(base_rate, beta):
    return base_rate / (base_rate + (1 - base_rate) * exp(-1 / beta))


@torch.no_grad()
def logprobs(model):
    """Of every completion, by transformers alone."""
    read = torch.nn.functional.pad(COMPLETIONS[::WORDS, :-1], (1, 0), value=PROMPT)
    tables = model(read).logits.double().log_softmax(dim=-1).repeat_interleave(WORDS, dim=0)
    return tables.gather(2, COMPLETIONS[..., None]).sum(dim=(1, 2))


def train(algorithm, beta, seed, steps):
    """The success rates at the start and at the end, and KL(policy ‖ the best policy) at each."""
    kind, settings = ALGORITHMS[algorithm]
    settings = settings | {"group_size": 64, "sampling": Sampling(LENGTH), "lr": 5e-3, "lr_schedule": "linear"}
    with tempfile.TemporaryDirectory() as policy:
        save_policy(policy, CONFIG)
        start = logprobs(AutoModelForCausalLM.from_pretrained(policy))
        module = kind(policy, rewards=has_the_word, kl_coef=beta, seed=seed, **settings)
        Trainer(accelerator="cpu", max_steps=steps, **QUIET).fit(module, RLDataModule([str(PROMPT)], batch_size=1))
    best, end = (start + SUCCEEDS / beta).log_softmax(dim=0), logprobs(module.networks.policy.model)
    return {
        name: {"rate": each[SUCCEEDS].exp().sum().item(), "kl": (each.exp() * (each - best)).sum().item()}
        for name, each in {"start": start, "end": end}.items()
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--betas", type=float, nargs="+", default=[0.25, 0.5, 1.0, 2.0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--output", type=Path, default=Path("runs/optimum"))
    options = parser.parse_args(arguments)
    ends = {}
    for name, beta, seed in product(ALGORITHMS, options.betas, options.seeds):
        path = options.output / f"{name}-beta{beta}-steps{options.steps}-seed{seed}.json"
        result = remembered(path, train, name, beta, seed, options.steps)
        base_rate = result["start"]["rate"]
        ends.setdefault((name, beta), []).append(result["end"])

    def row(beta):
        found = (cell([end[key] for end in ends[name, beta]], 3) for key in ("rate", "kl") for name in ALGORITHMS)
        return beta, f"{best_rate(base_rate, beta):.3f}", *found

    print(f"The base rate is {base_rate:.3f}.")
    print_table(["β", "Optimum", *ALGORITHMS, *(f"{name}'s distance" for name in ALGORITHMS)], map(row, options.betas))
    labels = {"xlabel": "KL coefficient β", "ylabel": "success rate", "ylim": (0, 1)}
    with picture(options.output / "optimum.png", **labels) as axes:
        betas = torch.logspace(-0.75, 0.45, 100).tolist()
        axes.semilogx(betas, [best_rate(base_rate, beta) for beta in betas], color=GREY, label="the optimum")
        axes.axhline(base_rate, color=GREY, linestyle=":", label="before training")
        styles = {"marker": "o", "s": 70, "facecolors": "none", "edgecolors": BLUE}, {"marker": "x", "color": ORANGE}
        for name, style in zip(ALGORITHMS, styles, strict=True):
            points = [(beta, end["rate"]) for beta in options.betas for end in ends[name, beta]]
            axes.scatter(*zip(*points, strict=True), label=name, zorder=3, **style)
        axes.set_xticks(options.betas, map(str, options.betas))
        axes.minorticks_off()


if __name__ == "__main__":
    main()
