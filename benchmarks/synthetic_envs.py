"""Environments with a known cost per step, for measuring the code around them."""

import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

OBSERVATION_DIM, ACTION_DIM, EPISODE_LENGTH = 17, 6, 1000  # as in HalfCheetah-v5
TABLE_LENGTH = 61


class TrivialEnv(gym.Env):
    """Returns rows of a table of random observations, in less than a microsecond per step."""

    action_space = Box(-1, 1, (ACTION_DIM,))

    def __init__(self, observation_dim=OBSERVATION_DIM):
        self.observation_space = Box(-1, 1, (observation_dim,))
        table = np.random.default_rng(0).uniform(-1, 1, (TABLE_LENGTH, observation_dim))
        self.observations = list(table.astype(np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observations[0], {}

    def step(self, action):
        self.step_count += 1
        index, truncated = self.step_count % TABLE_LENGTH, self.step_count == EPISODE_LENGTH
        return self.observations[index], index / TABLE_LENGTH, False, truncated, {}


class CpuBoundEnv(TrivialEnv):
    """Uses `step_seconds` of CPU time in Python code in each step."""

    def __init__(self, step_seconds):
        super().__init__()
        self.step_seconds = step_seconds

    def step(self, action):
        end_time = time.thread_time() + self.step_seconds
        while time.thread_time() < end_time:
            pass
        return super().step(action)


class SleepingPendulum(gym.Wrapper):
    """Pendulum-v1 that sleeps for `step_seconds` in each step, like a remote simulator."""

    def __init__(self, step_seconds):
        super().__init__(gym.make("Pendulum-v1"))
        self.step_seconds = step_seconds

    def step(self, action):
        time.sleep(self.step_seconds)
        return super().step(action)


class TrivialVectorEnv(gym.vector.VectorEnv):
    """A NumPy vector environment whose episodes last 100 to 199 steps, depending on the index.

    Attributes:
        step_seconds: The total time spent in `step`.
        transition_count: The number of `step` calls, times `num_envs`.
    """

    single_observation_space = Box(-1, 1, (OBSERVATION_DIM,))
    single_action_space = TrivialEnv.action_space

    def __init__(self, num_envs, autoreset_mode):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": autoreset_mode}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.table = np.array(TrivialEnv().observations)
        self.episode_lengths = 100 + np.arange(num_envs) % 100
        self.step_counts, self.all_envs = np.zeros(num_envs, int), np.ones(num_envs, bool)
        self.step_seconds, self.transition_count = 0.0, 0

    def get_observations(self):
        return self.table[(self.step_counts + self.episode_lengths) % TABLE_LENGTH]

    def reset(self, *, seed=None, options=None):
        self.step_counts[(options or {}).get("reset_mask", self.all_envs)] = 0
        return self.get_observations(), {}

    def step(self, actions):
        start_time, mode = time.perf_counter(), self.metadata["autoreset_mode"]
        self.step_counts += 1
        if mode is AutoresetMode.NEXT_STEP:
            self.step_counts[self.step_counts > self.episode_lengths] = 0
        observations, truncated = self.get_observations(), self.step_counts == self.episode_lengths
        rewards = observations[:, 0] * actions[:, 0]
        info = {"error": np.abs(rewards), "_error": self.all_envs}
        if mode is AutoresetMode.SAME_STEP and truncated.any():
            info |= {"final_obs": observations, "final_info": info.copy()}
            info |= {"_final_obs": truncated, "_final_info": truncated}
            observations, _ = self.reset(options={"reset_mask": truncated})
            observations[truncated] *= 0.5  # never equal to the final observation
        self.transition_count += self.num_envs
        self.step_seconds += time.perf_counter() - start_time
        return observations, rewards, ~self.all_envs, truncated, info


class PointEnv(gym.Env):
    """Move a point in [-1, 1]² to the origin in 20 steps. Zero actions return about -15."""

    action_space = Box(-1, 1, (2,))
    observation_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-1, 1, 2), 0
        return self.get_observation(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        self.step_count += 1
        return self.get_observation(), self.get_reward(), False, self.step_count == 20, {}

    def get_observation(self):
        return self.position.astype(np.float32)

    def get_reward(self):
        return -float(np.linalg.norm(self.position))


class PointImageEnv(PointEnv):
    """PointEnv, observed as an 8×8 square in a 48×48 image."""

    observation_space = Box(0, 255, (48, 48, 3), np.uint8)
    background = np.random.default_rng(0).integers(64, size=(48, 48, 3), dtype=np.uint8)

    def get_observation(self):
        image, (row, column) = self.background.copy(), np.rint(20 * (self.position + 1)).astype(int)
        image[row : row + 8, column : column + 8] = 255, 128, 0
        return image


class ChangingBackgroundEnv(PointEnv):
    """PointEnv, observed as a white 6×6 square on 48×48 gray noise that is new in each episode."""

    observation_space = Box(0, 255, (48, 48), np.uint8)

    def get_observation(self):
        if not self.step_count:
            self.background = self.np_random.integers(256, size=(48, 48), dtype=np.uint8)
        image, (row, column) = self.background.copy(), np.rint(21 * (self.position + 1)).astype(int)
        image[row : row + 6, column : column + 6] = 255
        return image


class PointGoalEnv(PointEnv):
    """PointEnv as a goal environment, with a reward of -1 unless the goal is within 0.1."""

    observation_space = Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), PointEnv.observation_space)
    )
    goal = np.zeros(2, np.float32)

    def get_observation(self):
        position = super().get_observation()
        return {"observation": position, "achieved_goal": position, "desired_goal": self.goal}

    def get_reward(self):
        return float(self.compute_reward(self.position, self.goal, {}))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.1)
