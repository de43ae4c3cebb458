"""Ends n-step returns before actions that were far from the policy's.

An n-step return values an action by the actions that followed it. If those were mostly noise, it
misses delayed value, such as that of charging a battery. This is the cut of Watkins's Q(λ).
"""

import numpy as np

from td3.replay.buffer import ReplayBuffer
from td3.types import Array, StateDict

MAX_QUEUED_STEPS = 256


def find_cuts(actions: Array, policy_actions: Array, max_deviation: float) -> Array:
    """Flag the rows whose root mean square noise exceeds `max_deviation`, in NumPy or JAX."""
    is_cut: Array = ((actions - policy_actions) ** 2).mean(axis=1) > max_deviation**2
    return is_cut


class TraceCutter:
    def __init__(self, buffer: ReplayBuffer, max_deviation: float) -> None:
        self.buffer, self.max_deviation = buffer, max_deviation
        self._is_cut = np.zeros(buffer.capacity, bool)
        self._queued_actions: list[tuple[Array, Array]] = []

    def record_actions(self, actions: Array, policy_actions: Array) -> None:
        """Record the transitions that were added last, with the actions that had no noise."""
        self._queued_actions.append((actions, policy_actions))
        if len(self._queued_actions) == MAX_QUEUED_STEPS:
            self.get_cuts()

    def get_cuts(self) -> Array:
        """Return for each buffer index whether no n-step return may extend into it."""
        if self._queued_actions:
            actions, policy_actions = map(np.concatenate, zip(*self._queued_actions, strict=True))
            self._queued_actions, count = [], len(actions)
            indices = self.buffer.layout.get_index_range(self.buffer.insert_count - count, count)
            self._is_cut[indices] = find_cuts(actions, policy_actions, self.max_deviation)
        return self._is_cut

    def get_state(self) -> StateDict:
        return {"is_cut": self.get_cuts()[: len(self.buffer)]}

    def set_state(self, state: StateDict) -> None:
        self._is_cut[: len(self.buffer)] = state["is_cut"]
