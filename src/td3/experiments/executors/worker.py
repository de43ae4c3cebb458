"""The code that runs in a local worker process. It imports NumPy only with its first job."""

import atexit
import contextlib
import faulthandler
import logging
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import threadpoolctl

from td3.backend.devices import ServerAddress, disable_gpu_preallocation
from td3.errors import RunError, TD3Error

if TYPE_CHECKING:
    from td3.backend.base import Compiler
    from td3.experiments.jobs import Job

INTERRUPTED_MESSAGE = "The run was interrupted by a signal."


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that stop training, except those that are ignored, as under `nohup`."""
    return [
        stop_signal
        for stop_signal in signal.Signals
        if stop_signal.name in ("SIGINT", "SIGTERM", "SIGHUP")
        and signal.getsignal(stop_signal) != signal.SIG_IGN
    ]


def limit_resources(thread_count: int) -> None:
    """Limit thread pools, and allocate GPU memory on demand. Call it before a backend starts."""
    disable_gpu_preallocation()
    variables = ("TF_NUM_INTEROP_THREADS", "PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    os.environ.update(dict.fromkeys(variables, str(thread_count)))
    threadpoolctl.threadpool_limits(thread_count)  # For the libraries that are already loaded.


def run_worker_loop(
    connection: Connection,
    cpu_ids: list[int],
    thread_count: int,
    working_directory: Path,
    server_address: ServerAddress | None,
) -> None:
    """Train the jobs that arrive on `connection` until it is closed.

    Args:
        connection: Sends None when the worker has started. Then it receives pickled jobs, and
            answers each with the name of its device, if it updates, and then its error or None.
        cpu_ids: The logical CPUs to run on, where the platform supports affinity.
        thread_count: The size of the thread pools.
        working_directory: The initial current directory.
        server_address: The `UpdateServer` that runs the updates, or None to run them here.
    """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpu_ids)
    limit_resources(thread_count)
    os.chdir(working_directory)
    faulthandler.enable()
    # Exit handlers run in reverse order, so this one follows those that an environment registers.
    atexit.register(_exit_without_teardown)

    # Use a handler, because a simulator process that an environment starts would inherit SIG_IGN.
    received_signals: list[int] = []
    for stop_signal in get_stop_signals():
        signal.signal(stop_signal, lambda number, _: received_signals.append(number))

    compiler = None
    if server_address:
        from td3.backend.update_client import UpdateClient, configure_client_process

        configure_client_process()
        compiler = UpdateClient(server_address).compile_function

    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(None)
        while True:
            error = _run_job(
                connection.recv_bytes(), lambda: bool(received_signals), connection.send, compiler
            )
            received_signals.clear()  # A signal sent to this worker alone stops only one job.
            connection.send(error)


def _run_job(
    pickled_job: bytes,
    is_stop_requested: Callable[[], bool],
    send_device: Callable[[str], None],
    compiler: "Compiler | None",
) -> TD3Error | None:
    """Train a job, and return its error in a form that the parent can unpickle."""
    from td3.experiments.jobs import create_device_reporter

    try:
        job: Job = pickle.loads(pickled_job)
        _configure_logging(run_name=job.output_directory.name)
        with contextlib.closing(job.load_or_create_agent()) as agent:
            agent.trainer.learner.compiler = compiler
            report_device = create_device_reporter(agent, send_device)

            def should_continue(_: object) -> bool:
                with contextlib.suppress(ConnectionError):
                    report_device()
                return not is_stop_requested()

            agent.learn(None, should_continue, out=job.output_directory)
    except TD3Error as error:
        return error
    except KeyboardInterrupt:
        return RunError(INTERRUPTED_MESSAGE)
    except BaseException:  # Includes SystemExit from the environment.
        return RunError(f"The worker raised an exception:\n{traceback.format_exc().rstrip()}")
    return RunError(INTERRUPTED_MESSAGE) if is_stop_requested() else None


def _configure_logging(run_name: str) -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("td3")
    handler.setFormatter(logging.Formatter("%(run)s: %(message)s", defaults={"run": run_name}))
    logger.handlers, logger.propagate = [handler], False


def _exit_without_teardown() -> None:
    """Skip the interpreter's finalization, which is slow once TensorFlow is loaded."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
