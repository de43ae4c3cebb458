"""Creates a run's environments from whatever the user passed."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np

from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.adapters.gymnasium_vector import GymnasiumVectorAdapter
from td3.envs.adapters.single import SingleEnvAdapter
from td3.envs.adapters.subprocess import SubprocessEnvWorker
from td3.envs.adapters.workers import LocalVectorEnv, WorkerVectorEnv
from td3.envs.loading import create_named_env, parse_file_reference
from td3.envs.spaces import Spaces
from td3.envs.validation import call_user_code
from td3.envs.wrappers import is_jax_env, is_vector_env, iterate_wrappers
from td3.errors import EnvError, import_optional

if TYPE_CHECKING:
    from td3.envs.jax_envs import JaxEnv

SINGLE_INSTANCE_MESSAGE = (
    "There is only one instance of this environment. For n_envs or subprocesses, pass an id, "
    "a class, or a function that creates a new one at each call."
)


class EnvFactory:
    """Wraps an id, "module:id", "file.py:Name", a class, a function or an instance."""

    def __init__(self, env: Any, kwargs: dict[str, Any] | None = None) -> None:
        self.env = str(env) if isinstance(env, Path) else env
        self.kwargs = kwargs or {}
        self.eval_factory: EnvFactory | None = None  # of the validation environment
        self.working_directory = Path.cwd()  # the environment may change it later
        self._open_instances: list[Any] = []
        self.jax_env: JaxEnv | None = None  # it has no state, so all adapters share it
        is_named = isinstance(self.env, str)
        if is_named and (reference := parse_file_reference(self.env)):
            self.env = f"{reference[0].resolve()}:{reference[1]}"
        self.is_instance = not (is_named or inspect.isclass(env)) and (
            hasattr(env, "step") or not callable(env)
        )
        if self.is_instance and self.kwargs:
            raise EnvError(
                f"env_kwargs={self.kwargs} cannot change an existing environment instance."
            )

    @classmethod
    def from_env(cls, env: Any, kwargs: dict[str, Any] | None = None) -> "EnvFactory":
        return env if isinstance(env, EnvFactory) else cls(env, kwargs)

    def add_eval_env(self, eval_env: Any, eval_env_kwargs: dict[str, Any] | None) -> Self:
        """Set the validation environment. Keywords alone override those of this environment."""
        if eval_env is not None:
            self.eval_factory = EnvFactory.from_env(eval_env, eval_env_kwargs)
        elif eval_env_kwargs is not None:
            if self.is_instance:
                raise EnvError(
                    f"eval_env_kwargs={eval_env_kwargs} needs eval_env, because env is an instance."
                )
            self.eval_factory = type(self)(self.env, self.kwargs | eval_env_kwargs)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Include the registration of an id, because another process may not have it."""
        spec = gymnasium.registry.get(self.env) if isinstance(self.env, str) else None
        return (
            restore_env_factory,
            (self.env, self.kwargs, spec),
            {"eval_factory": self.eval_factory},
        )

    def is_equivalent(self, other: "EnvFactory") -> bool:
        is_same = self.env is other.env or (isinstance(self.env, str) and self.env == other.env)
        return is_same and repr(self.kwargs) == repr(other.kwargs)  # they may contain arrays

    def create_env(self) -> Any:
        if self.is_instance:
            return self.env
        if isinstance(self.env, str):
            return create_named_env(self.env, self.kwargs)
        return call_user_code("Creating the environment", self.env, **self.kwargs)

    def create_env_adapter(self, spaces: Spaces | None) -> SingleEnvAdapter:
        return SingleEnvAdapter(self.create_env(), spaces)

    def create_envs(
        self, spaces: Spaces | None = None, env_count: int = 1, subprocesses: bool = False
    ) -> VectorEnvAdapter:
        """Create `env_count` environments that match `spaces`. A vector one keeps its own count."""
        if subprocesses:
            if self.is_instance:
                raise EnvError(SINGLE_INSTANCE_MESSAGE)
            create_adapter = partial(self.create_env_adapter, spaces)
            return WorkerVectorEnv([SubprocessEnvWorker(create_adapter) for _ in range(env_count)])
        first = None if self.jax_env else self._create_new_instance()
        if self.jax_env or is_jax_env(first):
            return self._create_jax_envs(first, spaces, env_count)
        if is_vector_env(first):
            return GymnasiumVectorAdapter(first, spaces)
        envs = [first, *(self._create_new_instance() for _ in range(env_count - 1))]
        return LocalVectorEnv([SingleEnvAdapter(env, spaces) for env in envs])

    def _create_jax_envs(self, env: Any, spaces: Spaces | None, env_count: int) -> VectorEnvAdapter:
        import_optional("jax", extra="jax")
        from td3.envs.adapters.jax_vector import JaxVectorAdapter
        from td3.envs.jax_envs import create_jax_env

        self.jax_env = self.jax_env or create_jax_env(env)
        if not spaces:  # a new run takes the size of the user's batch
            env_count = self.jax_env.num_envs or env_count
        return JaxVectorAdapter(self.jax_env, env_count, spaces)

    @contextlib.contextmanager
    def open_envs(self, spaces: Spaces | None = None) -> Iterator[VectorEnvAdapter]:
        envs = self.create_envs(spaces)
        try:
            yield envs
        finally:
            self.close_envs(envs)

    def close_envs(self, envs: VectorEnvAdapter) -> None:
        if not self.is_instance:  # the user closes their own instance
            envs.close()
        self._open_instances.clear()

    def _create_new_instance(self) -> Any:
        env = self.create_env()
        core = getattr(env, "unwrapped", env)  # a function may wrap the same instance again
        if any(core is instance for instance in self._open_instances):
            raise EnvError(SINGLE_INSTANCE_MESSAGE)
        self._open_instances.append(core)
        return env

    def compute_fingerprint(self) -> list[Any]:
        """Return the numeric attributes of a user's instance, to detect that they stepped it."""
        fingerprint: list[Any] = []
        for layer in iterate_wrappers(self.env if self.is_instance and not self.jax_env else None):
            for value in vars(layer).values():
                if isinstance(value, np.random.Generator):
                    fingerprint.append(repr(value.bit_generator.state))
                elif isinstance(value, int | float | np.ndarray | np.generic):
                    fingerprint.append(np.asarray(value).tobytes())
        return fingerprint


def restore_env_factory(env: Any, kwargs: dict[str, Any], spec: Any) -> EnvFactory:
    if spec:
        gymnasium.registry.setdefault(spec.id, spec)
    return EnvFactory(env, kwargs)
