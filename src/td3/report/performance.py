"""The tables that compare return, actuator travel and constraint violations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from td3.analysis.comparison import EvaluationSummary, format_control_cells
from td3.analysis.statistics import summarize_seeds
from td3.report.charts import BASELINE_COLOR
from td3.report.series import RunSeries, SampleEpisode
from td3.utils.formatting import format_with_interval


class PerformanceColumn(NamedTuple):
    name: str
    color: str
    cells: dict[str, str]  # keyed by row label


def tabulate_performance(series_list: Sequence[RunSeries]) -> list[PerformanceColumn]:
    """Return a column for each evaluated series of one task, and for their baseline."""
    columns = [
        PerformanceColumn(series.name, series.color, format_cells(summary, series))
        for series in series_list
        if (summary := get_policy_summary(series))
    ]
    if comparison := series_list[0].comparison:
        cells = format_cells(comparison.summary["baseline"], series_list[0])
        columns.append(PerformanceColumn("baseline", BASELINE_COLOR, cells))
    return columns


def format_cells(summary: EvaluationSummary, series: RunSeries) -> dict[str, str]:
    value = summary.get("iqm", summary["mean_return"])
    return {
        "estimated discounted return"
        if series.has_estimated_score()
        else "return": format_with_interval(value, summary["interval"]),
        **format_control_cells(summary, series.spaces.get_names()[1], bool(series.constraints)),
    }


def get_policy_summary(series: RunSeries) -> EvaluationSummary | None:
    """Return the held-out evaluation, or else what the checkpoints record of the best policies."""
    if series.comparison:
        return series.comparison.summary
    if policies := [run.best_policy for run in series.runs if run.best_policy]:
        scores = [policy["score"] for policy in policies]
        episodes = [SampleEpisode.from_sample(x["episode"], series.spaces) for x in policies]
        changes = np.concatenate([np.abs(np.diff(x.actions, axis=0)) for x in episodes])
        iqm, interval = summarize_seeds([score["mean_return"] for score in scores])
        return {
            "mean_return": iqm,
            "interval": interval,
            "mean_action_change": (changes.sum(axis=0) / max(1, len(changes))).tolist(),
            "violation_episode_count": sum(score["violation_count"] for score in scores),
            "total_episode_count": len(scores) * series.get_settings()["eval_episodes"],
            "worst_constraint_values": {},
        }
    return None
