"""Index samplers, the sum tree and running statistics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from td3.replay.buffer import ReplayBuffer
from td3.replay.normalization import RunningMeanStd
from td3.replay.samplers import IndexSampler, PrioritizedSampler
from td3.replay.sum_tree import SumTree
from td3.types import EnvSpec, TransitionBatch


def create_buffer(insert_count):
    """Return a buffer of capacity 4, in which each transition's reward is its id."""
    buffer, row = ReplayBuffer(4, EnvSpec(1, 1), gamma=0.5), np.zeros((1, 1))
    for transition_id in range(insert_count):
        reward, terminated, distance = np.array([transition_id]), np.ones(1, bool), np.zeros(1, int)
        buffer.add_batch(TransitionBatch(row, row, reward, row, terminated, distance))
    return buffer


@pytest.mark.parametrize("insert_count", [4, 10])
def test_recency_weights_by_rank_before_and_after_wraparound(insert_count):
    buffer = create_buffer(insert_count)
    indices = IndexSampler(buffer, recency=1.0).sample_indices((40_000,), np.random.default_rng(0))
    ranks = buffer.reward[indices].astype(int) - (insert_count - 4)
    assert np.bincount(ranks) / 40_000 == pytest.approx(np.array([1, 3, 5, 7]) / 16, abs=0.01)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=70).filter(any))
def test_sum_tree_samples_in_proportion_to_weights(weights):
    tree, total = SumTree(len(weights)), sum(weights)
    tree.set_weights(np.arange(len(weights)), np.array(weights))
    indices = tree.find_prefix_sum_indices((np.arange(total) + 0.5) / total)
    assert np.bincount(indices, minlength=len(weights)).tolist() == weights
    assert weights[tree.find_prefix_sum_indices(np.array([1 - 1e-16]))[0]] > 0


def test_priorities_follow_lap():
    sampler = PrioritizedSampler(create_buffer(4), exponent=0.5, refresh_interval=3)
    sampler.update_priorities(np.array([[0, 1, 2]]), np.array([[0.1, 4.0, 9.0]]))
    sampler.register_transitions(np.array([3]))
    assert sampler.get_state()["priorities"].tolist() == [1, 2, 3, 3]
    sampler.update_priorities(np.array([[2], [3]]), np.zeros((2, 1)))
    assert sampler.max_priority == 2  # recomputed after refresh_interval updates


def test_sparse_feature_is_scaled_by_its_nonzero_values():
    stats = RunningMeanStd(1)
    stats.update_stats(np.eye(100)[:, :1])
    normalized = (1 - stats.mean) * stats.compute_inverse_std()
    assert normalized == pytest.approx(1, abs=0.01)  # the plain standard deviation would give 10


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8).filter(lambda sizes: sum(sizes) > 3))
def test_running_statistics_are_independent_of_batch_sizes(batch_sizes):
    rows = np.random.default_rng(0).normal([1e6, 0.01, 42], [1e3, 1e-3, 0], (sum(batch_sizes), 3))
    stats = RunningMeanStd(3)
    for batch in np.split(rows, np.cumsum(batch_sizes)):
        stats.update_stats(batch)
    assert stats.mean == pytest.approx(rows.mean(axis=0))
    assert stats.compute_inverse_std() == pytest.approx([*(1 / rows.std(axis=0)[:2]), 0])
