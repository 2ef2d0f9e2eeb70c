"""The decoding passes that `max_staleness` saves the local sampler: `python -m benchmarks.long_tail`.

A real Trainer runs a tiny model that never stops by itself. Each turn gets a long-tailed length, the same in every run.
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from math import exp

from lightning import Trainer
from transformers import LlamaConfig

from benchmarks.results import QUIET
from benchmarks.synthetic import random_rows, save_policy
from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.keys import generator
from lit_rl.samplers import LocalSampler

CONFIG = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, eos_token_id=None
)


class LongTailed(LocalSampler):
    """Cuts each turn at a log-normal length, most of whose spread its group shares. It counts its decoding passes."""

    def __init__(self, median):
        super().__init__()
        self.median, self.passes = median, 0

    def submit(self, request):
        spread = generator(request.episode[:-1]).normal(0, 0.7) + generator(request.episode).normal(0, 0.5)
        length = max(1, min(round(self.median * exp(spread)), request.sampling.max_new_tokens))
        super().submit(replace(request, sampling=replace(request.sampling, max_new_tokens=length)))

    def poll(self):
        progress = super().poll()
        self.passes += min(self._policy.backend.steps_between_reads, progress.passes)
        return progress


def passes_a_step(policy, staleness, prompts, median, steps):
    def reward(completions):
        return [text.count("2") / len(text) for text in completions]

    sampler, sampling = LongTailed(median), Sampling(max_new_tokens=4 * median)
    module = GRPO(policy, rewards=reward, sampling=sampling, sampler=sampler, max_staleness=staleness, seed=0)
    data = RLDataModule(random_rows(CONFIG, prompts * steps, 8), batch_size=prompts)
    Trainer(accelerator="cpu", max_steps=steps, **QUIET).fit(module, data)
    return sampler.passes / steps


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=64, help="In a step, with 8 episodes each.")
    parser.add_argument("--median", type=int, default=32, help="Of a turn's tokens. The limit is four times this.")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as policy, warnings.catch_warnings(action="ignore"):
        save_policy(policy, CONFIG)
        counts = [passes_a_step(policy, by, options.prompts, options.median, options.steps) for by in (0, 1, 2)]
    for staleness, count in enumerate(counts):
        print(f"max_staleness={staleness}: {count:.0f} passes a step, {1 - count / counts[0]:.0%} fewer")
    return counts


if __name__ == "__main__":
    main()
