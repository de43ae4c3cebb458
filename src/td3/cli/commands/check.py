"""td3 check."""

import argparse
import json

import td3
from td3.cli.common import format_command

LEVEL_COLUMN_WIDTH = 9


def check(arguments: argparse.Namespace) -> int:
    """Print the findings of `check_env` and a training command. Return 1 if the check failed."""
    result = td3.check_env(arguments.env, arguments.env_kwargs)
    for level, text in result.findings:
        print(level.ljust(LEVEL_COLUMN_WIDTH) + text.replace("\n", "\n" + " " * LEVEL_COLUMN_WIDTH))
    if not result.passed:
        return 1
    kwargs_flag = ["--env-kwargs", json.dumps(arguments.env_kwargs)] if arguments.env_kwargs else []
    print(f"\nSuggested:\n  {format_command('train', arguments.env, *kwargs_flag)} {result.flags}")
    return 0
