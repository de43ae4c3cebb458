"""The `td3 export` command."""

import argparse

from td3.analysis.comparison import load_policy
from td3.cli.common import describe_policy
from td3.errors import RunError
from td3.runs.group import GroupDirectory, list_runs
from td3.utils.files import convert_to_path


def export(arguments: argparse.Namespace) -> None:
    """Export the policy of `arguments.run` to `arguments.out`."""
    output_path = convert_to_path(arguments.out).absolute()
    if GroupDirectory(arguments.run).exists():
        raise RunError(
            f"{arguments.run} is a group of seeds, but an export contains one policy. `td3 eval` "
            "lists the return of each seed. Pass the directory of one seed as RUN, for example: "
            f"{list_runs(arguments.run)[0]}"
        )
    agent = load_policy(arguments.run, arguments.last)
    print(f"Exporting {describe_policy(**agent.state.get_policy_metadata(not arguments.last))}.")
    print(
        agent.export(
            output_path, arguments.format, fallback_action=arguments.fallback_action
        ).summary
    )
