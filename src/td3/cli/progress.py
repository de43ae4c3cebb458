"""Displays training progress as bars in a terminal, and as plain lines in a pipe or a file."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import progress

from td3.experiments.jobs import UNLIMITED_STEPS, Job
from td3.experiments.seeds import ProgressCallback
from td3.runs.directory import RunDirectory
from td3.training.history import get_latest_metric
from td3.types import MetricsRecord
from td3.utils.formatting import format_number

REDRAW_INTERVAL_SECONDS = 0.2
MAX_LINE_INTERVAL_SECONDS = 10  # A line is also printed after each evaluation.
METRIC_LABELS = {
    "train/return": "return",
    "eval/return": "eval",
    "eval/length": "eval length",
    "offline/estimated_return": "estimate",
}


def format_latest_metrics(records: list[MetricsRecord]) -> str:
    """Format the latest value of each metric in `METRIC_LABELS` that `records` contain."""
    return "  ".join(
        f"{label} {format_number(value)}"
        for key, label in METRIC_LABELS.items()
        if (value := get_latest_metric(records, key)) is not None
    )


def format_total(total_steps: int) -> str:
    """Return "/total_steps", or an empty string if the run has no step limit."""
    return f"/{total_steps:,}" if total_steps < UNLIMITED_STEPS else ""


class TextProgress:
    """Prints progress as lines without control characters."""

    def __init__(self) -> None:
        self._record_counts: dict[str, int] = {}
        self._last_printed_records: dict[str, MetricsRecord] = {}

    def update_run(
        self, name: str, step: int, total_steps: int, records: list[MetricsRecord]
    ) -> None:
        """Show run `name` at `step`, given all of its metrics `records` so far."""
        first_new_index = self._record_counts.get(name, max(0, len(records) - 1))
        for index in range(first_new_index, len(records)):
            record = records[index]
            previous = self._last_printed_records.setdefault(
                name, records[index - 1] if index else {"step": 0, "seconds": 0}
            )
            elapsed_seconds = record["seconds"] - previous["seconds"]
            if "eval/return" in record or elapsed_seconds >= MAX_LINE_INTERVAL_SECONDS:
                steps_per_second = (record["step"] - previous["step"]) / max(elapsed_seconds, 1e-3)
                fields = [
                    name,
                    f"step {record['step']:,}{format_total(total_steps)}",
                    format_latest_metrics(records[: index + 1]),
                    f"{steps_per_second:,.0f} steps/s",
                ]
                print("  ".join(filter(None, fields)), flush=True)
                self._last_printed_records[name] = record
        self._record_counts[name] = len(records)


class SpeedColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> str:
        return f"{task.speed:,.0f} steps/s" if task.speed else ""


class RichProgress:
    """Draws one progress bar per run."""

    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._task_ids: dict[str, progress.TaskID] = {}
        self._next_redraw_times: dict[str, float] = {}

    def update_run(
        self, name: str, step: int, total_steps: int, records: list[MetricsRecord]
    ) -> None:
        """See `TextProgress.update_run`."""
        if name not in self._task_ids:
            total_text = format_total(total_steps)
            self._task_ids[name] = self._bars.add_task(
                name,
                total=total_steps if total_text else None,
                completed=step,
                total_text=total_text,
                metrics="",
            )
        if step >= total_steps or time.monotonic() > self._next_redraw_times.get(name, 0):
            self._next_redraw_times[name] = time.monotonic() + REDRAW_INTERVAL_SECONDS
            metrics = format_latest_metrics(records)
            self._bars.update(self._task_ids[name], completed=step, metrics=metrics)


@contextlib.contextmanager
def open_progress_display() -> Iterator[TextProgress | RichProgress]:
    """Yield the display that suits standard output."""
    if not sys.stdout.isatty():
        yield TextProgress()
        return
    columns: list[Any] = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.completed:,}{task.fields[total_text]}  {task.fields[metrics]}"),
        SpeedColumn(),
        progress.TimeRemainingColumn(compact=True),
    ]
    with progress.Progress(*columns, refresh_per_second=4, speed_estimate_period=10) as bars:
        yield RichProgress(bars)


@contextlib.contextmanager
def show_group_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that displays local or remote jobs by reading their metrics files."""
    file_sizes: dict[Path, int] = {}
    with open_progress_display() as display:

        def update_jobs(jobs: list[Job]) -> None:
            for job in jobs:
                run = RunDirectory(job.output_directory)
                file_size = run.metrics_file.stat().st_size if run.exists() else 0
                if file_size != file_sizes.get(run.path):
                    file_sizes[run.path] = file_size
                    records = run.read_metrics() if file_size else []
                    step = records[-1]["step"] if records else 0
                    display.update_run(run.path.name, step, job.stop_criteria.steps, records)

        yield update_jobs
