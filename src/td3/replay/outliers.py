"""Detects outliers in observations and rewards, so that they do not bias the statistics."""

import numpy as np

from td3.types import Array, StateDict

TAIL_FRACTION = 0.005  # at each end of a feature's distribution, ignored when finding its range
MIN_TAIL_COUNT = 2
MIN_ROW_COUNT = 20
RANGE_MULTIPLE = 10  # a value is an outlier if it is further than this many ranges from the rest
REAL_REWARD_COUNT = 3  # a reward magnitude is real once this many rewards have come near it
REWARD_MULTIPLE = 10


def compute_inlier_bounds(sample: Array) -> tuple[Array, Array]:
    """Return the bounds of the plausible values in each column of `sample`.

    A column that is constant except for its tails, such as a rare flag, is unbounded.
    """
    if len(sample) < MIN_ROW_COUNT:
        return np.full(sample.shape[1], -np.inf), np.full(sample.shape[1], np.inf)
    tail_count = max(MIN_TAIL_COUNT, int(TAIL_FRACTION * len(sample)))
    ordered = np.sort(sample, axis=0).astype(np.float64)
    low, high = ordered[tail_count], ordered[-1 - tail_count]
    margin = np.where(high > low, RANGE_MULTIPLE * (high - low), np.inf)
    return low - margin, high + margin


class RewardLimiter:
    """Clips a reward that is far larger than any other, until similar ones confirm it.

    Rewards at terminations are compared only with each other, because a first success or failure
    is normally much larger than the rewards before it. Among zeros, any reward is kept.
    """

    def __init__(self) -> None:
        self.largest = np.zeros((2, REAL_REWARD_COUNT))  # magnitudes by [terminated], ascending

    def update_limits(self, rewards: Array, terminated: Array) -> None:
        for row, magnitudes in enumerate(
            np.abs(rewards[terminated == flag]) for flag in (False, True)
        ):
            if magnitudes.max(initial=0) > self.largest[row, 0]:
                self.largest[row] = np.sort(np.append(self.largest[row], magnitudes))[
                    -REAL_REWARD_COUNT:
                ]

    def get_limits(self) -> Array | None:
        """Return the limits by [terminated], or None if no reward has exceeded them."""
        limits = np.where(self.largest[:, 0] > 0, REWARD_MULTIPLE * self.largest[:, 0], np.inf)
        return limits.astype(np.float32) if (self.largest[:, -1] > limits).any() else None

    def clip_rewards(self, rewards: Array, terminated: Array) -> Array:
        if (limits := self.get_limits()) is None:
            return rewards
        row_limits = np.where(terminated, limits[1], limits[0])
        return np.clip(rewards, -row_limits, row_limits)

    def get_state(self) -> StateDict:
        return {"largest": self.largest.copy()}

    def set_state(self, state: StateDict) -> None:
        self.largest = state["largest"].copy()
