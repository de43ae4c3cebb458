"""Measures the networks on recent observations, and warns when training has failed."""

import logging

import numpy as np

from td3.training.assessment import LIKELY_CAUSES, describe_learning_failure, is_better_than_random
from td3.training.trainer import Trainer
from td3.types import Array

logger = logging.getLogger("td3")

RECENT_STEP_COUNT = 1000
SAMPLE_STRIDE = 4
SATURATED_ACTION = 0.99
SATURATED_FRACTION = 0.98
# Consecutive records, during and at the end of training. A new actor often saturates, and recovers.
SATURATION_RECORD_COUNT, FINAL_SATURATION_RECORD_COUNT = 20, 3
DIVERGENCE_FACTOR = 2  # allows for the critics' ordinary error
CLIPPED_VALUE, CLIPPED_FRACTION = 0.9, 0.05  # of value_limit, and of the recent states


class Diagnostics:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.saturated_record_counts = np.zeros(trainer.state.spaces.action.continuous_dim, int)
        self.is_at_upper_bound = np.zeros(len(self.saturated_record_counts), bool)
        self.warned_subjects: set[str] = set()

    def complete_warm_up_if_due(self) -> None:
        """At `learning_starts`, record the rewards and violations of the random actions."""
        state, buffer = self.trainer.state, self.trainer.replay_buffer
        if state.is_offline or state.env_step_count < state.config.learning_starts:
            return
        warm_up = state.history.warm_up
        warm_up.is_complete = True
        if state.config.learning_starts:
            indices = buffer.get_indices_since(buffer.insert_count - state.env_step_count)
            warm_up.mean_reward = float(buffer.reward[indices].mean(dtype=np.float64))
            if penalty := self.trainer.sampler.penalty:
                warm_up.has_violation = bool((penalty.excess[indices] > 0).any())

    def warn_about_learning_failure(self) -> None:
        state = self.trainer.state
        if failure := describe_learning_failure(state.history, state.config.eval_episodes):
            logger.warning("%s %s", failure, LIKELY_CAUSES)

    def compute_metrics(self) -> dict[str, float]:
        """Use the behavior snapshot, so that the pending block of updates is not waited for."""
        learner, buffer = self.trainer.learner, self.trainer.replay_buffer
        if not learner.update_count:
            return {}
        snapshot = learner.get_behavior_snapshot()
        if not snapshot.losses:
            snapshot = learner.get_critics_snapshot()
        recent_indices = buffer.get_indices_since(buffer.insert_count - RECENT_STEP_COUNT)
        observations = self.trainer.sampler.take_inputs(recent_indices[::SAMPLE_STRIDE])
        actions = snapshot.actor(observations)
        q_values = snapshot.compute_q_values(observations, actions)
        self.check_action_saturation(actions[:, : len(self.saturated_record_counts)])
        self.check_critic_divergence(q_values, buffer.reward[recent_indices])
        self.check_value_limit(q_values / snapshot.reward_scale)
        return {
            **{f"train/{name}": loss for name, loss in snapshot.losses.items()},
            "train/value": float(q_values.mean()),
            "train/at_bounds": float(np.mean(np.abs(actions) > SATURATED_ACTION)),
            "train/action_std": float(actions.std(axis=0).max()),
        }

    def check_action_saturation(self, actions: Array) -> None:
        upper, lower = (np.mean(sign * actions > SATURATED_ACTION, axis=0) for sign in (1, -1))
        is_saturated = np.maximum(upper, lower) >= SATURATED_FRACTION
        self.saturated_record_counts = (self.saturated_record_counts + 1) * is_saturated
        self.is_at_upper_bound = upper > lower
        self.warn_about_saturation(SATURATION_RECORD_COUNT)

    def warn_about_saturation(self, min_record_count: int) -> None:
        """An action at a bound is normal in a policy that has improved on random actions."""
        state, spaces = self.trainer.state, self.trainer.state.spaces
        indices = np.flatnonzero(self.saturated_record_counts >= min_record_count)
        if not len(indices) or is_better_than_random(state.history, state.config.eval_episodes):
            return
        for index in indices:
            name = spaces.get_names()[1][spaces.action.active_indices[index]]
            side = "upper" if self.is_at_upper_bound[index] else "lower"
            self.warn_once(
                name,
                f"The actor holds {name} at its {side} "
                "bound in nearly every state, with no sign of a better return. Check the reward's "
                "sign and the bounds, and use the default preset, which scales observations and "
                "rewards.",
            )

    def check_critic_divergence(self, q_values: Array, recent_rewards: Array) -> None:
        gamma, estimate = self.trainer.state.config.gamma, float(np.abs(q_values).mean())
        implied_reward = estimate * (1 - gamma) / DIVERGENCE_FACTOR
        if penalty := self.trainer.sampler.penalty:
            scale = self.trainer.normalizer.reward_stats.compute_root_mean_square()
            implied_reward -= scale * penalty.get_max_penalty()
        if implied_reward <= np.abs(recent_rewards).max():  # avoids scanning the whole buffer
            return
        buffer = self.trainer.replay_buffer
        if 0 < (max_reward := float(np.abs(buffer.reward[: len(buffer)]).max())) < implied_reward:
            self.warn_once(
                "critics",
                f"The critics diverge: their estimates average {estimate:.3g} in magnitude, and "
                f"the observed rewards allow at most {max_reward / (1 - gamma):.3g}. Lower "
                "critic_lr or gamma, or use the default preset, which scales observations and "
                "rewards.",
            )

    def check_value_limit(self, scaled_q_values: Array) -> None:
        config = self.trainer.state.config
        is_clipped = np.abs(scaled_q_values) > CLIPPED_VALUE * config.value_limit
        if config.n_atoms and is_clipped.mean() > CLIPPED_FRACTION:
            self.warn_once(
                "value_limit",
                f"The critics' estimates have reached value_limit={config.value_limit:g}, so they "
                "cannot distinguish larger returns. Train again with a larger value_limit.",
            )

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned_subjects:
            self.warned_subjects.add(subject)
            logger.warning("Step %s: %s", f"{self.trainer.state.step_count:,}", message)
