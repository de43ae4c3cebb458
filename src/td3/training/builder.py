"""Creates a trainer. This is the one place that connects its components."""

import copy
import dataclasses
import secrets
from typing import Any

from td3.collection.collector import CollectedStep, Collector
from td3.collection.constraints import ConstraintMonitor
from td3.collection.exploration import ExplorationPolicy
from td3.config.resolution import check_memory, resolve_config
from td3.config.validation import validate_integer
from td3.datasets import OfflineDataset
from td3.envs.spaces import Spaces
from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.replay.constraint_penalty import ConstraintPenalty
from td3.replay.hindsight import HindsightRelabeler
from td3.replay.normalization import Normalizer
from td3.replay.samplers import BatchSampler, DatasetSampler, IndexSampler, PrioritizedSampler
from td3.training.async_learner import AsyncLearner
from td3.training.control import create_policy_interface
from td3.training.run_state import RunState
from td3.training.schedules import TD7Schedule, UpdateSchedule
from td3.training.trainer import Trainer
from td3.types import StepBatch, TransitionBatch


def build_trainer(state: RunState, pinned_count: int, with_replay: bool = True) -> Trainer:
    """Return a trainer with empty components.

    Args:
        state: The run's settings and counters.
        pinned_count: How many of the first transitions replay keeps in addition to `buffer_size`.
        with_replay: False allocates no replay memory, so that a small machine can open a large run.
    """
    config, spec, seed = state.config, state.spaces.spec, state.seed
    if with_replay:
        check_memory(config, spec, pinned_count)
    else:
        config = dataclasses.replace(config, buffer_size=1, prioritized=False, hindsight=False)
        pinned_count = 0
    spaces = state.spaces
    interface = create_policy_interface(state.config, spaces)
    buffer = ReplayBuffer(config.buffer_size, spec, config.gamma, config.n_envs, pinned_count)
    normalizer = Normalizer(buffer, limits_rewards=config.scale_rewards)
    index_sampler = (
        PrioritizedSampler(buffer, config.priority_exponent)
        if config.prioritized
        else DatasetSampler(buffer, config, state.dataset_size)
        if state.dataset_size
        else IndexSampler(buffer, config.recency)
    )
    hindsight = (
        HindsightRelabeler(buffer, normalizer, config.n_steps, seed, config.n_envs)
        if config.hindsight
        else None
    )
    constraints = (
        ConstraintMonitor(config.constraints, spaces.get_names()[0]) if config.constraints else None
    )
    penalty = ConstraintPenalty(buffer, len(config.constraints)) if constraints else None
    noise_scale = interface.get_noise_scale(config.exploration_noise)
    discrete_dim = spec.action_dim - spaces.action.continuous_dim
    exploration = ExplorationPolicy(config, spec.action_dim, seed, noise_scale, discrete_dim)
    learner = AsyncLearner(config, interface.input_spec, seed, index_sampler.update_priorities)
    return Trainer(
        state,
        Collector(exploration, interface, config.n_envs, seed),
        buffer,
        BatchSampler(
            config, seed, buffer, index_sampler, normalizer, interface, hindsight, penalty
        ),
        normalizer,
        learner,
        (TD7Schedule if config.policy_checkpoints else UpdateSchedule)(state, learner),
        interface,
        constraints,
    )


def add_dataset(trainer: Trainer, dataset: OfflineDataset) -> None:
    interface, spaces = trainer.interface, trainer.state.spaces
    dataset.check_spaces(spaces)
    interface.initialize_offset(dataset.transitions.observation[0])
    for chunk in dataset.iterate_normalized_chunks(spaces):
        step = StepBatch(chunk.next_observation, chunk.reward, chunk.terminated, {})
        stored = subtract_offsets(chunk, interface)._replace(action=chunk.action.clip(-1, 1))
        trainer.store_transitions(CollectedStep(stored, step, None))


def subtract_offsets(transitions: TransitionBatch, interface: PolicyInterface) -> TransitionBatch:
    return transitions._replace(
        observation=interface.subtract_offset(transitions.observation),
        next_observation=interface.subtract_offset(transitions.next_observation),
    )


def resolve_seed(seed: int | None) -> int:
    return secrets.randbits(31) if seed is None else validate_integer("seed", seed)


def build_new_trainer(
    preset: str,
    seed: int,
    overrides: dict[str, Any],
    spaces: Spaces | None,
    dataset: OfflineDataset | None = None,
    extractor: Any = None,
) -> Trainer:
    """Return the trainer of a new run. Without `spaces`, it learns from `dataset` alone."""
    is_offline = spaces is None
    if spaces is None:
        assert dataset
        spaces = copy.copy(dataset.spaces)  # set_env may change them later
    dataset_size = dataset.size if dataset else 0
    config = resolve_config(preset, overrides, spaces.spec, dataset_size, extractor is not None)
    spaces.set_names(config.observation_names, config.action_names)
    state = RunState(config, preset, seed, spaces, dataset_size=dataset_size, is_offline=is_offline)
    trainer = build_trainer(state, dataset_size)
    if dataset:
        add_dataset(trainer, dataset)
        state.dataset_source = dataset.source
        state.dataset_summary = (
            dataset.format_summary_with_bounds() if is_offline else dataset.summary
        )
    if extractor is not None:
        from td3.inference.feature_extractor import serialize_extractor

        trainer.learner.extractor = serialize_extractor(extractor, spaces.spec)
    return trainer
