"""Single environments as users write them: units, invalid values, and third-party simulators."""

from functools import partial

import envs
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import COLLECT_ONLY_CONFIG, SMALL_CONFIG, get_replay_columns

from td3 import TD3
from td3.errors import EnvError


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_env",
    [
        partial(envs.RawUnitsEnv, 5e3),
        partial(envs.RawUnitsEnv, 1e-3),
        envs.NestedSpacesEnv,
        envs.NonArrayOutputEnv,
    ],
    ids=["large_rewards", "small_rewards", "nested_spaces", "non_array_outputs"],
)
def test_default_settings_learn_optimal_action(create_env):
    agent, env, errors = TD3(create_env).learn(3000), create_env(), []
    for seed in range(30):
        action, _ = agent.predict(env.reset(seed=seed)[0], deterministic=True)
        assert env.action_space.contains(action)
        errors.append(np.abs(env.compute_error(action)).mean())
    assert np.mean(errors) < 0.04  # of the range; a constant action has an error of 0.08 or more


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", r"observation\[0\] is nan"),
        ("reward", "reward is inf"),
        ("vector", r"reward must be one number.*shape \(2,\)"),
        ("exception", r"step\(\) raised ZeroDivisionError: singular matrix \(envs.py, line"),
    ],
)
def test_env_error_names_step_and_field_and_run_resumes(fault, message, tmp_path):
    with pytest.raises(EnvError, match=f"step 500: {message}"):
        TD3(partial(envs.FaultInjectionEnv, fault), **COLLECT_ONLY_CONFIG).learn(600, out=tmp_path)
    agent = TD3.load(tmp_path, envs.ConstantRewardEnv)
    assert agent.steps == 499
    assert agent.learn(None).steps == 600
    assert all(np.isfinite(column).all() for column in get_replay_columns(agent).values())


def test_error_in_close_does_not_hide_error_in_step(working_directory, run_cli, caplog):
    source = "import envs\nclass Tank(envs.FaultInjectionEnv):\n    def close(self): raise OSError"
    (working_directory / "tank.py").write_text(source)
    exit_status, _, stderr = run_cli("train", "tank.py:Tank", "--out", "run")
    assert exit_status == 1 and "singular matrix" in stderr and "td3 resume run" in stderr
    assert "close() raised OSError" in caplog.text


def test_episode_is_truncated_if_user_resets_instance_between_calls():
    env = envs.StepCounterEnv(length=9)
    agent = TD3(env, **COLLECT_ONLY_CONFIG).learn(2).learn(1)
    env.reset()
    columns = get_replay_columns(agent.learn(2))
    assert columns["observation"].tolist() == [[1, 0], [1, 1], [1, 2], [3, 0], [3, 1]]
    assert columns["successor"].tolist() == [1, 2, -1, 4, -1]


class UnstableSimulation(gym.Wrapper):
    """Makes MuJoCo diverge in step 4 of each episode. The observation is the episode's step."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5", disable_env_checker=True))

    def reset(self, **kwargs):
        self.step_number = 0
        return np.zeros(1, np.float32), self.env.reset(**kwargs)[1]

    def step(self, action):
        self.step_number += 1
        if self.step_number == 4:
            self.unwrapped.data.qvel[:] = 1e12
        return np.float32([self.step_number]), *self.env.step(action)[1:]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_unstable_mujoco_step_is_dropped_and_episode_is_truncated(mode, working_directory):
    pytest.importorskip("mujoco", reason="needs the mujoco extra")
    env = SyncVectorEnv([UnstableSimulation] * 2, autoreset_mode=mode) if mode else None
    agent = TD3(env or UnstableSimulation, n_envs=2, **COLLECT_ONLY_CONFIG).learn(18)
    columns = get_replay_columns(agent)
    assert columns["observation"].ravel().tolist() == [0, 0, 1, 1, 2, 2] * 3
    assert (columns["next_observation"] == columns["observation"] + 1).all()
    assert ((columns["successor"] < 0) == (columns["observation"].ravel() == 2)).all()
    assert columns["discount"].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gym_electric_motor:Cont-CC-PMSM-v0", "gym_electric_motor"),
        ("shimmy:dm_control/cartpole-swingup-v0", "dm_control"),
        ("BipedalWalker-v3", "Box2D"),
        ("Hopper-v5", "mujoco"),
    ],
)
def test_third_party_env_trains_and_is_evaluated(name, module, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip(module, reason=f"{module} is not installed; it may need a compiler")
    agent = TD3(name, **SMALL_CONFIG, eval_every=300, eval_episodes=1, eval_max_steps=100)
    assert agent.learn(300).updates > 0 and np.isfinite(agent.metrics[-1]["eval/return"])
