"""Small plants for the tests of evaluation, reports and the history check."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TankEnv(gym.Env):
    """A tank whose inflow arrives `dead_time` steps after it is commanded."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(0, 1, (1,))

    def __init__(self, dead_time=0, noise=0.0):
        self.dead_time, self.noise = dead_time, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.step_count = self.np_random.uniform(0.5, 2), 0
        self.inflows = deque([0.0] * self.dead_time)
        return self.observe(), {}

    def observe(self):
        return np.float32([self.level + self.np_random.normal(0, self.noise)])

    def step(self, action):
        self.inflows.append(float(action[0]))
        self.level += 0.2 * self.inflows.popleft() - 0.1 * self.level**0.5
        self.level, self.step_count = max(self.level, 0.0), self.step_count + 1
        return self.observe(), -abs(self.level - 1), False, self.step_count == 100, {}


class SwitchedTankEnv(TankEnv):
    action_space = spaces.Dict(flow=spaces.Box(0, 1, (1,)), pump=spaces.Discrete(2))

    def step(self, action):
        return super().step(action["flow"] * action["pump"])


class HeaterEnv(gym.Env):
    """Runs 6 steps. The temperature in `info` is 300 plus the power, while the switch is on."""

    observation_space = spaces.Dict(clock=spaces.Box(0, 6, (1,)), limit=spaces.Box(0, 10, (1,)))
    action_space = spaces.Dict(power=spaces.Box(0, 10, (1,)), switch=spaces.Discrete(2))

    def __init__(self, ambient=300.0):
        self.ambient, self.metadata = ambient, {"action_names": ["power_kw", "switch"]}

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observe(), {}

    def observe(self):
        return {"clock": np.float32([self.step_count]), "limit": np.float32([8])}

    def step(self, action):
        heat, self.step_count = float(action["power"][0] * action["switch"]), self.step_count + 1
        return (
            self.observe(),
            heat,
            False,
            self.step_count == 6,
            {"temperature": self.ambient + heat},
        )


def alternate_power(observation):
    """A baseline for HeaterEnv, whose power is 0, 8, 0, 8, 0, 8."""
    return {"power": observation["limit"] * (observation["clock"] % 2), "switch": 1}


def create_pendulum_without_velocity():
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda observation: observation[:2], spaces.Box(-1, 1, (2,))
    )
