"""Conversion of observations of any structure to validated flat vectors."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from td3.envs.validation import FLOAT32_MAX
from td3.errors import EnvError
from td3.types import Array, ObservationField

KeyPath = tuple[str | int, ...]
MAX_OBSERVATION_DIM = 1_000_000
MIN_IMAGE_SIDE = 8


class LeafSpec(NamedTuple):
    """One array within the observation."""

    path: KeyPath
    shape: tuple[int, ...]
    categories: tuple[range, ...]  # for each entry of a discrete leaf, which is one-hot encoded
    image_shape: tuple[int, int, int, int] | None = None  # planes, height, width, channels

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @property
    def expression(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def flat_dim(self) -> int:
        return sum(map(len, self.categories)) if self.categories else math.prod(self.shape)

    def select_member(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def read_values(self, observation: Any, dtype: type) -> Array:
        try:
            values = self.select_member(observation) if self.path else observation
            return np.array(values, dtype)  # a copy: some environments reuse one array
        except (LookupError, TypeError, ValueError) as error:
            raise EnvError(
                f"{self.expression} is missing or is not an array of numbers ({error!r})"
            ) from None

    def encode_values(self, values: Array, row_count: int) -> Array:
        """Validate `values`, and return them as [row, flat_dim]."""
        name = self.expression
        try:
            table = values.reshape(row_count, math.prod(self.shape))
        except ValueError:
            raise EnvError(
                f"{name} has shape {values.shape}, but its space has {self.shape}"
            ) from None
        if not (is_finite := np.abs(table) <= FLOAT32_MAX).all():
            row, column = np.argwhere(~is_finite)[0]
            raise EnvError(f"{name}[{column}] is {table[row, column]}")
        if self.image_shape and (table.astype(np.uint8) != table).any():
            raise EnvError(f"{name} is a uint8 image, but has values other than integers 0 to 255")
        if not self.categories:
            return table
        columns = zip(table.T, self.categories, strict=True)
        one_hot = np.hstack([column[:, None] == np.array(options) for column, options in columns])
        if one_hot.sum() != table.size:
            raise EnvError(f"{name} is {values}, which is outside its discrete space")
        return one_hot.astype(table.dtype)

    def get_feature_names(self) -> list[str]:
        entries = [self.key + str(list(index) or "") for index in np.ndindex(self.shape)]
        if not self.categories:
            return entries
        pairs = zip(entries, self.categories, strict=True)
        return [f"{entry}={option}" for entry, options in pairs for option in options]


def iterate_subspaces(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and space of each leaf within Dicts and Tuples, in the space's order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, member in members:
            yield from iterate_subspaces(member, (*path, key))
    else:
        yield path, space


def infer_image_shape(space: Any) -> tuple[int, int, int, int] | None:
    """A uint8 Box is an image, and its largest pair of adjacent axes are height and width."""
    shape = space.shape
    if space.dtype != np.uint8 or len(shape) < 2:
        return None
    axis = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    height, width = shape[axis : axis + 2]
    if min(height, width) < MIN_IMAGE_SIDE:
        return None
    return math.prod(shape[:axis]), height, width, math.prod(shape[axis + 2 :])


def get_categories(space: Any) -> tuple[range, ...]:
    """Return the possible values of each entry of a Discrete or MultiDiscrete space."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    pairs = zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True)
    return tuple(range(start, start + count) for start, count in pairs)


def create_leaf_spec(path: KeyPath, space: Any) -> LeafSpec:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return LeafSpec(path, space.shape, (), infer_image_shape(space))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return LeafSpec(path, space.shape or (), get_categories(space))
    raise EnvError(
        f"The space of {LeafSpec(path, (), ()).expression} is {space}, which is unsupported. Use "
        "Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


class ObservationLayout:
    """Leaves are concatenated in the space's order, with images last."""

    def __init__(self, space: Any) -> None:
        self.space = space
        leaves = (create_leaf_spec(path, member) for path, member in iterate_subspaces(space))
        self.leaves = sorted(leaves, key=lambda leaf: bool(leaf.image_shape))
        self.flat_dim = sum(leaf.flat_dim for leaf in self.leaves)
        if not 0 < self.flat_dim <= MAX_OBSERVATION_DIM:
            raise EnvError(
                f"An observation has {self.flat_dim:,} numbers, and the limit is 1 to "
                f"{MAX_OBSERVATION_DIM:,}."
            )
        has_images = any(leaf.image_shape for leaf in self.leaves)
        self.dtype = np.float32 if has_images else np.float64
        self._is_plain_array = isinstance(space, spaces.Box) and not has_images

    def flatten_observations(self, observation: Any, row_count: int = 1) -> Array:
        """Return a validated copy of one observation or a batch, as [row, flat_dim]."""
        if self._is_plain_array:  # the common case, validated with a single dot product
            values = self.leaves[0].read_values(observation, self.dtype)
            if values.size == row_count * self.flat_dim and np.vdot(values, values) < FLOAT32_MAX:
                return values.reshape(row_count, self.flat_dim)
        arrays = [
            leaf.encode_values(leaf.read_values(observation, self.dtype), row_count)
            for leaf in self.leaves
        ]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)

    def flatten_maybe_batched(self, observation: Any) -> tuple[Array, bool]:
        """Flatten one observation or a batch, and also return whether it was a batch."""
        leaf = self.leaves[0]
        shape = leaf.read_values(observation, self.dtype).shape
        is_batch = shape != leaf.shape and shape[1:] == leaf.shape
        return self.flatten_observations(observation, shape[0] if is_batch else 1), is_batch

    def get_names(self) -> list[str]:
        """Return a name for each feature of the flat observation that is not a pixel."""
        vector_leaves = (leaf for leaf in self.leaves if not leaf.image_shape)
        return [name for leaf in vector_leaves for name in leaf.get_feature_names()]

    def get_fields(self) -> tuple[ObservationField, ...]:
        starts = itertools.accumulate((leaf.flat_dim for leaf in self.leaves), initial=0)
        return tuple(
            ObservationField(
                leaf.key,
                start,
                (leaf.flat_dim,) if leaf.categories else leaf.shape or (1,),
                leaf.image_shape,
            )
            for leaf, start in zip(self.leaves, starts, strict=False)
        )
