"""The environment of the format-1 fixture `two-images`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TwoImageEnv(gym.Env):
    """Two images of different sizes, whose layers Keras interleaved in its list of weights."""

    observation_space = spaces.Dict(
        first=spaces.Box(0, 255, (8, 10, 1), np.uint8),
        second=spaces.Box(0, 255, (8, 8, 1), np.uint8),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = {
            key: self.np_random.integers(256, size=space.shape, dtype=np.uint8)
            for key, space in self.observation_space.items()
        }
        return self.observation, {}

    def step(self, action):
        return self.observation, -float(action[0] ** 2), True, False, {}
