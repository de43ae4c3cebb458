"""Runs the trials of an Optuna study as jobs."""

import shutil
import statistics
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from td3.agent import TD3
from td3.errors import DivergedError, EnvError, RunError, SettingError, import_optional
from td3.experiments.executors.base import Executor, run_tasks
from td3.experiments.executors.selection import open_executor
from td3.experiments.jobs import JobFactory, TrainingLimits
from td3.experiments.search_space import get_boundary_values, suggest_settings
from td3.experiments.study import StudySignature
from td3.experiments.vmapped import run_vmapped_jobs, should_vmap_seeds


class TrialRunner:
    """Trains each trial's seeds in sequence, and prunes a trial whose mean is below the median.

    Args:
        study: An open Optuna study.
        signature: The study's signature.
        job_factory: Creates the trials' jobs.
        trials_directory: An absolute path for temporary runs. Its content is deleted.
        message_callback: Receives one line per finished trial.
    """

    def __init__(
        self,
        study: Any,
        signature: StudySignature,
        job_factory: JobFactory,
        trials_directory: Path,
        message_callback: Callable[[str], None],
    ) -> None:
        assert signature.resolved.space is not None and signature.resolved.steps is not None
        self.space = signature.resolved.space
        self.stop_criteria = TrainingLimits(signature.resolved.steps)
        self._study, self._signature, self._job_factory = study, signature, job_factory
        self._trials_directory, self._message_callback = trials_directory, message_callback
        self._states = import_optional("optuna", extra="tune").trial.TrialState
        self._ask_lock = threading.Lock()  # On SQLite, two threads can receive one queued trial.

    def run_trials(self, trial_count: int, ray_address: str | None) -> Any:
        """Run trials until `trial_count` are complete or pruned. Interrupted trials are repeated.

        Args:
            trial_count: The total, including the trials that the study already has.
            ray_address: The HOST:PORT of a Ray cluster, or None for local processes.

        Returns:
            The best Optuna trial.

        Raises:
            TD3Error: If a trial failed for a reason other than its settings, or none completed.
        """
        shutil.rmtree(self._trials_directory, ignore_errors=True)
        for trial in self._study.get_trials(states=[self._states.RUNNING]):
            self._study.enqueue_trial(trial.params)
            self._study.tell(trial.number, state=self._states.FAIL)
        finished = self._study.get_trials(states=[self._states.COMPLETE, self._states.PRUNED])
        pending_count, resolved = trial_count - len(finished), self._signature.resolved
        if should_vmap_seeds(
            self._job_factory, resolved.settings, resolved.seeds_per_trial, ray_address
        ):
            for _ in range(pending_count):
                self._run_trial(None)
        elif pending_count > 0:
            with open_executor(
                ray_address,
                pending_count,
                self._compute_max_replay_bytes(),
                self._job_factory,
                resolved.settings,
            ) as executor:
                errors = run_tasks([partial(self._run_trial, executor)] * pending_count, executor)
            if error := next(filter(None, errors), None):
                raise error
        if not self._study.get_trials(states=[self._states.COMPLETE]):
            raise RunError(f"None of the {trial_count} trials completed. Narrow the search space.")
        return self._study.best_trial

    def _compute_max_replay_bytes(self) -> int:
        settings = self._signature.resolved.settings
        buffer_sizes = self.space.get("buffer_size", [settings["buffer_size"]])
        largest_size = max(get_boundary_values("buffer_size", buffer_sizes))
        return self._job_factory.compute_replay_bytes(settings | {"buffer_size": largest_size})

    def _run_trial(self, executor: Executor | None) -> None:
        """Without `executor`, the seeds train at once in one program, so none is pruned."""
        with self._ask_lock:
            trial = self._study.ask()
        sampled_settings = suggest_settings(trial, self.space)
        settings = self._signature.get_trial_overrides(sampled_settings)
        prefix, suffix = f"Trial {trial.number}", f"({_format_settings(sampled_settings)})"
        seed_count, returns = self._signature.resolved.seeds_per_trial, list[float]()
        jobs = [
            self._job_factory.create_job(
                settings,
                seed,
                self.stop_criteria,
                self._trials_directory / f"{trial.number}-{seed}",
                is_trial=True,
            )
            for seed in range(seed_count)
        ]
        for job in jobs:
            directory = job.output_directory
            try:
                if executor:
                    executor.run_job(job)
                elif not returns and (error := next(filter(None, run_vmapped_jobs(jobs)), None)):
                    raise error
            except (DivergedError, SettingError) as error:  # Caused by the sampled settings.
                self._study.tell(trial, state=self._states.PRUNED)
                self._message_callback(f"{prefix} failed {suffix}: {error}")
                return
            except EnvError:  # A trial in the FAIL state does not count toward `trial_count`.
                self._study.tell(trial, state=self._states.FAIL)
                raise
            best_policy = TD3.load(directory, replay=False).state.best_policy
            shutil.rmtree(directory)
            if not best_policy:  # A run with an environment always has one.
                self._study.tell(trial, state=self._states.PRUNED)
                self._message_callback(f"{prefix}: no policy that the dataset supports {suffix}")
                return
            returns.append(best_policy.score.mean_return)
            mean_return = statistics.fmean(returns)
            trial.report(mean_return, len(returns))
            if executor and len(returns) < seed_count and trial.should_prune():
                self._study.tell(trial, state=self._states.PRUNED)
                self._message_callback(f"{prefix}: {mean_return:.6g}, pruned {suffix}")
                return
        self._study.tell(trial, mean_return)
        self._message_callback(f"{prefix}: {mean_return:.6g} {suffix}")


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in settings.items()
    )
