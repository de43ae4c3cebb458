"""Runs the updates of several worker processes in one vmapped call.

A small update leaves most of a GPU idle, and processes can only take turns on it. So each worker
keeps its environments, replay and variables, and sends the inputs of its pure update function
here. The server holds no state of any run, and the workers do not share a GIL.
"""

import contextlib
import functools
import queue
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from td3.backend.devices import COMPILER_OPTIONS, ServerAddress
from td3.backend.packing import PackedTree
from td3.backend.update_client import receive_message, send_message


class SharedProgram:
    """Batches the requests for one serialized program, on a thread of its own.

    Every call has `max_request_count` inputs, with padding. The program is therefore compiled
    once, and a run's result does not depend on which other runs were in the call.
    """

    def __init__(self, serialized: bytes, max_request_count: int) -> None:
        self._serialized, self._max_request_count = serialized, max_request_count
        self._requests: queue.SimpleQueue[tuple[PackedTree, Future[PackedTree]]]
        self._requests = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="td3-update-server")
        self._compiled: Any = None
        self._expected_count, self._timeout_seconds = 1, 0.0

    def run_request(self, inputs: PackedTree) -> PackedTree:
        """Return the program's output for `inputs`, as NumPy arrays. Any thread may call this."""
        future: Future[PackedTree] = Future()
        self._requests.put((jax.device_put(inputs), future))
        self._thread.submit(self._run_pending_requests)
        output: PackedTree = jax.device_get(future.result())
        return output

    def _run_pending_requests(self) -> None:
        if self._requests.empty():  # an earlier call included this request
            return
        requests = self._take_requests()
        inputs = [requests[index % len(requests)][0] for index in range(self._max_request_count)]
        try:
            if not self._compiled:
                function = jax.export.deserialize(bytearray(self._serialized)).call
                self._compiled = jax.jit(function).lower(inputs).compile(COMPILER_OPTIONS)
            start_time = time.monotonic()
            outputs = jax.block_until_ready(self._compiled(inputs))
        except Exception as error:
            for _, future in requests:
                future.set_exception(error)
            return
        self._timeout_seconds = time.monotonic() - start_time
        self._expected_count = len(requests) + self._requests.qsize()
        for (_, future), output in zip(requests, outputs, strict=False):
            future.set_result(output)

    def _take_requests(self) -> list[tuple[PackedTree, Future[PackedTree]]]:
        """Wait for the runs that were active in the previous call, for at most its duration.

        A run that evaluates, hangs or has ended therefore delays one call, and no later ones.
        """
        requests = [self._requests.get()]
        deadline = time.monotonic() + self._timeout_seconds
        with contextlib.suppress(queue.Empty):
            while len(requests) < self._max_request_count:
                timeout = deadline - time.monotonic() if len(requests) < self._expected_count else 0
                requests.append(self._requests.get(timeout=max(0, timeout)))
        return requests


class UpdateServer:
    """Serves up to `max_client_count` workers at a time on JAX's default device."""

    def __init__(self, max_client_count: int) -> None:
        self._max_client_count = max_client_count
        self._clients: list[tuple[socket.socket, threading.Thread]] = []
        self._lock = threading.Lock()  # two threads must not create the same program
        self.get_program = functools.lru_cache(2 * max_client_count)(
            functools.partial(SharedProgram, max_request_count=max_client_count)
        )

    def connect_client(self) -> ServerAddress:
        """Return the address for one `UpdateClient`. The caller closes its connection."""
        connection, client_connection = socket.socketpair()
        thread = threading.Thread(target=self._serve_client, args=(connection,), daemon=True)
        thread.start()
        self._clients.append((connection, thread))
        platform = jax.export.default_export_platform()
        return ServerAddress(client_connection, platform, self._max_client_count)

    def close(self) -> None:
        """Disconnect all clients, and wait for their last requests."""
        for connection, thread in self._clients:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _serve_client(self, connection: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                serialized, inputs = receive_message(connection)
                if serialized:  # otherwise the client's previous program
                    with self._lock:
                        program = self.get_program(serialized)
                try:
                    reply: PackedTree | str = program.run_request(inputs)
                except Exception as error:
                    reply = str(error)
                send_message(connection, reply)
