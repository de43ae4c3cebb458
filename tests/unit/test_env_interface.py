"""Errors for environments that do not have the Gymnasium interface, and the fixes they suggest."""

import re
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import ConstantRewardEnv, LegacyResetEnv, LegacyStepEnv
from gymnasium import wrappers
from helpers import COLLECT_ONLY_CONFIG

from td3 import TD3
from td3.errors import EnvError

OLD_GYM_SOURCE = """\
import gym
from gym import spaces

class Tank(gym.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        return [0.0], 1.0, False, True, {}
"""


class PlainClass:
    def reset(self):
        return [0.0]

    def step(self, action):
        return [0.0], 1.0, False


def collect_steps(env, **options):
    return TD3(env, **COLLECT_ONLY_CONFIG, **options).learn(3).steps


def get_error_message(env, **options):
    with pytest.raises(EnvError) as error:
        collect_steps(env, **options)
    return str(error.value)


@pytest.mark.parametrize("has_time_limit", [False, True])
@pytest.mark.parametrize("env_class", [LegacyResetEnv, LegacyStepEnv])
def test_old_gym_api_error_has_working_template(env_class, has_time_limit):
    message = get_error_message(wrappers.TimeLimit(env_class(), 9) if has_time_limit else env_class)
    assert "old Gym API" in message
    assert collect_steps(instantiate_template(message)) == 3


def test_plain_class_error_has_working_template():
    message = get_error_message(PlainClass)
    assert "no observation_space or action_space" in message
    assert collect_steps(instantiate_template(message)) == 3


def instantiate_template(message):
    """Execute the class definition in `message`, with values for its placeholders."""
    namespace = {"gymnasium": gym, "low": -1, "high": 1, "shape": (1,), "observation": [0.0]}
    namespace |= {"reward": 1.0, "terminated": False, "truncated": False, "info": {}}
    exec(textwrap.dedent(message[message.index("  class MyEnv") :]), namespace)
    return namespace["MyEnv"]()


def test_old_gym_import_error_has_working_replacements(working_directory):
    Path("tank.py").write_text(source := OLD_GYM_SOURCE)
    for old, new in re.findall(r"`(.+?)` to `(.+?)`", get_error_message("tank.py:Tank")):
        source = source.replace(old, new)
    Path("tank.py").write_text(source)
    assert collect_steps("tank.py:Tank") == 3


def test_list_of_one_box_error_suggests_the_box():
    env = ConstantRewardEnv()
    env.action_space = [box := gym.spaces.Box(-1, 1, (2,))]
    message = get_error_message(env)
    assert f"contains {box}. Set action_space to that space" in message and "DQN" not in message
    env.action_space = box
    assert collect_steps(env) == 3


def create_wrapped_env(wrapper, position):
    """Return Pendulum with the wrapper named `wrapper` at `position`."""
    if position == "around_vector":
        return getattr(wrappers.vector, wrapper)(gym.make_vec("Pendulum-v1", 2))
    if position == "single":
        return wrappers.ClipReward(getattr(wrappers, wrapper)(gym.make("Pendulum-v1")), -np.inf, 0)
    vector_kwargs = {"context": "spawn"} if position == "async" else None
    return gym.make_vec("Pendulum-v1", 1, position, vector_kwargs, [getattr(wrappers, wrapper)])


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize(
    "position", ["single", "around_vector", "sync", pytest.param("async", marks=pytest.mark.slow)]
)
def test_wrapper_with_running_statistics_is_rejected(wrapper, position):
    env = create_wrapped_env(wrapper, position)
    assert re.match(f"Remove the .*{wrapper}", get_error_message(env))
    env.close()


def test_one_instance_cannot_serve_several_envs():
    env = ConstantRewardEnv()
    for source in (env, lambda: env):
        assert "only one instance" in get_error_message(source, n_envs=2)
