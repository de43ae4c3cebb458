"""Selects transitions from the replay buffer, and assembles a block of batches."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from td3.config import Config
from td3.inference.interface import PolicyInterface
from td3.replay.augmentation import augment_batches
from td3.replay.buffer import ReplayBuffer
from td3.replay.constraint_penalty import ConstraintPenalty
from td3.replay.hindsight import HindsightRelabeler
from td3.replay.history import HistoryReader
from td3.replay.normalization import Normalizer
from td3.replay.segments import Segments, select_validation_segments
from td3.replay.storage import flatten_observations
from td3.replay.sum_tree import SumTree
from td3.replay.trace_cutting import TraceCutter
from td3.seeding import RandomStream, create_rng
from td3.types import Array, Batch, StateDict

MAX_PRIORITY_REFRESH_INTERVAL = 250  # updates, as in TD7


class IndexSampler:
    """Samples with density rank^recency, where the oldest transition has rank 0. 0 is uniform."""

    uses_td_errors = False

    def __init__(self, buffer: ReplayBuffer, recency: float = 0.0) -> None:
        self.buffer, self.recency = buffer, recency

    def sample_indices(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        size = len(self.buffer)
        if not self.recency:
            return rng.integers(size, size=shape)
        ranks = np.minimum(size * rng.power(1 + self.recency, shape), size - 1).astype(np.int64)
        layout, overwritten_count = self.buffer.layout, self.buffer.insert_count - size
        return layout.get_indices(ranks + overwritten_count * (ranks >= layout.pinned_count))

    def register_transitions(self, indices: Array) -> None:
        """Called with the transitions that were added since the last block."""

    def update_priorities(self, indices: Array, td_errors: Array) -> None:
        """Called with the absolute TD errors of a block, as [update, batch]."""

    def get_state(self) -> StateDict | None:
        return None

    def set_state(self, state: StateDict) -> None:
        """Restore the result of `get_state`."""


class DatasetSampler(IndexSampler):
    """Samples a buffer that starts with `dataset_size` transitions of an offline dataset.

    Until the environment adds any, it samples the dataset without its held-out episodes. Then
    `dataset_fraction` of each batch comes from the dataset, as in RLPD (Ball et al. 2023).
    """

    def __init__(self, buffer: ReplayBuffer, config: Config, dataset_size: int) -> None:
        super().__init__(buffer, config.recency)
        self.config, self.dataset_size = config, dataset_size

    @cached_property
    def validation_segments(self) -> Segments | None:
        """The held-out episodes. Read it only while the buffer holds nothing but the dataset."""
        if self.buffer.spec.has_images:
            return None
        distances = self.buffer.predecessor_distance[: self.dataset_size]
        config = self.config
        return select_validation_segments(distances, config.gamma, config.validation_fraction)

    @cached_property
    def training_indices(self) -> Array:
        assert self.validation_segments
        return self.validation_segments.get_other_rows(self.dataset_size)

    def sample_indices(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        buffer, dataset_size = self.buffer, self.dataset_size
        if buffer.insert_count == dataset_size and self.validation_segments:
            return rng.choice(self.training_indices, shape)
        if not (self.config.dataset_fraction and len(buffer) > dataset_size):
            return super().sample_indices(shape, rng)
        is_logged = np.arange(shape[-1]) < round(self.config.dataset_fraction * shape[-1])
        low = np.where(is_logged, 0, dataset_size)
        return rng.integers(low, np.where(is_logged, dataset_size, len(buffer)), shape)


class PrioritizedSampler(IndexSampler):
    """Loss-adjusted prioritized replay, LAP (Fujimoto et al. 2020)."""

    uses_td_errors = True

    def __init__(
        self,
        buffer: ReplayBuffer,
        exponent: float,
        refresh_interval: int = MAX_PRIORITY_REFRESH_INTERVAL,
    ) -> None:
        self.tree = SumTree(buffer.capacity)
        self.exponent, self.refresh_interval = exponent, refresh_interval
        self.max_priority = 1.0
        self.update_count = 0

    def sample_indices(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return self.tree.find_prefix_sum_indices(rng.random(shape))

    def register_transitions(self, indices: Array) -> None:
        self.tree.set_weights(indices, self.max_priority)  # so that each is sampled soon

    def update_priorities(self, indices: Array, td_errors: Array) -> None:
        priorities = np.maximum(td_errors, 1.0) ** self.exponent
        self.tree.set_weights(indices.ravel(), priorities.ravel())
        self.max_priority = max(self.max_priority, float(priorities.max()))
        self.update_count += len(indices)
        if self.update_count % self.refresh_interval < len(indices):  # the maximum may have fallen
            self.max_priority = float(self.tree.levels[0].max())

    def get_state(self) -> StateDict:
        return {
            "priorities": np.trim_zeros(self.tree.levels[0], "b"),
            "max_priority": self.max_priority,
            "update_count": self.update_count,
        }

    def set_state(self, state: StateDict) -> None:
        self.tree.set_weights(np.arange(len(state["priorities"])), state["priorities"])
        self.max_priority, self.update_count = state["max_priority"], state["update_count"]


class UpdateBlock(NamedTuple):
    """The inputs of `block_size` updates."""

    indices: Array  # [update, batch]
    batches: Batch
    noise: Array  # for target smoothing, [update, smoothing sample, batch, action]


@dataclass
class BatchSampler:
    config: Config
    seed: int
    buffer: ReplayBuffer
    index_sampler: IndexSampler
    normalizer: Normalizer
    interface: PolicyInterface
    hindsight: HindsightRelabeler | None = None
    penalty: ConstraintPenalty | None = None
    processed_count: int = 0  # transitions that the index sampler has registered
    has_terminal_transition: bool = False  # among those

    def __post_init__(self) -> None:
        config, interface = self.config, self.interface
        self.history = HistoryReader(self.buffer, interface) if interface.is_stateful else None
        cuts_traces = config.n_steps > 1 and config.n_steps_max_noise > 0
        self.trace_cutter = (
            TraceCutter(self.buffer, config.n_steps_max_noise) if cuts_traces else None
        )
        # Not for an embedding of images, where a third pass through the convolutions is too slow.
        self.with_one_step = config.n_steps > 1 and bool(
            (config.embedding_size and not self.buffer.spec.has_images)
            or (config.action_smoothness_weight and config.history_length == 1)
        )

    def sample_batches(self, update_count: int) -> UpdateBlock:
        """Return the block that follows `update_count` updates."""
        config, buffer = self.config, self.buffer
        new_indices = buffer.get_indices_since(self.processed_count)
        self.processed_count = buffer.insert_count
        self.has_terminal_transition |= not buffer.discount[new_indices].all()
        self.index_sampler.register_transitions(new_indices)
        self.normalizer.update_statistics()
        if self.penalty:
            self.penalty.update_multipliers(new_indices)

        rng = create_rng(self.seed, RandomStream.BATCHES, update_count)
        indices = self.index_sampler.sample_indices((config.block_size, config.batch_size), rng)
        return self.gather_block(indices, rng)

    def gather_block(self, indices: Array, rng: np.random.Generator) -> UpdateBlock:
        config = self.config
        noise_shape = len(indices), config.smoothing_samples, config.batch_size
        noise = rng.standard_normal((*noise_shape, self.buffer.spec.action_dim), np.float32)
        if self.interface.max_change is not None:
            noise *= self.interface.get_noise_scale(config.target_policy_noise)
        awaits_termination = config.n_steps_need_ends and not self.has_terminal_transition
        n_steps = 1 if awaits_termination else config.n_steps
        is_cut = self.trace_cutter.get_cuts() if self.trace_cutter else None
        batches = self.buffer.gather_n_step(
            indices,
            n_steps,
            self.with_one_step,
            self.take_rewards,
            self.history,
            config.critic_cloning > 0,
            is_cut,
        )
        if self.hindsight:
            self.hindsight.relabel_batch(batches, indices, rng)
        augment_batches(batches, config.random_shift, rng)
        return UpdateBlock(indices, batches, noise)

    def take_rewards(self, indices: Array) -> Array:
        """Return the rewards to learn from: without outliers, and with constraint penalties."""
        rewards = self.normalizer.take_rewards(indices)
        if self.penalty:
            scale = self.normalizer.reward_stats.compute_root_mean_square()
            rewards = rewards - scale * self.penalty.compute_penalties(indices)
        return rewards

    def take_inputs(self, indices: Array) -> Array:
        """Return the networks' flat inputs at `indices`."""
        return flatten_observations((self.history or self.buffer).take_observations(indices))

    def get_state(self) -> StateDict:
        return {
            "processed_count": self.processed_count,
            "has_terminal_transition": self.has_terminal_transition,
            "index_sampler": self.index_sampler.get_state(),
            "hindsight": self.hindsight.get_state() if self.hindsight else None,
            "trace_cutter": self.trace_cutter.get_state() if self.trace_cutter else None,
            "constraint_penalty": self.penalty.get_state() if self.penalty else None,
        }

    def set_state(self, state: StateDict) -> None:
        self.processed_count = state["processed_count"]
        self.has_terminal_transition = state["has_terminal_transition"]
        self.index_sampler.set_state(state["index_sampler"])
        if self.hindsight:
            self.hindsight.set_state(state["hindsight"])
        if self.trace_cutter:
            self.trace_cutter.set_state(state["trace_cutter"])
        if self.penalty:
            self.penalty.set_state(state["constraint_penalty"])
