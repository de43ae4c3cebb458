"""The data of the report: one series for each run or group of seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from td3.analysis.comparison import EvaluationSummary
from td3.analysis.statistics import compute_iqm, compute_iqm_band
from td3.envs.spaces import Spaces
from td3.runs.directory import RunDirectory, translate_read_errors
from td3.runs.group import list_runs
from td3.types import Array, StateDict

MAX_CURVE_POINTS = 200  # about one point per two pixels


class Curve(NamedTuple):
    x: Array
    y: Array
    band: Array | None = None  # the 95% confidence interval over seeds, with shape [2, point]


class SampleEpisode(NamedTuple):
    """An evaluation episode in the environment's units. Each array has shape [step, feature]."""

    observations: Array
    actions: Array
    rewards: Array
    constraint_values: Array | None  # None if the episode was recorded without constraints
    logged_actions: Array | None = None  # if the observations and rewards come from a dataset

    @classmethod
    def from_sample(cls, sample: Mapping[str, Any], spaces: Spaces) -> Self:
        """Convert a `Rollout.sample`, whose actions are normalized for `spaces`."""
        return cls(
            np.array(sample["observations"]),
            spaces.action.compute_values(np.array(sample["actions"])),
            np.array(sample["rewards"])[:, None],
            np.array(sample["constraint_values"]) if "constraint_values" in sample else None,
            spaces.action.compute_values(sample["logged_actions"])
            if "logged_actions" in sample
            else None,
        )


class BaselineComparison(NamedTuple):
    """The held-out evaluation of a series and the baseline, and their first episodes."""

    env_key: str  # equal for equal environments
    summary: EvaluationSummary
    policy_episode: SampleEpisode
    baseline_episode: SampleEpisode


class RunData(NamedTuple):
    """What the report reads from one run directory."""

    metadata: StateDict
    metrics: list[dict[str, Any]]
    best_policy: StateDict | None

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        directory = RunDirectory(path)
        metadata, metrics = directory.read_metadata(), directory.read_metrics()
        checkpoint = directory.read_checkpoint()
        with translate_read_errors(directory.checkpoint_file):
            return cls(metadata, metrics, checkpoint["best_policy"])

    def get_values(self, tag: str) -> list[float]:
        return [record[tag] for record in self.metrics if tag in record]

    def compute_curve(self, tag: str) -> Curve:
        """Return the metric against steps, averaged down to `MAX_CURVE_POINTS` points."""
        pairs = [(record["step"], record[tag]) for record in self.metrics if tag in record]
        points = np.array(pairs, float).reshape(-1, 2)
        if len(points) > MAX_CURVE_POINTS:
            bins = np.array_split(points, MAX_CURVE_POINTS)
            points = np.array([bin_points.mean(axis=0) for bin_points in bins])
        return Curve(*points.T)


def align_seeds(runs: Sequence[RunData], tag: str) -> tuple[Array, Array] | None:
    """Interpolate a metric at the steps that every seed has reached.

    Returns:
        The steps and the values, with shape [point, seed], or None if no run has logged `tag`.
    """
    curves = [curve for run in runs if len((curve := run.compute_curve(tag)).x)]
    if not curves:
        return None
    steps = min(curves, key=lambda curve: curve.x[-1]).x
    if len(curves) == 1:  # interpolation would merge records that share a step
        return steps, curves[0].y[:, None]
    return steps, np.stack([np.interp(steps, curve.x, curve.y) for curve in curves], axis=-1)


def aggregate_seeds(runs: Sequence[RunData], tag: str, x_tag: str = "step") -> Curve | None:
    """Return the IQM over `runs` of the metric `tag` against `x_tag`, or None without data."""
    aligned = align_seeds(runs, tag)
    if not aligned:
        return None
    x, values = aligned
    # Seeds are always aligned by step. Aligned by time, the fastest would truncate the others.
    if x_tag != "step" and (aligned_x := align_seeds(runs, x_tag)):
        steps, x_values = aligned_x
        x = np.interp(x, steps, compute_iqm(x_values))
    return Curve(x, compute_iqm(values), compute_iqm_band(values) if values.shape[1] > 1 else None)


class RunSeries:
    """A run, or a group of runs that differ only in their seed, drawn in one color."""

    def __init__(self, path: Path, color: str) -> None:
        self.name, self.color, self.path = str(path), color, path.absolute()
        self.comparison: BaselineComparison | None = None
        self.runs = [RunData.from_directory(directory) for directory in list_runs(path)]
        with translate_read_errors(path):
            self.spaces = Spaces.from_state(self.runs[0].metadata["spaces"])
            self.constraints: list[str] = self.runs[0].metadata["settings"].get("constraints", [])

    def get_task_key(self) -> str:
        """Return a key that is equal for series whose episodes can share charts and a table."""
        env_key = self.comparison and self.comparison.env_key
        return repr((self.spaces.get_state(), self.constraints, env_key))

    def has_estimated_score(self) -> bool:
        """Return whether the best policy was selected on a dataset, without an environment."""
        episode = self.get_sample_episode()
        return bool(episode and episode.logged_actions is not None)

    def get_metric_tags(self) -> set[str]:
        return {tag for run in self.runs for record in run.metrics for tag in record}

    def get_settings(self) -> dict[str, Any]:
        metadata = self.runs[0].metadata
        env_metadata = metadata["env"] or {}
        return {
            "environment": env_metadata.get("name", "not recorded"),
            **({"env_kwargs": env_metadata["kwargs"]} if env_metadata.get("kwargs") else {}),
            "preset": metadata["preset"],
            "seed": ", ".join(str(run.metadata["seed"]) for run in self.runs),
            **metadata["settings"],
        }

    def get_sample_episode(self) -> SampleEpisode | None:
        """Return an episode of the best policy of the first run that has been evaluated."""
        if self.comparison:
            return self.comparison.policy_episode
        best_policy = next((run.best_policy for run in self.runs if run.best_policy), None)
        return (
            SampleEpisode.from_sample(best_policy["episode"], self.spaces) if best_policy else None
        )
