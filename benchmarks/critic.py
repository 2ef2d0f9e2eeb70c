"""How much of the true values' variance PPO's critic explains: `python -m benchmarks.critic`.

Four words are worth -2, -1, 1 and 2. The prompt is one of them, and the policy adds up to six more, or stops early. It
earns 1 if they all add up to more than 1, less the KL penalty. Every prefix can be listed, so its value is exact.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import torch
from lightning import Trainer
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.results import QUIET, cell, print_table, remembered
from benchmarks.synthetic import save_policy
from lit_rl import PPO, RLDataModule, Sampling
from lit_rl.advantages import GAE
from lit_rl.types import Episode, Sample, Step

WORDS, STOP, LENGTH, KL_COEF, STEPS = [0, 2, 3, 4], 1, 6, 0.3, 160
WORTH = torch.tensor([-2, 0, -1, 1, 2])  # of each token
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIG = LlamaConfig(vocab_size=len(WORDS) + 1, eos_token_id=STOP, bos_token_id=None, **SIZES)
# Each prefix is the start of one of these rows.
ROWS = torch.tensor(list(product(WORDS, repeat=LENGTH)))
BOOTSTRAPPED = {"advantage": GAE(lam=0.95, critic_lam=0.95)}
VARIANTS = {
    "The defaults": {},
    "Both λ at 0.95": BOOTSTRAPPED,
    "That, no centring, and `value_head_lr` 0.001": BOOTSTRAPPED | {"center_values": False, "value_head_lr": 1e-3},
    "A separate critic": {"critic": "policy"},
}


def adds_up(prompts, completion_ids):
    worth = WORTH.tolist()
    return [
        float(worth[int(word)] + sum(worth[i] for i in ids) > 1)
        for word, ids in zip(prompts, completion_ids, strict=True)
    ]


def by_length(table):
    """Turn a table with an entry for each place of `ROWS` into a list of each length's prefixes'."""
    return [table[:: len(WORDS) ** (LENGTH - 1 - length), length] for length in range(LENGTH)]


@torch.no_grad()
def true_values(policy, reference):
    """Each prefix's value, and the chance of reaching it, by transformers alone and a recursion from the end."""
    ours, theirs = (by_length(model(ROWS).logits.double().log_softmax(dim=-1)) for model in (policy, reference))
    wins = by_length(WORTH[ROWS].cumsum(dim=1)[..., None] + WORTH > 1)  # if the completion ends with each next token
    values, chances = [], [torch.full((len(WORDS),), 1 / len(WORDS))]
    for length in reversed(range(LENGTH)):
        after = wins[length].double()
        if values:
            after[:, WORDS] = values[0].view(-1, len(WORDS))
        values.insert(0, (ours[length].exp() * (after - KL_COEF * (ours[length] - theirs[length]))).sum(dim=1))
    for logprobs in ours[:-1]:
        chances.append((chances[-1][:, None] * logprobs[:, WORDS].exp()).flatten())
    return torch.cat(values), torch.cat(chances)


@torch.no_grad()
def estimates(networks):
    episodes = [
        Episode(Sample(0, ""), 0, "", tuple(row[:1]), (Step(0, action_ids=(*row[1:], STOP)),)) for row in ROWS.tolist()
    ]
    values = [networks(episodes[start : start + 256], 1.0).values for start in range(0, len(episodes), 256)]
    return torch.cat(by_length(torch.cat(values).view(-1, LENGTH)))


def train(settings, seed, steps):
    """The variance that the critic explains at the end, with prefixes weighed by their chances, and what was logged."""
    usual = {"sampling": Sampling(LENGTH), "group_size": 32, "lr": 2e-3, "lr_schedule": "linear", "kl_coef": KL_COEF}
    data = RLDataModule(list(map(str, WORDS)), batch_size=len(WORDS))
    with tempfile.TemporaryDirectory() as policy:
        save_policy(policy, CONFIG, stops=True)
        settings = {name: policy if value == "policy" else value for name, value in settings.items()}
        module = PPO(policy, rewards=adds_up, seed=seed, **usual | settings)
        trainer = Trainer(accelerator="cpu", max_steps=steps, **QUIET)
        trainer.fit(module, data)
        values, chances = true_values(module.networks.policy.model, AutoModelForCausalLM.from_pretrained(policy))
    errors = estimates(module.networks) - values
    variance, unexplained = (x.cov(correction=0, aweights=chances).item() for x in (values, errors))
    return {
        "explained": 1 - unexplained / variance,
        "logged": trainer.callback_metrics["train/explained_variance"].item(),
        "value": values[: len(WORDS)].mean().item(),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--output", type=Path, default=Path("runs/critic"))
    options = parser.parse_args(arguments)

    def row(number, name):
        paths = {seed: options.output / f"{number}-steps{options.steps}-seed{seed}.json" for seed in options.seeds}
        results = [remembered(path, train, VARIANTS[name], seed, options.steps) for seed, path in paths.items()]
        return name, *(cell([result[key] for result in results]) for key in ("explained", "logged", "value"))

    columns = ["PPO with", "Explained, of the true values", "Logged, of sampled targets", "The policy's value"]
    print_table(columns, [row(*each) for each in enumerate(VARIANTS)])


if __name__ == "__main__":
    main()
