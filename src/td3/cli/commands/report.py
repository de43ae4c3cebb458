"""The `td3 report` command."""

import argparse

import td3


def report(arguments: argparse.Namespace) -> None:
    """Write an HTML report about `arguments.runs` to `arguments.out`."""
    path = td3.write_report(
        arguments.runs,
        arguments.out,
        baseline=arguments.baseline,
        env=arguments.env,
        env_kwargs=arguments.env_kwargs,
    )
    print(f"Wrote {path}.")
