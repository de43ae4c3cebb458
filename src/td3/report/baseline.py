"""Runs the policies and the user's baseline on the same held-out episodes, for the report."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from td3.analysis.comparison import evaluate_runs, resolve_run_env_factory
from td3.analysis.evaluation import parse_baseline
from td3.collection.rollouts import Rollout
from td3.envs.loading import load_from_file
from td3.report.series import BaselineComparison, RunSeries, SampleEpisode

EPISODE_COUNT = 10  # the default of `td3 eval`, so that both give the same numbers


def add_baseline_comparisons(
    series_list: Sequence[RunSeries], baseline: Any, env: Any, env_kwargs: dict[str, Any] | None
) -> None:
    """Set the `comparison` of each series. See `write_report` for the arguments."""
    start_directory = Path.cwd()  # user code may change it
    if isinstance(baseline, str):
        with contextlib.chdir(start_directory):
            baseline = load_from_file(*parse_baseline(baseline))
    for series in series_list:
        with contextlib.chdir(start_directory):
            series.comparison = compare_with_baseline(series.path, baseline, env, env_kwargs)


def compare_with_baseline(
    path: Path, baseline: Any, env: Any, env_kwargs: dict[str, Any] | None
) -> BaselineComparison:
    episodes: dict[str, SampleEpisode] = {}

    def keep_first_episode(controller: str, rollout: Rollout) -> None:
        if controller not in episodes:
            episodes[controller] = SampleEpisode.from_sample(rollout.sample, rollout.envs.spaces)

    factory = resolve_run_env_factory(path, env, env_kwargs)
    summary = evaluate_runs(
        path, factory, EPISODE_COUNT, baseline=baseline, on_rollout=keep_first_episode
    )
    env_key = repr((factory.env, factory.kwargs))
    return BaselineComparison(env_key, summary, episodes["policy"], episodes["baseline"])
