"""What lies between raw observations and the actor: offsets, history and the rate limit.

A policy with history or a rate limit has a state, which is one vector for each environment:

    [1, previous actions (newest first), previous observations (newest first)]

All zeros start an episode. Actions in it are normalized, and observations have no offset.
"""

import math

import numpy as np

from td3.types import Array, EnvSpec, ObservationField

MIN_OFFSET = 1000.0  # below this, float32 resolves differences of 10⁻⁴
UNLIMITED_CHANGE = 4.0  # more than the whole normalized range


class PolicyInterface:
    """Builds the networks' input from an observation and the state, and advances the state.

    Args:
        spec: The environment's dimensions.
        history_length: The number of recent observations in the input.
        max_change: The largest change of each normalized action per step.
        initial_action: The normalized action that precedes each episode.
        critic_only_indices: Features of the flat observation that the actor must not read.
        offset_mask: Features that may receive an offset. See `initialize_offset`.
    """

    def __init__(
        self,
        spec: EnvSpec,
        history_length: int = 1,
        max_change: Array | None = None,
        initial_action: Array | None = None,
        critic_only_indices: tuple[int, ...] = (),
        offset_mask: Array | None = None,
    ) -> None:
        self.spec, self.history_length, self.max_change = spec, history_length, max_change
        self.critic_only_indices, self.offset_mask = critic_only_indices, offset_mask
        self.has_initial_action = initial_action is not None
        self.initial_action = (
            np.zeros(spec.action_dim) if initial_action is None else initial_action
        )
        self.action_count = max(history_length - 1, int(max_change is not None))
        self.is_stateful = self.action_count > 0
        self.offset: Array | None = None
        self.is_identity = not self.is_stateful and offset_mask is None

        # A frame is [observation, state]. Everything else is a selection of its entries.
        observation_dim, action_dim = spec.observation_dim, spec.action_dim
        past_count, first_action = history_length - 1, observation_dim + 1
        actions = first_action + np.arange(self.action_count * action_dim)
        past = first_action + len(actions) + np.arange(past_count * observation_dim)
        observations = np.append(np.arange(observation_dim), past).reshape(history_length, -1)
        self.state_dim = (1 + len(actions) + len(past)) * self.is_stateful
        self.previous_action_slice = slice(first_action, first_action + action_dim)
        self.input_indices = np.concatenate(
            [
                observations[:, : spec.vector_dim].ravel(),
                actions[: past_count * action_dim],
                *(observations[:, field.index_slice].ravel() for field in spec.image_fields),
            ]
        )
        # Into [frame, action, 1].
        new_action = observation_dim + self.state_dim + np.arange(action_dim)
        self.next_state_indices = np.concatenate(
            [new_action[-1:] + 1, new_action, actions[:-action_dim], observations[:-1].ravel()]
        )
        # For each input, the feature of the observation that it holds, or -1 for an action.
        features = np.full(observation_dim + self.state_dim, -1)
        features[observations] = np.arange(observation_dim)
        self.input_features = features[self.input_indices]
        self.input_spec = self._create_input_spec()

    def _create_input_spec(self) -> EnvSpec:
        spec, length = self.spec, self.history_length
        is_critic_only = np.isin(self.input_features, self.critic_only_indices)
        spec = spec._replace(critic_only_indices=tuple(np.flatnonzero(is_critic_only).tolist()))
        if length == 1:
            return spec
        fields, start = [], length * spec.vector_dim + (length - 1) * spec.action_dim
        for field in spec.image_fields:  # earlier frames are further planes
            assert field.image_shape
            planes, height, width, channels = field.image_shape
            shape = (length * planes, height, width, channels)
            fields.append(ObservationField(field.name, start, shape, shape))
            start += math.prod(shape)
        return spec._replace(observation_dim=start, fields=tuple(fields))

    def initialize_offset(self, observation: Array) -> None:
        """Choose the offset from the run's first observation. Later calls have no effect.

        Networks and replay use float32, which would round away the variation of a float64 feature
        that is far from zero, such as a timestamp. The offset is itself a float32, for exports.
        """
        if self.offset_mask is not None:
            rounded = observation.astype(np.float32).astype(np.float64)
            is_large = (self.offset_mask | (rounded != observation)) & (
                np.abs(rounded) >= MIN_OFFSET
            )
            self.set_offset(np.where(is_large, rounded, 0.0) if is_large.any() else None)

    def set_offset(self, offset: Array | None) -> None:
        self.offset, self.offset_mask = offset, None
        self.is_identity = not self.is_stateful and offset is None

    def subtract_offset(self, observations: Array) -> Array:
        return observations if self.offset is None else observations - self.offset

    def add_offset(self, observations: Array) -> Array:
        return observations if self.offset is None else observations + self.offset

    def create_state(self, row_count: int) -> Array:
        return np.zeros((row_count, self.state_dim), np.float32)

    def create_frames(self, observations: Array, state: Array) -> Array:
        """Return [observation, state] rows. An episode's first observation fills its history."""
        observations = self.subtract_offset(observations).astype(np.float32, copy=False)
        if not self.is_stateful:
            return observations
        frames = np.concatenate([observations, state], axis=1)
        if np.count_nonzero(state[:, 0]) < len(state):
            rows = np.flatnonzero(state[:, 0] == 0)
            actions = np.tile(self.initial_action, (len(rows), self.action_count))
            past = np.tile(observations[rows], self.history_length - 1)
            frames[rows, self.spec.observation_dim + 1 :] = np.hstack([actions, past])
        return frames

    def get_inputs(self, frames: Array) -> Array:
        return frames.take(self.input_indices, axis=1) if self.is_stateful else frames

    def compute_action_bounds(
        self, previous_actions: Array, has_started: Array
    ) -> tuple[Array, Array]:
        """Return the range that the rate limit allows. `has_started` has a trailing axis of 1."""
        assert self.max_change is not None
        is_limited = has_started | self.has_initial_action
        change = np.where(is_limited, self.max_change, np.float32(UNLIMITED_CHANGE))
        return np.maximum(previous_actions - change, -1), np.minimum(previous_actions + change, 1)

    def limit_actions(self, actions: Array, frames: Array) -> Array:
        if self.max_change is None:
            return actions
        has_started = frames[:, self.spec.observation_dim, None] != 0
        low, high = self.compute_action_bounds(frames[:, self.previous_action_slice], has_started)
        limited: Array = np.minimum(np.maximum(actions, low), high)
        return limited

    def compute_next_state(self, frames: Array, actions: Array) -> Array:
        if not self.is_stateful:
            return self.create_state(len(frames))
        ones = np.ones((len(frames), 1), np.float32)
        entries = np.concatenate([frames, actions, ones], axis=1, dtype=np.float32)
        return entries.take(self.next_state_indices, axis=1)

    def get_noise_scale(self, std: float) -> Array:
        """Return the factor that keeps noise of `std` within half of the rate limit."""
        if self.max_change is None or not std:
            return np.array(1, np.float32)
        return np.minimum(1, self.max_change / (2 * std)).astype(np.float32)
