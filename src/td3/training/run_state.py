"""A run's identity, counters, stop criteria and results. It is data, without components."""

import time
from dataclasses import dataclass, field

from td3.config import Config
from td3.config.validation import validate_integer
from td3.envs.spaces import Spaces
from td3.errors import RunError, SettingError
from td3.training.history import MetricsHistory
from td3.training.policy_selection import BestPolicy
from td3.types import Array, StateDict


@dataclass
class StopCriteria:
    """Training stops when any of these is reached."""

    steps: int = 0
    target_return: float | None = None
    seconds: float | None = None


@dataclass
class RunState:
    config: Config
    preset: str
    seed: int
    spaces: Spaces
    env_metadata: StateDict | None = None
    dataset_summary: str | None = None
    dataset_source: StateDict | None = None  # see OfflineDataset.source
    dataset_size: int = 0
    is_offline: bool = False  # whether the run has never had an environment
    step_count: int = 0  # environment transitions plus offline steps
    offline_step_count: int = 0  # each is one update on the dataset alone
    next_evaluation_step: int = 0  # 0 until the first evaluation
    eval_seed_offset: int = 0  # skips the seeds of evaluations in which the environment failed
    stop_criteria: StopCriteria = field(default_factory=StopCriteria)
    history: MetricsHistory = field(default_factory=MetricsHistory)
    best_policy: BestPolicy | None = None
    checkpoint_ids: set[str] = field(default_factory=set)  # that this state descends from
    cached_observations: Array | None = None  # only if the run was loaded without its replay
    is_trial: bool = False  # of a study, where poor results are expected; not saved
    _timer_start: float | None = None

    @property
    def env_step_count(self) -> int:
        return self.step_count - self.offline_step_count

    @property
    def learning_step_count(self) -> int:
        """Environment steps since the random phase ended."""
        return max(0, self.step_count - self.offline_step_count - self.config.learning_starts)

    @property
    def remaining_offline_updates(self) -> int:
        """Updates on the dataset that must precede the first environment step."""
        if not self.dataset_size or self.is_offline or self.env_step_count:
            return 0
        return max(0, self.config.offline_updates - self.offline_step_count)

    @property
    def is_in_offline_phase(self) -> bool:
        return self.is_offline or self.remaining_offline_updates > 0

    def set_stop_criteria(
        self, steps: int, target_return: float | None = None, max_minutes: float | None = None
    ) -> None:
        """Request `steps` more steps, within `max_minutes` from now."""
        if max_minutes is not None and not 0 < max_minutes < float("inf"):
            raise SettingError(f"max_minutes must be a finite number above 0; got {max_minutes!r}.")
        if target_return is not None:
            if self.is_offline:
                raise SettingError("target_return needs evaluations, which need an environment.")
            if not self.config.eval_episodes:
                raise SettingError("target_return needs evaluations, but eval_episodes is 0.")
            if not abs(target_return := float(target_return)) < float("inf"):
                raise SettingError(f"target_return must be finite; got {target_return}.")
        # A vector step can overshoot. Counting from the earlier target makes two calls equal one.
        start = self.stop_criteria.steps
        if not 0 < self.step_count - start < self.config.n_envs:
            start = self.step_count + self.remaining_offline_updates
        seconds = None if max_minutes is None else self.history.seconds + 60 * float(max_minutes)
        self.stop_criteria = StopCriteria(
            start + validate_integer("steps", steps), target_return, seconds
        )

    def is_out_of_time(self, reserved_seconds: float = 0.0) -> bool:
        limit = self.stop_criteria.seconds
        return limit is not None and self.history.seconds + reserved_seconds >= limit

    def has_reached_target(self) -> bool:
        target, best = self.stop_criteria.target_return, self.best_policy
        if target is None or not best or best.needs_reevaluation:
            return False
        return best.score.mean_return >= target and not best.score.violation_count

    def is_stop_criterion_met(self, reserved_seconds: float = 0.0) -> bool:
        return (
            self.step_count >= self.stop_criteria.steps
            or self.is_out_of_time(reserved_seconds)
            or self.has_reached_target()
        )

    def is_final_evaluation_logged(self) -> bool:
        """Return whether the last step has its record, with an evaluation if one is possible."""
        records = self.history.records
        if not records or self.history.last_step != self.step_count:
            return False
        can_evaluate = self.config.eval_episodes and not (self.is_offline or self.is_out_of_time())
        return "eval/return" in records[-1] or not can_evaluate

    def is_complete(self) -> bool:
        """Return whether resuming the run has nothing left to do."""
        return self.is_stop_criterion_met() and self.is_final_evaluation_logged()

    def invalidate_best_return(self) -> None:
        if self.best_policy:
            self.best_policy.needs_reevaluation = True

    def get_policy_metadata(self, best: bool) -> StateDict:
        """Describe the policy that `TD3.load` gives. Before any evaluation, it is the latest."""
        if best and self.best_policy:
            return {"policy": "best", "step": self.best_policy.step}
        return {"policy": "last", "step": self.step_count}

    def check_replay_loaded(self) -> None:
        if self.cached_observations is not None:
            raise RunError(
                "This agent was loaded without its replay, so it cannot learn or be saved."
            )

    def update_elapsed_time(self) -> None:
        """Add the time since the last call to the run's seconds, and start the timer."""
        now = time.perf_counter()
        self.history.seconds += now - (self._timer_start or now)
        self._timer_start = now

    def stop_timer(self) -> None:
        self.update_elapsed_time()
        self._timer_start = None

    def get_progress(self) -> StateDict:
        criteria = self.stop_criteria
        return {
            "step_count": self.step_count,
            "offline_step_count": self.offline_step_count,
            "dataset_size": self.dataset_size,
            "is_offline": self.is_offline,
            "next_evaluation_step": self.next_evaluation_step,
            "eval_seed_offset": self.eval_seed_offset,
            "stop_criteria": {
                "steps": criteria.steps,
                "target_return": criteria.target_return,
                "seconds": criteria.seconds,
            },
        }

    def set_progress(self, progress: StateDict) -> None:
        self.step_count = progress["step_count"]
        self.offline_step_count = progress["offline_step_count"]
        self.dataset_size, self.is_offline = progress["dataset_size"], progress["is_offline"]
        self.next_evaluation_step = progress["next_evaluation_step"]
        self.eval_seed_offset = progress["eval_seed_offset"]
        criteria = progress["stop_criteria"]
        self.stop_criteria = StopCriteria(
            criteria["steps"], criteria["target_return"], criteria["seconds"]
        )
