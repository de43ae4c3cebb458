"""A worker's side of `UpdateServer`: a replacement for `jax.jit` that runs on the server."""

import os
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any

import jax

from td3.backend.devices import ServerAddress
from td3.backend.packing import PackedTree, get_layout, pack_tree, unpack_tree
from td3.errors import RunError


def send_message(connection: socket.socket, message: Any) -> None:
    with connection.makefile("wb") as stream:
        pickle.dump(message, stream, protocol=5)  # writes arrays without copying them


def receive_message(connection: socket.socket) -> Any:
    """Return the next message. Requests and replies alternate, so no later one is buffered.

    Raises:
        ConnectionError: The other process has closed the connection, or has exited.
    """
    with connection.makefile("rb") as stream:
        try:
            return pickle.load(stream)
        except (EOFError, pickle.UnpicklingError) as error:
            raise ConnectionError from error


def configure_client_process() -> None:
    """Select Keras's JAX backend, and leave the GPU to the server. Call it before either starts."""
    os.environ["KERAS_BACKEND"] = "jax"
    jax.config.update("jax_platforms", "cpu")
    # Equal functions must serialize to equal bytes, whichever code called them.
    jax.config.update("jax_traceback_in_locations_limit", 0)


class UpdateClient:
    """Sends one request at a time to the server at `address`."""

    def __init__(self, address: ServerAddress) -> None:
        self._address = address
        self._sent_program = b""
        self._lock = threading.Lock()  # a failed run may still have a call in progress

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the pure `function` as a call to the server."""
        pack, run_locally = jax.jit(pack_tree), jax.jit(function)
        programs: dict[Any, tuple[bytes, Callable[..., Any]]] = {}

        def run_on_server(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            signature = structure, *(leaf.shape for leaf in leaves)
            if signature not in programs:
                programs[signature] = self._export_program(function, get_layout(arguments))
            program, unpack = programs[signature]
            try:
                return unpack(self._send_request(program, jax.device_get(pack(arguments))))
            except ConnectionError:
                # The server was killed. The run must finish its pending updates before it can save.
                return run_locally(*arguments)

        return run_on_server

    def _export_program(
        self, function: Callable[..., Any], input_layout: Any
    ) -> tuple[bytes, Callable[..., Any]]:
        """Return `function` for a list of packed inputs, and the unpacker of its outputs."""
        output_layouts = []

        def run_packed(packed: PackedTree) -> PackedTree:
            output = function(*unpack_tree(packed, input_layout))
            output_layouts.append(get_layout(output))
            return pack_tree(output)

        def run_vectorized(requests: list[PackedTree]) -> list[PackedTree]:
            outputs = jax.vmap(run_packed)(jax.tree.map(lambda *x: jax.numpy.stack(x), *requests))
            return [{key: x[index] for key, x in outputs.items()} for index in range(len(requests))]

        requests = [jax.eval_shape(pack_tree, input_layout)] * self._address.max_request_count
        export = jax.export.export(jax.jit(run_vectorized), platforms=[self._address.platform])
        program = bytes(export(requests).serialize())
        return program, jax.jit(lambda packed: unpack_tree(packed, output_layouts[0]))

    def _send_request(self, program: bytes, inputs: PackedTree) -> PackedTree:
        with self._lock:
            is_new, self._sent_program = program is not self._sent_program, program
            send_message(self._address.connection, (program if is_new else None, inputs))
            reply: PackedTree | str = receive_message(self._address.connection)
        if isinstance(reply, str):
            raise RunError(
                f"The vectorized update of {self._address.max_request_count} runs failed. If the "
                "device is out of memory, train fewer runs at once, or reduce batch_size or "
                f"block_size. JAX reports: {reply}"
            )
        return reply
