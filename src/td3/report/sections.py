"""Selects the charts in each section of the report."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from td3.estimation.counterfactual import MAX_UNSUPPORTED_FRACTION
from td3.report.charts import Chart, ChartRenderer, Line
from td3.report.episodes import render_episodes
from td3.report.series import RunSeries, aggregate_seeds
from td3.utils.formatting import format_number

MAX_INFO_CHARTS = 12
# The random phase and this fraction of the later steps are left off a return axis, if they would
# stretch it by more than MAX_AXIS_STRETCH.
EARLY_STEP_FRACTION, MAX_AXIS_STRETCH = 0.15, 3


class MetricChartSpec(NamedTuple):
    title: str
    caption: str
    solid_tag: str
    dashed_tag: str = ""
    x_tag: str = "step"


RETURN_CAPTION = "Solid: evaluation. Dashed: training, with exploration noise."
RETURN_CHARTS = (
    MetricChartSpec("Return against steps", RETURN_CAPTION, "eval/return", "train/return"),
    MetricChartSpec(
        "Return against seconds", RETURN_CAPTION, "eval/return", "train/return", "seconds"
    ),
    MetricChartSpec("Episode length", RETURN_CAPTION, "eval/length", "train/length"),
    MetricChartSpec(
        "Offline estimate of the return",
        "Discounted, on held-out episodes. Solid: the policy. Dashed: the logged controller.",
        "offline/estimated_return",
        "offline/behavior_return",
    ),
    MetricChartSpec(
        "Gain over the logged controller",
        "The ends of its 95% interval, where the dataset supports the policy.",
        "offline/difference_high",
        "offline/difference_low",
    ),
    MetricChartSpec(
        "Steps outside the dataset's support",
        f"Above {MAX_UNSUPPORTED_FRACTION}, the estimate is unreliable and selects no policy.",
        "offline/unsupported_fraction",
    ),
)
LEARNER_CHARTS = (
    MetricChartSpec(
        "Estimated against real return",
        "Solid: the observed discounted return. Dashed: the critics' estimate. "
        "Dashed above solid is overestimation.",
        "eval/actual_value",
        "eval/estimated_value",
    ),
    MetricChartSpec(
        "Critic loss",
        "It may grow with the returns. Exponential growth indicates divergence.",
        "train/critic_loss",
    ),
    MetricChartSpec("Actor loss", "The negative Q-value, in normalized units.", "train/actor_loss"),
    MetricChartSpec(
        "Fraction of actions at a bound",
        "If it stays near 1, the actor may be saturated.",
        "train/at_bounds",
    ),
)


def get_info_keys(series_list: Sequence[RunSeries]) -> list[str]:
    """Return the keys of the environments' `info` that any run has logged."""
    tags = {tag for series in series_list for tag in series.get_metric_tags()}
    prefixes = ("train/info/", "eval/info/")
    return sorted({tag.split("/", 2)[2] for tag in tags if tag.startswith(prefixes)})


def group_by_task(series_list: Sequence[RunSeries]) -> list[list[RunSeries]]:
    """Return the lists of series that share their episode charts and their performance table."""
    groups: dict[str, list[RunSeries]] = {}
    for series in series_list:
        groups.setdefault(series.get_task_key(), []).append(series)
    return list(groups.values())


def render_sections(
    series_list: Sequence[RunSeries], info_keys: Sequence[str]
) -> dict[str, list[Chart]]:
    """Return the charts of each non-empty section, keyed by its title."""
    renderer = ChartRenderer()
    info_caption = "Solid: evaluation. Dashed: training."
    info_specs = [
        MetricChartSpec(key, info_caption, f"eval/info/{key}", f"train/info/{key}")
        for key in info_keys
    ]
    sections = {
        "Return": [*render_metrics(renderer, series_list, RETURN_CHARTS)],
        "Critics and actor": [*render_metrics(renderer, series_list, LEARNER_CHARTS)],
        "A sample episode of the best policy": [
            chart
            for group in group_by_task(series_list)
            for chart in render_episodes(renderer, group)
        ],
        "Metrics from info": [*render_metrics(renderer, series_list, info_specs)],
    }
    return {title: charts for title, charts in sections.items() if charts}


def render_metrics(
    renderer: ChartRenderer, series_list: Sequence[RunSeries], specs: Iterable[MetricChartSpec]
) -> Iterator[Chart]:
    for spec in specs:
        lines = [
            Line(curve, series.color, is_dashed=tag == spec.dashed_tag)
            for series in series_list
            for tag in (spec.dashed_tag, spec.solid_tag)
            if (curve := aggregate_seeds(series.runs, tag, spec.x_tag))
        ]
        if lines:
            x_label = "steps" if spec.x_tag == "step" else spec.x_tag
            caption, y_range = spec.caption, None
            if spec.solid_tag == "eval/return" and (y_range := compute_return_range(series_list)):
                minimum = format_number(min(line.curve.y.min() for line in lines))
                caption += f" Early returns, down to {minimum}, are below the axis."
            yield Chart(spec.title, caption, renderer.render_lines(lines, x_label, y_range=y_range))


def compute_return_range(series_list: Sequence[RunSeries]) -> tuple[float, float] | None:
    """Return axis limits without the early returns, or None if those do not flatten the rest."""
    returns: list[float] = []
    later_returns: list[float] = []
    for series in series_list:
        warm_up_steps = series.get_settings()["learning_starts"]
        for tag in ("eval/return", "train/return"):
            if curve := aggregate_seeds(series.runs, tag):
                first_step = warm_up_steps + EARLY_STEP_FRACTION * (curve.x[-1] - warm_up_steps)
                returns += curve.y.tolist()
                later_returns += curve.y[curve.x > first_step].tolist()
    if len(later_returns) < 2:
        return None
    low, high = min(later_returns), max(returns)
    if not 0 < MAX_AXIS_STRETCH * (high - low) < np.ptp(returns):
        return None
    return low - 0.25 * (high - low), high + 0.05 * (high - low)
