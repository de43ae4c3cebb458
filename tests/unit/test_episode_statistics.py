"""The streaming episode statistics, against computations on complete episodes."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from td3.collection.episodes import MAX_INFO_KEYS, MAX_PENDING_STEPS, EpisodeAccumulator
from td3.collection.rollouts import run_episodes
from td3.collection.value_probes import MAX_PROBE_NUMBERS, ValueProbes
from td3.envs.factory import EnvFactory
from td3.types import StepBatch

seeds = st.integers(0, 2**16)
gammas = st.sampled_from([0.0, 0.5, 0.99, 1.0])
# The length of each episode, and whether it terminates.
episode_ends = st.lists(st.tuples(st.integers(1, 70), st.booleans()), min_size=1, max_size=4)


def compute_returns_to_go(rewards, gamma, final_value=0.0):
    returns = [final_value]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    return np.array(returns[:0:-1])


def assert_episode_matches_steps(episodes, row, steps):
    """`steps` holds the reward and the info of each step of the episode in `row`."""
    assert episodes.lengths[row] == len(steps)
    assert episodes.returns[row] == pytest.approx(sum(reward for reward, _ in steps))
    for key in ("cost", "is_success"):
        values = [info[key] for _, info in steps if np.isfinite(info.get(key, np.nan))] or [np.nan]
        mean = values[-1] if key == "is_success" else np.mean(values)
        tables = episodes.info_means, episodes.info_minimums, episodes.info_maximums
        actual = [table[key][row] if key in table else np.nan for table in tables]
        assert actual == pytest.approx([mean, min(values), max(values)], nan_ok=True)


@given(st.integers(1, 4), st.integers(1, 40), st.sampled_from([0, 0.2, 1]), st.booleans(), seeds)
@example(1, 2 * MAX_PENDING_STEPS + 9, 0, False, 0)
@example(3, 2 * MAX_PENDING_STEPS + 9, 0.002, True, 0)
def test_accumulator_matches_reference(env_count, step_count, done_probability, autoresets, seed):
    rng, accumulator = np.random.default_rng(seed), EpisodeAccumulator(env_count)
    steps, is_valid = [[] for _ in range(env_count)], np.ones(env_count, bool)
    for step_number in range(1, step_count + 1):
        rewards, columns = is_valid * rng.normal(size=env_count), {}
        for key in ("cost", "is_success"):
            if rng.random() < 0.7:  # a key can be absent from a step, or from one environment
                values = rng.choice([np.nan, np.inf, *rng.normal(size=4)], env_count)
                columns[key] = np.where(is_valid, values, np.nan)
        info = {key: x if env_count > 1 else float(x[0]) for key, x in columns.items()}
        valid_indices = None if is_valid.all() else np.flatnonzero(is_valid)
        accumulator.add_step(StepBatch(None, rewards, None, info, valid_indices=valid_indices))
        for index in np.flatnonzero(is_valid):
            steps[index].append((rewards[index], {key: x[index] for key, x in columns.items()}))

        is_done = (rng.random(env_count) < done_probability) | (step_number == step_count)
        is_done &= is_valid
        if is_done.any():
            episodes = accumulator.pop_episodes(np.flatnonzero(is_done))
            for row, index in enumerate(np.flatnonzero(is_done)):
                assert_episode_matches_steps(episodes, row, steps[index])
                steps[index] = []
        assert accumulator.lengths.tolist() == list(map(len, steps))
        is_valid = ~(is_done & autoresets)


def test_accumulator_limits_number_of_info_keys():
    accumulator = EpisodeAccumulator(1)
    for index in range(MAX_INFO_KEYS + 50):
        accumulator.add_step(StepBatch(None, np.zeros(1), None, {f"key_{index}": 1.0}))
    assert len(accumulator.pop_episodes(np.array([0])).info_means) == MAX_INFO_KEYS


@given(episode_ends, gammas, st.sampled_from([4, 10, 128]), seeds)
def test_value_probes_match_reference(ends, gamma, max_probe_count, seed):
    lengths, terminated = map(np.array, zip(*ends, strict=True))
    rng, probes = (
        np.random.default_rng(seed),
        ValueProbes(gamma, MAX_PROBE_NUMBERS // max_probe_count),
    )
    # The estimated value of an observation is its only feature.
    values, rewards = rng.normal(size=(2, lengths.max(), len(ends)))
    final_values = rng.normal(size=len(ends))
    for step_index in range(lengths.max()):
        probes.add_step(values[step_index, :, None], rewards[step_index] * (step_index < lengths))

    estimates, returns = probes.compare_with_critics(
        lambda observations: observations[:, 0], lengths, terminated, final_values[:, None]
    )

    assert min(lengths.max(), max_probe_count // 2) <= len(probes.observations) <= max_probe_count
    for index, (length, terminates) in enumerate(ends):
        compared = slice(0, length if terminates else (length + 1) // 2, probes.segment_length)
        final_value = 0 if terminates else final_values[index]
        expected = compute_returns_to_go(rewards[:length, index], gamma, final_value)
        assert returns[index] == pytest.approx(expected[compared].mean())
        assert estimates[index] == pytest.approx(values[compared, index].mean())


class ScriptedRewardEnv(gym.Env):
    """The reset seed is an index into `episodes`, a list of `(rewards, terminates)`."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, episodes):
        self.episodes = episodes

    def reset(self, *, seed=None, options=None):
        rewards, self.terminates = self.episodes[(seed or 0) % len(self.episodes)]
        self.remaining_rewards = list(rewards)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, is_done = self.remaining_rewards.pop(0), not self.remaining_rewards
        flags = is_done and self.terminates, is_done and not self.terminates
        return np.zeros(1, np.float32), reward, *flags, {}


@given(episode_ends, gammas, st.integers(1, 3), st.sampled_from([30, 1000]), seeds)
@example([(300, True), (290, False)], 0.99, 2, 1000, 0)  # long enough to merge probes
def test_rollout_mean_values_match_reference(ends, gamma, env_count, step_limit, seed):
    rng, rollouts = np.random.default_rng(seed), []
    episodes = [(rng.normal(size=length), terminates) for length, terminates in ends]
    envs = EnvFactory.from_env(lambda: ScriptedRewardEnv(episodes)).create_envs(
        None, env_count, False
    )
    result = run_episodes(
        lambda: np.zeros_like, envs, range(len(ends)), step_limit, gamma, rollouts.append
    )
    envs.close()

    assert result.capped == sum(length > step_limit for length, _ in ends)
    mean_values = np.concatenate([rollout.compute_mean_values() for rollout in rollouts])
    for index, (all_rewards, terminates) in enumerate(episodes):
        rewards = all_rewards[:step_limit]
        assert result.lengths[index] == len(rewards)
        assert result.returns[index] == pytest.approx(rewards.sum())
        if gamma == 1:
            expected = rewards.sum()
        else:
            has_terminated = terminates and len(all_rewards) <= step_limit
            final_value = 0 if has_terminated else rewards.mean() / (1 - gamma)
            expected = (1 - gamma) * compute_returns_to_go(rewards, gamma, final_value).mean()
        assert mean_values[index] == pytest.approx(expected)
