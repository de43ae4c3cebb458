"""The work between iterations: evaluation, metrics and checkpoints."""

import math
import threading
import time
from collections.abc import Callable

from td3.runs.writer import RunWriter
from td3.training.checkpoint import save_checkpoint
from td3.training.diagnostics import FINAL_SATURATION_RECORD_COUNT, Diagnostics
from td3.training.evaluator import Evaluator
from td3.training.trainer import Trainer

CHECKPOINT_SECONDS = 30
MAX_CHECKPOINT_DELAY_RATIO = 1.5  # of the interval, while waiting for the end of an episode


class Callback:
    def on_start(self) -> None:
        """Called once before the first iteration."""

    def on_step(self) -> None:
        """Called after each iteration."""

    def on_finish(self) -> None:
        """Called when a stop criterion is met."""

    def get_due_step(self) -> float:
        """Return the step at which `on_step` next has work. A compiled loop runs until then."""
        return math.inf


class MetricsCallback(Callback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.state, self.diagnostics = trainer, trainer.state, Diagnostics(trainer)
        self.writer: RunWriter | None = None  # while `learn` writes a run directory

    def on_step(self) -> None:
        if not self.state.history.warm_up.is_complete:
            self.diagnostics.complete_warm_up_if_due()
        if self.state.step_count >= self.state.history.next_record_step:
            self.append_record({})

    def on_finish(self) -> None:
        if self.writer and self.state.history.last_step != self.state.step_count:
            self.append_record({})
        self.diagnostics.warn_about_saturation(FINAL_SATURATION_RECORD_COUNT)
        if self.writer and not self.state.is_trial:
            self.diagnostics.warn_about_learning_failure()

    def get_due_step(self) -> float:
        return self.state.history.next_record_step

    def append_record(self, evaluation_metrics: dict[str, float]) -> None:
        state, metrics = self.state, self.diagnostics.compute_metrics() | evaluation_metrics
        state.update_elapsed_time()
        state.history.append_metrics(state.step_count, self.trainer.learner.update_count, metrics)
        if self.writer:
            self.writer.write_metrics(state.history.records)


class EvaluationCallback(Callback):
    def __init__(self, evaluator: Evaluator, metrics: MetricsCallback) -> None:
        self.evaluator, self.state, self.metrics = evaluator, evaluator.state, metrics
        self.next_step = evaluator.get_next_evaluation_step()

    def on_start(self) -> None:
        self.evaluator.reevaluate_best_policy()
        self.on_step()  # an evaluation that a signal interrupted

    def on_step(self) -> None:
        if self.state.step_count >= self.next_step and self.evaluator.are_envs_available():
            self.metrics.append_record(self.evaluator.run_evaluation())
            self.next_step = self.evaluator.get_next_evaluation_step()

    def get_due_step(self) -> float:
        return self.next_step

    def on_finish(self) -> None:
        """Give the last policy a chance to be the best. The schedule does not change."""
        state = self.state
        if (
            self.metrics.writer
            and state.config.eval_episodes
            and not state.is_final_evaluation_logged()
        ):
            self.metrics.append_record(self.evaluator.run_evaluation(is_final=True))


class CheckpointCallback(Callback):
    """Prefers the end of an episode, because resuming from there is exact."""

    def __init__(self, trainer: Trainer, writer: RunWriter) -> None:
        self.trainer, self.writer = trainer, writer
        step_interval = trainer.state.config.checkpoint_every
        self.interval = step_interval or CHECKPOINT_SECONDS
        self.read_clock: Callable[[], float] = (
            (lambda: trainer.state.step_count) if step_interval else time.monotonic
        )
        self.last_reading = self.read_clock()
        self.lock = threading.Lock()  # the signal watchdog saves from its own thread

    def save_checkpoint(self) -> None:
        with self.lock:
            save_checkpoint(self.trainer, self.writer)

    def on_start(self) -> None:
        self.save_checkpoint()  # so that there is always something to resume

    def get_due_step(self) -> float:
        has_step_interval = self.trainer.state.config.checkpoint_every
        return self.last_reading + self.interval if has_step_interval else math.inf

    def on_step(self) -> None:
        elapsed = self.read_clock() - self.last_reading
        if elapsed < self.interval:
            return
        lengths = self.trainer.collector.accumulator.lengths
        is_mid_episode = len(lengths) == 1 and lengths[0] > 0
        if not is_mid_episode or elapsed >= MAX_CHECKPOINT_DELAY_RATIO * self.interval:
            self.last_reading = self.read_clock()
            self.save_checkpoint()
