"""Reads a local Minari dataset, which declares its own spaces and episodes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from td3.datasets.dataset import OfflineDataset, compute_predecessor_distances
from td3.datasets.precision import narrow_observations
from td3.datasets.rewards import RewardFunction, compute_rewards
from td3.envs.spaces import Spaces
from td3.errors import DatasetError, EnvError, import_optional
from td3.types import TransitionBatch


def read_minari(path: Path, reward_function: RewardFunction | None) -> OfflineDataset:
    """Read the dataset whose directory or local id is `path`, without creating its environment.

    Raises:
        DatasetError: The dataset is missing, corrupt or empty, or does not declare its spaces.
    """
    minari = import_optional("minari", extra="data")
    directory = path if path.is_dir() else minari.storage.get_dataset_path(path.as_posix())
    data_directory = directory / "data" if (directory / "data").is_dir() else directory
    try:
        check_declared_spaces(data_directory / "metadata.json")
        dataset = minari.MinariDataset(data_directory)
        spaces = Spaces(dataset.observation_space, dataset.action_space)
        episodes = [
            convert_episode(episode, spaces, reward_function)
            for episode in dataset.iterate_episodes()
        ]
    except DatasetError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AssertionError) as error:
        raise DatasetError(
            f"This is neither a file nor a valid Minari dataset: {error!r}"
        ) from error
    if not episodes:
        raise DatasetError("The Minari dataset has no episodes.")
    transitions = narrow_observations(
        TransitionBatch(*map(np.concatenate, zip(*episodes, strict=True)))
    )
    summary = (
        f"Read {path}: {len(transitions.reward):,} transitions. Episodes: {len(episodes):,}, of "
        f"which {transitions.terminated.sum():,} terminated."
    )
    return OfflineDataset(transitions, spaces, summary, "the dataset")


def check_declared_spaces(metadata_path: Path) -> None:
    """Reject metadata without spaces, for which Minari would call the `env_spec` entry point."""
    metadata = dict(json.loads(metadata_path.read_bytes()))
    for key in ("observation_space", "action_space"):
        if not isinstance(metadata.get(key), str):
            raise DatasetError(
                f"{metadata_path} has no {key}, and td3 does not run the code that env_spec names "
                f"to obtain it. Add {key} with minari.serialization.serialize_space(space)."
            )


def convert_episode(
    episode: Any, spaces: Spaces, reward_function: RewardFunction | None
) -> TransitionBatch:
    """Convert a Minari episode to transitions with flat observations and actions."""
    step_count, rewards = len(episode.rewards), np.ravel(episode.rewards)
    try:
        observations = spaces.observation.flatten_observations(episode.observations, step_count + 1)
    except EnvError as error:
        raise DatasetError(f"In episode {episode.id}, {error}.") from error
    if reward_function is not None:
        rewards = compute_rewards(
            reward_function,
            copy_steps(episode.observations, slice(-1)),
            np.array(episode.actions),
            copy_steps(episode.observations, slice(1, None)),
        )
    if not (np.isfinite(rewards).all() and np.isfinite(episode.actions).all()):
        raise DatasetError(f"Episode {episode.id} has a reward or an action that is not finite.")
    terminated = np.asarray(episode.terminations, bool)
    return TransitionBatch(
        observations[:-1],
        np.reshape(episode.actions, (step_count, -1)),
        rewards,
        observations[1:],
        terminated,
        compute_predecessor_distances(~terminated),
    )


def copy_steps(observations: Any, steps: slice) -> Any:
    """Copy `steps` of each array in a nested dict or tuple of observations."""
    if isinstance(observations, dict):
        return {key: copy_steps(member, steps) for key, member in observations.items()}
    if isinstance(observations, tuple):
        return tuple(copy_steps(member, steps) for member in observations)
    return np.array(observations[steps])
