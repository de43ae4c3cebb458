"""The checkpoint schema: saves a trainer to a run directory, and loads it. See docs/runs.md."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from td3.config import Config
from td3.config.validation import validate_integer
from td3.envs.spaces import Spaces
from td3.errors import RunError
from td3.runs.directory import RunDirectory, translate_read_errors
from td3.runs.writer import RunWriter, compute_chunk_ranges
from td3.training.builder import build_trainer
from td3.training.policy_selection import BestPolicy
from td3.training.run_state import RunState
from td3.training.trainer import Trainer
from td3.types import Array, StateDict

MAX_SAMPLE_OBSERVATIONS = 500
MAX_SAMPLE_NUMBERS = 2**20  # gives fewer observations of large images


def sample_observations(trainer: Trainer) -> Array:
    """Return evenly spaced observations from replay, on which exports are verified."""
    if trainer.state.cached_observations is not None:
        return trainer.state.cached_observations
    buffer = trainer.replay_buffer
    count = min(MAX_SAMPLE_OBSERVATIONS, MAX_SAMPLE_NUMBERS // buffer.spec.observation_dim)
    stride = max(1, math.ceil(len(buffer) / count))
    return trainer.interface.add_offset(
        buffer.take_flat_observations(np.arange(0, len(buffer), stride))
    )


def get_observation_range(trainer: Trainer) -> Array:
    """Return each vector feature's minimum and maximum, or ±infinity before the first update."""
    observation_range, offset = trainer.normalizer.observation_range, trainer.interface.offset
    if (observation_range[0] > observation_range[1]).any():
        return observation_range[::-1]
    return (
        observation_range
        if offset is None
        else observation_range + offset[: observation_range.shape[1]]
    )


def get_checkpoint_state(trainer: Trainer) -> StateDict:
    state = trainer.state
    return {
        "learner": trainer.learner.get_state(),  # first: finishing its block updates priorities
        "progress": state.get_progress(),
        "history": state.history.get_state(),
        "best_policy": state.best_policy.get_state() if state.best_policy else None,
        "sample_observations": sample_observations(trainer),
        "collector": trainer.collector.get_state(),
        "replay": trainer.replay_buffer.get_state(),
        "sampler": trainer.sampler.get_state(),
        "normalizer": trainer.normalizer.get_state(),
        "schedule": trainer.schedule.get_state(),
    }


def open_writer(trainer: Trainer, path: Path) -> RunWriter:
    trainer.state.check_replay_loaded()
    return RunWriter(path, trainer.state.checkpoint_ids)


def save_checkpoint(trainer: Trainer, writer: RunWriter) -> None:
    state, buffer = trainer.state, trainer.replay_buffer
    metadata = {
        "preset": state.preset,
        "seed": state.seed,
        "settings": dataclasses.asdict(state.config),
        "env": state.env_metadata,
        "spaces": state.spaces.get_state(),
        "dataset_summary": state.dataset_summary,
        "dataset": state.dataset_source,
    }
    row_bytes = 2 * buffer.spec.observation_bytes + 4 * (buffer.spec.action_dim + 2)
    chunks = compute_chunk_ranges(buffer.insert_count, *buffer.layout, row_bytes)
    writer.write_checkpoint(metadata, get_checkpoint_state(trainer), chunks, buffer.get_columns)
    writer.write_metrics(state.history.records)


def load_checkpoint(path: Path, best: bool, with_replay: bool) -> Trainer:
    """Return the trainer at the latest checkpoint, with the best networks if `best` is set."""
    directory = RunDirectory(path)
    metadata, checkpoint = directory.read_metadata(), directory.read_checkpoint()
    with translate_read_errors(path):
        state = RunState(
            Config.from_mapping(metadata["settings"]),
            metadata["preset"],
            validate_integer("seed", metadata["seed"]),
            Spaces.from_state(metadata["spaces"]),
            metadata["env"],
            metadata["dataset_summary"],
            metadata["dataset"],
        )
        state.set_progress(checkpoint["progress"])
        state.history.set_state(checkpoint["history"])
        state.best_policy = checkpoint["best_policy"] and BestPolicy.from_state(
            checkpoint["best_policy"]
        )
        if best and state.best_policy:
            checkpoint["learner"] |= {
                "networks": state.best_policy.networks,
                "behavior_snapshot": None,
            }
            if checkpoint["schedule"]:
                policy = checkpoint["best_policy"]["policy"]
                checkpoint["schedule"] |= {"policy": policy, "prefers_actor": False}
        else:  # saving the best networks over the run would lose the latest ones
            state.checkpoint_ids.add(checkpoint["id"])

        trainer = build_trainer(state, checkpoint["replay"]["pinned_count"], with_replay)
        trainer.learner.set_state(checkpoint["learner"])
        trainer.collector.set_state(checkpoint["collector"])
        trainer.normalizer.set_state(checkpoint["normalizer"])
        trainer.schedule.set_state(checkpoint["schedule"])
        if not with_replay:
            state.cached_observations = checkpoint["sample_observations"]
            return trainer
        try:
            trainer.replay_buffer.set_state(
                checkpoint["replay"], directory.iterate_chunks(checkpoint)
            )
        except RunError:
            if directory.read_header()["id"] == checkpoint["id"]:
                raise
            return load_checkpoint(path, best, with_replay)  # it is training, and replaced a chunk
        trainer.sampler.set_state(checkpoint["sampler"])
        return trainer
