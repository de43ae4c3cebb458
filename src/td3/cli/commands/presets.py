"""td3 presets."""

import argparse
import dataclasses

from td3.config import SETTINGS
from td3.config.presets import PRESETS
from td3.config.resolution import get_task_dependent_settings, resolve_config
from td3.config.toml import format_toml_line


def presets(arguments: argparse.Namespace) -> None:
    """List the presets, or print the one in `arguments.name` as a settings file."""
    if not arguments.name:
        for name, preset in PRESETS.items():
            print(f"{name:<9} {preset.summary}")
        print("\n`td3 presets NAME` prints one as TOML, for --config.")
        return
    config, preset = resolve_config(arguments.name), PRESETS[arguments.name]
    task_dependent_names = get_task_dependent_settings(arguments.name)
    print(f"# {preset.summary}\n{format_toml_line('preset', arguments.name)}")
    print("# Commented-out settings are unset, or depend on the task. Uncomment one to set it.")
    for name, value in dataclasses.asdict(config).items():
        line = format_toml_line(name, [] if value is None else value)
        line = "# " * (name in task_dependent_names or value in (None, ())) + line
        print(f"{line:<32} # {SETTINGS[name].metadata['help']}")
