"""Trains the seeds of a JAX environment in this process, as one compiled loop under `vmap`.

Each seed calls the ordinary `TD3.learn` in a thread of its own, so it evaluates, saves, stops and
fails independently. One thread runs at a time, and the last to request steps runs them for all.
"""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from td3.agent import TD3
from td3.backend.devices import describe_jax_device
from td3.device.support import prepare_compiled_loop
from td3.errors import TD3Error, import_optional
from td3.experiments.executors.base import run_tasks
from td3.experiments.jobs import Job, JobFactory, log_device

if TYPE_CHECKING:
    from td3.device.transfer import LoopOutput

logger = logging.getLogger("td3")


def should_vmap_seeds(
    job_factory: JobFactory, settings: dict[str, Any], seed_count: int, ray_address: str | None
) -> bool:
    config, env_factory = job_factory.resolve_config(settings), job_factory.env_factory
    if ray_address or seed_count == 1 or not (env_factory and env_factory.jax_env):
        return False
    # On a CPU, a process for each core is faster.
    is_on_gpu = import_optional("jax", extra="jax").default_backend() != "cpu"
    is_selected = is_on_gpu if config.vmap_seeds == "auto" else config.vmap_seeds == "always"
    if is_selected and config.compiled_loop:
        log_device(f"{describe_jax_device()}, with the seeds in one program")
    return is_selected and config.compiled_loop


def run_vmapped_jobs(
    jobs: Sequence[Job], progress_callback: Callable[[], None] | None = None
) -> list[BaseException | None]:
    """Train `jobs`, which differ only in their seeds, and return the error of each or None.

    Seeds share a program if they are at the same step, and if their replay fits in memory together.

    Raises:
        KeyboardInterrupt: On SIGINT, SIGTERM or SIGHUP, after the running seeds have saved.
    """
    from td3.device.memory import count_fitting_seeds

    errors: dict[int, BaseException | None] = {}
    runs_by_counts: dict[tuple[int, int], list[tuple[Job, TD3]]] = defaultdict(list)
    for job in jobs:
        try:
            agent = job.load_or_create_agent()
            prepare_compiled_loop(agent.trainer)
            runs_by_counts[agent.steps, agent.updates].append((job, agent))
        except TD3Error as error:
            errors[job.seed] = error
    while runs_by_counts:
        _, runs = runs_by_counts.popitem()
        max_count = count_fitting_seeds(runs[0][1].config, runs[0][1].state.spaces.spec)
        while runs:  # a finished agent must be released, with its replay
            batch, runs = SeedBatch(runs[:max_count]), runs[max_count:]
            errors |= batch.train_seeds(progress_callback)
    return [errors[job.seed] for job in jobs]


class SeedLoop(NamedTuple):
    """One seed's view of a `SeedBatch`, as the `DeviceLoop` of its agent."""

    run_until: Callable[[float], None]

    def load_state(self) -> None:
        """The batch has loaded all seeds."""


class SeedBatch:
    """An `Executor` for exactly the jobs of `runs`, which all run at once."""

    def __init__(self, runs: Sequence[tuple[Job, TD3]]) -> None:
        self._jobs, self._agents = [job for job, _ in runs], [agent for _, agent in runs]
        self.max_workers = self._active_count = len(runs)
        self._condition = threading.Condition()  # a thread releases it only to wait for steps
        self._stop_steps: list[float] = []  # of the waiting seeds
        self._call_count = 0
        self._result: list[LoopOutput] | BaseException = []
        self._is_stop_requested = self._is_stopping = False
        self._current = threading.local()

    def train_seeds(
        self, progress_callback: Callable[[], None] | None
    ) -> dict[int, BaseException | None]:
        """Return the error of each seed, or None."""
        from td3.device.loop import CompiledLoop

        self._loop = CompiledLoop([agent.trainer for agent in self._agents])
        self._loop.load_state()
        logger.addFilter(self._add_run_name)
        try:
            tasks = [partial(self.run_job, job) for job in self._jobs]
            errors = run_tasks(tasks, self, progress_callback)
        finally:
            logger.removeFilter(self._add_run_name)
            del self._loop
        return {job.seed: error for job, error in zip(self._jobs, errors, strict=True)}

    def run_job(self, job: Job) -> None:
        """See `Executor.run_job`."""
        index = [other.seed for other in self._jobs].index(job.seed)
        self._current.name = job.output_directory.name
        with self._condition, contextlib.closing(self._agents[index]) as agent:
            try:
                agent.device_loop = SeedLoop(partial(self._run_until, index))
                agent.learn(None, lambda _: not self._is_stopping, out=job.output_directory)
            finally:  # the program goes on computing this seed, and its results are discarded
                self._active_count -= 1
                self._run_steps_if_all_waiting()

    def request_stop(self) -> None:
        """See `Executor.request_stop`."""
        self._is_stop_requested = True

    def _run_until(self, index: int, stop_step: float) -> None:
        call_count = self._call_count
        self._stop_steps.append(stop_step)
        self._run_steps_if_all_waiting()
        self._condition.wait_for(lambda: self._call_count > call_count)
        if isinstance(self._result, BaseException):
            raise self._result
        self._loop.store_output(index, self._result[index])

    def _run_steps_if_all_waiting(self) -> None:
        if not 0 < len(self._stop_steps) == self._active_count:
            return
        try:
            self._result = self._loop.run_steps(min(self._stop_steps))
        except Exception as error:
            self._result = error
        # Read once for all seeds, so that they stop at the same step and resume together.
        self._is_stopping = self._is_stop_requested
        self._stop_steps, self._call_count = [], self._call_count + 1
        self._condition.notify_all()

    def _add_run_name(self, record: logging.LogRecord) -> bool:
        if name := getattr(self._current, "name", None):
            record.msg = f"{name}: {record.msg}"
        return True
