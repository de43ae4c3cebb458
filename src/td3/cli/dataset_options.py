"""Converts the dataset flags to the arguments of `read_log`."""

import argparse
import inspect
from pathlib import Path
from typing import Any

from td3.datasets import OfflineDataset, read_log
from td3.envs.loading import load_from_file, parse_file_reference
from td3.envs.metadata import get_rejection_reason
from td3.errors import SettingError
from td3.runs.directory import RunDirectory, translate_read_errors

OPTION_NAMES = list(inspect.signature(read_log).parameters)[1:]
BOUND_NAMES = {"action_low", "action_high"}


def get_dataset_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the dataset flags that were given. Raises SettingError if they have no effect."""
    options = {n: value for n in OPTION_NAMES if (value := getattr(arguments, n, None)) is not None}
    if options and not arguments.dataset:
        raise SettingError(f"--{next(iter(options)).replace('_', '-')} requires --dataset.")
    if arguments.env and options.keys() & BOUND_NAMES:
        raise SettingError(
            f"{arguments.env} has the action's bounds. Remove --action-low and --action-high."
        )
    return options | ({"time_column": ""} if options.get("time_column") == [""] else {})


def format_dataset_flags(arguments: argparse.Namespace) -> list[Any]:
    """Return the command-line arguments that select the same dataset."""
    options = {"dataset": arguments.dataset} | get_dataset_options(arguments)
    return [
        token
        for name, value in options.items()
        if value is not None
        for token in (f"--{name.replace('_', '-')}", *(value if type(value) is list else [value]))
    ]


def read_training_dataset(arguments: argparse.Namespace) -> OfflineDataset | None:
    """Return the dataset of `td3 train` or `td3 tune`, or None if there is only an environment."""
    options = get_dataset_options(arguments)
    if not (arguments.dataset or arguments.env):
        raise SettingError(
            "Name an environment, a dataset with --dataset, or both. "
            f"See td3 {arguments.command} --help."
        )
    return read_dataset(arguments.dataset, options) if arguments.dataset else None


def read_dataset(path: str, options: dict[str, Any]) -> OfflineDataset:
    if (name := options.get("reward_function")) is not None:
        if not (reference := parse_file_reference(name)):
            raise SettingError(f"--reward-function takes FILE.py:NAME; got {name!r}.")
        options = options | {"reward_function": load_from_file(*reference)}
    return read_log(path, **options)


def add_recorded_options(options: dict[str, Any], run: Path) -> dict[str, Any]:
    """Complete `options` with those that `run` read its dataset with, except the action bounds.

    Raises:
        SettingError: The run used a reward function that is unknown or not trusted.
    """
    source = RunDirectory(run).read_metadata()["dataset"]
    omitted = BOUND_NAMES.copy()
    if options.keys() & (reward_names := {"reward_column", "reward_function"}):
        omitted |= reward_names
    with translate_read_errors(run):
        stored = source["options"] if source else {}
        recorded = {name: stored[name] for name in OPTION_NAMES if name in stored.keys() - omitted}
        if (name := recorded.get("reward_function")) is not None:
            is_named = parse_file_reference(name)
            if reason := get_rejection_reason(name, run) if is_named else "has no importable name":
                raise SettingError(
                    f"The run's rewards come from the function {name!r}, which {reason}. "
                    "If you trust it, name it with --reward-function FILE.py:NAME."
                )
    return recorded | options
