"""Conversion between an environment's actions and normalized actions in [-1, 1]."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from td3.errors import EnvError
from td3.inference.numpy_ops import Step
from td3.types import Array

MAX_ACTION_BOUND = 1e10  # a larger bound is a placeholder for "unbounded"


def validate_action_space(space: Any) -> None:
    if isinstance(space, list | tuple) and len(space) == 1:
        raise EnvError(
            f"action_space is a {type(space).__name__} that contains {space[0]}. Set action_space "
            "to that space itself, and take the action in step() without the list."
        )
    if isinstance(space, list | tuple):
        raise EnvError(f"action_space is {space}. Wrap it in gymnasium.spaces.Tuple.")
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f":
        raise EnvError(
            f"action_space is {space}, and TD3 needs continuous actions: a gymnasium.spaces.Box "
            "of floats. For discrete actions, use DQN or PPO."
        )
    if not (np.abs([space.low, space.high]) < MAX_ACTION_BOUND).all():
        raise EnvError(
            f"action_space is {space}. TD3 scales exploration by the bounds, so they must be "
            f"below {MAX_ACTION_BOUND:g} in magnitude. Give the Box the actuators' real limits."
        )


class ActionScaler:
    """Each dimension has its own range. One with low = high is constant, and is not learned."""

    def __init__(self, space: Any) -> None:
        validate_action_space(space)
        self.space, self._shape, self._dtype = space, space.shape, space.dtype
        self.low, self.high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        self.active_indices = np.flatnonzero(self.high > self.low)
        self.continuous_dim = self.action_dim = len(self.active_indices)
        if not self.action_dim:
            raise EnvError(f"No action in {space} can vary. Give one a high above its low.")
        self.center, self.half_range = (self.high + self.low) / 2, (self.high - self.low) / 2
        # action = center + normalized_action @ scale_matrix
        self.scale_matrix = np.diag(self.half_range)[self.active_indices]
        self._active_center = self.center[None, self.active_indices]
        self._active_half_range = self.half_range[None, self.active_indices]
        self._prepare_conversion()

    def _prepare_conversion(self) -> None:
        """Choose the fewest NumPy calls that convert [-1, 1] to values within the bounds."""
        dtype = self.space.dtype
        center, half_range = (x.astype(dtype)[None] for x in (self.center, self.half_range))
        self._steps: list[Step] = [(np.multiply, half_range)]
        if center.any():
            self._steps.append((np.add, center))
        # Rounding is monotonic, so it is enough that both ends are within the bounds.
        is_within = (center - half_range >= self.low).all() and (
            center + half_range <= self.high
        ).all()
        if not is_within or self.action_dim < len(self.low) or dtype != np.float32:
            self._steps = [
                (np.ndarray.dot, self.scale_matrix),
                (np.add, self.center[None]),
                (np.maximum, self.low[None]),
                (np.minimum, self.high[None]),
            ]

    def restrict_range(self, inner: "ActionScaler") -> "ActionScaler":
        """Return a scaler for this space whose [-1, 1] covers only the range of `inner`."""
        restricted = copy.copy(inner)
        restricted.space, restricted.low, restricted.high = self.space, self.low, self.high
        restricted._shape, restricted._dtype = self._shape, self._dtype
        restricted._prepare_conversion()
        return restricted

    def compute_values(self, normalized: Array) -> Array:
        """Convert [row, action_dim] in [-1, 1] to flat values in the environment's units."""
        for function, operand in self._steps:
            normalized = function(normalized, operand)
        return normalized

    def denormalize_action(self, normalized: Array) -> Any:
        """Return a batch of the environment's actions, in the space's shape and dtype."""
        values = self.compute_values(normalized).astype(self._dtype, copy=False)
        return values if len(self._shape) == 1 else values.reshape(-1, *self._shape)

    def denormalize_rows(self, normalized: Array) -> list[Any]:
        """Return one of the environment's actions for each row."""
        batch = self.denormalize_action(normalized)
        return (
            [batch[0, ...]] if len(batch) == 1 else [batch[row, ...] for row in range(len(batch))]
        )

    def normalize_action(self, action: Any, row_count: int = 1) -> Array:
        """Validate `row_count` actions in the environment's units, and return [row, action_dim]."""
        values = np.array(action, float)
        if values.size != row_count * len(self.low):
            shape = self.space.shape if row_count == 1 else (row_count, *self.space.shape)
            raise EnvError(f"action has shape {values.shape}, but {shape} is expected")
        if not np.vdot(values, values) < np.inf:
            raise EnvError(f"action is {values}")
        values = values.reshape(row_count, len(self.low))
        if self.action_dim < len(self.low):
            values = values.take(self.active_indices, axis=1)
        normalized: Array = (values - self._active_center) / self._active_half_range
        return normalized

    def get_names(self) -> list[str]:
        return [f"action{list(index) or ''}" for index in np.ndindex(self.space.shape)]
