"""Gymnasium vector environments, in each autoreset mode."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import StepCounterEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import COLLECT_ONLY_CONFIG, SMALL_CONFIG, get_replay_columns

from td3 import TD3, evaluate
from td3.errors import EnvError


def assert_successors_continue_episodes(columns):
    has_successor = columns["successor"] >= 0
    assert has_successor.any()
    np.testing.assert_array_equal(
        columns["observation"][columns["successor"][has_successor]],
        columns["next_observation"][has_successor],
    )


@pytest.mark.parametrize("mode", [*AutoresetMode, "n_envs"])
def test_no_transition_spans_two_episodes(mode):
    lengths = iter([3, 5])
    if mode == "n_envs":
        agent = TD3(lambda: StepCounterEnv(next(lengths)), n_envs=2, **COLLECT_ONLY_CONFIG)
    else:
        factories = [partial(StepCounterEnv, length) for length in lengths]
        env = SyncVectorEnv(factories, copy=False, autoreset_mode=mode)
        agent = TD3(env, **COLLECT_ONLY_CONFIG)
    columns = get_replay_columns(agent.learn(1001))
    assert (columns["next_observation"] - columns["observation"] == [0, 1]).all()
    assert (columns["reward"] == columns["next_observation"][:, 1]).all()
    assert_successors_continue_episodes(columns)
    last_steps = np.flatnonzero(columns["successor"] < 0)[:-2]
    assert set(columns["reward"][last_steps]) == {3, 5}
    is_even_episode = columns["observation"][last_steps, 0] % 2 == 0
    assert ((columns["discount"][last_steps] == 0) == is_even_episode).all()
    record = agent.metrics[0]
    assert record["train/info/cost"] == pytest.approx(record["train/length"] + 1)
    assert record["train/info/is_success"] == 1


@pytest.mark.slow
def test_aliased_final_observations_from_another_process_are_rejected():
    env = AsyncVectorEnv([StepCounterEnv], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(EnvError, match="Return a copy"):
        TD3(env, **COLLECT_ONLY_CONFIG).learn(100)
    env.close()


@pytest.mark.slow
def test_vector_env_instance_is_shared_with_evaluation():
    env = gym.make_vec("Pendulum-v1", 2, vectorization_mode="sync")
    agent = TD3(env, **SMALL_CONFIG, eval_every=150, eval_episodes=3).learn(500)
    assert [(record["step"], record["episodes"]) for record in agent.metrics] == [(400, 2)]
    assert_successors_continue_episodes(get_replay_columns(agent))
    expected_returns = evaluate(agent, "Pendulum-v1", 3).returns
    assert evaluate(agent, env, 3).returns == pytest.approx(expected_returns, rel=1e-3)
