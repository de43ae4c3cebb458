"""Feeds the trainer from a loop that the user runs, one step of one environment at a time."""

from typing import Any

import numpy as np

from td3.envs.adapters.workers import stack_infos
from td3.envs.validation import extract_numeric_info, validate_flag, validate_scalar
from td3.errors import EnvError, SettingError
from td3.training.callbacks import MetricsCallback
from td3.training.trainer import Trainer
from td3.types import Array, StepBatch

FIRST_ENV = np.zeros(1, np.int64)
FLAG_ARRAYS = {False: np.zeros(1, bool), True: np.ones(1, bool)}


class OwnLoop:
    """Compiles the update when it is created, so that no later call blocks a real-time loop."""

    def __init__(self, trainer: Trainer, metrics: MetricsCallback) -> None:
        self.trainer, self.state, self.metrics = trainer, trainer.state, metrics
        self._last_observation: Array | None = None  # where the unfinished episode stands
        self._last_actions: Array | None = None  # normalized, if some are discrete
        self._has_selected_action = False
        trainer.truncate_episodes()
        config = self.state.config
        # With more random steps than replay holds, the agent is only collecting.
        if self.state.cached_observations is None and config.learning_starts <= config.buffer_size:
            self._compile_updates()

    def _compile_updates(self) -> None:
        trainer, config = self.trainer, self.state.config
        indices = np.zeros((config.block_size, config.batch_size), np.int64)
        block = trainer.sampler.gather_block(indices, np.random.default_rng(0))
        trainer.learner.compile_updates(block, trainer.get_normalization())

    def select_action(self, observation: Any) -> Any:
        trainer, spaces = self.trainer, self.state.spaces
        observations = spaces.observation.flatten_observations(observation)
        if trainer.interface.is_stateful:
            self._end_episode_if_reset(observations)
        if (count := trainer.collector.env_count) > 1:
            observations = observations.repeat(count, axis=0)
        actions = trainer.collector.select_actions(
            trainer.run_actor, observations, self.state.env_step_count
        )
        action, self._has_selected_action = spaces.action.denormalize_rows(actions)[0], True
        if spaces.action.continuous_dim < actions.shape[1]:
            self._last_actions = actions[:1]
        return action

    def record_step(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        state, collector = self.state, self.trainer.collector
        state.check_replay_loaded()
        if state.config.hindsight:
            raise SettingError(
                "hindsight calls the environment's compute_reward, so it needs `learn`."
            )
        try:
            flatten = state.spaces.observation.flatten_observations
            observations, next_observations = flatten(observation), flatten(next_observation)
            actions = state.spaces.action.normalize_action(action)
            rewards = np.array((validate_scalar("reward", reward),))
            terminated = validate_flag("terminated", terminated)
            is_done = validate_flag("truncated", truncated) or terminated
        except EnvError as error:
            raise EnvError(f"Step {state.step_count + 1} was not stored: {error}") from None
        self._end_episode_if_reset(observations)
        if self._last_actions is not None:  # keep the scores behind the options that were applied
            values = state.spaces.action.compute_values(np.vstack([actions, self._last_actions]))
            actions = self._last_actions if np.allclose(*values) else actions
        self._last_observation = None if is_done else next_observations

        done_indices, info = FIRST_ENV if is_done else None, extract_numeric_info(info)
        step = StepBatch(next_observations, rewards, FLAG_ARRAYS[terminated], info, done_indices)
        if (count := collector.env_count) > 1:  # the loop takes the position of environment 0
            info = stack_infos([info] + [{}] * (count - 1))
            observations, actions, *arrays = (
                np.concatenate([x, np.zeros_like(x).repeat(count - 1, axis=0)])
                for x in (observations, actions, *step[:3])
            )
            step = StepBatch(arrays[0], arrays[1], arrays[2], info, done_indices, FIRST_ENV)
        if not self._has_selected_action:  # another controller's action has no exploration noise
            collector.exploration.policy_actions = actions
        self._has_selected_action = False
        self.trainer.run_iteration(collector.record_step(observations, actions, step))
        state.update_elapsed_time()
        self.metrics.on_step()

    def _end_episode_if_reset(self, observations: Array) -> None:
        """Keep returns and history from spanning a reset that the user made early."""
        if not self._continues_episode(observations):
            self.state.history.add_episodes(self.trainer.collector.end_episodes(FIRST_ENV))
            self._last_observation = None

    def _continues_episode(self, observations: Array) -> bool:
        last = self._last_observation
        if last is None or last.tobytes() == observations.tobytes():
            return True
        # The user may have converted one of the two to float32.
        return any(
            np.array_equal(a.astype(np.float32), b)
            for a, b in ((last, observations), (observations, last))
        )
