"""Running statistics of observations and rewards, which make learning independent of units."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from td3.replay.buffer import ReplayBuffer
from td3.replay.outliers import RewardLimiter, compute_inlier_bounds
from td3.types import VECTOR, Array, Normalization, StateDict

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
MIN_SCALE = 1e-30  # its inverse is still a finite float32
STATS_CHUNK_SIZE = 2**20  # numbers merged at once, so that a large dataset needs no large copy
MAX_SAMPLE_ROWS = 2000  # for finding outliers


class RunningMeanStd:
    """Mean and variance, merged one batch at a time (Chan et al. 1979).

    `xp` is the array module. NumPy computes in float64, and `jax.numpy` in the type of its state.
    """

    def __init__(self, feature_dim: int, xp: Any = np) -> None:
        self.xp, self.count = xp, 0
        self.mean: Array = np.zeros(feature_dim)
        self.variance: Array = np.zeros(feature_dim)
        self.nonzero_count: Array = np.zeros(feature_dim, np.int64)

    def update_stats(self, rows: Array) -> None:
        if not len(rows):
            return
        rows = rows.astype(self.mean.dtype)
        self.count += len(rows)
        self.nonzero_count = self.nonzero_count + self.xp.count_nonzero(rows, axis=0)
        fraction, shift = len(rows) / self.count, rows.mean(axis=0) - self.mean
        self.mean = self.mean + fraction * shift
        previous_variance = (1 - fraction) * (self.variance + fraction * shift**2)
        self.variance = previous_variance + fraction * rows.var(axis=0)

    def compute_inverse_std(self, pooled_slices: Iterable[slice] = ()) -> Array:
        """Return 1 / std, or 0 for a feature that has not varied beyond float32 rounding.

        A sparse feature, such as a contact force or a flag, is scaled by its nonzero values, which
        would otherwise dominate the other features. The features in each of `pooled_slices` share
        one value, which preserves the contrast within an image.
        """
        xp = self.xp
        std = xp.sqrt(self.variance * self.count / xp.maximum(self.nonzero_count, 1))
        for index_slice in pooled_slices:
            std[index_slice] = np.sqrt(self.variance[index_slice].mean())
        has_varied = std > xp.maximum(FLOAT32_EPSILON * xp.abs(self.mean), MIN_SCALE)
        inverse_std: Array = has_varied / xp.maximum(std, MIN_SCALE)
        return inverse_std

    def compute_root_mean_square(self) -> float:
        """Return 1 while every value has been zero."""
        xp = self.xp
        value = xp.sqrt(xp.mean(self.variance + self.mean**2))
        scale: float = xp.where(value > MIN_SCALE, value, 1.0)
        return float(scale) if xp is np else scale

    def get_state(self) -> StateDict:
        return {
            "count": self.count,
            "mean": self.mean,
            "variance": self.variance,
            "nonzero_count": self.nonzero_count,
        }

    def set_state(self, state: StateDict) -> None:
        self.count, self.nonzero_count = state["count"], state["nonzero_count"]
        self.mean, self.variance = state["mean"], state["variance"]


class Normalizer:
    """Keeps the statistics and the range of everything that enters a replay buffer."""

    def __init__(self, buffer: ReplayBuffer, limits_rewards: bool = False) -> None:
        self.buffer, feature_dim = buffer, buffer.spec.observation_dim
        self.observation_stats = RunningMeanStd(feature_dim)
        self.reward_stats = RunningMeanStd(1)
        self.reward_limiter = RewardLimiter() if limits_rewards else None
        # The minimum and maximum of each vector feature, without outliers.
        self.observation_range = np.array([[np.inf], [-np.inf]]).repeat(
            buffer.spec.vector_dim, axis=1
        )
        self.processed_count = 0

    def update_statistics(self) -> None:
        """Merge the transitions that are new since the last call."""
        buffer, vector_dim = self.buffer, self.buffer.spec.vector_dim
        new_indices = buffer.get_indices_since(self.processed_count)
        self.processed_count = buffer.insert_count
        chunk_count = 1 + len(new_indices) * buffer.spec.observation_dim // STATS_CHUNK_SIZE
        for indices in filter(len, np.array_split(new_indices, chunk_count)):
            rows = buffer.take_flat_observations(indices)
            if vector_dim:
                self.observation_range = self._replace_outliers(rows[:, :vector_dim])
            self.observation_stats.update_stats(rows)
        if self.reward_limiter:
            self.reward_limiter.update_limits(
                buffer.reward[new_indices], buffer.discount[new_indices] == 0
            )
        self.reward_stats.update_stats(self.take_rewards(new_indices)[:, None])

    def _replace_outliers(self, rows: Array) -> Array:
        """Replace outliers in `rows` by the median, in place, and return the extended range."""
        minimum, maximum = self.observation_range
        margin = np.maximum(maximum - minimum, 0)
        row_minimum, row_maximum = rows.min(axis=0), rows.max(axis=0)
        suspects = np.flatnonzero(
            (row_minimum < minimum - margin) | (row_maximum > maximum + margin)
        )
        if len(suspects):
            row_count = min(MAX_SAMPLE_ROWS, 4 * STATS_CHUNK_SIZE // rows.shape[1])
            indices = np.arange(0, len(self.buffer), math.ceil(len(self.buffer) / row_count))
            sample = self.buffer.take_observations(indices, [VECTOR])[VECTOR][:, suspects]
            (low, high), values = compute_inlier_bounds(sample), rows[:, suspects]
            values = np.where((values < low) | (values > high), np.median(sample, axis=0), values)
            rows[:, suspects] = values
            row_minimum[suspects], row_maximum[suspects] = values.min(axis=0), values.max(axis=0)
        return np.array([np.minimum(minimum, row_minimum), np.maximum(maximum, row_maximum)])

    def take_rewards(self, indices: Array) -> Array:
        """Return the stored rewards at `indices`, with outliers clipped."""
        rewards = self.buffer.reward.take(indices)
        if not self.reward_limiter or self.reward_limiter.get_limits() is None:
            return rewards
        return self.reward_limiter.clip_rewards(rewards, self.buffer.discount.take(indices) == 0)

    def get_normalization(self, input_features: Array, bc_weight: float) -> Normalization:
        """`input_features` holds the feature of each network input, or -1 for an action."""
        image_slices = [field.index_slice for field in self.buffer.spec.image_fields]
        values = (
            np.append(self.observation_stats.mean, 0)[input_features],
            np.append(self.observation_stats.compute_inverse_std(image_slices), 1)[input_features],
            self.reward_stats.compute_root_mean_square(),
            bc_weight,
        )
        return Normalization(*(np.asarray(value, np.float32) for value in values))

    def get_state(self) -> StateDict:
        return {
            "observation": self.observation_stats.get_state(),
            "reward": self.reward_stats.get_state(),
            "reward_limiter": self.reward_limiter.get_state() if self.reward_limiter else None,
            "observation_range": self.observation_range,
            "processed_count": self.processed_count,
        }

    def set_state(self, state: StateDict) -> None:
        self.observation_stats.set_state(state["observation"])
        self.reward_stats.set_state(state["reward"])
        if self.reward_limiter:
            self.reward_limiter.set_state(state["reward_limiter"])
        self.observation_range = state["observation_range"][:, : self.buffer.spec.vector_dim]
        self.processed_count = state["processed_count"]
