"""Exploration noise, and the actions of the behavior policy."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import COLLECT_ONLY_CONFIG, get_replay_columns

from td3 import TD3
from td3.collection.collector import Collector
from td3.collection.exploration import ExplorationPolicy
from td3.collection.noise import NOISE_TYPES
from td3.config import Config
from td3.errors import SettingError
from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.replay.trace_cutting import TraceCutter
from td3.types import EnvSpec, TransitionBatch

pytestmark = pytest.mark.backend

UNEVEN_ACTION_SPACE = Box(np.float32([0, 295]), np.float32([5, 302]))
# The bounds of the correlation between consecutive samples.
CORRELATION_BOUNDS = {"gaussian": (-0.05, 0.05), "ou": (0.83, 0.87), "pink": (0.7, 0.85)}


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def sample_agent_actions(**settings):
    agent = TD3.from_spaces(Box(-1, 1, (1,)), UNEVEN_ACTION_SPACE, "td3", **settings)
    return np.array([agent.act([0]) for _ in range(3000)])


@pytest.mark.parametrize("kind", NOISE_TYPES)
def test_noise_has_unit_variance_and_expected_autocorrelation(kind):
    noise, rng = NOISE_TYPES[kind](env_count=2, action_dim=25), np.random.default_rng(0)
    samples = np.array([noise.sample_noise(rng).copy() for _ in range(3000)])
    low, high = CORRELATION_BOUNDS[kind]
    assert samples.std() == pytest.approx(1, abs=0.05)
    assert low < compute_correlation(samples[1:], samples[:-1]) < high
    assert abs(compute_correlation(samples[:, 0], samples[:, 1])) < 0.05  # between environments


@pytest.mark.parametrize("kind", NOISE_TYPES)
@pytest.mark.parametrize("done_indices", [[0], [1], [0, 1]])
def test_episode_end_resets_only_that_environments_noise(kind, done_indices):
    config = Config(n_envs=2, noise_kind=kind, learning_starts=0)
    exploration = ExplorationPolicy(config, action_dim=50, seed=0)
    collector = Collector(exploration, PolicyInterface(EnvSpec(50, 50)), env_count=2, seed=0)
    actions = []
    for _ in range(100):  # episodes of two steps
        actions += [collector.select_actions(np.copy, np.zeros((2, 50)), 0) for _ in range(2)]
        collector.end_episodes(np.array(done_indices))

    last_actions, first_actions = np.array(actions[1:-1:2]), np.array(actions[2::2])
    for env_index in range(2):
        low, high = CORRELATION_BOUNDS["gaussian" if env_index in done_indices else kind]
        assert (
            low
            < compute_correlation(last_actions[:, env_index], first_actions[:, env_index])
            < high
        )
    # Reseeding the generator must not repeat earlier noise.
    assert len(np.unique(np.concatenate(actions), axis=0)) == 2 * len(actions)


def test_noise_halves_every_half_life():
    config = Config(learning_starts=100, exploration_noise=0.2, noise_half_life=50)
    policy = ExplorationPolicy(config, action_dim=5000, seed=0)
    for step_count, expected_std in ((100, 0.2), (150, 0.1), (250, 0.025)):
        actions = policy.sample_actions(np.copy, np.zeros((1, 5000)), step_count, np.zeros(1))
        assert actions.std() == pytest.approx(expected_std, rel=0.05)


def test_random_phase_is_uniform_over_each_action_range():
    quantiles = np.quantile(sample_agent_actions(**COLLECT_ONLY_CONFIG), [0, 0.5, 1], axis=0)
    np.testing.assert_allclose(quantiles, [[0, 295], [2.5, 298.5], [5, 302]], atol=0.2)


@pytest.mark.slow
def test_noise_is_in_normalized_units_and_clipped_to_bounds():
    settings = {"learning_starts": 0, "hidden_sizes": (4,), "block_size": 1}
    actions = sample_agent_actions(**settings, exploration_noise=0.1)
    np.testing.assert_allclose(actions.std(axis=0), [0.25, 0.35], rtol=0.05)
    actions = sample_agent_actions(**settings, exploration_noise=5.0)
    np.testing.assert_array_equal(actions.min(axis=0), UNEVEN_ACTION_SPACE.low)
    np.testing.assert_array_equal(actions.max(axis=0), UNEVEN_ACTION_SPACE.high)


def test_early_reset_in_own_loop_ends_episode():
    agent = TD3.from_spaces(Box(0, 9, (1,)), Box(-1, 1, (1,)), **COLLECT_ONLY_CONFIG)
    for position in (0, 1, 0, 1):
        agent.observe([position], [0], 1, [position + 1], False, False)
    assert get_replay_columns(agent)["successor"].tolist() == [1, -1, 3, -1]
    assert agent.state.history.pending_totals == {"train/return": [2, 1], "train/length": [2, 1]}


@pytest.mark.parametrize(("distribution", "median"), [("log_uniform", 0.0316), ("uniform", 0.055)])
def test_each_episode_draws_its_noise_scale(distribution, median):
    settings = {"exploration_noise": 0.01, "max_exploration_noise": 0.1}
    config = Config(learning_starts=0, noise_scale_distribution=distribution, **settings)
    exploration, stds = ExplorationPolicy(config, action_dim=2, seed=0), []
    for episode in range(200):
        actions = [
            exploration.sample_actions(np.copy, np.zeros((1, 2)), 0, [episode]) for _ in range(64)
        ]
        stds.append(np.std(actions))
        exploration.end_episodes(np.array([0]), has_new_first_episode=True)
    assert np.quantile(stds, [0, 0.5, 1]) == pytest.approx([0.01, median, 0.1], rel=0.2)


def test_only_a_uniform_noise_scale_can_start_at_zero():
    settings = {"exploration_noise": 0, "max_exploration_noise": 0.1, "learning_starts": 0}
    config = Config(n_envs=4000, noise_scale_distribution="uniform", **settings)
    exploration = ExplorationPolicy(config, action_dim=1, seed=0)
    actions = exploration.sample_actions(np.copy, np.zeros((4000, 1)), 0, [0])
    assert actions.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)
    with pytest.raises(SettingError, match="needs exploration_noise above 0"):
        Config(**settings)


def test_n_step_return_ends_before_a_noisy_action():
    buffer = ReplayBuffer(4, EnvSpec(1, 1), gamma=0.5)
    cutter, actions = TraceCutter(buffer, max_deviation=0.3), np.float32([[0.9], [0.2], [0.4], [0]])
    buffer.add_batch(
        TransitionBatch(actions, actions, np.ones(4), actions, np.zeros(4), np.array([0, 1, 1, 1]))
    )
    cutter.record_actions(actions, np.zeros((4, 1)))
    batch = buffer.gather_n_step(np.arange(4), 3, is_cut=cutter.get_cuts())
    assert batch.reward.tolist() == [1.5, 1, 1.5, 1]
    assert batch.discount.tolist() == [0.25, 0.5, 0.25, 0.5]
