"""When updates run, and which policy TD7's checkpoints select."""

from functools import partial

import numpy as np
import pytest
from envs import ConstantRewardEnv, KnownOptimumEnv
from gymnasium.spaces import Box
from helpers import COLLECT_ONLY_CONFIG, SMALL_CONFIG

from td3 import TD3
from td3.inference.graph import GraphNode, InferenceGraph
from td3.training.schedules import MULTIPLE_EPISODES_START

pytestmark = pytest.mark.backend


@pytest.mark.slow
@pytest.mark.parametrize("n_envs", [1, 6])
def test_updates_per_transition_are_independent_of_n_envs(n_envs):
    settings = {"n_envs": n_envs, "updates_per_step": 0.25, "block_size": 5}
    agent = TD3(ConstantRewardEnv, "td3", **SMALL_CONFIG, **settings).learn(300)
    assert (agent.steps, agent.updates) == (300, 50)


def test_td7_keeps_policy_with_best_minimum_return():
    agent = TD3(ConstantRewardEnv, "td7", buffer_size=10, learning_starts=0)
    schedule = agent.trainer.schedule
    assert schedule.record_episode_return(100, "first")
    agent.state.step_count = MULTIPLE_EPISODES_START
    assert schedule.record_episode_return(50, "worse")
    assert (schedule.policy, schedule.best_min_return) == ("first", 90)
    assert [schedule.record_episode_return(x, "erratic") for x in (500, 80)] == [False, True]
    has_ended = [schedule.record_episode_return(95, "steady") for _ in range(20)]
    assert has_ended == [False] * 19 + [True]
    assert (schedule.policy, schedule.best_min_return) == ("steady", 95)


@pytest.mark.slow
def test_td7_updates_only_between_episodes():
    update_counts = []
    agent = TD3(partial(ConstantRewardEnv, length=70), "td7", **SMALL_CONFIG, block_size=5)
    agent.learn(280, lambda agent: update_counts.append(agent.updates))
    assert (np.flatnonzero(np.diff(update_counts)) + 2).tolist() == [140, 210, 280]
    assert agent.updates == 180


@pytest.mark.slow
def test_td7_assesses_endless_episode_in_segments():
    settings = SMALL_CONFIG | {"eval_max_steps": 100, "block_size": 5}
    agent = TD3.from_spaces(Box(0, 1), Box(-1, 1), "td7", **settings)
    for step_index in range(500):
        agent.observe([0], [0], step_index // 100 - 5, [0], False, False)
    assert agent.trainer.schedule.best_min_return == -100


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpoint_better", [False, True])
def test_td7_predicts_with_better_of_checkpoint_and_actor(is_checkpoint_better, tmp_path):
    settings = SMALL_CONFIG | COLLECT_ONLY_CONFIG | {"eval_episodes": 5, "eval_every": 10}
    agent = TD3(KnownOptimumEnv, "td7", **settings)
    actor_action = agent.predict([1])[0]
    # The optimal action is 0.2 + 0.5 x. The untrained actor is near 0, which is better than -1.
    kernel, bias = (0.5, 0.2) if is_checkpoint_better else (0, -1)
    node = GraphNode("dense", (0,), (np.float32([[kernel]]), np.float32([bias])))
    # No episode can exceed this return, so the checkpoint is never replaced.
    agent.trainer.schedule.record_episode_return(1.0, InferenceGraph((node,)))
    assert agent.predict([1])[0] == pytest.approx(kernel + bias)

    agent.learn(10, out=tmp_path / "run")

    expected = pytest.approx(0.7 if is_checkpoint_better else actor_action)
    assert agent.predict([1])[0] == expected
    assert TD3.load(tmp_path / "run").predict([1])[0] == expected
    assert TD3.load(tmp_path / "run", best=True).predict([1])[0] == expected
    assert (agent.metrics[-1]["eval/return"] > -1e-9) == is_checkpoint_better


@pytest.mark.parametrize(
    ("env", "other_env", "other_kwargs"),
    [
        ("Pendulum-v1", "Pendulum-v1", {"g": 2.0}),
        (ConstantRewardEnv, ConstantRewardEnv, {"reward": -1.0}),
        (ConstantRewardEnv(), ConstantRewardEnv(reward=-1.0), None),
    ],
)
def test_set_env_resets_td7_threshold_only_for_different_environment(env, other_env, other_kwargs):
    agent = TD3(env, "td7", **COLLECT_ONLY_CONFIG)
    schedule = agent.trainer.schedule
    schedule.record_episode_return(100, "first")
    agent.set_env(env)
    schedule.record_episode_return(-500, "second")
    assert (schedule.policy, schedule.best_min_return) == ("first", 100)
    agent.set_env(other_env, other_kwargs)
    schedule.record_episode_return(-500, "second")
    assert (schedule.policy, schedule.best_min_return) == ("second", -500)
