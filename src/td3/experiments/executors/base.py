"""The executor interface, and the loop that keeps an executor's workers busy."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol

from td3.experiments.executors.worker import get_stop_signals
from td3.experiments.jobs import Job
from td3.utils import signals

POLL_INTERVAL_SECONDS = 0.25
# The time that a worker has to save and exit before it is killed. Kubernetes and Slurm send
# SIGKILL 30 seconds after SIGTERM by default.
SHUTDOWN_TIMEOUT_SECONDS = 20.0


class Executor(Protocol):
    """Trains up to `max_workers` jobs at once, each submitted from a thread of its own."""

    max_workers: int

    def run_job(self, job: Job) -> None:
        """Train `job` to completion.

        Raises:
            TD3Error: If the job fails, or `request_stop` interrupts it.
        """

    def request_stop(self) -> None:
        """Make the running jobs save a checkpoint and raise, and reject new jobs."""


def run_tasks(
    tasks: Sequence[Callable[[], object]],
    executor: Executor,
    progress_callback: Callable[[], None] | None = None,
) -> list[BaseException | None]:
    """Call `tasks` in `executor.max_workers` threads. A failure does not cancel the others.

    Args:
        tasks: Functions that each run one job at a time on `executor`.
        executor: The executor to stop if a signal arrives.
        progress_callback: Called periodically in the calling thread, and once at the end.

    Returns:
        For each task, the exception that it raised, or None.

    Raises:
        KeyboardInterrupt: On SIGINT, SIGTERM or SIGHUP, after the running jobs have saved.
    """
    with (
        signals.defer_signals(get_stop_signals()) as raise_if_signaled,
        ThreadPoolExecutor(executor.max_workers) as threads,
    ):
        futures = [threads.submit(task) for task in tasks]
        try:
            while wait(futures, POLL_INTERVAL_SECONDS).not_done:
                raise_if_signaled()
                if progress_callback:
                    progress_callback()
            raise_if_signaled()
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            executor.request_stop()
            raise
    if progress_callback:
        progress_callback()
    return [future.exception() for future in futures]
