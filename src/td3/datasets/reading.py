"""The public entry point, which validates its arguments and selects a reader."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from td3.datasets.columns import ColumnKey, ColumnSelection
from td3.datasets.dataset import OfflineDataset
from td3.datasets.minari import read_minari
from td3.datasets.rewards import RewardFunction
from td3.envs.factory import EnvFactory
from td3.envs.metadata import describe_env
from td3.errors import DatasetError, import_optional
from td3.utils.files import PathLike, convert_to_path

TABLE_DEPENDENCIES = ("pyarrow", "chardet", "clevercsv", "dateutil", "python_calamine")


def read_log(
    path: PathLike,
    obs_columns: Sequence[ColumnKey] | None = None,
    action_columns: Sequence[ColumnKey] | None = None,
    *,
    reward_column: ColumnKey | None = None,
    episode_column: ColumnKey | None = None,
    terminated_column: ColumnKey | None = None,
    truncated_column: ColumnKey | None = None,
    time_column: ColumnKey | Sequence[ColumnKey] | None = None,
    reward_function: RewardFunction | None = None,
    action_low: Any = None,
    action_high: Any = None,
) -> OfflineDataset:
    """Read an offline dataset from a table with one row per step, or from Minari.

    A column is selected by name or by zero-based index. `None` finds it by its conventional name,
    and `""` disables an optional column.

    Args:
        path: A CSV (optionally compressed), XLSX, Parquet or NPZ file, or the directory or local
            id of a Minari dataset.
        obs_columns: The observation columns, in the order of the flat observation.
        action_columns: The action columns.
        reward_column: The reward that followed the action.
        episode_column: A label that is unique to each episode.
        terminated_column: A flag that is set on the last step of a terminated episode.
        truncated_column: A flag that is set on the last step of a truncated episode.
        time_column: Timestamps or numbers that order the rows and reveal gaps, or a date column
            and a time-of-day column.
        reward_function: Maps batched `(observation, action, next_observation)` to one reward per
            transition. It replaces the logged rewards.
        action_low: The lower action bound, as one number or one per action. Defaults to the
            minimum in the table.
        action_high: The upper action bound. Defaults to the maximum in the table.

    Returns:
        The dataset, to pass as `TD3(dataset=...)`. Its `summary` states what was left out.

    Raises:
        DatasetError: The data is unreadable, ambiguous or too large, or the arguments conflict.
        MissingExtraError: The `data` extra is not installed.
    """
    if not isinstance(path, str | os.PathLike):
        raise DatasetError(f"path must be a str or a Path, but has type {type(path).__name__}.")
    if reward_function is not None and not callable(reward_function):
        raise DatasetError(f"reward_function must be callable, but is {reward_function!r}.")
    if reward_function is not None and reward_column is not None:
        raise DatasetError(
            f"Pass either reward_column={reward_column!r} or reward_function, not both."
        )
    if reward_function is None and reward_column == "":
        raise DatasetError('reward_column="" requires a reward_function.')
    selection = ColumnSelection.from_arguments(
        observation=obs_columns,
        action=action_columns,
        reward=reward_column if reward_function is None else "",
        episode=episode_column,
        terminated=terminated_column,
        truncated=truncated_column,
        time=time_column,
    )
    bounds = action_low, action_high
    try:
        dataset = read_dataset(convert_to_path(path), selection, reward_function, bounds)
    except DatasetError as error:
        raise DatasetError(f"{path}: {error}") from error.__cause__
    options = {
        "obs_columns": obs_columns,
        "action_columns": action_columns,
        "reward_column": reward_column,
        "episode_column": episode_column,
        "terminated_column": terminated_column,
        "truncated_column": truncated_column,
        "time_column": time_column,
        "reward_function": reward_function and describe_function(reward_function),
        "action_low": action_low,
        "action_high": action_high,
    }
    options = {name: value for name, value in options.items() if value is not None}
    text = json.dumps(options, default=lambda value: np.asarray(value).tolist())
    return dataclasses.replace(dataset, source={"path": str(path), "options": json.loads(text)})


def read_dataset(
    file: Path,
    selection: ColumnSelection,
    reward_function: RewardFunction | None,
    action_bounds: tuple[Any, Any],
) -> OfflineDataset:
    if file.is_dir() or not (file.exists() or file.suffix):
        has_bounds = any(bound is not None for bound in action_bounds)
        if has_bounds or any(selection.explicit_keys.values()):
            raise DatasetError("This is not a file, and Minari datasets take no columns or bounds.")
        return read_minari(file, reward_function)
    if not file.is_file():
        raise DatasetError("There is no file at this path.")
    for module in TABLE_DEPENDENCIES:
        import_optional(module, extra="data")
    from td3.datasets.tabular import read_tabular

    return read_tabular(file, selection, reward_function, *action_bounds)


def describe_function(function: RewardFunction) -> str:
    """Return "FILE.py:NAME" as for an environment, or "" if the function cannot be imported."""
    metadata = describe_env(EnvFactory(function))
    return str(metadata["name"]) if metadata else ""


def resolve_dataset(dataset: OfflineDataset | PathLike | None) -> OfflineDataset | None:
    """Read `dataset` if it is a path."""
    return dataset if isinstance(dataset, OfflineDataset | None) else read_log(dataset)
