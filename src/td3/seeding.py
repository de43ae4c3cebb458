"""All randomness of a run, as a function of its seed and counters. No generator state is saved."""

from enum import IntEnum

import numpy as np

# Reset seeds fall in disjoint ranges, so no test episode was used to train or to select a policy.
TEST_SEED_START = 1_000_000
EVAL_SEED_START = 2**23
TRAINING_SEED_START = 2**24


class RandomStream(IntEnum):
    """Each use of randomness has an independent stream. Saved runs depend on the values."""

    WEIGHTS = 0
    BATCHES = 1
    EXPLORATION = 2
    RESETS = 3
    HINDSIGHT = 4
    DATASET_MODELS = 5


def create_rng(seed: int, stream: RandomStream, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *counters)))
