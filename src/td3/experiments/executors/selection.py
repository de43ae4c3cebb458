"""Selects the local or the Ray executor."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from td3.errors import import_optional
from td3.experiments.executors.base import Executor
from td3.experiments.executors.local import LocalExecutor
from td3.experiments.jobs import JobFactory


def should_vectorize_updates(job_factory: JobFactory, settings: dict[str, Any]) -> bool:
    """Return whether local workers share an `UpdateServer`. On a CPU, they are faster without."""
    if job_factory.env_factory and job_factory.env_factory.jax_env:  # It needs the device itself.
        return False
    if (vmap_seeds := job_factory.resolve_config(settings).vmap_seeds) != "auto":
        return vmap_seeds == "always"
    uses_jax = os.environ.get("KERAS_BACKEND") == "jax"
    return uses_jax and import_optional("jax", extra="jax").default_backend() != "cpu"


@contextlib.contextmanager
def open_executor(
    ray_address: str | None,
    job_count: int,
    replay_bytes: int,
    job_factory: JobFactory,
    settings: dict[str, Any],
) -> Iterator[Executor]:
    """Open an executor, and release its workers on exit.

    Args:
        ray_address: The HOST:PORT of a Ray cluster, or None for local processes.
        job_count: The number of jobs that will be submitted.
        replay_bytes: The size of the largest job's replay buffer. It limits the local workers.
        job_factory: The source of the jobs.
        settings: The settings that all jobs share, for `vmap_seeds`.

    Raises:
        SettingError: If `ray_address` is invalid, or one replay buffer exceeds the local memory.
        RunError: If the cluster is unreachable.
    """
    if ray_address:
        from td3.experiments.cluster.connection import connect_to_cluster
        from td3.experiments.executors.ray import RayExecutor

        with connect_to_cluster(ray_address):
            yield RayExecutor(job_count)
    else:
        vectorize = job_count > 1 and should_vectorize_updates(job_factory, settings)
        directory = job_factory.working_directory
        executor = LocalExecutor(job_count, replay_bytes, directory, vectorize=vectorize)
        with contextlib.closing(executor):
            yield executor
