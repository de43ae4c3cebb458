"""The training loop, for online and offline runs."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from td3.errors import DivergedError, EnvError, RunError, TrainingInterrupted
from td3.training.callbacks import (
    Callback,
    CheckpointCallback,
    EvaluationCallback,
    MetricsCallback,
)
from td3.training.evaluator import Evaluator
from td3.training.trainer import Trainer
from td3.utils.signals import STOP_SIGNALS, defer_signals


class DeviceLoop(Protocol):
    """Takes the place of `Trainer.run_iteration`, with many vector steps in each call."""

    def load_state(self) -> None:
        """Copy the trainer to the device."""

    def run_until(self, stop_step: float) -> None:
        """Take at least one vector step and none after `stop_step`, and update the trainer."""


def run_training_loop(
    trainer: Trainer,
    metrics: MetricsCallback,
    evaluator: Evaluator | None,
    selection: Callback,
    should_continue: Callable[[], bool] | None,
    device_loop: DeviceLoop | None = None,
) -> None:
    """Train until a stop criterion is met. If `metrics` has a writer, the run is saved at any exit.

    Args:
        trainer: The run's components.
        metrics: Records metrics, and holds the writer of the run directory, if there is one.
        evaluator: None for an offline run.
        selection: Takes the place of evaluation in an offline run.
        should_continue: The user's callback, which is called after each iteration.
        device_loop: The compiled loop, for a JAX environment.
    """
    checkpoints = CheckpointCallback(trainer, metrics.writer) if metrics.writer else None
    evaluation = EvaluationCallback(evaluator, metrics) if evaluator else selection
    callbacks = [callback for callback in (evaluation, metrics, checkpoints) if callback]
    if device_loop:
        device_loop.load_state()
    with save_on_exit(trainer, checkpoints) as check_signals:
        if evaluator:
            evaluator.check_signals = check_signals
        for callback in reversed(callbacks):
            callback.on_start()
        state, reserved_seconds = trainer.state, 0.0
        if evaluator and checkpoints:
            reserved_seconds = evaluator.get_reserved_seconds()
        while not state.is_stop_criterion_met(reserved_seconds):
            check_signals()
            run_iteration(trainer, callbacks, device_loop)
            if reserved_seconds and evaluator and evaluator.last_duration:
                reserved_seconds = evaluator.get_reserved_seconds()
            if should_continue and not should_continue():
                break
        if state.is_stop_criterion_met(reserved_seconds):
            has_timed_out = state.is_out_of_time(reserved_seconds)
            for callback in callbacks:
                callback.on_finish()
            if has_timed_out:  # what remains of the reserve is not for training
                state.stop_criteria.seconds = state.history.seconds
        trainer.learner.wait_for_updates()


def run_iteration(
    trainer: Trainer, callbacks: Sequence[Callback], device_loop: DeviceLoop | None
) -> None:
    try:
        if device_loop:
            due_steps = (callback.get_due_step() for callback in callbacks)
            device_loop.run_until(min(trainer.state.stop_criteria.steps, *due_steps))
        else:
            trainer.run_iteration()
    except TrainingInterrupted:  # within a step, so the environments' state is unknown
        trainer.truncate_episodes()
        raise
    except EnvError as error:
        trainer.truncate_episodes(advance_all_seeds=True)
        message = f"The environment failed at step {trainer.state.step_count + 1}: {error}"
        raise EnvError(message) from error.__cause__
    trainer.state.update_elapsed_time()
    for callback in callbacks:
        callback.on_step()


@contextlib.contextmanager
def save_on_exit(
    trainer: Trainer, checkpoints: CheckpointCallback | None
) -> Iterator[Callable[[], None]]:
    """Time the block, defer signals during it, and save when it ends. Yields the signal check."""
    save = checkpoints.save_checkpoint if checkpoints else None
    with defer_signals(STOP_SIGNALS if save else [signal.SIGINT], save) as check_signals:
        trainer.state.update_elapsed_time()
        try:
            yield check_signals
        except (RunError, DivergedError):  # the previous checkpoint is the last valid one
            raise
        except (Exception, SystemExit, TrainingInterrupted):
            # Signals, environment errors and callback errors are raised while the state is
            # consistent. A second Ctrl-C is a plain KeyboardInterrupt, and is not.
            if save:
                save()
            check_signals()  # the signal may have caused the error, by killing a worker
            raise
        finally:
            trainer.state.stop_timer()
        if save:
            save()
        check_signals()
