"""Compares an export with `predict` on sequences of stored observations."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from td3.envs.observations import ObservationLayout
from td3.envs.spaces import Spaces
from td3.envs.structured_actions import StructuredActionScaler, assemble_structure
from td3.errors import ExportError
from td3.export.controller import Controller
from td3.export.guard import flatten_actions
from td3.export.policy import TrainedPolicy
from td3.types import Array

# As fractions of each action dimension's range.
TOLERANCE = 1e-4  # between the export and `predict`, for the same float32 observation
ROUNDING_TOLERANCE = 1e-3  # between the actions for a float64 observation and its float32 value
ROUNDING_QUANTILE = 0.99  # a policy may be arbitrarily steep at an isolated observation
STEPS_BEYOND_HISTORY = 3

# Runs flat observations [step, episode, feature] from a zero state. Returns the actions and the
# states after each step, with the same two leading axes.
SequenceRunner = Callable[[Array], tuple[Array, Array]]


def create_sequence_runner(
    run_step: Callable[..., Mapping[str, Any]], controller: Controller
) -> SequenceRunner:
    """Wrap `run_step`, which maps an export's named inputs to its named outputs."""

    def run_sequences(sequences: Array) -> tuple[Array, Array]:
        state = controller.trained.interface.create_state(sequences.shape[1])
        actions, states = [], []
        for observations in sequences:
            inputs = {"observation": observations.reshape(-1, *controller.observation_shape)}
            outputs = run_step(**inputs, **({"state": state} if state.size else {}))
            state = np.array(outputs.get("next_state", state))
            actions.append(np.array(outputs["action"]).reshape(len(state), -1))
            states.append(state)
        return np.array(actions), np.array(states)

    return run_sequences


def sample_sequences(controller: Controller) -> Array:
    """Arrange the accepted observations of the sample as [step, episode, complete feature]."""
    trained, (low, high) = controller.trained, controller.guard.accepted_range
    vectors = trained.observations[:, trained.actor_indices[: len(low)]]
    observations = trained.observations[((vectors >= low) & (vectors <= high)).all(axis=1)]
    step_count = trained.interface.history_length + STEPS_BEYOND_HISTORY
    episode_count = math.ceil(len(observations) / step_count)
    return np.resize(observations, (step_count, episode_count, observations.shape[1]))


def check_rounding_error(trained: TrainedPolicy, sequences: Array) -> float:
    """Return the largest change of the action that is due to rounding the input to float32.

    Raises:
        ExportError: If the `ROUNDING_QUANTILE` of the changes exceeds `ROUNDING_TOLERANCE`.
    """
    interface = trained.interface
    if interface.offset is None or not sequences.size:
        return 0.0

    def compute_unlimited_actions(inputs: Array) -> Array:
        state, actions = interface.create_state(inputs.shape[1]), []
        for observations in inputs:
            frames = interface.create_frames(observations, state)
            actions.append(trained.graph(interface.get_inputs(frames)))
            state = interface.compute_next_state(frames, np.zeros_like(actions[-1]))
        return np.array(actions)

    rounded, expected = sequences.astype(np.float32), compute_unlimited_actions(sequences)

    def measure_error(is_rounded: Array, quantile: float = ROUNDING_QUANTILE) -> float:
        actual = compute_unlimited_actions(np.where(is_rounded, rounded, sequences))
        return float(
            np.quantile(np.abs(actual - expected).max(axis=2) / 2, quantile, method="lower")
        )

    error = measure_error(interface.offset != 0)
    if error > ROUNDING_TOLERANCE:
        features = np.arange(len(interface.offset))
        index = max(np.flatnonzero(interface.offset), key=lambda i: measure_error(features == i))
        name = trained.spaces.get_names()[0][trained.actor_indices.searchsorted(index)]
        offset = interface.offset[index]
        raise ExportError(
            f"Exports take float32 input, which resolves {name} (near {offset:.9g}) only in steps "
            f"of {abs(np.spacing(np.float32(offset))):.3g}. That changes the action by {error:.1e} "
            f"of its range, but the tolerance is {ROUNDING_TOLERANCE:.0e}. Nothing was written. "
            "Subtract a nominal value from this feature in the environment and train again, or "
            "deploy with predict, which takes float64."
        )
    return measure_error(interface.offset != 0, quantile=1)


def check_export_error(
    run_sequences: SequenceRunner, trained: TrainedPolicy, sequences: Array
) -> float:
    """Return the largest difference relative to the action range. Raise above `TOLERANCE`."""
    interface, spaces, scaler = trained.interface, trained.spaces, trained.spaces.action
    sequences = sequences.astype(np.float32)
    visible = np.ascontiguousarray(sequences[..., trained.actor_indices])
    state = interface.create_state(sequences.shape[1])
    # A dimension with low == high has a range of 0, so measure its error against its magnitude.
    ranges = np.where(scaler.half_range, 2 * scaler.half_range, np.maximum(abs(scaler.center), 1))
    errors = np.zeros(len(ranges))
    for step, (actions, next_state) in enumerate(zip(*run_sequences(visible), strict=True)):
        batch = unflatten_observations(visible[step], spaces.observation)
        expected_actions, expected_state = trained.predict(batch, state)
        differences = np.abs(actions - flatten_actions(expected_actions, spaces, len(actions)))
        if isinstance(scaler, StructuredActionScaler):
            inputs = interface.get_inputs(interface.create_frames(sequences[step], state))
            differences[find_tied_choices(trained.graph(inputs), scaler)] = 0
        errors = np.maximum(errors, differences.max(axis=0) / ranges)
        check_action_errors(errors, spaces)
        if interface.is_stateful:
            if not np.allclose(next_state, expected_state, rtol=1e-6, atol=2 * TOLERANCE):
                raise ExportError(
                    f"The export's next_state differs from predict's at step {step}, by up to "
                    f"{np.abs(next_state - expected_state).max():.1e}. Nothing was written."
                )
            # Both continue from the export's state. A policy that reads its previous actions
            # could otherwise amplify a rounding difference at every step.
            state = next_state
    return float(errors.max())


def check_action_errors(errors: Array, spaces: Spaces) -> None:
    if not errors.max() <= TOLERANCE:  # also true for NaN
        raise ExportError(
            f"The export's {spaces.get_names()[1][errors.argmax()]} differs from predict's by "
            f"{errors.max():.1e} of its range, but the tolerance is {TOLERANCE:.0e}. Nothing was "
            "written. Exports compute in float32, which cannot resolve a narrow range far from 0: "
            "if this action has one, define it as an offset from its nominal value."
        )


def find_tied_choices(normalized: Array, scaler: StructuredActionScaler) -> Array:
    """Return a [row, value] mask of the discrete values that rounding alone can change."""
    is_tied = np.zeros((len(normalized), len(scaler.low)), bool)
    for value_index, options, action_slice in scaler.discrete_entries:
        scores = np.sort(normalized[:, action_slice], axis=1)
        if len(options) > 1:
            threshold = 0 if len(options) == 2 else scores[:, -2]
            is_tied[:, value_index] = np.abs(scores[:, -1] - threshold) < TOLERANCE
    return is_tied


def unflatten_observations(rows: Array, layout: ObservationLayout) -> Any:
    """Return the batch that `layout.flatten_observations` converts to `rows`."""
    members = {}
    for leaf, field in zip(layout.leaves, layout.get_fields(), strict=True):
        values = rows[:, field.index_slice]
        if leaf.categories:
            one_hots = np.split(values, np.cumsum([*map(len, leaf.categories)])[:-1], axis=1)
            pairs = zip(one_hots, leaf.categories, strict=True)
            values = np.column_stack([options.start + x.argmax(axis=1) for x, options in pairs])
        members[leaf.path] = values.reshape(len(rows), *leaf.shape)
    return assemble_structure(layout.space, members)
