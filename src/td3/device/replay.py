"""Replay and running statistics as arrays on the device. Indices are those of `ReplayBuffer`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from td3.config import Config
from td3.replay.buffer import NO_SUCCESSOR, compute_n_step_returns
from td3.replay.normalization import RunningMeanStd
from td3.types import VECTOR, Batch, Normalization, StateDict, Tensor, TransitionBatch


class Replay(NamedTuple):
    """Each array has `buffer_size` rows."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensor
    successor: Tensor
    is_cut: Tensor  # see TraceCutter


class Statistics(NamedTuple):
    observation: StateDict  # of a RunningMeanStd
    reward: StateDict
    observation_range: Tensor  # [minimum or maximum, feature]
    has_terminal_transition: Tensor


def add_transitions(
    replay: Replay, transitions: TransitionBatch, is_cut: Tensor, first_index: Tensor, gamma: float
) -> Replay:
    """Write one vector step from `first_index` on, and link the previous vector step to it."""
    env_count, capacity = len(transitions.reward), len(replay.reward)
    indices = (first_index + jnp.arange(env_count)) % capacity

    def write_rows(column: Tensor, rows: Tensor, indices: Tensor = indices) -> Tensor:
        return column.at[indices].set(rows, unique_indices=True, mode="promise_in_bounds")

    rows = Replay(
        transitions.observation,
        transitions.action,
        transitions.reward,
        jnp.where(transitions.terminated, 0, gamma),
        transitions.next_observation,
        NO_SUCCESSOR,
        is_cut,
    )
    replay = Replay(*map(write_rows, replay, rows))
    links = jnp.where(transitions.predecessor_distance > 0, indices, NO_SUCCESSOR)
    previous_indices = (indices - env_count) % capacity
    return replay._replace(successor=write_rows(replay.successor, links, previous_indices))


def sample_indices(key: Tensor, config: Config, size: Tensor, oldest_index: Tensor) -> Tensor:
    """Return [update, batch] indices, with the distribution of `IndexSampler`."""
    shape = config.block_size, config.batch_size
    if not config.recency:
        return jax.random.randint(key, shape, 0, size)
    fractions = jax.random.uniform(key, shape) ** (1 / (1 + config.recency))
    ranks = jnp.minimum((size * fractions).astype(jnp.int32), size - 1)
    return (oldest_index + ranks) % config.buffer_size


def gather_batches(
    replay: Replay, statistics: Statistics, indices: Tensor, config: Config, with_one_step: bool
) -> Batch:
    """Return the transitions at `indices`, as `BatchSampler.gather_block` does."""

    def sum_rewards(n_steps: int) -> tuple[Tensor, Tensor, Tensor]:
        is_cut = replay.is_cut if config.n_steps_max_noise else None
        return compute_n_step_returns(
            indices, replay.reward.take, replay.discount, replay.successor, n_steps, is_cut, jnp
        )

    reward, discount, last_indices = sum_rewards(config.n_steps)
    if config.n_steps_need_ends:
        reward, discount, last_indices = (
            jnp.where(statistics.has_terminal_transition, n_step, one_step)
            for n_step, one_step in zip(
                (reward, discount, last_indices), sum_rewards(1), strict=True
            )
        )
    return Batch(
        {VECTOR: replay.observation[indices]},
        replay.action[indices],
        reward,
        discount,
        {VECTOR: replay.next_observation[last_indices]},
        {VECTOR: replay.next_observation[indices]} if with_one_step else {},
    )


def update_statistics(statistics: Statistics, transitions: TransitionBatch) -> Statistics:
    observations, (minimum, maximum) = transitions.observation, statistics.observation_range
    observation_stats, reward_stats = map(restore_running_stats, statistics[:2])
    observation_stats.update_stats(observations)
    reward_stats.update_stats(transitions.reward[:, None])
    return Statistics(
        observation_stats.get_state(),
        reward_stats.get_state(),
        jnp.stack(
            [jnp.minimum(minimum, observations.min(0)), jnp.maximum(maximum, observations.max(0))]
        ),
        statistics.has_terminal_transition | transitions.terminated.any(),
    )


def get_normalization(statistics: Statistics) -> Normalization:
    observation_stats, reward_stats = map(restore_running_stats, statistics[:2])
    # A float32 sum gives a constant feature a small variance, but its range is exactly zero.
    minimum, maximum = statistics.observation_range
    return Normalization(
        observation_stats.mean,
        observation_stats.compute_inverse_std() * (maximum > minimum),
        reward_stats.compute_root_mean_square(),
        bc_weight=0.0,
    )


def restore_running_stats(state: StateDict) -> RunningMeanStd:
    stats = RunningMeanStd(len(state["mean"]), jnp)
    stats.set_state(state)
    return stats
