"""Enforces constraints with Lagrange multipliers on the reward (Tessler et al. 2019).

Replay stores each step's distance from the limits, and the penalty is computed when a batch is
sampled. A change of a multiplier therefore applies to all stored transitions at once.
"""

import numpy as np

from td3.replay.buffer import ReplayBuffer
from td3.replay.normalization import RunningMeanStd
from td3.types import Array, StateDict

SAFETY_MARGIN = 0.1  # the cost starts to rise this many standard deviations before a limit
MAX_EXCESS = 3.0  # standard deviations beyond a limit at which the cost stops rising
# Multipliers are in units of the reward's root mean square, and change by a factor in each step.
MIN_MULTIPLIER, MAX_MULTIPLIER = 1.0, 30.0
GROWTH_PER_VIOLATION = 0.01
TOLERATED_VIOLATION_RATE = 1e-3  # of exploring steps; below it, a multiplier decays


class ConstraintPenalty:
    def __init__(self, buffer: ReplayBuffer, constraint_count: int) -> None:
        self.buffer = buffer
        self.excess = np.zeros((buffer.capacity, constraint_count), np.float32)
        self.excess_stats = RunningMeanStd(constraint_count)
        self.multipliers = np.full(constraint_count, MIN_MULTIPLIER)
        self._inverse_std: Array = np.zeros(constraint_count)

    def record_excess(self, excess: Array) -> None:
        """Store the [row, constraint] excess of the transitions that were added last."""
        count = len(excess)
        indices = self.buffer.layout.get_index_range(self.buffer.insert_count - count, count)
        self.excess[indices] = np.nan_to_num(excess, nan=0, posinf=0, neginf=0)

    def update_multipliers(self, new_indices: Array) -> None:
        """Dual ascent on the transitions that were added since the last block."""
        excess, is_first_block = self.excess[new_indices], not self.excess_stats.count
        self.excess_stats.update_stats(excess)
        self._inverse_std = self.excess_stats.compute_inverse_std()
        if not is_first_block:  # its actions are random or logged, not those of the policy
            violation_counts = np.count_nonzero(excess > 0, axis=0)
            growth = GROWTH_PER_VIOLATION * (
                violation_counts - TOLERATED_VIOLATION_RATE * len(excess)
            )
            multipliers = self.multipliers * np.exp(np.minimum(growth, 1))
            self.multipliers = np.clip(multipliers, MIN_MULTIPLIER, MAX_MULTIPLIER)

    def compute_penalties(self, indices: Array) -> Array:
        """Return the weighted costs at `indices`, in units of the reward's root mean square."""
        excess = self.excess.take(indices, axis=0)
        deviations = excess * self._inverse_std
        costs = np.clip(1 + deviations / SAFETY_MARGIN, 0, 1) + np.clip(deviations, 0, MAX_EXCESS)
        # A flag, or a signal that saturates, rests exactly on its limit while it is satisfied.
        is_free = (excess == 0) | ((excess < 0) & (self._inverse_std == 0))
        penalties: Array = np.where(is_free, 0, costs).dot(self.multipliers).astype(np.float32)
        return penalties

    def get_max_penalty(self) -> float:
        return (1 + MAX_EXCESS) * float(self.multipliers.sum())

    def get_state(self) -> StateDict:
        return {
            "excess": self.excess[: len(self.buffer)],
            "excess_stats": self.excess_stats.get_state(),
            "multipliers": self.multipliers,
        }

    def set_state(self, state: StateDict) -> None:
        self.excess[: len(self.buffer)], self.multipliers = state["excess"], state["multipliers"]
        self.excess_stats.set_state(state["excess_stats"])
