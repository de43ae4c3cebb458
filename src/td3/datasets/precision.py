"""Decides whether observations need float64."""

from typing import Any

import numpy as np

from td3.datasets.dataset import CHUNK_ROW_COUNT
from td3.types import Array, TransitionBatch

MAX_RELATIVE_ROUNDING_ERROR = 1e-3  # as a fraction of a feature's standard deviation


class RoundingTracker:
    """Records, per feature, the range of the values and the error of casting them to float32."""

    def __init__(self) -> None:
        self.max_error: Any = 0.0
        self.minimum: Any = np.inf
        self.maximum: Any = -np.inf

    def add_batch(self, values: Array) -> None:
        """Include `[feature, row]` values. NaN is ignored."""
        if values.dtype != np.float32:
            errors = np.abs(values - values.astype(np.float32))
            self.max_error = np.fmax(self.max_error, np.fmax.reduce(errors, axis=1))
            self.minimum = np.fmin(self.minimum, np.fmin.reduce(values, axis=1))
            self.maximum = np.fmax(self.maximum, np.fmax.reduce(values, axis=1))

    def needs_float64(self, observations: Array) -> bool:
        """Return whether the recorded error is significant for a feature of `observations`."""
        max_error = np.where(self.maximum > self.minimum, self.max_error, 0)
        if not max_error.any():
            return False
        sample = observations[:: max(1, len(observations) // CHUNK_ROW_COUNT)]
        return bool((max_error > MAX_RELATIVE_ROUNDING_ERROR * sample.std(0, np.float64)).any())


def narrow_observations(transitions: TransitionBatch) -> TransitionBatch:
    """Cast the observations to float32, unless that would lose the variation of a feature."""
    tracker, observations = RoundingTracker(), transitions.observation
    for start in range(0, len(observations), CHUNK_ROW_COUNT):
        tracker.add_batch(observations[start : start + CHUNK_ROW_COUNT].T)
    if tracker.needs_float64(observations):
        return transitions
    return transitions._replace(
        observation=observations.astype(np.float32, copy=False),
        next_observation=transitions.next_observation.astype(np.float32, copy=False),
    )
