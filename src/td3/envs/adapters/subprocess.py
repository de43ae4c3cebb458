"""An environment in a subprocess.

Commands and scalars go through a pipe, and observations through shared memory. The worker leads its
own process group, so a Ctrl-C does not reach it, and any simulator that it starts ends with it.
"""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import subprocess
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from td3.envs.adapters.single import SingleEnvAdapter
from td3.envs.adapters.workers import PendingResult
from td3.envs.spaces import Spaces
from td3.errors import EnvError
from td3.types import Array

SHUTDOWN_TIMEOUT_SECONDS = 3  # for the environment's close(), before its process group is killed


def map_observation(memory: SharedMemory, spaces: Spaces) -> Array:
    shape = (1, spaces.spec.observation_dim)
    return np.ndarray(shape, spaces.observation.dtype, memory.buf)


def kill_process_group(leader_pid: int) -> None:
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader_pid, signal.SIGKILL)
        else:
            os.kill(leader_pid, signal.SIGTERM)


def start_watchdog() -> subprocess.Popen[bytes]:
    """Start a process that kills this worker's process group after the trainer has died.

    A thread could not do this while the environment blocks in native code that holds the GIL.
    """
    parent_pipe = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    script = f"trap '' INT TERM HUP; read _; sleep {SHUTDOWN_TIMEOUT_SECONDS}; kill -s KILL 0"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=parent_pipe)


def run_worker_loop(create_env: Callable[[], SingleEnvAdapter], connection: Any) -> None:
    if hasattr(os, "setsid"):
        os.setsid()
        _watchdog = start_watchdog()
        # A simulator that inherited the pipe would keep it open after this process has crashed.
        os.set_inheritable(connection.fileno(), False)
    # A scheduler may signal every process, and the trainer must save first. Unlike SIG_IGN, a
    # handler is not inherited by the programs that the environment starts.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    env: Any = None
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send_bytes(b"started")
        while True:
            method, arguments = pickle.loads(connection.recv_bytes())
            try:
                env = env or create_env()
                if method == "attach_memory":
                    memory, result = SharedMemory(*arguments), None
                    shared_observation = map_observation(memory, env.spaces)
                elif method == "step":
                    observation, *result = env.step(decode_action(*arguments))
                    shared_observation[:] = observation
                else:
                    result = getattr(env, method)(*arguments)
            except EnvError as error:
                result = error
            connection.send_bytes(pickle.dumps(result))
    try:
        if env:
            env.close()
    finally:
        if not multiprocessing.parent_process().is_alive():  # type: ignore[union-attr]
            kill_process_group(os.getpid())


def encode_action(action: Any) -> tuple[Any, ...]:
    """Pickling an array takes ten times as long as pickling its bytes."""
    is_array = isinstance(action, np.ndarray)
    return (action.tobytes(), action.dtype.str, action.shape) if is_array else (action,)


def decode_action(data: Any, dtype: str | None = None, shape: tuple[int, ...] = ()) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy() if dtype else data


def stop_worker(process: Any, connection: Any) -> None:
    connection.close()  # the worker then closes its environment and exits
    process.join(SHUTDOWN_TIMEOUT_SECONDS)
    kill_process_group(process.pid)
    process.kill()  # in case it had not yet created its process group
    process.join()


class SubprocessEnvWorker:
    def __init__(self, create_env: Callable[[], SingleEnvAdapter]) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit the framework's locks
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=run_worker_loop, args=(CloudpickleWrapper(create_env), child_connection)
        )
        self._process.start()
        child_connection.close()  # so that a dead worker causes EOFError instead of a hang
        # Also runs at exit, before multiprocessing waits for its children.
        self._stop = multiprocessing.util.Finalize(
            self, stop_worker, (self._process, self._connection), exitpriority=0
        )
        self._has_started = False
        self._pending_count = 0

    def close(self) -> None:
        self._stop()

    def submit_call(self, method: str, *arguments: Any) -> PendingResult:
        if method == "step":
            arguments = encode_action(*arguments)
        with contextlib.suppress(ConnectionError):  # receiving the result reports a dead worker
            self._connection.send_bytes(pickle.dumps((method, arguments)))
        self._pending_count += 1
        if method == "step":
            return self._receive_step
        return self._receive_properties if method == "get_properties" else self._receive_result

    def _receive_step(self) -> tuple[Any, ...]:
        result = self._receive_result()
        return self._shared_observation.copy(), *result

    def _receive_properties(self) -> Any:
        spaces, _ = properties = self._receive_result()
        self._memory = SharedMemory(create=True, size=8 * spaces.spec.observation_dim)
        try:
            self.submit_call("attach_memory", self._memory.name)()
        finally:
            self._memory.unlink()  # both mappings stay valid, and nothing is left after a kill
        self._shared_observation = map_observation(self._memory, spaces)
        return properties

    def _receive_result(self) -> Any:
        try:
            self._has_started = self._has_started or bool(self._connection.recv_bytes())
            while self._pending_count:  # above 1 if another worker's error interrupted a step
                data = self._connection.recv_bytes()
                self._pending_count -= 1
        except (EOFError, ConnectionError):
            raise EnvError(self._describe_exit()) from None
        if isinstance(result := pickle.loads(data), EnvError):
            raise result
        return result

    def _describe_exit(self) -> str:
        self._process.join(timeout=1)
        exit_code = self._process.exitcode or 0
        if exit_code < 0:
            name = signal.Signals(-exit_code).name
            return (
                f"the environment's process was killed by {name} ({signal.strsignal(-exit_code)}). "
                "Check the simulator's native code and its memory use"
            )
        message = f"the environment's process exited with code {exit_code}"
        if self._has_started:
            return message
        return (
            f"{message} before it started. In a script that uses subprocesses, create the agent "
            'under `if __name__ == "__main__":`'
        )
