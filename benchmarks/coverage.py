"""How often the 95% intervals hold the truth, by simulation: `python -m benchmarks.coverage`."""

import argparse
from functools import partial

import numpy as np

from benchmarks.results import print_table
from lit_rl import intervals

SIZES = 12, 50, 500
MASTERED = 0.2  # the chance that training makes a prompt always succeed


def passes(rng, prompts, rate, samples, likeness=1.0):
    """Return rewards of 0 or 1 before and after, and their true means. Prompts differ less as `likeness` grows."""
    before = rng.beta(rate * likeness, (1 - rate) * likeness, (prompts, 1))
    after = np.where(rng.random((prompts, 1)) < MASTERED, 1.0, before)
    rewards = [(rng.random((prompts, samples)) < chance).astype(float) for chance in (before, after)]
    return *rewards, rate, rate + MASTERED * (1 - rate)


def probabilities(rng, prompts, mean):
    """Return scores between 0 and 1, as a classifier gives. Training redraws half of them, and raises all."""
    before, other = rng.beta(4 * mean, 4 * (1 - mean), (2, prompts, 1))
    after = np.where(rng.random((prompts, 1)) < 0.5, before, other)
    return before, after + MASTERED * (1 - after), mean, mean + MASTERED * (1 - mean)


def logits(rng, prompts, samples):
    """Return scores with no bounds, as a reward model gives."""
    ease = rng.normal(3, 1, (prompts, 1))
    return rng.normal(ease, 0.5, (prompts, samples)), rng.normal(ease + 1, 0.5, (prompts, samples)), 3, 4


WORLDS = {
    "0 or 1, mean 0.5": partial(passes, rate=0.5, samples=1),
    "0 or 1, mean 0.05": partial(passes, rate=0.05, samples=1),
    "0 or 1, mean 0.97": partial(passes, rate=0.97, samples=1),
    "8 samples of 0 or 1, mean 0.5": partial(passes, rate=0.5, samples=8),
    "8 samples of 0 or 1, mean 0.05": partial(passes, rate=0.05, samples=8),
    "8 samples of 0 or 1, mean 0.9, prompts alike": partial(passes, rate=0.9, samples=8, likeness=20),
    "Between 0 and 1, mean 0.5": partial(probabilities, mean=0.5),
    "Between 0 and 1, mean 0.95": partial(probabilities, mean=0.95),
    "Normal": partial(logits, samples=1),
    "4 samples, normal": partial(logits, samples=4),
}


def coverage(world, prompts, trials):
    """Return the shares of trials whose interval holds the true mean, and the true paired difference."""
    rng = np.random.default_rng(0)
    held = []
    for _ in range(trials):
        before, after, old, new = world(rng, prompts)
        mean = intervals.mean(before.tolist())
        gain = intervals.paired_difference(before.tolist(), after.tolist())
        held.append([mean.low <= old <= mean.high, gain.low <= new - old <= gain.high])
    return np.mean(held, axis=0).tolist()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args(arguments).trials
    rows = [
        (name, *("{:.0%}, {:.0%}".format(*coverage(world, size, trials)) for size in SIZES))
        for name, world in WORLDS.items()
    ]
    print_table(["Rewards", *(f"{size} prompts" for size in SIZES)], rows)


if __name__ == "__main__":
    main()
