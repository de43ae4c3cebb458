"""Divides a dataset, whose episodes are consecutive rows, into the segments that are evaluated."""

import math
from typing import NamedTuple

import numpy as np

from td3.types import Array

MAX_HORIZON = 1000
NEGLIGIBLE_DISCOUNT = 0.01
MIN_VALIDATION_SEGMENTS = 10
MIN_VALIDATION_ROWS = 500  # fewer cannot rank policies


class Segments(NamedTuple):
    starts: Array  # row indices
    lengths: Array

    def select_evenly(self, count: int) -> "Segments":
        """Return at most `count` segments, spread over the dataset."""
        total = len(self.starts)
        count = min(count, total)
        indices = (2 * np.arange(count) + 1) * total // (2 * count)
        return Segments(self.starts[indices], self.lengths[indices])

    def get_other_rows(self, row_count: int) -> Array:
        """Return the indices of the rows that are in no segment."""
        is_outside = np.ones(row_count, bool)
        for start, length in zip(self.starts, self.lengths, strict=True):
            is_outside[start : start + length] = False
        return np.flatnonzero(is_outside).astype(np.int32)


def compute_horizon(gamma: float) -> int:
    """Return the number of steps after which the discount is negligible."""
    discounts = gamma ** np.arange(MAX_HORIZON)
    return int(np.count_nonzero(discounts >= NEGLIGIBLE_DISCOUNT))


def split_segments(predecessor_distance: Array, gamma: float, min_count: int) -> Segments:
    """Return the episodes or, if there are fewer than `min_count`, equal parts of them."""
    row_count, starts = len(predecessor_distance), np.flatnonzero(predecessor_distance == 0)
    if len(starts) < min_count:
        length = min(compute_horizon(gamma), max(1, row_count // min_count))
        episodes = zip(starts, [*starts[1:], row_count], strict=True)
        parts = [
            np.linspace(start, stop, math.ceil((stop - start) / length), endpoint=False, dtype=int)
            for start, stop in episodes
        ]
        starts = np.concatenate(parts)
    return Segments(starts, np.diff(starts, append=row_count))


def select_validation_segments(
    predecessor_distance: Array, gamma: float, fraction: float
) -> Segments | None:
    """Return `fraction` of the segments, or None if that is too little to select a policy."""
    if fraction * len(predecessor_distance) < MIN_VALIDATION_ROWS:
        return None
    segments = split_segments(
        predecessor_distance, gamma, math.ceil(MIN_VALIDATION_SEGMENTS / fraction)
    )
    return segments.select_evenly(math.ceil(fraction * len(segments.starts)))
