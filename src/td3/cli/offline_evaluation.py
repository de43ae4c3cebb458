"""`td3 eval --dataset`."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from td3.analysis.comparison import load_policy
from td3.analysis.offline import evaluate_offline
from td3.cli.common import describe_policy
from td3.cli.dataset_options import add_recorded_options, get_dataset_options, read_dataset
from td3.datasets import OfflineDataset
from td3.errors import SettingError
from td3.runs.group import GroupDirectory, list_runs
from td3.utils.formatting import format_number, format_with_interval

VERDICTS = {
    "better": "The policy is estimated to be better than the logged controller.",
    "worse": "The policy is estimated to be worse than the logged controller.",
    "inconclusive": "The interval includes 0, so the dataset does not show which is better.",
}


def evaluate_on_dataset(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the summary of each of `arguments.runs`. A group's has its runs under "seeds"."""
    for name in ("env", "env_kwargs", "baseline", "video"):
        if getattr(arguments, name):
            raise SettingError(f"--dataset cannot be combined with --{name.replace('_', '-')}.")
    datasets: dict[str, OfflineDataset] = {}

    def summarize_run(run: Path) -> dict[str, Any]:
        options = add_recorded_options(get_dataset_options(arguments), run)
        if (key := json.dumps(options, sort_keys=True)) not in datasets:
            datasets[key] = read_dataset(arguments.dataset, options)
            print(datasets[key].summary, file=sys.stderr)
        agent = load_policy(run, arguments.last)
        result = evaluate_offline(agent, datasets[key])
        return {
            "run": str(run),
            **agent.state.get_policy_metadata(not arguments.last),
            **result._asdict(),
            "verdict": result.verdict,
            "gamma": agent.config.gamma,
        }

    return [
        {"run": str(path), "seeds": [*map(summarize_run, list_runs(path))]}
        if GroupDirectory(path).exists()
        else summarize_run(path)
        for path in arguments.runs
    ]


def format_offline_summary(summary: dict[str, Any]) -> Iterator[str]:
    for run in summary.get("seeds", [summary]):
        estimate, behavior_return = run["estimated_return"], run["behavior_return"]
        yield f"{run['run']}: {describe_policy(run['policy'], run['step'])}"
        yield (
            f"Discounted return over {run['episode_count']:,} logged episodes of up to "
            f"{run['horizon']:,} steps, with gamma {run['gamma']:g}:"
        )
        yield f"  logged controller  {format_number(behavior_return)}"
        if not run["interval"]:
            yield (
                f"No estimate for the policy: in {run['unsupported_fraction']:.0%} of the steps, "
                "its actions or the states that they reach lie outside what the dataset supports. "
                "Train with a larger --cloning, or log with more excitation."
            )
            continue
        difference = format_with_interval(estimate - behavior_return, run["interval"])
        yield f"  policy, estimated  {format_number(estimate)}"
        yield f"  difference         {difference}, with its 95% interval"
        yield VERDICTS[run["verdict"]]
