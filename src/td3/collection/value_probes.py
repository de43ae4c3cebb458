"""Discounted returns from evenly spaced states of evaluation episodes, in constant memory."""

from collections.abc import Callable

import numpy as np

from td3.types import Array

MAX_PROBES = 128
MAX_PROBE_NUMBERS = 2**22  # limits the number of probes when observations are large


class ValueProbes:
    """Divides the episodes of one round into segments, and keeps each one's first observation.

    When there are too many segments, adjacent pairs are merged.
    """

    def __init__(self, gamma: float, observation_count: int) -> None:
        self.gamma = gamma
        self.max_count = 2 * max(2, min(MAX_PROBES, MAX_PROBE_NUMBERS // observation_count) // 2)
        self.segment_length = 1
        self.step_count = 0
        self.observations: list[Array] = []  # each is [env, observation_dim]
        self.rewards: list[Array] = []  # each segment's discounted sum, [env]

    def add_step(self, observations: Array, rewards: Array) -> None:
        """Add one step. `rewards` must be 0 for environments whose episodes have ended."""
        if self.step_count == self.max_count * self.segment_length:
            discount, pairs = (
                self.gamma**self.segment_length,
                zip(*[iter(self.rewards)] * 2, strict=True),
            )
            self.rewards = [first + discount * second for first, second in pairs]
            self.observations, self.segment_length = self.observations[::2], 2 * self.segment_length
        if offset := self.step_count % self.segment_length:
            self.rewards[-1] += self.gamma**offset * rewards
        else:
            self.observations.append(observations)
            self.rewards.append(rewards.copy())
        self.step_count += 1

    def compute_returns(self) -> Array:
        """Return the discounted return from each probe to the end of its episode, [probe, env]."""
        returns, discount = np.array(self.rewards), self.gamma**self.segment_length
        for index in reversed(range(len(returns) - 1)):
            returns[index] += discount * returns[index + 1]
        return returns

    def compare_with_critics(
        self,
        estimate_values: Callable[[Array], Array],
        lengths: Array,
        terminated: Array,
        final_observations: Array,
    ) -> tuple[Array, Array]:
        """Return each episode's mean estimated value and mean actual discounted return.

        Critics ignore time limits. So a truncated episode bootstraps from the critics' estimate of
        its final state, and only its first half is compared, where that estimate has least weight.
        Exact critics then show no difference.
        """
        env_count, steps = len(lengths), np.arange(len(self.rewards))[:, None] * self.segment_length
        is_compared = steps < np.maximum(1, np.where(terminated, lengths, (lengths + 1) // 2))
        estimates = np.zeros(is_compared.shape)
        probed = [
            x[:env_count][mask] for x, mask in zip(self.observations, is_compared, strict=True)
        ]
        estimates[is_compared] = estimate_values(np.concatenate(probed))
        final_values = np.where(terminated, 0, estimate_values(final_observations))
        bootstrap = self.gamma ** np.maximum(lengths - steps, 0) * final_values
        actual = self.compute_returns()[:, :env_count] + bootstrap
        return estimates.mean(axis=0, where=is_compared), actual.mean(axis=0, where=is_compared)
