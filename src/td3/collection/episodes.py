"""Accumulates the return, length and `info` statistics of each environment's current episode."""

import math
from typing import NamedTuple

import numpy as np

from td3.types import Array, Info, StepBatch

LAST_VALUE_KEYS = ("is_success", "success")  # by convention, the last value is the episode's result
MAX_INFO_KEYS = 100
MAX_PENDING_STEPS = 256

SUM, COUNT, MINIMUM, MAXIMUM = range(4)
INITIAL_STATISTICS = np.array([[0], [0], [np.inf], [-np.inf]])


class EpisodeBatch(NamedTuple):
    """Finished episodes. An `info` statistic is NaN where an episode never had the key."""

    returns: Array
    lengths: Array
    info_means: dict[str, Array]
    info_minimums: dict[str, Array]
    info_maximums: dict[str, Array]


class EpisodeAccumulator:
    """Steps are queued and reduced together, because small NumPy calls are slow."""

    def __init__(self, env_count: int) -> None:
        self.env_count = env_count
        self._returns = np.zeros(env_count)
        self._step_count = 0
        self._start_steps = np.zeros(env_count, np.int64)
        self._info_statistics: dict[str, Array] = {}  # each is [statistic, env]
        self._pending_rewards: list[Array] = []
        self._pending_infos: list[Info] = []

    @property
    def lengths(self) -> Array:
        return self._step_count - self._start_steps

    def set_lengths(self, lengths: Array) -> None:
        """Record the progress of episodes that are accumulated elsewhere."""
        self._start_steps = self._step_count - lengths.astype(np.int64)

    def add_step(self, step: StepBatch) -> None:
        self._step_count += 1
        self._pending_rewards.append(step.reward)
        if step.info:
            self._pending_infos.append(step.info)
        if step.valid_indices is not None:
            self._start_steps += 1
            self._start_steps[step.valid_indices] -= 1
        if len(self._pending_rewards) == MAX_PENDING_STEPS:
            self._reduce_pending_steps()

    def pop_episodes(self, env_indices: Array) -> EpisodeBatch:
        """Return the episodes of `env_indices`, and start new ones."""
        self._reduce_pending_steps()
        episodes = EpisodeBatch(self._returns[env_indices], self.lengths[env_indices], {}, {}, {})
        self._returns[env_indices], self._start_steps[env_indices] = 0, self._step_count
        for key, statistics in self._info_statistics.items():
            total, count, minimum, maximum = statistics[:, env_indices]
            statistics[:, env_indices] = INITIAL_STATISTICS
            if count.any():
                is_missing = count == 0
                count[is_missing] = minimum[is_missing] = maximum[is_missing] = np.nan
                episodes.info_means[key] = total / count
                episodes.info_minimums[key], episodes.info_maximums[key] = minimum, maximum
        return episodes

    def _reduce_pending_steps(self) -> None:
        rewards, infos = self._pending_rewards, self._pending_infos
        self._pending_rewards, self._pending_infos = [], []
        if rewards:
            self._returns += np.concatenate(rewards).reshape(-1, self.env_count).sum(axis=0)
        missing = math.nan if self.env_count == 1 else np.full(self.env_count, np.nan)
        for key in {key: None for info in infos for key in info}:
            if key not in self._info_statistics:
                if len(self._info_statistics) == MAX_INFO_KEYS:
                    continue
                self._info_statistics[key] = INITIAL_STATISTICS.repeat(self.env_count, axis=1)
            values = np.array([info.get(key, missing) for info in infos]).reshape(len(infos), -1)
            self._merge_values(self._info_statistics[key], values, key in LAST_VALUE_KEYS)

    def _merge_values(self, statistics: Array, values: Array, keeps_last: bool) -> None:
        """Merge [step, env] values into one key's statistics. Non-finite values are skipped."""
        is_finite = np.isfinite(values)
        statistics[MINIMUM] = np.minimum(
            statistics[MINIMUM], values.min(axis=0, where=is_finite, initial=np.inf)
        )
        statistics[MAXIMUM] = np.maximum(
            statistics[MAXIMUM], values.max(axis=0, where=is_finite, initial=-np.inf)
        )
        if keeps_last:
            envs = np.flatnonzero(is_finite.any(axis=0))
            last_steps = len(values) - 1 - is_finite[::-1, envs].argmax(axis=0)
            statistics[SUM, envs], statistics[COUNT, envs] = values[last_steps, envs], 1
        else:
            statistics[SUM] += values.sum(axis=0, where=is_finite)
            statistics[COUNT] += is_finite.sum(axis=0)
