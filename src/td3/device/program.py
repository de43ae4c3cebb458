"""The compiled loop itself: act, step, store and update, as one pure function of its state."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from td3.backend.devices import COMPILER_OPTIONS
from td3.backend.jax import JaxBackend, Values
from td3.device.collection import CollectorState, DeviceCollector, StepRecord
from td3.device.replay import (
    Replay,
    Statistics,
    add_transitions,
    gather_batches,
    get_normalization,
    sample_indices,
    update_statistics,
)
from td3.networks.operations import KERAS_OPERATIONS
from td3.replay.trace_cutting import find_cuts
from td3.training.trainer import Trainer
from td3.types import Tensor

SEED_AXIS = "seed"


class LearnerState(NamedTuple):
    values: Values  # of the variables of TD3Learner
    averaged_weights: list[Tensor]  # of the actor's graph
    has_finite_errors: Tensor


class LoopState(NamedTuple):
    collector: CollectorState
    statistics: Statistics
    learner: LearnerState
    exploration_key: Tensor
    batch_key: Tensor


class StepPlan(NamedTuple):
    """What the host derives from its counters for each vector step. It is the same for all seeds.

    The counters themselves would overflow int32 within hours on a GPU.
    """

    counter: Tensor  # of vector steps, modulo 2³²
    is_random_phase: Tensor
    noise_factor: Tensor
    first_index: Tensor  # in replay, of the step's transitions
    oldest_index: Tensor  # once they are stored
    replay_size: Tensor
    update_count: Tensor  # before the step's blocks
    block_count: Tensor


class Program:
    """The loop of `trainer`, which also serves other seeds with the same settings."""

    def __init__(self, trainer: Trainer, is_vectorized: bool) -> None:
        envs, state = trainer.collector.envs, trainer.state
        assert envs and envs.jax_env
        self.config, self.with_one_step = state.config, trainer.sampler.with_one_step
        self.compiled, self.is_vectorized = trainer.learner.compiled, is_vectorized
        assert isinstance(self.compiled.backend, JaxBackend)
        self.make_pure = self.compiled.backend.make_pure
        self.paths = list(self.compiled.learner.variables)
        self.collector = DeviceCollector(
            envs.jax_env,
            state.config,
            state.spaces,
            trainer.interface.offset,
            (SEED_AXIS,) * is_vectorized,
        )
        # A physics engine adds at computed indices, which deterministic GPU kernels serialize.
        options = {} if envs.jax_env.has_physics_engine else COMPILER_OPTIONS
        self.run_steps = jax.jit(
            self._run_seeds, donate_argnames="replay", compiler_options=options
        )

    def run_step(
        self, state: LoopState, replay: Replay, plan: StepPlan
    ) -> tuple[LoopState, Replay, StepRecord]:
        """Take one vector step, store it, and run the updates that are due."""
        collector, record = self.collector.collect_step(
            state.collector,
            partial(self.run_actor, state.learner.values),
            jax.random.fold_in(state.exploration_key, plan.counter),
            plan.is_random_phase,
            plan.noise_factor,
        )
        config, transitions = self.config, record.transitions
        is_cut = find_cuts(transitions.action, record.policy_actions, config.n_steps_max_noise)
        replay = add_transitions(replay, transitions, is_cut, plan.first_index, config.gamma)
        statistics = update_statistics(state.statistics, transitions)
        state = state._replace(collector=collector, statistics=statistics)
        run_block = partial(self.run_block, state, replay, plan)
        learner = jax.lax.fori_loop(0, plan.block_count, run_block, state.learner)
        return state._replace(learner=learner), replay, record

    def run_block(
        self, state: LoopState, replay: Replay, plan: StepPlan, index: Tensor, learner: LearnerState
    ) -> LearnerState:
        """Sample `block_size` batches, and update on each."""
        config, update_count = self.config, plan.update_count + index * self.config.block_size
        index_key, noise_key = jax.random.split(jax.random.fold_in(state.batch_key, update_count))
        indices = sample_indices(index_key, config, plan.replay_size, plan.oldest_index)
        batches = gather_batches(replay, state.statistics, indices, config, self.with_one_step)
        noise_shape = config.block_size, config.smoothing_samples, *batches.action.shape[1:]
        noise = jax.random.normal(noise_key, noise_shape)
        # With a count per seed, vmap would compute each delayed update at every update.
        values = list(learner.values)
        values[self.paths.index("update_count")] = update_count
        values, (td_errors, _) = self.make_pure(self.compiled.trace_block)(
            values, batches, noise, get_normalization(state.statistics)
        )
        return LearnerState(
            values,
            self.average_policy(learner.averaged_weights, values, update_count),
            learner.has_finite_errors & jnp.isfinite(td_errors).all(),
        )

    def run_actor(self, values: Values, observations: Tensor) -> Tensor:
        graph = self.compiled.actor_graph
        return self.read_variables(
            values, lambda: graph.evaluate_nodes([observations], KERAS_OPERATIONS)[-1]
        )

    def average_policy(
        self, averages: list[Tensor], values: Values, previous_update_count: Tensor
    ) -> list[Tensor]:
        """Add one block to the average of `AsyncLearner`, which starts at a window of 1."""
        if not (fraction := self.config.policy_averaging):
            return averages
        previous_window = fraction * previous_update_count / self.config.block_size
        rate = jnp.where(previous_window >= 1, 1 / (previous_window + fraction), 1)
        weights = self.read_variables(
            values, lambda: [weight.value for weight in self.compiled.actor_graph.get_weights()]
        )
        return [mean + rate * (x - mean) for mean, x in zip(averages, weights, strict=True)]

    def read_variables(self, values: Values, function: Callable[[], Any]) -> Any:
        return self.make_pure(function)(values)[1]

    def _run_seed(
        self, state: LoopState, replay: Replay, plans: StepPlan, step_count: Tensor
    ) -> tuple[LoopState, Replay, StepRecord, Tensor]:
        def run_recorded_step(index: Tensor, carry: Any) -> Any:
            state, replay, records = carry
            plan = jax.tree.map(lambda column: column[index], plans)
            state, replay, record = self.run_step(state, replay, plan)
            return (
                state,
                replay,
                jax.tree.map(lambda rows, x: rows.at[index].set(x), records, record),
            )

        shapes = self.collector.get_record_shapes(state.collector)
        records = jax.tree.map(lambda x: jnp.zeros((len(plans.counter), *x.shape), x.dtype), shapes)
        # The count is an argument, so that calls of any length share one compilation.
        state, replay, records = jax.lax.fori_loop(
            0, step_count, run_recorded_step, (state, replay, records)
        )
        snapshot = self.read_variables(state.learner.values, self.compiled.trace_snapshot)
        return state, replay, records, snapshot

    def _run_seeds(
        self, state: LoopState, replay: Replay, plans: StepPlan, step_count: Tensor
    ) -> tuple[LoopState, Replay, StepRecord, Tensor]:
        """Run the first `step_count` of `plans`. A vectorized state has a leading [seed] axis.

        Returns:
            The new state and replay, a record for each plan, and the vector for `create_snapshot`.
        """
        run_seed = partial(self._run_seed, plans=plans, step_count=step_count)
        if self.is_vectorized:
            return jax.vmap(run_seed, axis_name=SEED_AXIS)(state, replay)
        return run_seed(state, replay)
