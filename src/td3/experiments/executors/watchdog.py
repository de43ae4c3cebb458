"""A program that stops the local workers when its standard input is closed.

Usage: python watchdog.py TIMEOUT_SECONDS, with one process ID per line of standard input.

The operating system closes the pipe if the parent is killed. This is a separate process because a
thread in the worker could not run while a simulator blocks in native code that holds the GIL.
"""

import contextlib
import os
import sys

import psutil


def stop_processes(processes: list[psutil.Process], timeout_seconds: float) -> None:
    """Send SIGTERM, and kill the processes that remain after the timeout, with their children."""
    if os.name == "posix":  # On Windows, `terminate` kills at once. Ctrl-C reaches every worker.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    _, remaining_processes = psutil.wait_procs(processes, timeout_seconds)
    for process in remaining_processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def main() -> None:
    workers = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(psutil.Process(int(line)))  # It detects the reuse of a process ID.
    stop_processes(workers, float(sys.argv[1]))


if __name__ == "__main__":
    main()
