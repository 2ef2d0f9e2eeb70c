"""Random numbers that depend on a key alone: not on the device, the split, or anything drawn before."""

from enum import IntEnum

import numpy as np

Key = tuple[int, ...]


class Stream(IntEnum):
    """What random numbers are for. With the seed, it opens each key."""

    TRAINING = 0
    EVALUATION = 1
    MINIBATCHES = 2
    GENERATION = 3
    STEERING = 4


def generator(key: Key) -> np.random.Generator:
    return np.random.default_rng([len(key), *key])  # the length, since numpy ignores trailing zeros
