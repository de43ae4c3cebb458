"""The metrics of a run: one record every thousand steps, and one at each evaluation."""

import math
from dataclasses import dataclass, field

import numpy as np

from td3.collection.episodes import EpisodeBatch
from td3.types import MetricsRecord, StateDict

LOG_INTERVAL = 1000
MAX_WARM_UP_EPISODES = 1000


@dataclass
class WarmUp:
    """The results of the random actions before `learning_starts`."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    mean_reward: float | None = None  # per step; None until it is complete, or if it had no step
    has_violation: bool = False  # of a constraint
    is_complete: bool = False

    def add_episodes(self, episodes: EpisodeBatch) -> None:
        if not self.is_complete and len(self.returns) < MAX_WARM_UP_EPISODES:
            has_steps = episodes.lengths > 0
            self.returns += episodes.returns[has_steps].tolist()
            self.lengths += episodes.lengths[has_steps].tolist()

    def get_state(self) -> StateDict:
        return {
            "returns": self.returns,
            "lengths": self.lengths,
            "mean_reward": self.mean_reward,
            "has_violation": self.has_violation,
            "is_complete": self.is_complete,
        }


def get_latest_metric(records: list[MetricsRecord], key: str) -> float | None:
    return next((record[key] for record in reversed(records) if key in record), None)


class MetricsHistory:
    def __init__(self) -> None:
        self.records: list[MetricsRecord] = []
        self.seconds = 0.0  # in the training loop, including evaluation and saving
        self.evaluation_seconds = 0.0
        self.episode_count = 0
        self.next_record_step = self.record_interval = LOG_INTERVAL
        self.warm_up = WarmUp()
        # The sum and count of each metric, over the episodes since the last record.
        self.pending_totals: dict[str, list[float]] = {}

    @property
    def last_step(self) -> int:
        return int(self.records[-1]["step"]) if self.records else 0

    def add_episodes(self, episodes: EpisodeBatch) -> None:
        self.episode_count += len(episodes.returns)
        self.warm_up.add_episodes(episodes)
        columns = {"train/return": episodes.returns, "train/length": episodes.lengths}
        for key, means in episodes.info_means.items():
            columns[f"train/info/{key}"] = means[np.isfinite(means)]
        for key, values in columns.items():
            total, count = self.pending_totals.get(key, (0.0, 0))
            self.pending_totals[key] = [total + float(np.add.reduce(values)), count + len(values)]

    def append_metrics(self, step: int, update_count: int, metrics: dict[str, float]) -> None:
        """Add a record. Metrics for the step of the last record are merged into it."""
        record = self.records.pop() if self.records and step == self.last_step else {}
        counters = {
            "step": step,
            "seconds": round(self.seconds, 3),
            "evaluation_seconds": round(self.evaluation_seconds, 3),
            "updates": update_count,
            "episodes": self.episode_count,
        }
        means = {key: total / count for key, (total, count) in self.pending_totals.items() if count}
        finite = {key: value for key, value in (means | metrics).items() if math.isfinite(value)}
        self.records.append(record | counters | finite)
        self.pending_totals = {}
        self._schedule_next_record()

    def set_record_interval(self, step_count: int) -> None:
        self.record_interval = step_count
        self._schedule_next_record()

    def _schedule_next_record(self) -> None:
        self.next_record_step = (self.last_step // self.record_interval + 1) * self.record_interval

    def get_state(self) -> StateDict:
        return {
            "records": self.records,
            "seconds": self.seconds,
            "evaluation_seconds": self.evaluation_seconds,
            "episode_count": self.episode_count,
            "pending_totals": self.pending_totals,
            "warm_up": self.warm_up.get_state(),
        }

    def set_state(self, state: StateDict) -> None:
        self.records, self.pending_totals = state["records"], state["pending_totals"]
        self.seconds, self.evaluation_seconds = state["seconds"], state["evaluation_seconds"]
        self.episode_count = state["episode_count"]
        self.warm_up = WarmUp(**state["warm_up"])
        self._schedule_next_record()
