"""Several single environments as one batch, in this process or in workers."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from td3.envs.adapters.base import SeedFunction, VectorEnvAdapter
from td3.envs.adapters.single import SingleEnvAdapter, StepResult
from td3.envs.spaces import Spaces
from td3.types import Array, Info, StepBatch
from td3.utils.signals import mark_interruptible

PendingResult = Callable[[], Any]  # blocks until the result is available


class EnvWorker(Protocol):
    """A SingleEnvAdapter in another process or on another machine."""

    def submit_call(self, method: str, *arguments: Any) -> PendingResult: ...

    def close(self) -> None: ...


class StackedEnvs(VectorEnvAdapter):
    """Stacks the results of single environments. Subclasses decide where those run."""

    def __init__(self, num_envs: int, spaces: Spaces, time_limit: int | None) -> None:
        self.num_envs, self.spaces, self.time_limit = num_envs, spaces, time_limit
        self._observations = np.zeros(
            (num_envs, spaces.spec.observation_dim), spaces.observation.dtype
        )
        self._none_terminated = np.zeros(num_envs, bool)
        self._reset_indices: Array | None = np.arange(num_envs)

    @abstractmethod
    def call_envs(self, method: str, calls: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        """Call `method` for each (environment index, arguments), and return the results."""

    def step_envs(self, actions: list[Any]) -> list[StepResult]:
        return self.call_envs("step", [(index, (action,)) for index, action in enumerate(actions)])

    def reset_envs(self, get_seeds: SeedFunction) -> Array:
        if (indices := self._reset_indices) is not None:
            seeds = zip(indices.tolist(), get_seeds(indices).tolist(), strict=True)
            initial = self.call_envs("reset", [(index, (seed,)) for index, seed in seeds])
            self._observations = self._observations.copy()  # the last StepBatch refers to it
            self._observations[indices], self._reset_indices = np.concatenate(initial), None
        return self._observations

    def step(self, actions: Array) -> StepBatch:
        results = self.step_envs(self.spaces.action.denormalize_rows(actions))
        observations, rewards, terminated, done, infos = zip(*results, strict=True)
        if self.num_envs == 1:
            self._observations, info = observations[0], infos[0]
        else:
            self._observations, info = np.concatenate(observations), stack_infos(infos)
        if True not in done:
            return StepBatch(self._observations, np.array(rewards), self._none_terminated, info)
        self._reset_indices, valid_indices = np.flatnonzero(done), None
        if None in rewards:
            valid_indices = np.flatnonzero([reward is not None for reward in rewards])
        return StepBatch(
            self._observations,
            np.array([reward or 0.0 for reward in rewards]),
            np.array(terminated),
            info,
            self._reset_indices,
            valid_indices,
        )

    def request_reset(self) -> None:
        self._reset_indices = np.arange(self.num_envs)

    def compute_goal_rewards(self, *rows: Any) -> tuple[Array, Array]:
        result: tuple[Array, Array] = self.call_envs("compute_goal_rewards", [(0, rows)])[0]
        return result


def stack_infos(infos: Sequence[dict[str, float]]) -> Info:
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: np.array([info.get(key, math.nan) for info in infos]) for key in keys}


class LocalVectorEnv(StackedEnvs):
    def __init__(self, envs: Sequence[SingleEnvAdapter]) -> None:
        super().__init__(len(envs), *envs[0].get_properties())
        self.envs = envs

    def call_envs(self, method: str, calls: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        return [getattr(self.envs[index], method)(*arguments) for index, arguments in calls]

    def step_envs(self, actions: list[Any]) -> list[StepResult]:
        return list(map(SingleEnvAdapter.step, self.envs, actions))

    def close(self) -> None:
        for env in self.envs:
            env.close()


class WorkerVectorEnv(StackedEnvs):
    def __init__(self, workers: Sequence[EnvWorker]) -> None:
        self.workers = workers
        try:
            properties = self.call_envs("get_properties", [(i, ()) for i in range(len(workers))])
        except BaseException:
            self.close()
            raise
        super().__init__(len(workers), *properties[0])

    @mark_interruptible
    def call_envs(self, method: str, calls: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        """Submit every call before waiting for any, so that the workers run in parallel."""
        pending = [
            self.workers[index].submit_call(method, *arguments) for index, arguments in calls
        ]
        return [receive_result() for receive_result in pending]

    def close(self) -> None:
        try:
            with ThreadPoolExecutor(len(self.workers)) as threads:  # so that timeouts overlap
                list(threads.map(lambda worker: worker.close(), self.workers))
        except RuntimeError:  # no thread can start at interpreter shutdown
            for worker in self.workers:
                worker.close()
