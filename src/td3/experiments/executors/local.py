"""Trains jobs in local processes, each on its own subset of the CPUs."""

import functools
import logging
import multiprocessing
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import cloudpickle

from td3.backend.devices import ServerAddress, describe_jax_device
from td3.config.resolution import FRAMEWORK_BYTES
from td3.errors import RunError, SettingError, TD3Error
from td3.experiments.executors import watchdog
from td3.experiments.executors.base import POLL_INTERVAL_SECONDS, SHUTDOWN_TIMEOUT_SECONDS
from td3.experiments.executors.worker import INTERRUPTED_MESSAGE, run_worker_loop
from td3.experiments.jobs import Job, log_device
from td3.utils.resources import get_cpu_count, get_cpu_ids, get_memory_limit

logger = logging.getLogger("td3")

VECTORIZED_WORKERS_PER_CPU = 2  # Such a worker is idle while it waits for its updates.
SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # A fork would inherit the backend's locks.


def compute_worker_count(
    job_count: int, replay_bytes: int, cpu_count: int, memory_limit: int
) -> int:
    """Compute how many jobs can train at once.

    Args:
        job_count: The number of jobs.
        replay_bytes: The size of one job's full replay buffer.
        cpu_count: The number of usable CPUs.
        memory_limit: The usable memory in bytes.

    Returns:
        At most one worker per job and per CPU, and no more than fit in memory together.

    Raises:
        SettingError: If a single replay buffer exceeds `memory_limit`.
    """
    if replay_bytes > memory_limit:
        raise SettingError(
            f"Each run's replay buffer needs {replay_bytes / 1e9:,.1f} GB, but the memory limit "
            f"is {memory_limit / 1e9:,.1f} GB. Reduce buffer_size."
        )
    return max(1, min(job_count, cpu_count, memory_limit // (replay_bytes + FRAMEWORK_BYTES)))


class WorkerProcess:
    """The parent's handle on one worker. The arguments are those of `run_worker_loop`."""

    def __init__(
        self,
        cpu_ids: list[int],
        thread_count: int,
        working_directory: Path,
        server_address: ServerAddress | None,
    ) -> None:
        self.connection, child_connection = SPAWN_CONTEXT.Pipe()
        self.process = SPAWN_CONTEXT.Process(
            target=run_worker_loop,
            args=(child_connection, cpu_ids, thread_count, working_directory, server_address),
        )
        with child_connection, server_address.connection if server_address else nullcontext():
            self.process.start()
        self._has_started = False

    def run_job(self, job: Job, report_device: Callable[[str], None]) -> None:
        """Train `job`, and raise its error, or `RunError` if the process exits."""
        try:
            if not self._has_started:
                self._receive_result()
                self._has_started = True
            self.connection.send_bytes(cloudpickle.dumps(job))
            while isinstance(result := self._receive_result(), str):
                report_device(result)
        except (EOFError, ConnectionError):
            self.process.join()
            raise RunError(self._describe_exit()) from None
        if result:
            raise result

    def _receive_result(self) -> TD3Error | str | None:
        # A dead worker's end of the pipe stays open if the environment has forked a child.
        while not self.connection.poll(POLL_INTERVAL_SECONDS):
            if not self.process.is_alive() and not self.connection.poll():
                raise EOFError
        result: TD3Error | str | None = self.connection.recv()
        return result

    def _describe_exit(self) -> str:
        exit_code = self.process.exitcode or 0
        if exit_code < 0:
            description = signal.strsignal(-exit_code)
            message = f"The worker process was terminated by signal {-exit_code} ({description})."
            if -exit_code == signal.SIGKILL:
                return f"{message} If it ran out of memory, reduce buffer_size or n_envs."
            if -exit_code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE):
                return f"{message} Native code crashed in the call that its traceback shows."
            return message
        if self._has_started:
            return f"The worker process exited with status {exit_code} during the run."
        return (
            f"The worker process exited with status {exit_code} while it imported the main script. "
            'Call train_seeds, resume_seeds and tune under `if __name__ == "__main__":`.'
        )


class LocalExecutor:
    """An executor that reuses one process per worker, and replaces a process that has exited.

    Args:
        job_count: The number of jobs that will be submitted.
        replay_bytes: The size of the largest job's replay buffer.
        working_directory: The initial current directory of the workers.
        shutdown_timeout: The seconds after which a worker that was told to stop is killed.
        vectorize: Whether this process runs the updates of all workers, as vmapped JAX programs.

    Raises:
        SettingError: If a single replay buffer exceeds the memory limit.
    """

    def __init__(
        self,
        job_count: int,
        replay_bytes: int,
        working_directory: Path,
        shutdown_timeout: float = SHUTDOWN_TIMEOUT_SECONDS,
        vectorize: bool = False,
    ) -> None:
        cpu_count, memory_limit = get_cpu_count(), get_memory_limit()
        cpu_limit = cpu_count * (VECTORIZED_WORKERS_PER_CPU if vectorize else 1)
        self.max_workers = compute_worker_count(job_count, replay_bytes, cpu_limit, memory_limit)
        if self.max_workers < min(job_count, cpu_limit):
            logger.warning(
                f"Training {self.max_workers} run(s) at a time: each replay buffer needs "
                f"{replay_bytes / 1e9:,.1f} GB of the {memory_limit / 1e9:,.1f} GB memory limit."
            )
        self._thread_count = max(1, cpu_count // self.max_workers)
        self._working_directory = working_directory
        self._report_device: Callable[[str], None] = functools.cache(log_device)  # Once in all.
        self._server = None
        if vectorize and self.max_workers > 1:
            device = f"{describe_jax_device()}, vectorized over {self.max_workers} runs"
            from td3.backend.update_server import UpdateServer

            self._server = UpdateServer(self.max_workers)
            log_once = self._report_device
            self._report_device = lambda _: log_once(device)  # The workers report their CPU.
        self._workers: dict[int, WorkerProcess] = {}
        self._idle_indices: queue.SimpleQueue[int] = queue.SimpleQueue()
        for worker_index in range(self.max_workers):
            self._idle_indices.put(worker_index)
        self._lock = threading.Lock()  # No worker may start after the watchdog's pipe is closed.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__, str(shutdown_timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Out of reach of Ctrl-C and of the terminal's SIGHUP.
        )
        assert self._watchdog.stdin
        self._watchdog_pipe = self._watchdog.stdin

    def run_job(self, job: Job) -> None:
        """See `Executor.run_job`."""
        worker_index = self._idle_indices.get()
        try:
            self._get_or_start_worker(worker_index).run_job(job, self._report_device)
        finally:
            self._idle_indices.put(worker_index)

    def request_stop(self) -> None:
        """See `Executor.request_stop`."""
        with self._lock:
            self._watchdog_pipe.close()

    def close(self) -> None:
        """Stop the workers, and wait until they have exited."""
        self.request_stop()
        for worker in self._workers.values():
            worker.connection.close()
        for worker in self._workers.values():
            worker.process.join()
        if self._server:
            self._server.close()
        self._watchdog.kill()
        self._watchdog.wait()

    def _get_or_start_worker(self, worker_index: int) -> WorkerProcess:
        with self._lock:
            if self._watchdog_pipe.closed:
                raise RunError(INTERRUPTED_MESSAGE)
            worker = self._workers.get(worker_index)
            if not (worker and worker.process.is_alive()):
                # Linux usually numbers the hardware threads of a core i and i + core_count, so a
                # stride keeps them with one worker.
                cpu_ids, address = get_cpu_ids()[worker_index :: self.max_workers], None
                if self._server:  # Its threads use every CPU, so the workers must be able to move.
                    cpu_ids, address = get_cpu_ids(), self._server.connect_client()
                worker = WorkerProcess(
                    cpu_ids, self._thread_count, self._working_directory, address
                )
                self._workers[worker_index] = worker
                self._watchdog_pipe.write(b"%d\n" % (worker.process.pid or 0))
            return worker
