"""Hindsight experience replay, against the rewards that the environment would have returned."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import PointGoalEnv
from helpers import COLLECT_ONLY_CONFIG, SMALL_CONFIG, assert_resume_is_exact, get_replay_columns

from td3 import TD3, evaluate
from td3.errors import EnvError, SettingError
from td3.types import VECTOR

# Indices into the flat observation of PointGoalEnv.
ACHIEVED_GOAL, DESIRED_GOAL, EPISODE_ID, STEP = slice(0, 2), slice(2, 4), 4, 5
GAMMA = 0.5


def sample_relabeled_batch(agent, batch_size=2000):
    """Return a relabeled batch, and its observations before relabeling."""
    buffer, rng = agent.trainer.replay_buffer, np.random.default_rng(0)
    indices = rng.integers(len(buffer), size=batch_size)
    batch = buffer.gather_n_step(indices, agent.config.n_steps, with_one_step=True)
    agent.trainer.sampler.hindsight.relabel_batch(batch, indices, rng)
    return batch, buffer.take_flat_observations(indices)


def create_vector_env(autoreset_mode):
    factories = [PointGoalEnv, partial(PointGoalEnv, length=7)]
    return gym.vector.SyncVectorEnv(factories, autoreset_mode=autoreset_mode)


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("env", "env_kwargs", "settings"),
    [
        (PointGoalEnv, {}, {"n_steps": 1}),
        (PointGoalEnv, {"cliff": 0.9}, {"n_steps": 3, "n_envs": 3, "buffer_size": 150}),
        (PointGoalEnv, {"ends_on_goal": False, "radius": 0.2}, {"n_steps": 4}),
        *((partial(create_vector_env, x), {}, {"n_steps": 2}) for x in gym.vector.AutoresetMode),
        pytest.param(
            "envs.py:PointGoalEnv",
            {},
            {"n_steps": 2, "n_envs": 2, "subprocesses": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_relabeled_sample_matches_environment_for_future_goal(env, env_kwargs, settings):
    # Uniform actions never revisit a position, so a goal identifies the step that achieved it.
    settings = COLLECT_ONLY_CONFIG | {"warm_up_noise": 0} | settings
    agent = TD3(env, env_kwargs=env_kwargs, hindsight=True, gamma=GAMMA, **settings).learn(330)
    agent.close()
    reference_env, stored = (
        PointGoalEnv(**env_kwargs),
        get_replay_columns(agent)["next_observation"],
    )
    positions = {(row[EPISODE_ID], row[STEP]): row[ACHIEVED_GOAL] for row in stored}
    steps_by_position = {position.tobytes(): key for key, position in positions.items()}
    assert len(steps_by_position) == len(positions)

    batch, original_observations = sample_relabeled_batch(agent)

    observations, next_observations = batch.observation[VECTOR], batch.next_observation[VECTOR]
    for later in (next_observations, batch.one_step_observation[VECTOR]):
        np.testing.assert_array_equal(later[:, DESIRED_GOAL], observations[:, DESIRED_GOAL])
        np.testing.assert_array_equal(later[:, EPISODE_ID], observations[:, EPISODE_ID])
    is_relabeled = (observations != original_observations).any(axis=1)
    assert 0.55 < is_relabeled.mean() < 0.83  # 80%, except in unfinished episodes
    for row in np.flatnonzero(is_relabeled):
        goal, first_step = observations[row, DESIRED_GOAL], observations[row, STEP]
        episode_id, goal_step = steps_by_position[goal.tobytes()]
        assert episode_id == observations[row, EPISODE_ID] and goal_step > first_step
        expected_reward, expected_discount, step = 0, 1, first_step
        while expected_discount and step < min(goal_step, first_step + settings["n_steps"]):
            step += 1
            arguments = positions[episode_id, step], goal, {"toll": 1}
            expected_reward += expected_discount * reference_env.compute_reward(*arguments)
            has_failed = positions[episode_id, step][0] > reference_env.cliff
            terminated = has_failed or reference_env.compute_terminated(*arguments)
            expected_discount *= 0 if terminated else GAMMA
        assert next_observations[row, STEP] == step
        assert (batch.reward[row], batch.discount[row]) == (expected_reward, expected_discount)


def test_noisy_actions_cut_only_returns_of_original_goal():
    env = partial(PointGoalEnv, ends_on_goal=False)
    agent = TD3(env, **COLLECT_ONLY_CONFIG, hindsight=True).learn(200)  # each action is pure noise
    indices = np.arange(200)[None]
    batch = agent.trainer.sampler.gather_block(indices, np.random.default_rng(0)).batches
    (observations,), (next_observations,) = (
        batch.observation[VECTOR],
        batch.next_observation[VECTOR],
    )
    is_relabeled = (observations != get_replay_columns(agent)["observation"]).any(axis=1)
    step_counts = next_observations[:, STEP] - observations[:, STEP]
    assert set(step_counts[~is_relabeled]) == {1} and set(step_counts[is_relabeled]) == {1, 2, 3}


def test_unfinished_episode_is_not_relabeled_or_joined_after_load(tmp_path):
    env = partial(PointGoalEnv, length=50, ends_on_goal=False)
    agent = TD3(env, **COLLECT_ONLY_CONFIG, hindsight=True).learn(30)
    batch, original = sample_relabeled_batch(agent)
    np.testing.assert_array_equal(batch.observation[VECTOR], original)

    agent.save(tmp_path / "run")
    batch, original = sample_relabeled_batch(TD3.load(tmp_path / "run", env).learn(50))
    is_relabeled = (batch.observation[VECTOR] != original).any(axis=1)
    assert len(set(original[:, EPISODE_ID])) == 2
    assert len(set(original[is_relabeled, EPISODE_ID])) == 1


@pytest.mark.slow
def test_hindsight_resume_is_exact(tmp_path):
    env = partial(PointGoalEnv, ends_on_goal=False)
    settings = SMALL_CONFIG | {"learning_starts": 5, "eval_episodes": 0, "buffer_size": 150}
    agent = TD3(env, **settings, hindsight=True).learn(200)
    assert_resume_is_exact(agent, env, 200, tmp_path / "run")
    action, _ = TD3.load(tmp_path / "run", replay=False).predict(env().reset(seed=0)[0])
    assert action.shape == (2,)


@pytest.mark.slow
@pytest.mark.backend
def test_hindsight_replay_solves_sparse_reward_task():
    env = partial(PointGoalEnv, radius=0.04, goal=[0.5, 0.5])  # the desired goal never varies
    settings = {"hidden_sizes": (64, 64), "batch_size": 64, "gamma": 0.9, "eval_episodes": 0}
    agent = TD3(env, **SMALL_CONFIG | settings, hindsight=True).learn(5000)
    assert np.mean(np.array(evaluate(agent, env, 20).lengths) < 20) >= 0.7


def test_unsupported_environments_are_rejected():
    class NoRewardFunctionEnv(PointGoalEnv):
        compute_reward = None

    with pytest.raises(EnvError, match="needs a goal environment"):
        TD3("Pendulum-v1", hindsight=True)
    with pytest.raises(EnvError, match="compute_reward"):
        TD3(NoRewardFunctionEnv, hindsight=True)
    with pytest.raises(EnvError, match="must agree"):
        TD3(gym.wrappers.TransformReward(PointGoalEnv(), lambda r: 9 * r), hindsight=True).learn(50)
    env = PointGoalEnv()
    spaces, observation = (env.observation_space, env.action_space), env.reset(seed=0)[0]
    agent = TD3.from_spaces(*spaces, hindsight=True, **COLLECT_ONLY_CONFIG)
    with pytest.raises(SettingError, match="needs `learn`"):
        agent.observe(observation, [0, 0], 0, observation, False, False)


@pytest.mark.slow
def test_point_maze_is_relabeled_without_wrapper():
    agent = TD3("gymnasium_robotics:PointMaze_UMaze-v3", **COLLECT_ONLY_CONFIG, hindsight=True)
    batch, _ = sample_relabeled_batch(agent.learn(300))
    assert 0.1 < np.mean(batch.reward > 0) < 0.8
