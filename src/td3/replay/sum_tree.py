"""A sum tree: weights that can be changed and sampled in O(log n)."""

import numpy as np

from td3.types import Array


class SumTree:
    def __init__(self, size: int) -> None:
        self.levels: list[Array] = []  # leaves first, each padded to an even length
        while not self.levels or size > 1:
            self.levels.append(np.zeros(size + size % 2, np.float32))
            size = (size + 1) // 2

    def set_weights(self, indices: Array, weights: Array | float) -> None:
        self.levels[0][indices] = weights
        for children, level in zip(self.levels, self.levels[1:], strict=False):
            indices = indices // 2
            # Sum again instead of adding a difference, which would accumulate rounding errors.
            level[indices] = children[2 * indices] + children[2 * indices + 1]

    def find_prefix_sum_indices(self, fractions: Array) -> Array:
        """Return the indices at which the cumulative weight passes `fractions` of the total."""
        remaining = fractions * float(self.levels[-1].sum())
        indices = np.zeros(fractions.shape, np.int64)
        for level in reversed(self.levels):
            left, right = level[2 * indices], level[2 * indices + 1]
            is_right = (remaining >= left) & (right > 0)  # rounding must not select a zero weight
            remaining -= is_right * left
            indices = 2 * indices + is_right
        return indices
