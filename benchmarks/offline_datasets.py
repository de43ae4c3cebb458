"""The datasets of the offline benchmarks. Each is written to runs/offline/ on first use."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from control_tasks import TASKS

import td3

CACHE_DIRECTORY = Path("runs/offline")
ROW_COUNT = 50_000
TEST_SEEDS = range(1_000_000, 1_000_020)
MEDIUM_RETURN = 1200  # on Hopper, where an expert's is about 3,000
SNAPSHOT_STEPS = {
    "hopper": range(6000, 70_001, 4000),
    "reactor": np.geomspace(1100, 10_000, 14).astype(int),
    "storage": np.geomspace(1100, 10_000, 14).astype(int),
    "pendulum": np.geomspace(1100, 8000, 14).astype(int),
}


@cache
def load_snapshots(task_name):
    """Return the agent at each of the task's `SNAPSHOT_STEPS` in one online run."""
    paths = {step: CACHE_DIRECTORY / f"{task_name}-{step}" for step in SNAPSHOT_STEPS[task_name]}
    if not all(path.exists() for path in paths.values()):
        agent = td3.TD3(TASKS[task_name].create_env, eval_episodes=0)
        for step, path in paths.items():
            agent.learn(int(step) - agent.steps).save(path)
    return [td3.TD3.load(path, replay=False) for path in paths.values()]


def create_controller(agent):
    return lambda observation: agent.predict(observation)[0]


@cache
def find_medium_hopper():
    agents, create_env = load_snapshots("hopper"), TASKS["hopper"].create_env
    return min(
        agents, key=lambda a: abs(td3.evaluate(a, create_env, 3).mean_return - MEDIUM_RETURN)
    )


def select_snapshot(task_name, seed):
    agents = load_snapshots(task_name)
    return create_controller(agents[np.random.default_rng(seed).integers(len(agents))])


def create_baseline(task_name, seed):
    return TASKS[task_name].create_baseline()


class Dataset(NamedTuple):
    task_name: str
    create_controller: Callable  # from an episode's seed to its behavior policy
    action_noise: float  # standard deviation, in normalized action units


DATASETS = {
    "reactor-pid": Dataset("reactor", partial(create_baseline, "reactor"), 0),
    "reactor-dither": Dataset("reactor", partial(create_baseline, "reactor"), 0.15),
    "storage-rule": Dataset("storage", partial(create_baseline, "storage"), 0),
    "storage-dither": Dataset("storage", partial(create_baseline, "storage"), 0.3),
    "pendulum-mixed": Dataset("pendulum", partial(select_snapshot, "pendulum"), 0.15),
    "hopper-medium": Dataset("hopper", lambda _: create_controller(find_medium_hopper()), 0.15),
    "hopper-mixed": Dataset("hopper", partial(select_snapshot, "hopper"), 0.15),
}


def run_episode(env, controller, seed, action_noise=0.0):
    """Return one episode as an array for each column of a dataset."""
    (observation, _), space, is_done = env.reset(seed=seed), env.action_space, False
    rng, std, rows = np.random.default_rng(seed), action_noise * (space.high - space.low) / 2, []
    while not is_done:
        action = np.clip(rng.normal(controller(observation), std), space.low, space.high)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((seed, observation, action, reward, next_observation, terminated))
        observation, is_done = next_observation, terminated or truncated
    names = "episode", "observations", "actions", "reward", "next_observations", "terminated"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@cache
def load_dataset(name):
    """Return the dataset `name`, with the environment's action bounds."""
    dataset, path = DATASETS[name], CACHE_DIRECTORY / f"{name}.npz"
    env = TASKS[dataset.task_name].create_env()
    if not path.exists():
        episodes, seeds = [], itertools.count()
        while sum(len(episode["reward"]) for episode in episodes) < ROW_COUNT:
            controller = dataset.create_controller(seed := next(seeds))
            episodes.append(run_episode(env, controller, seed, dataset.action_noise))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]})
    return td3.read_log(path, action_low=env.action_space.low, action_high=env.action_space.high)


def measure_return(task_name, create_controller, action_noise=0.0, gamma=1.0, seeds=TEST_SEEDS):
    """Return the mean discounted return. `create_controller` takes an episode's seed."""
    env = TASKS[task_name].create_env()
    rewards = [run_episode(env, create_controller(s), s, action_noise)["reward"] for s in seeds]
    return float(np.mean([r @ gamma ** np.arange(len(r)) for r in rewards]))
