"""Trains jobs on a Ray cluster, and copies each checkpoint to the driver."""

import contextlib
import dataclasses
import logging
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from td3.agent import TD3
from td3.errors import RunError, TD3Error
from td3.experiments.cluster.connection import WORKER_LOST_ERRORS, fetch_result, ray
from td3.experiments.cluster.remote_logging import WarningCollector, log_remote_warnings
from td3.experiments.cluster.source_bundle import SourceBundle, create_source_bundle
from td3.experiments.executors.base import POLL_INTERVAL_SECONDS, SHUTDOWN_TIMEOUT_SECONDS
from td3.experiments.executors.worker import INTERRUPTED_MESSAGE, limit_resources
from td3.experiments.jobs import Job
from td3.runs.mirror import Files, RunMirror, read_files, write_files

logger = logging.getLogger("td3")

MAX_CONSECUTIVE_FAILURES = 3  # Lost workers without a new checkpoint between them.


class RunUpdate(NamedTuple):
    """What a remote run has produced since its previous update."""

    files: Files
    warnings: list[str]
    is_finished: bool


class RemoteRun:
    """A Ray actor that trains one run in a temporary directory."""

    def __init__(self) -> None:
        limit_resources(1)
        self._warnings = WarningCollector()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="td3-")
        self._run_directory = Path(self._temporary_directory.name, "run")
        self._is_finished = False

    def start_job(self, job: Job, bundle: SourceBundle | None, run_files: Files) -> None:
        """Create the agent, or load it from `run_files`, with the environment in `bundle`."""
        write_files(self._run_directory, run_files)
        self._sent_file_names = set(run_files)
        env_directory = Path(self._temporary_directory.name, "env")
        env_factory = bundle.extract_files(env_directory) if bundle else None
        job = dataclasses.replace(
            job, env_factory=env_factory, output_directory=self._run_directory
        )
        self._agent: TD3 = job.load_or_create_agent()

    def train_until_checkpoint(self) -> None:
        """Train until the next checkpoint, or until this task is canceled. Both end in a save."""
        state, context = self._agent.state, ray.get_runtime_context()
        final_count = len(state.checkpoint_ids) + 2  # `learn` also saves a checkpoint as it starts
        self._agent.learn(
            None,
            lambda _: len(state.checkpoint_ids) < final_count and not context.is_canceled(),
            out=self._run_directory,
        )
        self._is_finished = state.is_stop_criterion_met()

    def collect_update(self) -> RunUpdate:
        """Return the run's files, without the content of replay chunks that were already sent."""
        files = read_files(self._run_directory, self._sent_file_names)
        self._sent_file_names = set(files)
        return RunUpdate(files, self._warnings.pop_messages(), self._is_finished)

    def close(self) -> None:
        self._agent.close()
        self._temporary_directory.cleanup()


class RayExecutor:
    """An executor with one actor and one CPU per job. Ray must be connected.

    Args:
        job_count: The number of jobs that will be submitted.
    """

    def __init__(self, job_count: int) -> None:
        self.max_workers = max(1, min(job_count, int(ray.cluster_resources().get("CPU", 0))))
        self._shutdown_deadline = math.inf

    def run_job(self, job: Job) -> None:
        """See `Executor.run_job`. A job whose worker is lost resumes from its last checkpoint."""
        failure_count = 0
        with contextlib.closing(RunMirror(job.output_directory)) as mirror:
            while not self._is_stopping:
                previous_update_count = mirror.received_count
                try:
                    return self._run_on_new_actor(job, mirror)
                except WORKER_LOST_ERRORS as error:
                    has_progressed = mirror.received_count > previous_update_count
                    failure_count = 1 if has_progressed else failure_count + 1
                    if failure_count == MAX_CONSECUTIVE_FAILURES:
                        raise RunError(
                            f"The Ray worker was lost {failure_count} times without a new "
                            f"checkpoint. The last error was {type(error).__name__}: {error}"
                        ) from None
                    logger.warning(
                        "%s: The Ray worker was lost (%s). Resuming from the last checkpoint.",
                        job.output_directory.name,
                        type(error).__name__,
                    )
        raise RunError(INTERRUPTED_MESSAGE)

    def request_stop(self) -> None:
        """See `Executor.request_stop`."""
        self._shutdown_deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS

    @property
    def _is_stopping(self) -> bool:
        return self._shutdown_deadline < math.inf

    def _run_on_new_actor(self, job: Job, mirror: RunMirror) -> None:
        bundle = create_source_bundle(job.env_factory) if job.env_factory else None
        run_files = read_files(job.output_directory)
        portable_job = dataclasses.replace(job, env_factory=None)  # `bundle` replaces it.
        actor = ray.remote(RemoteRun).options(num_cpus=1).remote()

        def copy_update() -> bool:
            update: RunUpdate = self._wait_for_result(actor.collect_update.remote())
            mirror.receive_files(update.files)
            log_remote_warnings(job.output_directory.name, update.warnings)
            return update.is_finished

        try:
            startup = actor.start_job.remote(portable_job, bundle, run_files)
            if not self._wait_until_ready_or_stopping(startup):
                raise RunError(INTERRUPTED_MESSAGE)
            fetch_result(startup)
            is_finished = False
            while not (is_finished or self._is_stopping):
                try:
                    self._train_until_checkpoint(actor)
                except TD3Error:  # The run has saved its completed steps.
                    copy_update()
                    raise
                is_finished = copy_update()
            self._wait_for_result(actor.close.remote())
            if not is_finished:
                raise RunError(INTERRUPTED_MESSAGE)
        finally:
            ray.kill(actor)

    def _train_until_checkpoint(self, actor: Any) -> None:
        """Wait for a checkpoint, or ask for one at once if the executor is stopping."""
        training = actor.train_until_checkpoint.remote()
        if self._wait_until_ready_or_stopping(training):
            fetch_result(training)
        else:
            ray.cancel(training)  # The actor saves before it handles the next call.

    def _wait_until_ready_or_stopping(self, reference: Any) -> bool:
        """Return whether `reference` became ready before a stop was requested."""
        while not self._is_stopping:
            if ray.wait([reference], timeout=POLL_INTERVAL_SECONDS)[0]:
                return True
        return False

    def _wait_for_result(self, reference: Any) -> Any:
        """Return the value of `reference`, unless the shutdown deadline passes first."""
        while not ray.wait([reference], timeout=POLL_INTERVAL_SECONDS)[0]:
            if time.monotonic() > self._shutdown_deadline:
                raise RunError(INTERRUPTED_MESSAGE)
        return fetch_result(reference)
