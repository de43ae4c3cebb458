"""Steps slow simulators on a Ray cluster for one learner on the driver."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.adapters.single import SingleEnvAdapter
from td3.envs.adapters.workers import PendingResult, WorkerVectorEnv
from td3.envs.factory import EnvFactory
from td3.envs.spaces import Spaces
from td3.errors import EnvError
from td3.experiments.cluster.connection import (
    WORKER_LOST_ERRORS,
    connect_to_cluster,
    fetch_result,
    ray,
)
from td3.experiments.cluster.remote_logging import WarningCollector, log_remote_warnings
from td3.experiments.cluster.source_bundle import SourceBundle, create_source_bundle
from td3.experiments.jobs import require_constructible_env


class RemoteEnv:
    """A Ray actor that owns one environment."""

    def __init__(self, bundle: SourceBundle, spaces: Spaces | None) -> None:
        self._bundle, self._spaces = bundle, spaces
        self._warnings = WarningCollector()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="td3-")
        self._env: SingleEnvAdapter | None = None

    def call_method(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """Return the method's result and the new warnings. The first call creates the env."""
        if not self._env:
            env_factory = self._bundle.extract_files(Path(self._temporary_directory.name))
            self._env = env_factory.create_env_adapter(self._spaces)
        if method == "close":
            self._temporary_directory.cleanup()
        return getattr(self._env, method)(*arguments), self._warnings.pop_messages()


class RayEnvWorker:
    """The driver's handle on a `RemoteEnv`."""

    def __init__(self, bundle_reference: Any, spaces: Spaces | None) -> None:
        # Reserve no CPU: an actor that could not be scheduled would block the learner forever.
        options = ray.remote(RemoteEnv).options(num_cpus=0, scheduling_strategy="SPREAD")
        self._actor = options.remote(bundle_reference, spaces)

    def submit_call(self, method: str, *arguments: Any) -> PendingResult:
        reference = self._actor.call_method.remote(method, *arguments)

        def receive_result() -> Any:
            try:
                result, warnings = fetch_result(reference)
            except WORKER_LOST_ERRORS as error:
                raise EnvError(
                    f"an environment's Ray worker was lost ({type(error).__name__})"
                ) from None
            log_remote_warnings("Remote environment", warnings)
            return result

        return receive_result

    def close(self) -> None:
        if ray.is_initialized():  # Otherwise the actor ended with the connection.
            with contextlib.suppress(EnvError):
                self.submit_call("close")()
            ray.kill(self._actor)


class RayEnvFactory(EnvFactory):
    """Creates each environment in a Ray actor."""

    def create_envs(
        self, spaces: Spaces | None = None, env_count: int = 1, subprocesses: bool = False
    ) -> VectorEnvAdapter:
        bundle_reference = ray.put(create_source_bundle(self))
        return WorkerVectorEnv([RayEnvWorker(bundle_reference, spaces) for _ in range(env_count)])


@contextlib.contextmanager
def on_cluster(
    env: Any, address: str, env_kwargs: dict[str, Any] | None = None
) -> Iterator[EnvFactory]:
    """Step an agent's `n_envs` environments on a Ray cluster, while it learns in this process.

    Args:
        env: A Gymnasium id, "file.py:Name", a class or a factory function.
        address: The HOST:PORT of the cluster's head node.
        env_kwargs: Keyword arguments of the environment.

    Yields:
        The `env` argument for `TD3`. It is valid inside the `with` block.

    Raises:
        EnvError: If `env` is an instance.
        SettingError: If `address` is invalid.
        RunError: If the cluster is unreachable.
    """
    env_factory = EnvFactory.from_env(env, env_kwargs)
    require_constructible_env(env_factory)
    with connect_to_cluster(address):
        remote_factory, eval_factory = (
            RayEnvFactory(env_factory.env, env_factory.kwargs),
            env_factory.eval_factory,
        )
        if eval_factory:
            remote_factory.eval_factory = RayEnvFactory(eval_factory.env, eval_factory.kwargs)
        yield remote_factory
