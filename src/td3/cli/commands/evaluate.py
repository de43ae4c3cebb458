"""The `td3 eval` command."""

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from td3.analysis.comparison import (
    EvaluationSummary,
    compare_groups,
    evaluate_runs,
    format_control_cells,
    get_run_summaries,
    have_comparable_horizons,
    load_policy,
    resolve_run_env_factory,
)
from td3.analysis.evaluation import parse_baseline
from td3.analysis.statistics import MIN_SEED_COUNT
from td3.analysis.video import prepare_video, record_video
from td3.analysis.video_output import write_video_file
from td3.cli.common import describe_policy, print_env_name
from td3.cli.dataset_options import get_dataset_options
from td3.cli.offline_evaluation import evaluate_on_dataset, format_offline_summary
from td3.envs.factory import EnvFactory
from td3.envs.loading import load_from_file
from td3.envs.metadata import resolve_env_override, select_eval_metadata
from td3.runs.directory import translate_read_errors
from td3.runs.group import list_runs, read_env_metadata
from td3.utils.formatting import format_number, format_with_interval


def evaluate(arguments: argparse.Namespace) -> None:
    """Evaluate `arguments.runs` and print a table for each, or JSON."""
    get_dataset_options(arguments)  # rejects dataset flags without --dataset
    evaluate_paths: Callable[[argparse.Namespace], list[Any]] = (
        evaluate_on_dataset if arguments.dataset else evaluate_all_runs
    )
    format_lines: Callable[[Any], Iterator[str]] = (
        format_offline_summary if arguments.dataset else format_summary
    )
    with contextlib.redirect_stdout(sys.stderr):  # an environment's output must not corrupt JSON
        summaries = evaluate_paths(arguments)
    if arguments.json:
        print(json.dumps(summaries[0] if len(summaries) == 1 else summaries, indent=2))
    else:
        print("\n\n".join("\n".join(format_lines(summary)) for summary in summaries))


def evaluate_all_runs(arguments: argparse.Namespace) -> list[EvaluationSummary]:
    # Importing or creating an environment or a baseline may change the working directory, so
    # make every path absolute first, and restore the directory after each environment.
    start_directory, paths = Path.cwd(), arguments.runs
    baseline_location = parse_baseline(arguments.baseline) if arguments.baseline else None
    if arguments.video:
        prepare_video(arguments.video)
    indices_by_env: dict[str, list[int]] = {}
    for index, path in enumerate(paths):
        indices_by_env.setdefault(format_env_flags(path, arguments), []).append(index)

    summaries: dict[int, EvaluationSummary] = {}
    for indices in indices_by_env.values():
        with contextlib.chdir(start_directory):
            env_factory = resolve_run_env_factory(
                paths[indices[0]], arguments.env, arguments.env_kwargs
            )
            print_env_name(env_factory)
            baseline = load_from_file(*baseline_location) if baseline_location else None
            if arguments.video and indices[0] == 0:
                agent = load_policy(list_runs(start_directory / paths[0])[0], arguments.last)
                with write_video_file(start_directory / arguments.video) as temporary_path:
                    record_video(agent, env_factory, temporary_path)
                print(f"Wrote {arguments.video}.")
            for index in indices:
                summaries[index] = evaluate_runs(
                    start_directory / paths[index],
                    env_factory,
                    arguments.episodes,
                    arguments.last,
                    baseline,
                    display_path=paths[index],
                )
    add_comparisons(
        {
            flags: [summaries[index] for index in indices]
            for flags, indices in indices_by_env.items()
        }
    )
    return [summaries[index] for index in range(len(paths))]


def format_env_flags(path: Path, arguments: argparse.Namespace) -> str:
    """Return flags that select the environment on which `path` is evaluated.

    Equal environments give equal strings. No user code is imported. The string is empty if the
    environment is unknown.
    """
    metadata = read_env_metadata(path)
    with translate_read_errors(path):
        metadata = select_eval_metadata(metadata, arguments.env)
        if arguments.env:
            factory = resolve_env_override(metadata, arguments.env, arguments.env_kwargs)
        elif metadata:
            factory = EnvFactory(
                metadata["name"], metadata["kwargs"] | (arguments.env_kwargs or {})
            )
        else:
            return ""
        kwargs_json = json.dumps(factory.kwargs, sort_keys=True)
        return shlex.join(["--env", factory.env, "--env-kwargs", kwargs_json])


def add_comparisons(summaries_by_env: dict[str, list[EvaluationSummary]]) -> None:
    """Compare each summary with the first one from the same environment."""
    first_env_flags, (first_summary, *_) = next(iter(summaries_by_env.items()))
    for reference, *summaries in summaries_by_env.values():
        if reference is not first_summary:
            reference["comparison_notice"] = (
                f"Not compared with {first_summary['run']}, because the environments differ. "
                f"To evaluate all runs on its environment, add: {first_env_flags}"
            )
        for summary in summaries:
            if have_comparable_horizons(summary, reference):
                summary["comparison"] = compare_groups(summary, reference)
            else:
                summary["comparison_notice"] = (
                    f"Not compared with {reference['run']}, because eval_max_steps truncated their "
                    "episodes at different lengths. Give the environment a time limit."
                )


def format_summary(summary: EvaluationSummary) -> Iterator[str]:
    is_group = "seeds" in summary
    if is_group:
        rows = {f"{run['run']} ({run['policy']})": run for run in summary["seeds"]}
        description = f"{len(rows)} seeds"
    else:
        rows, description = {"policy": summary}, describe_policy(summary["policy"], summary["step"])
    if "baseline" in summary:
        rows["baseline"] = summary["baseline"]
    rows["random"] = summary["random"]

    yield f"{summary['run']}: {description}, on {summary['episodes']} held-out episodes"
    yield from format_table({name: format_cells(row) for name, row in rows.items()})
    if is_group:
        iqm = format_with_interval(summary["iqm"], summary["interval"])
        yield f"Interquartile mean over seeds: {iqm}"
        if len(summary["seeds"]) < MIN_SEED_COUNT:
            yield f"Use at least {MIN_SEED_COUNT} seeds for an informative interval over seeds."
    yield from format_differences(summary)
    yield from [row["notice"] for row in rows.values() if row["capped"]][:1]
    yield ""
    yield from format_control_table(summary)
    yield from format_info_table(summary)
    if comparison := summary.get("comparison"):
        value = format_with_interval(comparison["difference"], comparison["interval"])
        yield f"\nMinus {comparison['against']}: {value}"
    if notice := summary.get("comparison_notice"):
        yield f"\n{notice}"


def get_controllers(summary: EvaluationSummary) -> dict[str, EvaluationSummary]:
    """Return the summaries of the policy, or of all seeds together, and of any baseline."""
    controllers = {"all seeds" if "seeds" in summary else "policy": summary}
    return controllers | ({"baseline": summary["baseline"]} if "baseline" in summary else {})


def format_control_table(summary: EvaluationSummary) -> Iterator[str]:
    """Format travel and violations, with one column for each controller."""
    columns = {
        name: format_control_cells(column, summary["action_names"], bool(summary["constraints"]))
        for name, column in (get_controllers(summary) | {"random": summary["random"]}).items()
    }
    labels = {label: None for cells in columns.values() for label in cells}
    yield from format_table(
        {label: {name: cells.get(label, "") for name, cells in columns.items()} for label in labels}
    )
    for run in summary.get("seeds", []):
        if count := run["violation_episode_count"]:
            yield f"{run['run']} has violations in {count} of {summary['episodes']} episodes."


def format_info_table(summary: EvaluationSummary) -> Iterator[str]:
    controllers = get_controllers(summary)
    keys = {key: None for controller in controllers.values() for key in controller["info"]}
    rows = {
        f"info: {key}": {
            f"{name}: mean (minimum to maximum)": format_info(controller, key)
            for name, controller in controllers.items()
        }
        for key in keys
    }
    if rows:
        yield ""
        yield from format_table(rows)


def format_cells(row: EvaluationSummary) -> dict[str, str]:
    """Return the table cells of one policy, keyed by column header."""
    return {
        "mean return (95% interval)": format_with_interval(row["mean_return"], row["interval"]),
        "standard deviation": format_number(row["std_return"]),
        "mean episode length": format_number(row["mean_length"]),
    }


def format_table(rows: dict[str, dict[str, str]]) -> Iterator[str]:
    headers = next(iter(rows.values()))
    table = [["", *headers], *([name, *cells.values()] for name, cells in rows.items())]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


def format_differences(summary: EvaluationSummary) -> Iterator[str]:
    for run in get_run_summaries(summary):
        if difference := run.get("over_baseline"):
            name = "Policy" if run is summary else run["run"]
            value = format_with_interval(difference["mean"], difference["interval"])
            yield f"{name} minus baseline, by episode: {value}"
    if "seeds" in summary and (difference := summary.get("over_baseline")):
        value = format_with_interval(difference["iqm"], difference["interval"])
        yield f"Policies minus baseline, interquartile mean over seeds: {value}"


def format_info(summary: EvaluationSummary, key: str) -> str:
    if key not in summary["info"]:
        return ""
    value_range = summary["info_min"][key], summary["info_max"][key]
    return format_with_interval(summary["info"][key], value_range)
