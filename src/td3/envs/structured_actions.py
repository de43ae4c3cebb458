"""Dict and Tuple action spaces, with discrete members beside continuous ones.

The normalized action has the continuous dimensions first. Then a discrete entry with two options
has one dimension, which selects the second option above 0, and an entry with more options has one
dimension for each, of which the largest is selected. The critics read these dimensions as they are.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from td3.envs.actions import ActionScaler
from td3.envs.observations import KeyPath, LeafSpec, get_categories, iterate_subspaces
from td3.errors import EnvError
from td3.types import Array

MAX_OPTION_COUNT = 64
LOGGED_OPTION_VALUE = 0.75  # encodes a given option: decisive, but outside tanh's saturation


class DiscreteEntry(NamedTuple):
    value_index: int  # in the flat action values
    options: range
    action_slice: slice  # in the normalized action


class StructuredActionScaler(ActionScaler):
    def __init__(self, space: Any) -> None:
        self.space, self.members = space, dict(iterate_subspaces(space))
        self.value_slices: dict[KeyPath, slice] = {}
        bounds: list[tuple[float, float]] = []
        option_ranges: dict[int, range] = {}
        for path, member in self.members.items():
            start = len(bounds)
            if isinstance(member, spaces.Box):
                scaler_bounds = member.low.ravel().tolist(), member.high.ravel().tolist()
                bounds += zip(*scaler_bounds, strict=True)
            else:
                option_ranges |= dict(enumerate(get_option_ranges(path, member), start))
                bounds += [(r.start, r.stop - 1) for i, r in option_ranges.items() if i >= start]
            self.value_slices[path] = slice(start, len(bounds))
        self.low, self.high = np.array(bounds, float).reshape(-1, 2).T
        self.continuous_indices = np.setdiff1d(np.arange(len(bounds)), list(option_ranges))
        boxes = [member for member in self.members.values() if isinstance(member, spaces.Box)]
        if not boxes or any(box.dtype.kind != "f" for box in boxes):
            raise EnvError(
                f"action_space is {space}, and TD3 needs continuous actions: at least one member "
                "must be a Box, and every Box must be of floats. For discrete actions alone, use "
                "DQN or PPO."
            )
        low, high = self.low[self.continuous_indices], self.high[self.continuous_indices]
        self.continuous = ActionScaler(spaces.Box(low, high, dtype=np.float64))
        self.continuous_dim = self.action_dim = self.continuous.action_dim
        self.active_indices = self.continuous_indices[self.continuous.active_indices]
        self.center, self.half_range = (self.high + self.low) / 2, (self.high - self.low) / 2
        self.discrete_entries = []
        for value_index, options in option_ranges.items():
            start = self.action_dim
            self.action_dim += 1 if len(options) == 2 else len(options)
            self.discrete_entries.append(
                DiscreteEntry(value_index, options, slice(start, self.action_dim))
            )

    def restrict_range(self, inner: ActionScaler) -> ActionScaler:
        raise EnvError(
            f"An agent that was trained on a table alone cannot act in {self.space}. Train with "
            "both the environment and the dataset."
        )

    def compute_values(self, normalized: Array) -> Array:
        values = np.empty((len(normalized), len(self.low)))
        continuous = normalized[:, : self.continuous_dim]
        values[:, self.continuous_indices] = self.continuous.compute_values(continuous)
        for value_index, options, action_slice in self.discrete_entries:
            scores = normalized[:, action_slice]
            choice = scores[:, 0] > 0 if len(options) == 2 else scores.argmax(axis=1)
            values[:, value_index] = options.start + choice
        return values

    def denormalize_action(self, normalized: Array) -> Any:
        values = self.compute_values(normalized)
        arrays = {
            path: values[:, self.value_slices[path]].astype(member.dtype).reshape(-1, *member.shape)
            for path, member in self.members.items()
        }
        return assemble_structure(self.space, arrays)

    def denormalize_rows(self, normalized: Array) -> list[Any]:
        batch = self.denormalize_action(normalized)
        arrays = {path: get_member(batch, path) for path in self.members}
        return [
            assemble_structure(
                self.space, {path: self._get_row(path, x, row) for path, x in arrays.items()}
            )
            for row in range(len(normalized))
        ]

    def _get_row(self, path: KeyPath, batch: Array, row: int) -> Any:
        """A Discrete member is a scalar, and any other is an array."""
        return batch[row] if isinstance(self.members[path], spaces.Discrete) else batch[row, ...]

    def normalize_action(self, action: Any, row_count: int = 1) -> Array:
        """`action` has the structure of the space, or is an array of its flat values."""
        if not isinstance(action, np.ndarray):
            try:
                members = [np.array(get_member(action, path), float) for path in self.members]
                action = np.hstack([member.reshape(row_count, -1) for member in members])
            except (LookupError, TypeError, ValueError) as error:
                raise EnvError(
                    f"action is {action!r}, which does not match {self.space} ({error!r})"
                ) from None
        if action.size != row_count * len(self.low):
            raise EnvError(
                f"action has shape {action.shape}, but {self.space} has {len(self.low)} values"
            )
        values = action.reshape(row_count, -1)
        columns = [self.continuous.normalize_action(values[:, self.continuous_indices], row_count)]
        for value_index, options, _ in self.discrete_entries:
            is_selected = values[:, value_index, None] == np.array(options)
            if not is_selected.any(axis=1).all():
                name, value = (
                    self.get_names()[value_index],
                    values[is_selected.any(axis=1).argmin(), value_index],
                )
                raise EnvError(f"action {name} is {value:g}, but must be one of {list(options)}")
            scores = np.where(is_selected, LOGGED_OPTION_VALUE, -LOGGED_OPTION_VALUE)
            columns.append(scores[:, 1:] if len(options) == 2 else scores)
        return np.hstack(columns)

    def get_names(self) -> list[str]:
        leaves = (LeafSpec(path, member.shape, ()) for path, member in self.members.items())
        return [name for leaf in leaves for name in leaf.get_feature_names()]


def get_option_ranges(path: KeyPath, member: Any) -> tuple[range, ...]:
    if isinstance(member, spaces.MultiBinary):
        return (range(2),) * math.prod(member.shape)
    if isinstance(member, spaces.Discrete | spaces.MultiDiscrete):
        option_ranges = get_categories(member)
        if max(map(len, option_ranges)) <= MAX_OPTION_COUNT:
            return option_ranges
    raise EnvError(
        f"The action member {list(path)} is {member}. Use Box, MultiBinary, or Discrete or "
        f"MultiDiscrete with up to {MAX_OPTION_COUNT} options."
    )


def get_member(structure: Any, path: KeyPath) -> Any:
    for key in path:
        structure = structure[key]
    return structure


def assemble_structure(space: Any, members: dict[KeyPath, Any], path: KeyPath = ()) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: assemble_structure(part, members, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble_structure(part, members, (*path, i)) for i, part in enumerate(space))
    return members[path]


def create_action_scaler(space: Any) -> ActionScaler:
    is_structured = isinstance(space, spaces.Dict | spaces.Tuple)
    return StructuredActionScaler(space) if is_structured else ActionScaler(space)
