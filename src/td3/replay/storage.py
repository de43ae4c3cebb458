"""Observation storage that keeps each observation once."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from td3.types import Array, EnvSpec

MIN_POOL_SIZE = 64


class ObservationStorage:
    """Rows of observations: float32 vector features, and each image as uint8."""

    def __init__(self, row_count: int, spec: EnvSpec) -> None:
        self.row_count = row_count
        self.arrays: dict[str, Array] = {}
        self._flat_views: list[tuple[Array, slice]] = []
        for key, field in spec.get_input_fields().items():
            dtype = np.uint8 if field.image_shape else np.float32
            self.arrays[key] = np.zeros((row_count, *field.shape), dtype)
            self._flat_views.append((self.arrays[key].reshape(row_count, -1), field.index_slice))

    def write_rows(self, indices: Any, flat_observations: Array) -> None:
        if len(self._flat_views) == 1:
            self._flat_views[0][0][indices] = flat_observations
            return
        for array, index_slice in self._flat_views:
            array[indices] = flat_observations[:, index_slice]

    def take_rows(self, indices: Array, keys: Iterable[str] | None = None) -> dict[str, Array]:
        return {key: self.arrays[key].take(indices, axis=0) for key in keys or self.arrays}


class InitialObservationPool(ObservationStorage):
    """The first observation of each stored episode.

    Rows are reused once their transition has left the buffer. The operating system commits memory
    only to rows that were written, so the pool costs little unless episodes are very short.
    """

    def __init__(self, max_row_count: int, spec: EnvSpec) -> None:
        super().__init__(max_row_count, spec)
        self._owner_ids = np.empty(0, np.int64)  # for each row in use, the id of its transition
        self._free_indices = np.empty(0, np.int64)

    def add_rows(self, flat_observations: Array, transition_ids: Array, oldest_id: int) -> Array:
        """Store the observations, and return their row indices."""
        count = len(transition_ids)
        if len(self._free_indices) < count:
            used_count = int(np.count_nonzero(self._owner_ids >= oldest_id)) + count
            size = min(self.row_count, max(MIN_POOL_SIZE, 2 * used_count, len(self._owner_ids)))
            new_rows = np.full(size - len(self._owner_ids), -1)
            self._owner_ids = np.concatenate([self._owner_ids, new_rows])
            self._free_indices = np.flatnonzero(self._owner_ids < oldest_id)
        indices, self._free_indices = self._free_indices[:count], self._free_indices[count:]
        self._owner_ids[indices] = transition_ids
        self.write_rows(indices, flat_observations)
        return indices


def flatten_observations(observations: dict[str, Array]) -> Array:
    """Convert a dict of [row, ...] arrays to flat float32 observations."""
    arrays = [x.reshape(len(x), x[:1].size) if x.ndim > 2 else x for x in observations.values()]
    return (
        arrays[0].astype(np.float32, copy=False)
        if len(arrays) == 1
        else np.hstack(arrays, dtype="f")
    )
