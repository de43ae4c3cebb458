"""Copies a run between its trainer and the device.

The trainer's components hold the whole run after each call of the compiled loop. So metrics,
evaluation, checkpoints and exports are those of any run, and the host trainer can continue it.
"""

from typing import NamedTuple

import jax
import numpy as np

from td3.collection.episodes import EpisodeBatch
from td3.device.collection import CollectorState, Episodes, StepRecord
from td3.device.program import LearnerState, LoopState, Program
from td3.device.replay import Replay, Statistics
from td3.errors import DivergedError, EnvError
from td3.inference.graph import get_graph_state
from td3.seeding import RandomStream, create_rng
from td3.training.trainer import Trainer
from td3.types import VECTOR, Array, StateDict


class LoopOutput(NamedTuple):
    """The result of one call for one seed, as NumPy arrays."""

    records: StepRecord  # with one row for each transition
    episodes: Episodes
    statistics: Statistics
    learner: LearnerState
    snapshot_values: Array
    update_count: int  # the variable of that name is behind it after loading the best networks


def read_loop_state(trainer: Trainer, program: Program, collector: CollectorState) -> LoopState:
    """Return the trainer's state as NumPy arrays. `collector` has the unfinished episodes."""
    normalizer, buffer, learner = trainer.normalizer, trainer.replay_buffer, trainer.learner
    normalizer.update_statistics()
    averaged_weights = learner.get_averaged_policy().get_weights()
    networks = learner.get_networks_state()
    assert networks
    episodes = collector.episodes._replace(
        indices=trainer.collector.episode_indices.astype(np.int32),
        lengths=trainer.collector.accumulator.lengths.astype(np.int32),  # 0 after a truncation
    )
    observation, reward = (
        {name: np.asarray(value, np.float32) for name, value in stats.get_state().items()}
        for stats in (normalizer.observation_stats, normalizer.reward_stats)
    )
    has_terminal_transition = np.bool(
        trainer.sampler.has_terminal_transition or not buffer.discount[: len(buffer)].all()
    )
    observation_range = normalizer.observation_range.astype(np.float32)
    exploration_key, batch_key = (
        create_rng(trainer.state.seed, stream).integers(2**32, size=2, dtype=np.uint32)
        for stream in (RandomStream.EXPLORATION, RandomStream.BATCHES)
    )
    return LoopState(
        collector._replace(episodes=episodes),
        Statistics(observation, reward, observation_range, has_terminal_transition),
        LearnerState([networks["variables"][p] for p in program.paths], averaged_weights, np.True_),
        exploration_key,
        batch_key,
    )


def read_replay(trainer: Trainer) -> Replay:
    """Return the rows of the trainer's replay buffer that are in use."""
    buffer, cutter = trainer.replay_buffer, trainer.sampler.trace_cutter
    indices = np.arange(len(buffer))
    return Replay(
        buffer.take_observations(indices)[VECTOR],
        buffer.action[indices],
        buffer.reward[indices],
        buffer.discount[indices],
        buffer.take_next_observations(indices)[VECTOR],
        buffer.get_successors()[indices],
        cutter.get_cuts()[indices] if cutter else np.zeros(len(indices), bool),
    )


def store_output(trainer: Trainer, program: Program, output: LoopOutput) -> None:
    """Advance `trainer` by one call. After an error, it is unchanged.

    Raises:
        EnvError: The environment returned a value that is not finite.
        DivergedError: An update did.
    """
    check_output(trainer, output)
    store_steps(trainer, output.records, output.episodes)
    store_statistics(trainer, output.statistics)
    store_learner(trainer, program, output)


def check_output(trainer: Trainer, output: LoopOutput) -> None:
    transitions, state = output.records.transitions, trainer.state
    fields = {  # in the order in which a value spreads
        "observation": transitions.observation,
        "action": transitions.action,
        "the next observation": transitions.next_observation,
        "reward": transitions.reward[:, None],
    }
    first_rows = {
        name: int(is_finite.all(axis=1).argmin())
        for name, values in fields.items()
        if not (is_finite := np.isfinite(values)).all()
    }
    name = min(first_rows, key=first_rows.__getitem__, default=None)
    if name and name != "action":
        row = first_rows[name]
        raise EnvError(
            f"{name} is {fields[name][row]} in environment {row % state.config.n_envs}, within "
            f"the steps up to {state.step_count + row + 1}"
        )
    if name or not output.learner.has_finite_errors:
        raise DivergedError(
            "The critics diverged: their TD errors are not finite after update "
            f"{trainer.learner.update_count:,}. Lower critic_lr, or enable normalize_observations "
            "and scale_rewards."
        )


def store_steps(trainer: Trainer, records: StepRecord, current_episodes: Episodes) -> None:
    transitions, collector = records.transitions, trainer.collector
    trainer.replay_buffer.add_batch(transitions)
    if cutter := trainer.sampler.trace_cutter:
        cutter.record_actions(transitions.action, records.policy_actions)
        cutter.get_cuts()  # applies them, before they outnumber the buffer's rows
    trainer.state.step_count += len(transitions.reward)
    if len(rows := np.flatnonzero(records.is_done)):
        _, lengths, returns, info_means = jax.tree.map(lambda x: x[rows], records.episodes)
        info_means = {name: means.astype(float) for name, means in info_means.items()}
        episodes = EpisodeBatch(returns.astype(float), lengths, info_means, {}, {})
        trainer.state.history.add_episodes(episodes)
    collector.episode_indices[:] = current_episodes.indices
    collector.accumulator.set_lengths(current_episodes.lengths)


def store_statistics(trainer: Trainer, statistics: Statistics) -> None:
    def convert_stats(state: StateDict) -> StateDict:
        return {name: state[name].astype(float) for name in ("mean", "variance")} | {
            "count": int(state["count"]),
            "nonzero_count": state["nonzero_count"].astype(np.int64),
        }

    trainer.sampler.has_terminal_transition = bool(statistics.has_terminal_transition)
    trainer.normalizer.set_state(
        trainer.normalizer.get_state()
        | {
            "observation": convert_stats(statistics.observation),
            "reward": convert_stats(statistics.reward),
            "observation_range": statistics.observation_range.astype(float),
            "processed_count": trainer.replay_buffer.insert_count,
        }
    )


def store_learner(trainer: Trainer, program: Program, output: LoopOutput) -> None:
    # Copies, because a view that the best policy keeps would retain the arrays of all seeds.
    learner, snapshot_values = jax.tree.map(np.array, (output.learner, output.snapshot_values))
    config, update_count = trainer.state.config, output.update_count
    snapshot, averages = program.compiled.create_snapshot(snapshot_values), None
    if config.policy_averaging * update_count >= config.block_size:
        weights = iter(learner.averaged_weights)
        averages = snapshot.actor.map_weights(lambda _: next(weights))
    networks = {
        "variables": dict(zip(program.paths, learner.values, strict=True)),
        "latest_snapshot": snapshot.get_state(),
        "averaged_policy": get_graph_state(averages),
    }
    trainer.learner.replace_networks(update_count, networks)
