"""Complete runs, on tasks whose answers can be derived."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import ConstantRewardEnv, KnownOptimumEnv
from helpers import SMALL_CONFIG, assert_trees_equal, get_replay_columns, get_training_state

from td3 import TD3

pytestmark = [pytest.mark.backend, pytest.mark.slow]

GAMMA = 0.8
PROBE_CONFIG = SMALL_CONFIG | {"gamma": GAMMA, "tau": 0.1, "critic_lr": 3e-3, "eval_every": 2000}


@pytest.mark.parametrize(
    ("n_steps", "reward", "scale_rewards"), [(1, 1.0, False), (3, 2000.0, True)]
)
def test_truncation_keeps_bootstrapping(n_steps, reward, scale_rewards):
    env = partial(ConstantRewardEnv, reward=reward)
    agent = TD3(env, "td3", n_steps=n_steps, scale_rewards=scale_rewards, **PROBE_CONFIG).learn(
        2000
    )
    expected = pytest.approx(reward / (1 - GAMMA), rel=0.03)
    assert agent.q_value([0], [0.3]) == expected
    # A truncated episode's discounted rewards sum to a third less, which is not estimation bias.
    assert agent.metrics[-1]["eval/estimated_value"] == expected
    assert agent.metrics[-1]["eval/actual_value"] == expected


@pytest.mark.parametrize("n_steps", [1, 3])
def test_termination_disables_bootstrapping(n_steps):
    env = partial(ConstantRewardEnv, terminates=True)
    agent = TD3(env, "td3", n_steps=n_steps, **PROBE_CONFIG).learn(2000)
    expected = [(1 - GAMMA ** (5 - step)) / (1 - GAMMA) for step in range(5)]
    q_values = agent.q_value(np.arange(5)[:, None] / 5, np.zeros((5, 1)))
    np.testing.assert_allclose(q_values, expected, atol=0.15)
    assert agent.metrics[-1]["eval/actual_value"] == pytest.approx(np.mean(expected))


def test_two_learn_calls_equal_one_and_global_generators_are_unchanged():
    generator_states = random.getstate(), np.random.get_state()  # noqa: NPY002
    settings = {"n_envs": 3, "prioritized": True, "eval_every": 300, "eval_episodes": 1}
    one_call = TD3("Pendulum-v1", **SMALL_CONFIG, **settings).learn(700)
    two_calls = TD3("Pendulum-v1", **SMALL_CONFIG, **settings).learn(331)
    two_calls.predict([1, 0, 0])
    assert_trees_equal(get_training_state(two_calls.learn(369)), get_training_state(one_call))
    assert_trees_equal((random.getstate(), np.random.get_state()), generator_states)  # noqa: NPY002


def test_own_loop_matches_learn_bitwise():
    env = gym.make("Pendulum-v1")
    agent = TD3.from_spaces(env.observation_space, env.action_space, seed=4, **SMALL_CONFIG)
    for _ in range(3):
        (seed,) = agent.trainer.collector.get_reset_seeds(np.array([0])).tolist()
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            action = agent.act(observation)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            agent.observe(observation, action, reward, next_observation, terminated, truncated)
            observation = next_observation
    expected = TD3("Pendulum-v1", seed=4, **SMALL_CONFIG).learn(600)
    assert agent.updates > 0
    assert_trees_equal(get_training_state(agent), get_training_state(expected))


@pytest.mark.parametrize(
    ("preset", "settings"), [("td7", {"embedding_size": 8}), ("default", {"precision": "mixed"})]
)
def test_variant_finds_optimal_action(preset, settings):
    rates = {"critic_lr": 3e-3, "actor_lr": 1e-3, "scale_rewards": True, "exploration_noise": 0.3}
    agent = TD3(KnownOptimumEnv, preset, **SMALL_CONFIG | rates | settings).learn(1500)
    actions = agent.trainer.learner.get_latest_snapshot().actor(np.float32([[-0.8], [0.8]]))
    np.testing.assert_allclose(actions[:, 0], [-0.2, 0.6], atol=0.15)


def test_full_policy_averaging_gives_mean_weights_without_changing_learning():
    settings = SMALL_CONFIG | {"eval_episodes": 0}
    plain = TD3("Pendulum-v1", policy_averaging=0, **settings).learn(settings["learning_starts"])
    actors = []
    for _ in range(5):
        plain.learn(plain.config.block_size)
        actors.append(plain.trainer.schedule.get_eval_policy())
    averaged = TD3("Pendulum-v1", policy_averaging=1, **settings).learn(plain.steps)
    for index, node in enumerate(averaged.trainer.schedule.get_eval_policy().nodes):
        histories = zip(*(actor.nodes[index].weights for actor in actors), strict=True)
        for weight, history in zip(node.weights, histories, strict=True):
            np.testing.assert_allclose(weight, np.mean(history, axis=0), atol=1e-6)
    assert_trees_equal(get_replay_columns(averaged), get_replay_columns(plain))
