"""Small environments with derivable optima, and others that deviate from the Gymnasium API."""

import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class ConstantRewardEnv(gym.Env):
    """Returns a constant reward, so Q is a geometric series. With length=-1 no episode ends."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=5, terminates=False, reward=1.0):
        self.length, self.terminates, self.reward = length, terminates, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_number = 0
        return self.observe(), {}

    def observe(self):
        # Termination must be predictable from the observation. Truncation must not.
        return np.float32([self.step_number / self.length if self.terminates else 0])

    def step(self, action):
        self.step_number += 1
        is_done = self.step_number == self.length
        return (
            self.observe(),
            self.reward,
            is_done and self.terminates,
            is_done and not self.terminates,
            {},
        )


class StepCounterEnv(gym.Env):
    """The observation is (episode, step), in one array that is modified in place."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=4):
        self.length, self.state = length, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        is_done, step = self.state[1] == self.length, float(self.state[1])
        info = {"cost": 2 * step, "is_success": is_done, "label": "text"}
        return (
            self.state,
            step,
            is_done and self.state[0] % 2 == 0,
            is_done and self.state[0] % 2 == 1,
            info,
        )


class KnownOptimumEnv(gym.Env):
    """One-step episodes. The optimal action is linear in `x`, which the observation encodes."""

    def __init__(self, low=(-1.0,), high=(1.0,), dtype="float32", reward_unit=1.0, delay=0.0):
        low, high = np.array(low, dtype), np.array(high, dtype)
        self.action_space = spaces.Box(low, high, dtype=dtype)
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_range = np.where(high > low, high - low, 1)
        self.reward_unit, self.delay = reward_unit, delay

    def get_optimal_action(self):
        return self.action_space.low + (0.6 + 0.25 * self.x) * (
            self.action_space.high - self.action_space.low
        )

    def compute_error(self, action):
        return (action - self.get_optimal_action()) / self.action_range

    def observe(self):
        return np.float32([self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        assert action.dtype == self.action_space.dtype and self.action_space.contains(action)
        time.sleep(self.delay)
        return (
            self.observe(),
            -self.reward_unit * float(np.sum(self.compute_error(action) ** 2)),
            True,
            False,
            {},
        )


class RawUnitsEnv(KnownOptimumEnv):
    """Features near 1e6, 0.01 and 42. Action bounds are offset; one has low = high."""

    def __init__(self, reward_unit=1.0):
        super().__init__([0, 295, 7], [5, 302, 7], reward_unit=reward_unit)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def observe(self):
        return np.array([1e6 + 1e4 * self.np_random.normal(), 0.01 + 0.001 * self.x, 42.0])


class NestedSpacesEnv(KnownOptimumEnv):
    """Nested observations with keys in random order, and a float64 action of shape (2, 3)."""

    def __init__(self):
        super().__init__(np.full((2, 3), -0.1), np.full((2, 3), 0.7), "float64")
        pair = spaces.Tuple([spaces.Box(-1, 1, (2, 1)), spaces.MultiDiscrete([2, 3])])
        self.observation_space = spaces.Dict(
            side=spaces.Discrete(2, start=3), size=spaces.Box(0, 1, ()), pair=pair
        )

    def observe(self):
        pair = (self.np_random.uniform(-1, 1, (2, 1)), [1, 2])
        items = [("side", 3 + int(self.x > 0)), ("size", abs(self.x)), ("pair", pair)]
        return {items[index][0]: items[index][1] for index in self.np_random.permutation(3)}


class NonArrayOutputEnv(KnownOptimumEnv):
    """Returns the observation as a list, the reward as an array, and info as None."""

    def reset(self, seed=None):
        return list(super().reset(seed=seed)[0]), None

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return list(observation), np.float32([reward]), np.True_, 0, None


class FaultInjectionEnv(ConstantRewardEnv):
    """Fails once, in call number `fault_step` of `step`."""

    def __init__(self, fault="exception", fault_step=500):
        super().__init__(length=7)
        self.fault, self.remaining_steps = fault, fault_step

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.remaining_steps -= 1
        if self.remaining_steps == 0:
            if self.fault == "exception":
                raise ZeroDivisionError("singular matrix")
            if self.fault == "sys_exit":
                sys.exit(0)
            if self.fault == "crash":
                os._exit(3)
            observation = observation * np.nan if self.fault == "observation" else observation
            reward = {"reward": np.inf, "vector": np.ones(2)}.get(self.fault, reward)
        return observation, reward, *rest


class CrashOnceEnv(KnownOptimumEnv):
    """If the file `armed` exists, removes it and exits the process, in `step`."""

    def step(self, action):
        if Path("armed").exists():
            try:
                Path("armed").unlink()
                os._exit(3)
            except FileNotFoundError:
                pass
        return super().step(action)


class SingletonEnv(ConstantRewardEnv):
    """Raises if another instance is open."""

    is_open = False

    def __init__(self, **kwargs):
        if SingletonEnv.is_open:
            raise OSError("the port is in use")
        SingletonEnv.is_open = True
        super().__init__(**kwargs)

    def close(self):
        SingletonEnv.is_open = False


class LegacyResetEnv(ConstantRewardEnv):
    def reset(self):
        return self.observe()


class LegacyStepEnv(ConstantRewardEnv):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class NonCompliantEnv(ConstantRewardEnv):
    """Ignores the seed, leaves its observation space, and reports a time limit as termination."""

    def __init__(self):
        super().__init__(length=20, terminates=True)

    def observe(self):
        return np.float32([5 + np.random.default_rng().random()])


class IntegratingController:
    """A stateful baseline for `Pendulum-v1`."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += 0.01
        return [min(2.0, self.total) * np.sign(observation[2])]


class PointGoalEnv(gym.Env):
    """Moves a point on a plane. The reward is 0 within `radius` of the goal, and -1 elsewhere."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length=20, radius=0.08, ends_on_goal=True, cliff=np.inf, goal=None):
        point = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(
            achieved_goal=point, desired_goal=point, observation=spaces.Box(0, np.inf, (2,))
        )
        self.length, self.radius, self.ends_on_goal = length, radius, ends_on_goal
        self.cliff, self.fixed_goal = cliff, goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.goal = goal if self.fixed_goal is None else np.float32(self.fixed_goal)
        self.episode_id, self.step_number = self.np_random.integers(2**20), 0
        return self.observe(), {}

    def observe(self):
        return {
            "observation": np.float32([self.episode_id, self.step_number]),
            "achieved_goal": self.position,
            "desired_goal": self.goal,
        }

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < self.radius) - info["toll"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends_on_goal and np.linalg.norm(achieved_goal - desired_goal) < self.radius

    def step(self, action):
        self.position = self.position + 0.2 * action
        self.step_number += 1
        arguments = self.position, self.goal, {"toll": 1.0}
        terminated = self.compute_terminated(*arguments) or self.position[0] > self.cliff
        truncated = self.step_number == self.length
        return self.observe(), self.compute_reward(*arguments), terminated, truncated, arguments[2]


class ImageTargetEnv(gym.Env):
    """The optimal action is linear in the white column's index, times `sign` if `with_sign`."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, shape=(12, 13, 3), width_axis=1, with_sign=False):
        self.shape, self.width_axis, self.with_sign = tuple(shape), width_axis, with_sign
        self.observation_space = spaces.Box(0, 255, self.shape, np.uint8)
        if with_sign:
            self.observation_space = spaces.Dict(
                camera=self.observation_space, sign=spaces.Box(-1, 1, (1,))
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        image, width = (
            self.np_random.integers(30, size=self.shape, dtype=np.uint8),
            self.shape[self.width_axis],
        )
        column, sign = self.np_random.integers(width), self.np_random.choice([-1, 1])
        np.moveaxis(image, self.width_axis, 0)[column] = 255
        self.optimal_action = 0.8 * (2 * column / (width - 1) - 1) * (sign if self.with_sign else 1)
        self.observation = (
            {"camera": image, "sign": np.float32([sign])} if self.with_sign else image
        )
        return self.observation, {}

    def step(self, action):
        return self.observation, -(float(action[0] - self.optimal_action) ** 2), True, False, {}
