"""Rebuilds the networks' input, and the rate limit's bounds, by following replay's links."""

import numpy as np

from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.types import VECTOR, Array


class HistoryReader:
    """Gives the same inputs as `PolicyInterface` did when acting, without storing them."""

    def __init__(self, buffer: ReplayBuffer, interface: PolicyInterface) -> None:
        self.buffer, self.interface = buffer, interface
        self.initial_action = interface.initial_action.astype(np.float32)

    def take_observations(self, indices: Array) -> dict[str, Array]:
        observations, actions = self._take_steps(indices, self.interface.history_length)
        return self._concatenate(observations, actions[1:])

    def take_next_observations(self, indices: Array) -> dict[str, Array]:
        observations, actions = self._take_steps(indices, self.interface.history_length - 1)
        return self._concatenate(
            [self.buffer.take_next_observations(indices), *observations], actions
        )

    def get_extras(self, indices: Array, last_indices: Array) -> dict[str, Array]:
        """Return the previous action and the action bounds. `last_indices` end the n-step sums."""
        previous_indices, has_previous = self._find_predecessors(indices)
        previous_action = self._take_actions(previous_indices, has_previous)
        has_started = has_previous[..., None]
        extras: dict[str, Array] = {}
        if self.interface.history_length > 1:
            is_known = has_started | self.interface.has_initial_action
            extras |= {"previous_action": previous_action, "has_previous_action": is_known}
        if self.interface.max_change is not None:
            last_action = self.buffer.action.take(last_indices, axis=0)
            for prefix, bounds in (
                ("", self.interface.compute_action_bounds(previous_action, has_started)),
                (
                    "next_",
                    self.interface.compute_action_bounds(last_action, np.ones_like(has_started)),
                ),
            ):
                extras[f"{prefix}action_low"], extras[f"{prefix}action_high"] = bounds
        return {key: values.astype(np.float32, copy=False) for key, values in extras.items()}

    def _find_predecessors(self, indices: Array) -> tuple[Array, Array]:
        """Return each predecessor's index, or its own if it has none, and which have one."""
        buffer = self.buffer
        distance = buffer.predecessor_distance.take(indices)
        ids = buffer.get_ids(indices)
        exists = (distance > 0) & buffer.is_stored(ids - distance)
        return buffer.layout.get_indices(ids - distance * exists), exists

    def _take_actions(self, indices: Array, exists: Array) -> Array:
        return np.where(
            exists[..., None], self.buffer.action.take(indices, axis=0), self.initial_action
        )

    def _take_steps(self, indices: Array, count: int) -> tuple[list[dict[str, Array]], list[Array]]:
        """Return the observations and actions of `count` steps, from `indices` backward."""
        observations, actions, exists = [], [], np.ones(indices.shape, bool)
        for offset in range(count):
            if offset:
                indices, exists = self._find_predecessors(indices)
            observations.append(self.buffer.take_observations(indices))
            actions.append(self._take_actions(indices, exists))
        return observations, actions

    def _concatenate(
        self, observations: list[dict[str, Array]], actions: list[Array]
    ) -> dict[str, Array]:
        """Vector features are joined along their last axis, and images along their planes."""
        if not actions:
            return observations[0]
        vectors = [observation[VECTOR] for observation in observations if VECTOR in observation]
        return {VECTOR: np.concatenate([*vectors, *actions], axis=-1)} | {
            key: np.concatenate([observation[key] for observation in observations], axis=-4)
            for key in observations[0]
            if key != VECTOR
        }
