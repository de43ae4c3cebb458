"""Detects hidden state and dead time, by testing whether the past predicts the next observation.

Two ridge regressions predict each feature's change on held-out steps. The first reads the current
observation and action through random ReLU features, so that nonlinear dynamics are not mistaken
for hidden state. The second also reads earlier changes and actions.
"""

from typing import NamedTuple

import numpy as np

from td3.types import Array

MAX_HISTORY_LENGTH = 32
MIN_STEP_COUNT = 200
MAX_COLUMN_COUNT = 600  # of the past, which bounds the time of the regressions
MAX_RANDOM_FEATURE_COUNT = 256
MIN_STEPS_PER_COLUMN = 8
RIDGE_PENALTY = 1e-4  # per step
HELD_OUT_BLOCK_STEPS, HELD_OUT_PERIOD = 25, 4  # every fourth block is held out
MIN_UNEXPLAINED_FRACTION = 0.5  # of a feature's change. A smaller error may be the regression's.
MIN_ERROR_RATIO = 1.75  # averaging white sensor noise gives about √2 at most
SUFFICIENT_GAIN_FRACTION = 0.9  # of the largest reduction of the error, to select the length


class HistorySuggestion(NamedTuple):
    history_length: int
    feature_index: int  # of the observation feature that gains most
    error_ratio: float  # its mean absolute error without history, over that with history


def suggest_history_length(
    observations: Array, actions: Array, next_observations: Array, episode_steps: Array
) -> HistorySuggestion | None:
    """Return the shortest history that predicts much better than the present, if there is one.

    Args:
        observations: [step, feature] vector observations of one environment, in order.
        actions: [step, entry] independent random actions.
        next_observations: [step, feature] observations after each action.
        episode_steps: The index of each step within its episode.

    Returns:
        The suggestion, or None if history does not help or there are too few steps to test it.
    """
    step_count = len(observations)
    column_limit = step_count // MIN_STEPS_PER_COLUMN
    changes, actions = (
        standardize_columns(next_observations - observations),
        standardize_columns(actions),
    )
    steps = np.hstack([changes, actions])
    lag_count = min(MAX_HISTORY_LENGTH - 1, min(MAX_COLUMN_COUNT, column_limit) // steps.shape[1])
    if step_count < MIN_STEP_COUNT or not lag_count:
        return None
    present = create_random_features(
        np.hstack([standardize_columns(observations), actions]),
        min(MAX_RANDOM_FEATURE_COUNT, column_limit),
    )
    lags = range(1, lag_count + 1)
    past = [np.roll(steps, lag, axis=0) * (episode_steps >= lag)[:, None] for lag in lags]
    column_counts = present.shape[1] + steps.shape[1] * np.arange(lag_count + 1)
    is_held_out = np.arange(step_count) // HELD_OUT_BLOCK_STEPS % HELD_OUT_PERIOD == 1
    errors = compute_errors(np.hstack([present, *past]), changes, column_counts, is_held_out)

    held_out = changes[is_held_out]
    deviations = np.abs(held_out - np.median(held_out, axis=0)).mean(axis=0)
    present_errors, min_errors = np.minimum(errors[0], deviations), errors.min(axis=0)
    ratios = present_errors / np.maximum(min_errors, 1e-9)
    ratios[present_errors < MIN_UNEXPLAINED_FRACTION * deviations] = 0
    features = np.flatnonzero(ratios >= MIN_ERROR_RATIO)
    if not len(features):
        return None
    gains = (present_errors - errors)[:, features]
    required_lags = (gains >= SUFFICIENT_GAIN_FRACTION * gains.max(axis=0)).argmax(axis=0)
    return HistorySuggestion(int(required_lags.max()) + 1, int(ratios.argmax()), ratios.max())


def standardize_columns(values: Array) -> Array:
    centered = values - values.mean(axis=0, dtype=np.float64)
    std = centered.std(axis=0)
    standardized: Array = centered / np.where(std > 0, std, 1)
    return standardized


def create_random_features(inputs: Array, feature_count: int) -> Array:
    """Return `inputs`, a constant column and `feature_count` random ReLU features."""
    rng, input_dim = np.random.default_rng(0), inputs.shape[1]
    weights = rng.normal(0, input_dim**-0.5, (input_dim, feature_count))
    hidden = np.maximum(inputs @ weights + rng.normal(size=feature_count), 0)
    return np.hstack([inputs, np.ones((len(inputs), 1)), hidden])


def compute_errors(
    inputs: Array, targets: Array, column_counts: Array, is_held_out: Array
) -> Array:
    """Return [model, target] mean absolute held-out errors. Model i reads `column_counts[i]`."""
    training_inputs, test_inputs = inputs[~is_held_out], inputs[is_held_out]
    penalty = RIDGE_PENALTY * len(training_inputs) * np.eye(inputs.shape[1])
    gram = training_inputs.T @ training_inputs + penalty
    moments = training_inputs.T @ targets[~is_held_out]
    predictions = [
        test_inputs[:, :count] @ np.linalg.solve(gram[:count, :count], moments[:count])
        for count in column_counts
    ]
    errors: Array = np.abs(np.array(predictions) - targets[is_held_out]).mean(axis=1)
    return errors
