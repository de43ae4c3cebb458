"""Maps the consecutive ids of transitions to the rows of fixed-size arrays."""

from typing import NamedTuple

import numpy as np

from td3.types import Array


class RingLayout(NamedTuple):
    """The first `pinned_count` ids have rows of their own. Later ids share `size` rows in turn."""

    size: int
    pinned_count: int = 0

    @property
    def row_count(self) -> int:
        return self.pinned_count + self.size

    def get_indices(self, ids: Array) -> Array:
        if not (pinned_count := self.pinned_count):
            return ids % self.size
        return np.where(ids < pinned_count, ids, pinned_count + (ids - pinned_count) % self.size)

    def get_index_range(self, first_id: int, count: int) -> slice | Array:
        """Return the indices of `count` consecutive ids, as a slice unless they wrap around."""
        start = min(first_id, self.pinned_count + (first_id - self.pinned_count) % self.size)
        if start + count <= self.row_count:
            return slice(start, start + count)
        return self.get_indices(np.arange(first_id, first_id + count))

    def get_oldest_id(self, insert_count: int) -> int:
        """Return the lowest id after the pinned ones that has not been overwritten."""
        return max(self.pinned_count, insert_count - self.size)
