"""Renders the HTML template. Jinja escapes every value, including user-provided text."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from td3.analysis.statistics import summarize_seeds
from td3.errors import SettingError, import_optional
from td3.output_files import OutputType, write_output_file
from td3.report.baseline import EPISODE_COUNT, add_baseline_comparisons
from td3.report.charts import BASELINE_COLOR, COLORS
from td3.report.performance import tabulate_performance
from td3.report.sections import MAX_INFO_CHARTS, get_info_keys, group_by_task, render_sections
from td3.report.series import RunSeries
from td3.runs.writer import translate_write_errors
from td3.utils.files import PathLike, convert_to_path
from td3.utils.formatting import format_with_interval

MAX_SERIES_COUNT = 50
REPORT = OutputType(
    "report", (rb"\A<!doctype html>", rb"<title>td3: ", rb"<h1>Training report</h1>")
)


def write_report(
    runs: PathLike | Iterable[PathLike],
    out: PathLike = "report.html",
    *,
    baseline: Any = None,
    env: Any = None,
    env_kwargs: dict[str, Any] | None = None,
) -> Path:
    """Write an HTML report about runs or groups, which may still be training.

    Args:
        runs: The directory of a run or a group, or up to 50 of them.
        out: The output file. An existing file is replaced only if it is a td3 report.
        baseline: A controller, or its "FILE.py:NAME", to run on the same held-out episodes as the
            policies. Without it, no environment is created and no user code runs.
        env: The environment of those episodes. By default it is each run's validation environment,
            or else its training environment, if that is trusted.
        env_kwargs: Keyword arguments for creating it.

    Returns:
        The path of the report.

    Raises:
        SettingError: If `runs` is empty or has more than 50 entries, or if `env` or `env_kwargs`
            is given without `baseline`.
        EnvError: If the environment is not trusted, or it or the baseline fails.
        RunExistsError: If `out` exists and is not a td3 report.
        RunError: If a run cannot be read or `out` cannot be written.
    """
    paths = [
        convert_to_path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    if not 0 < len(paths) <= MAX_SERIES_COUNT:
        raise SettingError(
            f"runs must contain 1 to {MAX_SERIES_COUNT} runs or groups; got {len(paths)}."
        )
    if baseline is None and (env is not None or env_kwargs):
        raise SettingError(
            f"env={env!r} and env_kwargs={env_kwargs!r} have no effect without baseline "
            "(--baseline). Add a baseline, or remove them."
        )
    series_list = list(map(RunSeries, paths, itertools.cycle(COLORS)))
    output_path = convert_to_path(out)
    with (
        translate_write_errors(output_path),
        write_output_file(output_path, REPORT) as temporary_path,
    ):
        if baseline is not None:
            add_baseline_comparisons(series_list, baseline, env, env_kwargs)
        html = render_page(series_list)
        temporary_path.write_text(html, encoding="utf-8", errors="xmlcharrefreplace")
    return output_path


def render_page(series_list: Sequence[RunSeries]) -> str:
    jinja2 = import_optional("jinja2", extra="report")
    templates = jinja2.Environment(loader=jinja2.PackageLoader("td3.report", "."), autoescape=True)
    info_keys, settings = get_info_keys(series_list), tabulate_settings(series_list)
    differing = {name: values for name, values in settings.items() if len(set(values)) > 1}
    html: str = templates.get_template("page.html").render(
        summaries=[summarize_series(series) for series in series_list],
        has_groups=any(len(series.runs) > 1 for series in series_list),
        performance_tables=[*filter(None, map(tabulate_performance, group_by_task(series_list)))],
        baseline={"name": "baseline", "color": BASELINE_COLOR}
        if series_list[0].comparison
        else None,
        episode_count=EPISODE_COUNT,
        sections=render_sections(series_list, info_keys[:MAX_INFO_CHARTS]),
        omitted_info_keys=info_keys[MAX_INFO_CHARTS:],
        differing_settings=differing,
        shared_settings={name: row[0] for name, row in settings.items() if name not in differing},
    )
    return html


def summarize_series(series: RunSeries) -> dict[str, Any]:
    """Return the cells of one row of the summary table."""
    last_records = [run.metrics[-1] for run in series.runs if run.metrics]
    returns_by_seed = [returns for run in series.runs if (returns := run.get_values("eval/return"))]
    return {
        "name": series.name,
        "color": series.color,
        "seed_count": len(series.runs),
        "steps": f"{min((record['step'] for record in last_records), default=0):,}",
        "seconds": f"{max((record['seconds'] for record in last_records), default=0):,.0f}",
        "best": format_scores(
            [run.best_policy["score"]["mean_return"] for run in series.runs if run.best_policy]
        ),
        "is_estimated": series.has_estimated_score(),
        "latest": format_scores([returns[-1] for returns in returns_by_seed]),
    }


def format_scores(scores: list[float]) -> str:
    return format_with_interval(*summarize_seeds(scores)) if scores else "not evaluated"


def tabulate_settings(series_list: Sequence[RunSeries]) -> dict[str, list[str]]:
    """Return the value of each setting in each series, keyed by the setting's name."""
    columns = [series.get_settings() for series in series_list]
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [str(column.get(name, "")) for column in columns] for name in names}
