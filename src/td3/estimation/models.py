"""Models of a dataset: its dynamics and rewards, its terminations, and its behavior policy."""

from functools import partial

import numpy as np

from td3.algorithm import regression
from td3.inference.numpy_ops import OBSERVATION_CLIP
from td3.replay.outliers import compute_inlier_bounds
from td3.types import Array, TransitionBatch

MEMBER_COUNT = 4
DYNAMICS_UPDATES, AUXILIARY_UPDATES = 8000, 3000
MAX_EPOCHS = 200  # shortens the fit of a small dataset
NARROW_WIDTH, WIDE_WIDTH, MAX_NARROW_INPUTS = 64, 128, 12
SUPPORTED_STDS = 3.0
SUPPORTED_DISTANCE = 0.01  # in normalized action units, even from a deterministic behavior policy


class Standardizer:
    """The mean, standard deviation and range of each column, without outliers."""

    def __init__(self, rows: Array) -> None:
        low, high = compute_inlier_bounds(rows)
        rows = np.where((rows < low) | (rows > high), np.median(rows, axis=0), rows)
        self.mean, self.std = (f(rows, axis=0, dtype=float).astype("f") for f in (np.mean, np.std))
        self.low, self.high = rows.min(axis=0), rows.max(axis=0)
        self.inverse_std = np.divide(1, self.std, out=np.zeros_like(self.std), where=self.std > 0)

    def standardize_rows(self, rows: Array) -> Array:
        limit = 3 * OBSERVATION_CLIP
        return np.asarray(np.clip((rows - self.mean) * self.inverse_std, -limit, limit), np.float32)


class DatasetModels:
    """Fitted to `transitions`, whose policy inputs, with any history, are `inputs`."""

    def __init__(
        self, inputs: Array, transitions: TransitionBatch, rng: np.random.Generator
    ) -> None:
        observation, action, reward, next_observation, terminated, _ = transitions
        outcomes = np.column_stack([next_observation - observation, reward])
        self.inputs, self.outcomes = Standardizer(inputs), Standardizer(outcomes)
        self.observations = Standardizer(np.vstack([observation, next_observation]))
        self.actions = Standardizer(action)
        rows, features = np.arange(len(reward)), self._create_features(inputs, action)
        hidden = [NARROW_WIDTH if features.shape[1] <= MAX_NARROW_INPUTS else WIDE_WIDTH] * 3
        max_updates = MAX_EPOCHS * len(rows) // regression.BATCH_SIZE + 1
        fit_auxiliary = partial(
            regression.fit_networks, update_count=min(AUXILIARY_UPDATES, max_updates), rng=rng
        )

        self.members = regression.fit_networks(
            features,
            self.outcomes.standardize_rows(outcomes),
            [rng.choice(rows, len(rows)) for _ in range(MEMBER_COUNT)],  # bootstrap samples
            [*hidden, outcomes.shape[1]],
            regression.compute_robust_loss,
            min(DYNAMICS_UPDATES, max_updates),
            rng,
        )
        (self.behavior,) = fit_auxiliary(
            self.inputs.standardize_rows(inputs),
            action,
            [rows],
            [*hidden[1:], 2 * action.shape[1]],
            regression.compute_gaussian_loss,
        )
        self.termination = None
        if terminated.any() and not terminated.all():
            terminal_rows = rng.choice(rows[terminated], len(rows) // 8 + 1)  # they are rare
            features = self.observations.standardize_rows(next_observation)
            (self.termination,) = fit_auxiliary(
                features,
                terminated[:, None].astype(np.float32),
                [np.append(rows, terminal_rows)],
                [NARROW_WIDTH, NARROW_WIDTH, 1],
                regression.compute_logistic_loss,
            )
            # As many logged transitions exceed the threshold as terminated.
            self.threshold = np.quantile(self.termination(features), 1 - terminated.mean())

    def _create_features(self, inputs: Array, actions: Array) -> Array:
        return np.hstack(
            [self.inputs.standardize_rows(inputs), self.actions.standardize_rows(actions)]
        )

    def predict_outcomes(self, inputs: Array, actions: Array) -> Array:
        """Return [change of the observation, reward]. Each member takes an equal run of rows."""
        features = np.split(self._create_features(inputs, actions), MEMBER_COUNT)
        outcomes = np.vstack([member(x) for member, x in zip(self.members, features, strict=True)])
        outcomes = self.outcomes.mean + self.outcomes.std * outcomes
        return np.asarray(outcomes.clip(self.outcomes.low, self.outcomes.high))

    def predict_termination_logits(self, next_observations: Array) -> Array:
        """Return one number for each row, which is positive for a terminal observation."""
        if not self.termination:
            return np.full(len(next_observations), -1.0)
        logits = self.termination(self.observations.standardize_rows(next_observations))
        return np.asarray(logits[:, 0] - self.threshold)

    def find_unsupported_actions(self, inputs: Array, actions: Array) -> Array:
        """Return for each row whether the behavior policy would almost never take its action."""
        mean, log_std = np.split(self.behavior(self.inputs.standardize_rows(inputs)), 2, axis=1)
        tolerance = SUPPORTED_STDS * np.exp(np.minimum(log_std, 1)) + SUPPORTED_DISTANCE
        return np.asarray((np.abs(actions - mean) > tolerance).any(axis=1))
