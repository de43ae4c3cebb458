"""Functions that several subcommands share."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from td3.config import SETTINGS
from td3.config.presets import get_default_preset
from td3.config.toml import read_settings
from td3.envs.factory import EnvFactory
from td3.errors import SettingError

# The keys of a settings file that are not settings, each with its type and a description of it.
RUN_KEY_TYPES: dict[str, tuple[Any, str]] = {
    "preset": (str, "a string"),
    "steps": (int | float, "a number"),
    "seed": (int, "an integer"),
    "target_return": (int | float, "a number"),
    "max_minutes": (int | float, "a number"),
    "env_kwargs": (dict, "a table"),
    "eval_env_kwargs": (dict, "a table"),
}


def format_command(*arguments: object) -> str:
    """Return a td3 command line with `arguments` quoted for the platform's shell."""
    strings = [
        f"./{argument}"
        if isinstance(argument, Path) and str(argument).startswith("-")
        else str(argument)
        for argument in arguments
    ]
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["td3", *strings])


def collect_settings(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Merge the settings in the --config file with the flags, which take precedence.

    Args:
        arguments: The parsed command line. Its unset `RUN_KEY_TYPES` are filled from the file.

    Returns:
        The settings and the name of the preset.

    Raises:
        SettingError: If the file is unreadable, or has a table or a run key of the wrong type.
    """
    settings = read_settings(arguments.config) if arguments.config else {}
    for key, (expected_type, type_description) in RUN_KEY_TYPES.items():
        value = settings.pop(key, None)
        if not isinstance(value, expected_type | None):
            raise SettingError(
                f"In {arguments.config}, {key} must be {type_description}; got {value!r}."
            )
        if getattr(arguments, key, None) is None:
            setattr(arguments, key, value)
    if table := next((name for name, value in settings.items() if isinstance(value, dict)), None):
        raise SettingError(
            f"{arguments.config} has a [{table}] table. Move its settings to the top level."
        )
    flags = {name: value for name in SETTINGS if (value := getattr(arguments, name)) is not None}
    return settings | flags, (arguments.preset or get_default_preset(bool(arguments.env))).lower()


def get_default_directory(name: str) -> Path:
    """Return the directory under runs/ for an environment or dataset called `name`."""
    return Path("runs", re.sub(r"[^\w.-]+", "-", name.rpartition(":")[2]))


def print_env_name(env_factory: EnvFactory) -> None:
    """Print which environment a command uses for a saved run."""
    kwargs_suffix = f" with {env_factory.kwargs}" if env_factory.kwargs else ""
    print(f"Environment: {env_factory.env}{kwargs_suffix}", file=sys.stderr)


def describe_policy(policy: str, step: int) -> str:
    """Return a phrase for the "best" or "last" `policy`, which was saved at `step`."""
    if policy == "best":
        return f"the best policy, from step {step:,} (--last takes the latest)"
    return f"the latest policy, from step {step:,}"
