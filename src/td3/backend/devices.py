"""GPU options and queries. Importing this module imports no framework."""

import os
import socket
from typing import NamedTuple

from td3.errors import import_optional

# Without this, a GPU sums in a varying order, and a resumed run differs from an uninterrupted one.
COMPILER_OPTIONS = {"xla_gpu_deterministic_ops": True}


class ServerAddress(NamedTuple):
    """One worker's connection to an `UpdateServer`, and what the server's programs must fit."""

    connection: socket.socket
    platform: str
    max_request_count: int


def disable_gpu_preallocation() -> None:
    """Make JAX allocate GPU memory on demand, here and in child processes, unless the user chose.

    By default, the first process takes 75% of it. Call this before JAX creates an array.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def describe_jax_device() -> str:
    """Return the name of JAX's default device, and of the framework."""
    device = import_optional("jax", extra="jax").numpy.zeros(()).device
    return f"{'CPU' if device.platform == 'cpu' else device.device_kind} (JAX)"
