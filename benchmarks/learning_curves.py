"""Learning curves from training_worker.py, cached so that an interrupted benchmark resumes."""

import hashlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from workers import SOURCE_DIRECTORY, Worker, create_td3_environ

CACHE_DIRECTORY = Path("runs/curves")  # delete it to measure again


class Point(NamedTuple):
    seconds: float
    steps: int
    mean_return: float


NOT_REACHED = Point(math.inf, math.inf, math.nan)


def start_training(job, python=sys.executable, source_directory=SOURCE_DIRECTORY):
    job = job | {"start_time": time.time()}
    return Worker("training_worker.py", job, python, create_td3_environ(source_directory))


def get_cache_path(job, source_directory):
    """The path depends on the number of cores and, for a td3 run, on td3's source code."""
    digest = hashlib.sha256(json.dumps([job, os.process_cpu_count()], sort_keys=True).encode())
    if job["library"] == "td3":
        for path in sorted(source_directory.rglob("*.py")):
            digest.update(path.read_bytes())
    return CACHE_DIRECTORY / f"{digest.hexdigest()[:12]}.json"


def record_curve(job, should_stop, python=sys.executable, source_directory=SOURCE_DIRECTORY):
    """Return the evaluations of one run, up to the first at which `should_stop(points)`."""
    path = get_cache_path(job, source_directory)
    if path.exists():
        points = [Point(*values) for values in json.loads(path.read_text())["points"]]
        for count in range(1, len(points) + 1):
            if should_stop(points[:count]):
                return points[:count]
    points = []
    with start_training(job, python, source_directory) as worker:
        while not (points and should_stop(points)):
            points.append(Point(*worker.send_request()))
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"job": job, "points": points}))
    return points


def find_threshold_point(points, threshold):
    return next((point for point in points if point.mean_return >= threshold), NOT_REACHED)


def plot_curves(path, panels, thresholds):
    """Plot return against seconds. `panels` is {title: {label: [curve of each seed]}}."""
    figure = Figure(figsize=(3.2 * len(panels) + 1.6, 3), layout="constrained")
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    all_axes, lines = figure.subplots(1, len(panels), squeeze=False)[0], {}
    for axes, (title, panel) in zip(all_axes, panels.items(), strict=True):
        for label, curves in panel.items():
            for curve in curves:
                seconds, _, returns = zip(*curve, strict=True)
                (lines[label],) = axes.plot(seconds, returns, f"C{labels.index(label)}", lw=1)
        axes.axhline(thresholds[title], color="gray", linestyle=":")
        axes.set(title=title, xlabel="seconds", xscale="log")
    all_axes[0].set(ylabel="return")
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)
