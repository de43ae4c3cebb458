"""Connects to a Ray cluster and fetches the results of remote calls."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from td3.errors import RunError, SettingError, TD3Error, import_optional

ray: Any = import_optional("ray", extra="ray")

WORKER_LOST_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,  # Ray's memory monitor killed the worker.
)


@contextlib.contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the cluster at `address`, or reuse this process's connection to it.

    Args:
        address: The HOST:PORT of the head node.

    Raises:
        SettingError: If `address` has no port, or this process is connected to another cluster.
        RunError: If the cluster is unreachable.
    """
    if ":" not in address:  # Given "auto" or "", Ray would join any cluster that it finds.
        raise SettingError(f"The Ray address must have the form HOST:PORT; got {address!r}.")
    if ray.is_initialized():
        if (current_address := ray.get_runtime_context().gcs_address) != address:
            raise SettingError(
                f"Cannot connect to {address}: this process is connected to the Ray cluster at "
                f"{current_address}. Call ray.shutdown() first."
            )
        yield
        return
    _initialize_ray(address)
    try:
        yield
    finally:
        ray.shutdown()


def fetch_result(reference: Any) -> Any:
    """Return `ray.get(reference)`. A remote `TD3Error` is raised without Ray's wrapper."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TD3Error):
            raise error.cause from None
        raise


def _initialize_ray(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would upload the entire current directory. It reads the environment
    # variable of this name at import, which the caller may have done already.
    ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    sigterm_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise RunError(f"Cannot reach the Ray cluster at {address}: {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray installs one that calls sys.exit.
