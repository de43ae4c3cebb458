"""A continuing task that terminates on a limit: an unstable first-order system."""

import gymnasium as gym
import numpy as np

POLE, INPUT_GAIN = 1.1, 0.3
EPISODE_STEPS = 200


class UnstableRegulator(gym.Env):
    """x ← 1.1 x + 0.3 a. Every reward is negative, and |x| > 1 terminates with a reward of -10."""

    def __init__(self):
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.uniform(-0.5, 0.5), 0
        return np.float32([self.state]), {}

    def step(self, action):
        self.state = POLE * self.state + INPUT_GAIN * float(action[0])
        self.step_count += 1
        terminated = abs(self.state) > 1
        reward = -10.0 if terminated else -0.05 - 0.9 * abs(self.state)
        return np.float32([self.state]), reward, terminated, self.step_count >= EPISODE_STEPS, {}


class DeadbeatController:
    """Drives the state to 0 in the fewest steps, which is optimal."""

    def __call__(self, observation):
        return np.clip(-POLE / INPUT_GAIN * observation, -1, 1)
