"""An isolated outlier does not change the statistics, and recurring large values do."""

import numpy as np
import pytest

from td3.replay.buffer import ReplayBuffer
from td3.replay.normalization import Normalizer
from td3.types import EnvSpec, TransitionBatch


def create_normalizer(observations, rewards, terminated=None):
    count = len(rewards)
    buffer = ReplayBuffer(count, EnvSpec(observations.shape[1], 1), gamma=0.9)
    normalizer = Normalizer(buffer, limits_rewards=True)
    terminated = np.zeros(count, bool) if terminated is None else terminated
    columns = (
        observations,
        np.zeros((count, 1)),
        rewards,
        observations,
        terminated,
        np.zeros(count, int),
    )
    for rows in np.split(np.arange(count), [500, 532, 900]):
        buffer.add_batch(TransitionBatch(*(column[rows] for column in columns)))
        normalizer.update_statistics()
    return normalizer


@pytest.mark.parametrize("faulty_row", [3, 510])
def test_one_faulty_step_does_not_change_the_statistics(faulty_row):
    rng = np.random.default_rng(0)
    observations, rewards = rng.normal(350, 5, (1000, 1)), rng.normal(size=1000)
    observations[faulty_row], rewards[faulty_row] = -9999, -1e4
    normalizer = create_normalizer(observations, rewards)
    mean, inverse_std, reward_scale, _ = normalizer.get_normalization(np.arange(1), 0)
    assert (mean[0], 1 / inverse_std[0]) == pytest.approx((350, 5), abs=0.4)
    assert normalizer.observation_range[0] > 325
    assert reward_scale < 1.5  # 316 with the outlier
    assert normalizer.take_rewards(np.array([faulty_row])) > -40


def test_rare_flags_and_sparse_rewards_are_kept():
    observations, rewards = np.zeros((1000, 1)), np.zeros(1000)
    observations[510], rewards[510] = 1, 1e4
    normalizer = create_normalizer(observations, rewards)
    assert normalizer.observation_range.tolist() == [[0], [1]]
    assert normalizer.take_rewards(np.array([510])) == 1e4


@pytest.mark.parametrize(("rows", "is_terminal"), [([510], True), ([100, 510, 950], False)])
def test_terminal_and_recurring_large_rewards_are_kept(rows, is_terminal):
    rewards, terminated = np.full(1000, -0.01), np.zeros(1000, bool)
    rewards[rows], terminated[rows] = 100, is_terminal
    normalizer = create_normalizer(np.zeros((1000, 1)), rewards, terminated)
    assert (normalizer.take_rewards(np.array(rows)) == 100).all()
