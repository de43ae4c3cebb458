"""Tasks for the controller features: hidden state, dead time and structured actions."""

from collections import deque

import gymnasium as gym
import numpy as np

from control_tasks.storage import MAX_POWER, PriceThresholdRule, StorageSite


def create_pendulum_without_velocity():
    space = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: x[:2], space)


class DeadTimeTank(gym.Env):
    """A tank with five steps of dead time in its valve. Observes level, set point and error."""

    action_space = gym.spaces.Box(0, 1, (1,))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.set_point = self.np_random.uniform(0.3, 1.5, 2)
        self.valve_positions, self.step_count = deque([0.5] * 5), 0
        return self.get_observation(), {}

    def step(self, action):
        self.valve_positions.append(float(action[0]))
        inflow = 0.2 * self.valve_positions.popleft()
        self.level = max(0.0, self.level + inflow - 0.1 * self.level**0.5)
        reward, self.step_count = -abs(self.set_point - self.level), self.step_count + 1
        if self.step_count % 50 == 0:
            self.set_point = self.np_random.uniform(0.3, 1.5)
        return self.get_observation(), reward, False, self.step_count == 100, {}

    def get_observation(self):
        return np.float32([self.level, self.set_point, self.set_point - self.level])


class TankPI:
    def __init__(self, gain=0.6, integral_steps=20.0):
        self.gain, self.integral_steps, self.integral = gain, integral_steps, 0.0

    def __call__(self, observation):
        valve = 0.5 + self.gain * (observation[2] + self.integral / self.integral_steps)
        self.integral += observation[2] * (0 < valve < 1)
        return [np.clip(valve, 0, 1)]


class SwitchedSite(StorageSite):
    """The storage site, with a continuous battery power and a discrete generator switch."""

    def __init__(self):
        super().__init__()
        power = gym.spaces.Box(-MAX_POWER, MAX_POWER, (1,))
        self.action_space = gym.spaces.Dict(generator=gym.spaces.Discrete(2), power=power)

    def step(self, action):
        return super().step([action["power"][0], action["generator"]])


class SwitchedSiteRule(PriceThresholdRule):
    def __call__(self, observation):
        power, switch = super().__call__(observation)
        return {"generator": int(switch > 0), "power": [power]}


class HiddenLoadHeater(gym.Env):
    """A heated room with a hidden heat loss, and a hidden base load that adds to its cost.

    Both are redrawn each episode, and cause differences in return that no action explains.
    """

    action_space = gym.spaces.Box(0, 1, (1,))
    observation_space = gym.spaces.Dict(
        temperatures=gym.spaces.Box(-np.inf, np.inf, (2,)),
        parameters=gym.spaces.Box(-np.inf, np.inf, (2,)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.set_point = self.np_random.uniform(17, 23, 2)
        self.base_load, self.heat_loss = self.np_random.uniform([0, 0.02], [10, 0.05])
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.temperature += float(action[0]) - self.heat_loss * (self.temperature - 5)
        self.step_count += 1
        error = abs(self.set_point - self.temperature)
        reward = -error - self.base_load
        return self.get_observation(), reward, False, self.step_count == 100, {"error": error}

    def get_observation(self):
        return {
            "temperatures": np.float32([self.temperature, self.set_point]),
            "parameters": np.float32([self.base_load, self.heat_loss]),
        }


def create_heater_without_parameters():
    return gym.wrappers.FilterObservation(HiddenLoadHeater(), ["temperatures"])
