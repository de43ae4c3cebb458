"""Segments, held-out episodes, and batches that mix a dataset with online transitions."""

import numpy as np
import pytest

from td3.config import Config
from td3.config.resolution import resolve_config
from td3.replay.buffer import ReplayBuffer
from td3.replay.samplers import DatasetSampler
from td3.replay.segments import compute_horizon, split_segments
from td3.types import EnvSpec, TransitionBatch


def add_rows(buffer, row_count, episode_length):
    """Each transition's action is its id."""
    ids = buffer.insert_count + np.arange(row_count, dtype=np.float32)
    column, distance = ids[:, None], np.minimum(np.arange(row_count) % episode_length, 1)
    buffer.add_batch(TransitionBatch(column, column, ids, column + 1, ids < 0, distance))


def create_sampler(dataset_size, episode_length=50, size=10_000, **settings):
    buffer = ReplayBuffer(size, EnvSpec(1, 1), 0.99, pinned_count=dataset_size)
    add_rows(buffer, dataset_size, episode_length)
    return DatasetSampler(buffer, Config(**settings), dataset_size)


def sample_ids(sampler):
    return sampler.buffer.get_ids(sampler.sample_indices((2000, 64), np.random.default_rng(0)))


@pytest.mark.parametrize(("gamma", "expected"), [(0, 1), (0.5, 7), (0.99, 459), (1, 1000)])
def test_horizon_ends_where_discount_is_one_percent(gamma, expected):
    assert compute_horizon(gamma) == expected


def test_episodes_are_split_only_if_there_are_too_few():
    distance = np.array([0, 1, 1, 1, 1, 0, 1, 1])
    assert np.array_equal(split_segments(distance, 0.99, 2), [[0, 5], [5, 3]])
    assert np.array_equal(split_segments(distance, 0.99, 4), [[0, 1, 3, 5, 6], [1, 2, 2, 1, 2]])


def test_held_out_episodes_are_not_sampled():
    sampler = create_sampler(5000, validation_fraction=0.1)
    assert sampler.validation_segments.starts.tolist() == list(range(250, 5000, 500))
    expected = [row for row in range(5000) if row // 50 % 10 != 5]
    assert np.unique(sample_ids(sampler)).tolist() == expected


def test_small_dataset_is_not_held_out():
    assert len(np.unique(sample_ids(create_sampler(400, validation_fraction=0.1)))) == 400


@pytest.mark.parametrize(("online_count", "oldest_id"), [(3, 100), (150, 150)])
def test_half_of_each_batch_comes_from_dataset(online_count, oldest_id):
    sampler = create_sampler(100, size=100, dataset_fraction=0.5)
    add_rows(sampler.buffer, online_count, 10)
    ids = sample_ids(sampler)
    assert ((ids < 100).sum(axis=1) == 32).all()
    assert np.unique(ids).tolist() == [*range(100), *range(oldest_id, 100 + online_count)]


def test_recency_ranks_the_dataset_before_the_latest_transitions():
    sampler = create_sampler(4, size=4, recency=1.0)
    add_rows(sampler.buffer, 4, 10)
    add_rows(sampler.buffer, 3, 10)
    ids, counts = np.unique(sample_ids(sampler), return_counts=True)
    assert ids.tolist() == [0, 1, 2, 3, 7, 8, 9, 10]
    assert counts / counts.sum() == pytest.approx((2 * np.arange(8) + 1) / 64, abs=0.005)


def test_next_action_is_taken_after_n_steps_within_episode():
    buffer = create_sampler(8, episode_length=4).buffer
    extras = buffer.gather_n_step(np.arange(5), 2, with_next_action=True).extras
    assert extras["has_next_action"].tolist() == [1, 1, 0, 0, 1]
    assert extras["next_action"][[0, 1, 4], 0].tolist() == [2, 3, 6]


def test_dataset_keeps_cloning_weight_of_offline_presets():
    assert resolve_config("rebrac", dataset_size=1).cloning == 0.01
    assert resolve_config("td3", dataset_size=1).cloning == 0.4
    assert resolve_config("default", {"prioritized": True}, dataset_size=1).dataset_fraction == 0
