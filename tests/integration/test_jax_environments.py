"""JAX environments on the host: names, objects, resets and time limits. Nothing here updates."""

import re

import gymnasium
import numpy as np
import pytest
from helpers import COLLECT_ONLY_CONFIG, ROOT, disable_optimizations, get_replay_columns

from td3 import TD3, check_env
from td3.analysis.evaluation import evaluate_baseline, evaluate_random_policy
from td3.collection.noise import NOISE_DECAYS, NOISE_TYPES
from td3.envs.factory import EnvFactory
from td3.envs.metadata import load_trusted_env_factory
from td3.errors import EnvError, SettingError

pytestmark = pytest.mark.slow

COUNTER_ENV, TARGET_ENV = (f"{ROOT}/tests/jax_envs.py:{x}Env" for x in ("Counter", "Target"))
HOST_CONFIG = COLLECT_ONLY_CONFIG | {"compiled_loop": False}


def test_host_trainer_links_transitions_only_within_episodes():
    columns = get_replay_columns(TD3(COUNTER_ENV, n_envs=4, **HOST_CONFIG).learn(200))
    (ids, steps, _), (next_ids, next_steps, _) = (
        columns[name].T for name in ("observation", "next_observation")
    )
    assert (next_ids == ids).all() and (next_steps == steps + 1).all()
    assert ((columns["discount"] == 0) == ((ids < 0.5) & (next_steps == 3))).all()
    assert set(next_steps[:-4][columns["successor"][:-4] < 0]) == {3, 5}


def test_functional_pendulum_matches_gymnasium_step():
    reference = gymnasium.make("phys2d/Pendulum-v0")
    reference.reset()
    with EnvFactory("phys2d/Pendulum-v0").open_envs() as envs:
        ((cosine, sine, velocity),) = envs.reset_envs(lambda indices: indices + 3)
        step = envs.step(np.float32([[0.5]]))
    reference.unwrapped.state = np.float32([np.arctan2(sine, cosine), velocity])
    observation, reward, *_ = reference.step(np.float32([1.0]))
    np.testing.assert_allclose(step.next_observation[0], observation, atol=1e-5)
    assert (step.reward[0], envs.time_limit) == (pytest.approx(reward, rel=1e-5), 200)


def test_vector_instance_sets_n_envs_and_time_limit():
    envs = gymnasium.make_vec("phys2d/Pendulum-v0", 3, max_episode_steps=7)
    agent = TD3(envs, **HOST_CONFIG).learn(1000)
    assert (agent.config.n_envs, agent.metrics[0]["train/length"]) == (3, 7)


def test_python_wrapper_is_not_bypassed():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("phys2d/Pendulum-v0"), lambda _: 9.0)
    assert set(get_replay_columns(TD3(env, **COLLECT_ONLY_CONFIG).learn(5))["reward"]) == {9}


def test_brax_training_wrappers_are_replaced():
    from brax import envs

    env = envs.create("fast", episode_length=8, action_repeat=2, batch_size=2)
    columns = get_replay_columns(TD3(env, **HOST_CONFIG).learn(16))
    assert (columns["discount"] > 0).all()  # Brax reports its time limit as done
    assert np.flatnonzero(columns["successor"] < 0).tolist() == [6, 7, 14, 15]
    assert columns["next_observation"][6:8].any() and not columns["observation"][8:10].any()
    with pytest.raises(EnvError, match="Remove the AutoResetWrapper"):
        TD3(envs.Wrapper(env), **HOST_CONFIG)


@disable_optimizations()
def test_playground_task_runs_by_name_with_overrides(tmp_path):
    metadata = {"name": "mujoco_playground:CartpoleBalance", "kwargs": {"episode_length": 6}}
    with load_trusted_env_factory(metadata, tmp_path).open_envs() as envs:
        result = evaluate_baseline(lambda observation: 0 * observation[:1], envs, range(2), 100)
    assert result.lengths == [6, 6] and 5.5 < result.mean_return <= 6  # the pole starts upright
    assert result.returns[0] != result.returns[1] and result.info["reward/upright"] > 0.99
    with pytest.raises(EnvError, match="CartpoleBalance"):
        TD3("mujoco_playground:CartpoleBalanc")


def test_diverged_physics_terminates_with_finite_values():
    with EnvFactory(TARGET_ENV, {"diverges": True}).open_envs() as envs:
        result = evaluate_random_policy(envs, range(2), 100)
    assert result.lengths == [3, 3] and np.isfinite(result.returns).all()


@pytest.mark.parametrize("initial_state", [np.zeros(3, np.int32), np.zeros((1, 3), np.float32)])
def test_state_whose_type_changes_is_reported(initial_state):
    options = {
        "initial": lambda rng: initial_state,
        "transition": lambda state, action, rng: action,
        "observation": lambda state, rng: state.reshape(3),
    }
    message = r"state is \w+\[.*3\] after a reset, but float32\[3\] after a step"
    assert re.search(message, check_env(COUNTER_ENV, options).findings[-1].text)


def test_check_suggests_the_host_trainer_for_history():
    options = {  # the action is observed one step late
        "transition": lambda state, action, rng: state.at[0].set(state[2]).at[2].set(action[0]),
        "observation": lambda state, rng: state.at[1:].set(0),
        "max_episode_steps": 50,
    }
    flags = check_env(COUNTER_ENV, options).flags
    assert re.search(r"--history-length \d+ --compiled-loop false$", flags)


def test_check_suggests_the_host_trainer_only_for_discrete_observations():
    options = {
        "observation_space": gymnasium.spaces.Discrete(6),
        "observation": lambda state, rng: state[1].astype(int),
    }
    assert check_env(COUNTER_ENV, options).flags.endswith("--compiled-loop false")
    assert "--compiled-loop" not in check_env(COUNTER_ENV).flags


def test_check_reports_non_finite_reward():
    (*_, finding) = check_env(COUNTER_ENV, {"failure_step": 2}).findings
    assert finding.level == "error" and "reward is nan" in finding.text


@pytest.mark.parametrize(
    "settings",
    [{"history_length": 2}, {"prioritized": True}, {"action_rate_limit": 0.1}, {"buffer_size": 1}],
)
def test_compiled_loop_rejects_unsupported_setting_by_name(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        TD3(COUNTER_ENV, **settings)


@pytest.mark.parametrize("kind", NOISE_TYPES)
def test_noise_decays_match_autocorrelation_of_host_noise(kind):
    noise, rng = NOISE_TYPES[kind](2000, 1), np.random.default_rng(0)
    samples, lags = np.hstack([noise.sample_noise(rng) for _ in range(300)]), [1, 3, 10, 30, 100]
    expected = [np.mean(samples[:, lag:] * samples[:, :-lag]) for lag in lags]
    actual = np.mean(np.array(NOISE_DECAYS[kind])[:, None] ** lags, axis=0)
    np.testing.assert_allclose(actual, expected, atol=0.05)
