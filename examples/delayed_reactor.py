"""The reactor with the imperfections of a real plant: dead time and sensor noise.

Its valve may move 5 K per step, and its temperature must stay at or below 348 K, even when the set
point is higher. The environment enforces neither limit. docs/controllers.md trains a policy for it.
"""

from collections import deque

import gymnasium as gym
import numpy as np
from reactor import PID, Reactor

RATE_LIMIT = 5.0  # K per step
TEMPERATURE_LIMIT = 348.0  # K
INITIAL_JACKET_TEMPERATURE = 300.0  # K
DROPOUT_START_STEP = 40


class DelayedReactor(Reactor):
    """Observes noisy concentration and temperature. `info` has the true temperature.

    For `dropout_steps` steps of each episode, the temperature sensor fails and reads 0 K.
    """

    def __init__(self, dead_steps=2, noise_kelvin=0.2, dropout_steps=0):
        super().__init__()
        self.dead_steps, self.noise_kelvin = dead_steps, noise_kelvin
        self.dropout_range = range(DROPOUT_START_STEP, DROPOUT_START_STEP + dropout_steps)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
        self.metadata = {
            "observation_names": ["concentration", "sensor", "set_point", "error", "feed"],
            "action_names": ["jacket"],
        }

    def reset(self, *, seed=None, options=None):
        self.delayed_actions = deque([[INITIAL_JACKET_TEMPERATURE]] * self.dead_steps)
        return super().reset(seed=seed)

    def step(self, action):
        self.delayed_actions.append(action)
        *result, info = super().step(self.delayed_actions.popleft())
        return *result, info | {"temperature": self.temperature}

    def get_observation(self):
        concentration_noise, temperature_noise = self.np_random.normal(
            0, [0.002, self.noise_kelvin]
        )
        if self.step_count in self.dropout_range:
            temperature_noise = -self.temperature
        noise = [concentration_noise, temperature_noise, 0, -temperature_noise, 0]
        return super().get_observation() + np.float32(noise)


class LimitedPID(PID):
    """Obeys the rate limit, and caps its set point below the temperature limit.

    The gains and the cap are the best of a grid search with no violation, on episodes that
    `td3 eval` does not use.
    """

    def __init__(
        self, gain=2.5, integral_minutes=1.5, derivative_minutes=0.12, max_set_point=340.0
    ):
        super().__init__(gain, integral_minutes, derivative_minutes)
        self.max_set_point, self.jacket_temperature = max_set_point, INITIAL_JACKET_TEMPERATURE

    def __call__(self, observation):
        concentration, sensor, set_point, _, feed = observation
        error = min(set_point, self.max_set_point) - sensor
        (requested,) = super().__call__([concentration, sensor, set_point, error, feed])
        self.jacket_temperature += np.clip(
            requested - self.jacket_temperature, -RATE_LIMIT, RATE_LIMIT
        )
        return [self.jacket_temperature]
