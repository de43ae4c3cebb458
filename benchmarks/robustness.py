"""Train the `default` preset with faulty, offset or redundant inputs, beside the clean task.

    python benchmarks/robustness.py [CASE ...] [--seeds 100 101 102]

A fault occurs once, in training only. Returns are means of 20 episodes.
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
from control_tasks.storage import StorageSite

from td3 import TD3, evaluate

FAULT_STEP = 1500
OFFSET = 1.7e9
NOISE_FEATURE_COUNT = 40


class SingleFault(gym.Wrapper):
    """Replaces the last feature or the reward of one step."""

    def __init__(self, env, reading=None, reward=None):
        super().__init__(env)
        self.reading, self.reward, self.step_count = reading, reward, 0

    def step(self, action):
        observation, reward, *result = self.env.step(action)
        self.step_count += 1
        if self.step_count == FAULT_STEP:
            observation[-1], reward = self.reading or observation[-1], self.reward or reward
        return observation, reward, *result


def create_pendulum(**fault):
    return SingleFault(gym.make("Pendulum-v1"), **fault)


def create_offset_pendulum():
    space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda observation: np.float64(observation) + OFFSET, space
    )


def create_storage_with_noise_features():
    env = StorageSite()

    def append_noise(observation):
        return np.float32([*observation, *env.np_random.normal(size=NOISE_FEATURE_COUNT)])

    size = env.observation_space.shape[0] + NOISE_FEATURE_COUNT
    return gym.wrappers.TransformObservation(
        env, append_noise, gym.spaces.Box(-np.inf, np.inf, (size,))
    )


# The training environment, the test environment and the steps.
CASES = {
    "clean": (create_pendulum, create_pendulum, 5000),
    "reading": (partial(create_pendulum, reading=-9999), create_pendulum, 5000),
    "reward": (partial(create_pendulum, reward=-1e4), create_pendulum, 5000),
    "offset": (create_offset_pendulum, create_offset_pendulum, 5000),
    "noise-features": (*[create_storage_with_noise_features] * 2, 15_000),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        create_env, create_test_env, steps = CASES[name]
        agents = (TD3(create_env, seed=s, eval_episodes=0).learn(steps) for s in arguments.seeds)
        returns = [evaluate(agent, create_test_env, episodes=20).mean_return for agent in agents]
        print(f"{name}: {'; '.join(f'{value:.0f}' for value in returns)}", flush=True)


if __name__ == "__main__":
    main()
