"""Drives the compiled loop from the host, for one seed or for several in lockstep."""

import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from td3.collection.exploration import apply_decay
from td3.device.memory import count_fitting_seeds, get_replay_bytes
from td3.device.program import Program, StepPlan
from td3.device.replay import Replay
from td3.device.transfer import LoopOutput, read_loop_state, read_replay, store_output
from td3.training.history import LOG_INTERVAL
from td3.training.trainer import Trainer
from td3.utils.signals import mark_interruptible

MIN_RECORD_VECTOR_STEPS = 200  # between two records of metrics, each of which ends a call
MAX_CALL_SECONDS = 0.5  # signals and max_minutes are checked between calls
MAX_RECORD_BYTES = 256e6  # of the transitions that one call returns


class CompiledLoop:
    """Runs `trainers`, which have the same environment, settings and counters.

    The results do not depend on how the steps are divided into calls.

    Raises:
        SettingError: Replay does not fit on the device.
        EnvError: The environment cannot be traced.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        config, spec = trainers[0].state.config, trainers[0].state.spaces.spec
        count_fitting_seeds(config, spec)  # raises if there is no memory for one
        self.trainers, self.config = trainers, config
        record_steps = LOG_INTERVAL * math.ceil(
            MIN_RECORD_VECTOR_STEPS * config.n_envs / LOG_INTERVAL
        )
        for trainer in trainers:
            trainer.state.history.set_record_interval(record_steps)
            trainer.interface.set_offset(trainer.interface.offset)  # float32 values need none
        with jax.default_device(jax.devices("cpu")[0]):  # only their values are used
            self.program = Program(trainers[0], is_vectorized=len(trainers) > 1)
        shapes = self.program.collector.get_state_shapes()
        self._collectors = [jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)]
        self._collectors *= len(trainers)
        max_transitions = min(
            record_steps,
            config.buffer_size // 2,  # the host's buffer adds them as one batch
            MAX_RECORD_BYTES * config.buffer_size / get_replay_bytes(config, spec) / len(trainers),
        )
        self._plan_length = max(1, math.ceil(max_transitions / config.n_envs))
        self.state: Any = None
        self.replay: Replay | None = None
        self._counts = 0, 0  # steps and updates
        self._step_limit = 1

    def load_state(self) -> None:
        """Copy the trainers to the device. Call it first, and after anything else changed them."""
        if self.state:
            self._collectors = self._unstack(self.state.collector)
        with jax.default_device(jax.devices("cpu")[0]):
            states = [
                read_loop_state(trainer, self.program, collector)
                for trainer, collector in zip(self.trainers, self._collectors, strict=True)
            ]
        self.state = jax.device_put(self._stack(states))
        first, row_axis = self.trainers[0], int(self.program.is_vectorized)
        counts = first.state.step_count, first.learner.update_count
        if self.replay and counts == self._counts:
            return
        self.replay, self._counts = None, counts

        def allocate_column(rows: Any) -> Any:
            padding = [(0, 0)] * rows.ndim
            padding[row_axis] = 0, self.config.buffer_size - rows.shape[row_axis]
            return jnp.pad(rows, padding)

        self.replay = jax.tree.map(allocate_column, self._stack([*map(read_replay, self.trainers)]))

    def run_until(self, stop_step: float) -> None:
        """Advance the only trainer. See `DeviceLoop.run_until`."""
        self.store_output(0, self.run_steps(stop_step)[0])

    def store_output(self, index: int, output: LoopOutput) -> None:
        store_output(self.trainers[index], self.program, output)

    @mark_interruptible  # the trainers are unchanged until `store_output`
    def run_steps(self, stop_step: float) -> list[LoopOutput]:
        """Make one call of the program, and return its result for each trainer."""
        config, step_count = self.config, self._counts[0]
        if is_random_phase := step_count < config.learning_starts:
            stop_step = min(stop_step, config.learning_starts)
        remaining_count = math.ceil((stop_step - step_count) / config.n_envs)
        count = max(1, min(remaining_count, self._step_limit, self._plan_length))
        plans, start_time = self._plan_steps(), time.perf_counter()
        replay, self.replay = self.replay, None  # the call consumes it, and may be interrupted
        state, replay, records, snapshot = self.program.run_steps(self.state, replay, plans, count)
        outputs = self._unstack(
            (records, state.collector.episodes, state.statistics, state.learner, snapshot)
        )
        update_count = int(plans.update_count[count - 1])
        update_count += int(plans.block_count[count - 1]) * config.block_size
        self._counts = step_count + count * config.n_envs, update_count
        self.state, self.replay = state, replay

        count_within_limit = count * MAX_CALL_SECONDS / (time.perf_counter() - start_time)
        self._step_limit = math.ceil(min(count_within_limit, 4 * self._step_limit))
        if is_random_phase and self._counts[0] >= config.learning_starts:
            self._step_limit = 1  # the steps that follow are slower

        def select_rows(column: Any) -> Any:
            return column[:count].reshape(-1, *column.shape[2:])

        return [
            LoopOutput._make([jax.tree.map(select_rows, seed_records), *rest, update_count])
            for seed_records, *rest in outputs
        ]

    def _plan_steps(self) -> StepPlan:
        """Return the plans of the next steps. Blocks follow the rule of `UpdateSchedule`."""
        config, (step_count, update_count) = self.config, self._counts
        starts = step_count + config.n_envs * np.arange(self._plan_length)
        stops, capacity = starts + config.n_envs, config.buffer_size
        due_updates = np.maximum(stops - config.learning_starts, 0) * config.updates_per_step
        total_blocks = np.maximum(due_updates - update_count, 0) // config.block_size
        block_counts = np.diff(total_blocks, prepend=0)
        noise_factors = apply_decay(
            np.ones(len(starts)),
            config.noise_half_life,
            np.maximum(starts - config.learning_starts, 0),
        )
        integers = (
            starts % capacity,
            np.maximum(stops - capacity, 0) % capacity,
            np.minimum(stops, capacity),
            update_count + (total_blocks - block_counts) * config.block_size,
            block_counts,
        )
        return StepPlan(
            (starts // config.n_envs).astype(np.uint32),
            starts < config.learning_starts,
            noise_factors.astype(np.float32),
            *(column.astype(np.int32) for column in integers),
        )

    def _stack(self, trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *x: np.stack(x), *trees) if len(trees) > 1 else trees[0]

    def _unstack(self, tree: Any) -> list[Any]:
        """Copy `tree` to the host, and return one for each seed."""
        tree = jax.device_get(tree)
        if not self.program.is_vectorized:
            return [tree]
        return [jax.tree.map(lambda x, i=i: x[i, ...], tree) for i in range(len(self.trainers))]
