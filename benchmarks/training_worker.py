"""One training run of td3 or a peer. Each request trains to the next evaluation."""

import itertools
import runpy
import time

import gymnasium as gym
from learners import create_learner
from timing import measure_seconds
from workers import BENCHMARK_DIRECTORY, serve_requests


def create_env(name, kwargs):
    """`name` is a Gymnasium id, or "file.py:Class" relative to the repository root."""
    path, _, class_name = name.rpartition(":")
    if path.endswith(".py"):
        return runpy.run_path(BENCHMARK_DIRECTORY.parent / path)[class_name](**kwargs)
    return gym.make(name, **kwargs)


def compute_mean_return(predict, env, episode_count):
    total_reward = 0.0
    for seed in range(episode_count):
        observation, state, is_done = env.reset(seed=seed)[0], None, False
        while not is_done:
            action, state = predict(observation, state)
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward += float(reward)
            is_done = terminated or truncated
    return total_reward / episode_count


def serve_evaluations(
    start_time, library, env, seed, settings, eval_interval, episode_count=5, env_kwargs=None
):
    """Yield (seconds, steps, mean return). Seconds count from `start_time`, without evaluation."""
    learner = create_learner(library, create_env(env, env_kwargs or {}), seed, settings)
    seconds = time.time() - start_time
    eval_env = create_env(env, env_kwargs or {})
    yield learner.info
    for steps in itertools.count(eval_interval, eval_interval):
        seconds += measure_seconds(learner.learn, eval_interval)
        yield seconds, steps, compute_mean_return(learner.predict, eval_env, episode_count)


if __name__ == "__main__":
    serve_requests(serve_evaluations)
