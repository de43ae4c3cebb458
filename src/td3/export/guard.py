"""Which observations an export accepts, and which action it outputs for the others."""

from typing import Any, NamedTuple, Self

import numpy as np

from td3.envs.spaces import Spaces
from td3.envs.structured_actions import StructuredActionScaler, get_member
from td3.envs.validation import FLOAT32_MAX
from td3.errors import EnvError, ExportError
from td3.export.policy import TrainedPolicy
from td3.types import Array

STATUS_CODES = {"OK": 0, "INVALID_INPUT": 1, "OUT_OF_RANGE": 2}

MIN_RANGE_SAMPLE_SIZE = 100
# The accepted range extends the training range on each side by the larger of these margins.
WIDTH_MARGIN, SPARSE_WIDTH_MARGIN = 2.0, 100.0  # multiples of the training range's width
MAGNITUDE_MARGIN = 0.25  # a fraction of the largest absolute value
DROPOUT_FRACTION = 0.1  # of the smallest absolute value, for a feature that stays far from zero
MIN_INPUT_LIMIT = 1e15  # its square is still a finite float32


class Guard(NamedTuple):
    """The limits on an export's input. Ranges are [2, vector_dim], and ±infinity if unknown.

    Attributes:
        training_range: The minimum and maximum of each vector feature in training.
        accepted_range: An observation outside this range has the status OUT_OF_RANGE.
        input_limit: Finite inputs are clipped to this magnitude, so that no layer overflows.
        fallback_action: The flat values for a rejected input, or None to hold the last action.
    """

    training_range: Array
    accepted_range: Array
    input_limit: float
    fallback_action: Array | None

    @classmethod
    def from_policy(cls, trained: TrainedPolicy, fallback_action: Any) -> Self:
        indices = trained.actor_indices[: trained.spaces.spec.vector_dim]
        sample = trained.observations[:, indices].astype(float)
        training_range = trained.observation_range[:, indices]
        if not np.isfinite(training_range).all() and len(sample) >= MIN_RANGE_SAMPLE_SIZE:
            training_range = np.array([sample.min(axis=0), sample.max(axis=0)])
        magnitudes = np.abs(np.vstack([training_range, sample]))
        largest = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        return cls(
            training_range,
            compute_accepted_range(training_range, sample),
            float(np.clip(1000 * largest, MIN_INPUT_LIMIT, FLOAT32_MAX)),
            validate_fallback_action(fallback_action, trained.spaces),
        )


def compute_accepted_range(training_range: Array, sample: Array) -> Array:
    """Return the [2, feature] limits beyond which a value is far outside `training_range`."""
    # A feature that never varied has no scale by which to measure a deviation.
    is_checked = np.isfinite(training_range).all(axis=0) & (training_range[0] < training_range[1])
    minimum, maximum = np.where(is_checked, training_range, 0)
    width = maximum - minimum
    # The few events of a sparse feature, such as a contact force, underestimate its range.
    is_sparse = len(sample) > 0 and (sample == np.median(sample, axis=0)).mean(axis=0) > 0.5
    margin = np.maximum(
        width * np.where(is_sparse, SPARSE_WIDTH_MARGIN, WIDTH_MARGIN),
        MAGNITUDE_MARGIN * np.maximum(-minimum, maximum),
    )
    low, high = minimum - margin, maximum + margin
    # A disconnected sensor reads 0, which the margin would include if the range is wide.
    low = np.where(minimum > width / 2, np.maximum(low, DROPOUT_FRACTION * minimum), low)
    high = np.where(maximum < -width / 2, np.minimum(high, DROPOUT_FRACTION * maximum), high)
    return np.where(is_checked, [low, high], [[-np.inf], [np.inf]])


def flatten_actions(actions: Any, spaces: Spaces, row_count: int) -> Array:
    """Convert actions with the structure of the space to [row, value], as exports output them."""
    paths = spaces.action.members if isinstance(spaces.action, StructuredActionScaler) else [()]
    members = (np.array(get_member(actions, path), float) for path in paths)
    return np.hstack([member.reshape(row_count, -1) for member in members])


def validate_fallback_action(action: Any, spaces: Spaces) -> Array | None:
    """Return the flat values of `action`: one number, a sequence or an element of the space."""
    if action is None:
        return None
    scaler, names = spaces.action, spaces.get_names()[1]
    try:
        try:
            values = np.array(action, float).ravel()
        except (TypeError, ValueError):
            values = flatten_actions(action, spaces, 1)[0]
        values = np.broadcast_to(values, len(names))
    except (LookupError, TypeError, ValueError):
        raise ExportError(
            f"fallback_action needs one number, or one for each of the {len(names)} actions "
            f"{names}; got {action!r}."
        ) from None
    tolerance = np.finfo(np.float32).eps * np.maximum(-scaler.low, scaler.high)
    is_within = (values >= scaler.low - tolerance) & (values <= scaler.high + tolerance)
    if not is_within.all():  # also true for NaN
        index = is_within.argmin()
        raise ExportError(
            f"fallback_action for {names[index]} must be from {scaler.low[index]:g} to "
            f"{scaler.high[index]:g}; got {values[index]:g}."
        )
    try:
        scaler.normalize_action(values)  # validates the discrete values
    except EnvError as error:
        raise ExportError(f"In fallback_action: {error}.") from None
    return np.asarray(np.clip(values, scaler.low, scaler.high))
