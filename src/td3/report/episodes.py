"""The charts of a sample episode: constraints, actions, observations and rewards."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from td3.config.constraints import parse_constraint
from td3.report.charts import BASELINE_COLOR, Chart, ChartRenderer, Line
from td3.report.series import Curve, RunSeries, SampleEpisode
from td3.types import Array

MAX_TRACE_CHARTS = 12  # more features than this are drawn as one heatmap
# Oscillating actions, as in locomotion, are unreadable at full length. If the total variation of
# the normalized action exceeds MAX_ACTION_VARIATION per dimension, only the first steps are shown.
MAX_ACTION_VARIATION, OSCILLATING_EPISODE_STEPS = 100, 80
X_LABEL = "step of the episode"


class Trace(NamedTuple):
    name: str
    color: str
    episode: SampleEpisode


def get_traces(series_list: Sequence[RunSeries]) -> list[Trace]:
    traces = [
        Trace(series.name, series.color, episode)
        for series in series_list
        if (episode := series.get_sample_episode())
    ]
    if comparison := series_list[0].comparison:
        traces.append(Trace("baseline", BASELINE_COLOR, comparison.baseline_episode))
    elif traces and (actions := traces[0].episode.logged_actions) is not None:
        episode = traces[0].episode._replace(actions=actions)
        traces.append(Trace("logged actions", BASELINE_COLOR, episode))
    return traces


def render_episodes(renderer: ChartRenderer, series_list: Sequence[RunSeries]) -> Iterator[Chart]:
    """Render the sample episodes of series that have the same task, in shared charts."""
    traces, spaces = get_traces(series_list), series_list[0].spaces
    if not traces:
        return
    constraints = [parse_constraint(text) for text in series_list[0].constraints]
    limits = {name: [x.limit for x in constraints if x.name == name] for name, *_ in constraints}

    def render_signal(
        title: str, field: str, index: int, steps: slice, bounds: Sequence[float], name: str
    ) -> Chart:
        lines = [
            Line(Curve(np.arange(len(values)), values), trace.color, is_held=field == "actions")
            for trace in reversed(traces)  # the baseline is drawn under the policies
            if (signals := getattr(trace.episode, field)) is not None
            for values in [signals[steps, index]]
        ]
        signal_limits = limits.get(name, []) if field != "actions" else []
        caption = "Dotted: its bounds." if bounds else "Red: its limit." if signal_limits else ""
        if bounds and traces[0].episode.logged_actions is not None:
            caption += " Gray: the logged actions. The policy acts on the logged observations."
        return Chart(title, caption, renderer.render_lines(lines, X_LABEL, bounds, signal_limits))

    if any(trace.episode.constraint_values is not None for trace in traces):
        for name in limits:  # at full length, so that no violation is hidden
            indices = [index for index, x in enumerate(constraints) if x.name == name]
            title = ", ".join(series_list[0].constraints[index] for index in indices)
            yield render_signal(title, "constraint_values", indices[0], slice(None), (), name)

    action_bounds = np.array([spaces.action.low, spaces.action.high])
    is_oscillating = any(has_oscillating_actions(x.episode, action_bounds) for x in traces)
    steps = slice(OSCILLATING_EPISODE_STEPS if is_oscillating else None)
    observation_names, action_names = spaces.get_names()
    for field, names, bounds in (
        ("actions", action_names, action_bounds),
        ("observations", observation_names, None),
        ("rewards", ["reward"], None),
    ):
        if len(names) <= MAX_TRACE_CHARTS:
            for index, name in enumerate(names):
                signal_bounds = [] if bounds is None else bounds[:, index].tolist()
                yield render_signal(name, field, index, steps, signal_bounds, name)
            continue
        for trace in [traces[0], *traces[-1:] * bool(series_list[0].comparison)]:
            values = getattr(trace.episode, field)[steps]
            yield render_heatmap(renderer, field.capitalize(), trace.name, values, bounds)


def has_oscillating_actions(episode: SampleEpisode, bounds: Array) -> bool:
    variation = np.abs(np.diff(episode.actions, axis=0)).sum(axis=0)
    half_range = (bounds[1] - bounds[0]) / 2
    is_active = half_range > 0
    return bool(np.mean(variation[is_active] / half_range[is_active]) > MAX_ACTION_VARIATION)


def render_heatmap(
    renderer: ChartRenderer, title: str, trace_name: str, values: Array, bounds: Array | None
) -> Chart:
    """Render [step, feature] `values`, with each feature scaled to `bounds` or its own range."""
    low, high = (values.min(axis=0), values.max(axis=0)) if bounds is None else bounds
    scaled = np.divide(values - low, high - low, out=np.full(values.shape, 0.5), where=high > low)
    low_name, high_name = (
        ("minimum", "maximum") if bounds is None else ("lower bound", "upper bound")
    )
    caption = f"{trace_name}: one row per feature, from blue ({low_name}) to red ({high_name})."
    return Chart(title, caption, renderer.render_heatmap(scaled, X_LABEL))
