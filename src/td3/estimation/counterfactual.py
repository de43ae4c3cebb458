"""Replays logged episodes with another policy (Buesing et al. 2019).

A step of the replay is the logged step plus the modeled effect of what differs from it:

    outcome = logged outcome + f(observation, action) − f(logged observation, logged action)

So the logged actions reproduce the dataset exactly, errors of f that both terms share cancel, and
the policy meets the same disturbances and set points as the behavior policy did.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.replay.history import HistoryReader
from td3.replay.segments import Segments, compute_horizon
from td3.types import VECTOR, Array, TransitionBatch
from td3.utils.intervals import Interval, compute_t_interval

MAX_MODEL_ROWS = 200_000
SEGMENT_COUNT_RANGE = (20, 1000)
MAX_SEGMENT_NUMBERS = 2**21  # limits the segment count for long episodes and many features
MAX_UNSUPPORTED_FRACTION = 0.1
RANGE_MARGIN = 0.05  # of a feature's logged range, by which a replay may exceed it
TERMINATION_MARGIN = 1.0  # logits by which a replay must differ to change a logged outcome

Policy = Callable[[Array], Array]  # from the networks' inputs to normalized actions


class OfflineEvaluation(NamedTuple):
    """The result of `evaluate_offline`.

    Attributes:
        estimated_return: The policy's mean discounted return. Unreliable if `interval` is None.
        behavior_return: The mean discounted return that was logged, in the same episodes.
        interval: The 95% interval of `estimated_return - behavior_return`, or None if the dataset
            does not support the policy.
        unsupported_fraction: The fraction of the policy's steps that the dataset does not cover.
        episode_count: The number of episodes, or of segments if the dataset has few episodes.
        horizon: The largest number of steps that a return sums.
    """

    estimated_return: float
    behavior_return: float
    interval: Interval | None
    unsupported_fraction: float
    episode_count: int
    horizon: int

    @property
    def verdict(self) -> str:
        """One of "better" or "worse" than the behavior policy, "inconclusive" or "unsupported"."""
        if not self.interval:
            return "unsupported"
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "inconclusive"


class LoggedStep(NamedTuple):
    """One step of all segments, repeated for each member of the ensemble."""

    residual: Array  # the logged outcome minus the model's
    termination_threshold: Array  # -inf where the segment is truncated


def take_transitions(buffer: ReplayBuffer, indices: Array) -> TransitionBatch:
    return TransitionBatch(
        buffer.take_observations(indices)[VECTOR],
        buffer.action[indices],
        buffer.reward[indices],
        buffer.take_next_observations(indices)[VECTOR],
        (buffer.discount[indices] == 0) & (buffer.gamma > 0),
        buffer.predecessor_distance[indices],
    )


class CounterfactualEstimator:
    """Fits the models once, and then evaluates any number of policies.

    Args:
        buffer: A dataset without images.
        interface: The policies' history and rate limit.
        segments: Where the policies are evaluated.
        model_rows: The indices of the transitions that the models may be fitted to.
        rng: The source of the models' randomness.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        interface: PolicyInterface,
        segments: Segments,
        model_rows: Array,
        rng: np.random.Generator,
    ) -> None:
        from td3.estimation.models import MEMBER_COUNT, DatasetModels  # imports Keras

        self.interface, self.member_count = copy.copy(interface), MEMBER_COUNT
        self.interface.set_offset(None)  # the buffer's observations have none
        rows = rng.choice(model_rows, min(MAX_MODEL_ROWS, len(model_rows)), replace=False)
        inputs = HistoryReader(buffer, interface).take_observations(rows)[VECTOR]
        self.models = DatasetModels(inputs, take_transitions(buffer, rows), rng)

        horizon = min(compute_horizon(buffer.gamma), segments.lengths.max())
        count = MAX_SEGMENT_NUMBERS // (horizon * buffer.spec.observation_dim)
        segments = segments.select_evenly(int(np.clip(count, *SEGMENT_COUNT_RANGE)))
        self.discounts = buffer.gamma ** np.arange(horizon)
        self._record_logged_steps(buffer, *(np.tile(x, MEMBER_COUNT) for x in segments))

    def _record_logged_steps(self, buffer: ReplayBuffer, starts: Array, lengths: Array) -> None:
        interface, models = self.interface, self.models
        self.initial_observations = buffer.take_observations(starts)[VECTOR]
        self.logged_steps, self.logged_returns = list[LoggedStep](), np.zeros(len(starts))
        state = interface.create_state(len(starts))
        for step, discount in enumerate(self.discounts):
            # A replay that outlasts a termination meets the disturbances of the following rows.
            logged = take_transitions(buffer, (starts + step) % len(buffer))
            state[logged.predecessor_distance == 0] = 0
            frames = interface.create_frames(logged.observation, state)
            state = interface.compute_next_state(frames, logged.action)
            outcome = np.column_stack([logged.next_observation - logged.observation, logged.reward])
            residual = outcome - models.predict_outcomes(
                interface.get_inputs(frames), logged.action
            )
            logits = models.predict_termination_logits(logged.next_observation)
            threshold = np.select(
                [step >= lengths, logged.terminated, step == lengths - 1],
                [0, np.minimum(0, logits - TERMINATION_MARGIN), -np.inf],
                np.maximum(0, logits + TERMINATION_MARGIN),
            )
            self.logged_steps.append(LoggedStep(residual, threshold))
            self.logged_returns += discount * logged.reward * (step < lengths)

    def replay_segments(self, policy: Policy) -> tuple[Array, float]:
        """Return the discounted return of each replay, and the fraction of unsupported steps."""
        interface, models, observation = self.interface, self.models, self.initial_observations
        margin = RANGE_MARGIN * (models.observations.high - models.observations.low)
        low, high = models.observations.low - margin, models.observations.high + margin
        state, is_running = (
            interface.create_state(len(observation)),
            np.ones(len(observation), bool),
        )
        returns, unsupported_weight, total_weight = np.zeros(len(observation)), 0.0, 0.0
        for discount, logged in zip(self.discounts, self.logged_steps, strict=True):
            frames = interface.create_frames(observation, state)
            inputs = interface.get_inputs(frames)
            action = interface.limit_actions(policy(inputs), frames)
            state = interface.compute_next_state(frames, action)
            outcome = models.predict_outcomes(inputs, action) + logged.residual
            unclipped = observation + outcome[:, :-1]
            observation = unclipped.clip(low, high)

            is_unsupported = models.find_unsupported_actions(inputs, action)
            is_unsupported |= (np.abs(unclipped - observation) > margin).any(axis=1)
            weights = discount * is_running
            returns += weights * outcome[:, -1]
            unsupported_weight += weights @ is_unsupported
            total_weight += weights.sum()
            logits = models.predict_termination_logits(observation)
            is_running &= logits < logged.termination_threshold
            if not is_running.any():
                break
        return returns, float(unsupported_weight / total_weight)

    def evaluate_policy(self, policy: Policy) -> OfflineEvaluation:
        returns, unsupported_fraction = self.replay_segments(policy)
        differences = (returns - self.logged_returns).reshape(self.member_count, -1)
        segment_count, interval = differences.shape[1], None
        if unsupported_fraction <= MAX_UNSUPPORTED_FRACTION and segment_count > 1:
            # The members' errors are correlated, so their variance is not divided by their count.
            variance = differences.mean(axis=1).var(ddof=1)
            variance += differences.mean(axis=0).var(ddof=1) / segment_count
            degrees_of_freedom = min(self.member_count, segment_count) - 1
            interval = compute_t_interval(differences.mean(), variance, degrees_of_freedom)
        return OfflineEvaluation(
            float(returns.mean()),
            float(self.logged_returns.mean()),
            interval,
            unsupported_fraction,
            segment_count,
            len(self.discounts),
        )
