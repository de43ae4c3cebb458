"""A user's Gymnasium vector environment, in any autoreset mode."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from td3.envs.adapters.base import SeedFunction, VectorEnvAdapter
from td3.envs.goals import compute_goal_rewards
from td3.envs.spaces import Spaces
from td3.envs.validation import FLOAT32_MAX, call_user_code, close_env
from td3.envs.wrappers import (
    create_instability_check,
    get_time_limit,
    reject_normalization_wrappers,
)
from td3.errors import EnvError
from td3.types import Array, Info, StepBatch

ASYNC_CLOSE_TIMEOUT_SECONDS = 3
MAX_ALIASED_FINAL_OBSERVATIONS = 5
UNSTABLE_KEY = "td3_simulation_unstable"


class GuardedSubEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Protects the results of one environment within a SyncVectorEnv from its automatic reset."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._check_instability = create_instability_check(env)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._check_instability and self._check_instability():
            return observation, 0.0, False, True, {UNSTABLE_KEY: True}
        if terminated or truncated:  # reset() may modify the array in place
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class GymnasiumVectorAdapter(VectorEnvAdapter):
    _observations: Array | None  # None until the next reset of all environments
    _is_done: Array | None  # the episodes that the last step ended; None if there were none

    def __init__(self, env: Any, agent_spaces: Spaces | None = None) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.spaces = Spaces(env.single_observation_space, env.single_action_space)
        self.spaces.read_metadata_names(env)
        if agent_spaces:
            agent_spaces.align_spaces(self.spaces)
        reject_normalization_wrappers(env)
        self.time_limit = get_time_limit(env)
        self._core = core = getattr(env, "unwrapped", env)
        # The attribute takes precedence: instances of one class can share one `metadata` dict.
        declared = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(core, "autoreset_mode", declared))
        self._aliased_count = 0
        if isinstance(core, SyncVectorEnv) and (
            self.mode is AutoresetMode.SAME_STEP or create_instability_check(core.envs[0])
        ):
            core.envs = [e if isinstance(e, GuardedSubEnv) else GuardedSubEnv(e) for e in core.envs]
        self.request_reset()

    def get_default_settings(self) -> dict[str, Any]:
        return {"n_envs": self.num_envs}

    def reset_envs(self, get_seeds: SeedFunction) -> Array:
        arguments: dict[str, Any]
        if self._observations is None:  # environment i receives seed + i
            arguments = {"seed": int(get_seeds(np.arange(self.num_envs))[0])}
        elif self.mode is AutoresetMode.DISABLED and self._is_done is not None:
            seeds = np.full(self.num_envs, None)
            seeds[self._is_done] = get_seeds(np.flatnonzero(self._is_done))
            arguments = {"seed": seeds.tolist(), "options": {"reset_mask": self._is_done}}
        else:
            return self._observations
        observations, _ = call_user_code("reset()", self.env.reset, **arguments)
        self._observations, self._is_done = self._flatten(observations), None
        return self._observations

    def step(self, actions: Array) -> StepBatch:
        result = call_user_code(
            "step()", self.env.step, self.spaces.action.denormalize_action(actions)
        )
        observations, rewards, terminated, truncated, infos = result
        previous_observations, self._observations = self._observations, self._flatten(observations)
        next_observations, info = self._observations, self._extract_info(infos)
        rewards = self._validate_array("reward", rewards)
        terminated = self._validate_array("terminated", terminated) != 0
        is_done = terminated | (self._validate_array("truncated", truncated) != 0)
        # In NEXT_STEP mode, the step after the end of an episode ignores its action and resets.
        is_invalid = self._is_done if self.mode is AutoresetMode.NEXT_STEP else None
        done_indices = np.flatnonzero(is_done)
        self._is_done = is_done if len(done_indices) else None

        if self.mode is AutoresetMode.SAME_STEP and len(done_indices):
            next_observations = next_observations.copy()
            next_observations[done_indices] = self._read_final_observations(infos, done_indices)
            self._check_aliasing(previous_observations, next_observations, done_indices)
            final_info = self._extract_info(infos.get("final_info"))
            info = {
                key: np.where(is_done, final_info.get(key, np.nan), info.get(key, np.nan))
                for key in info | final_info
            }
        if UNSTABLE_KEY in info:
            is_unstable = info.pop(UNSTABLE_KEY) == 1
            is_invalid = is_unstable if is_invalid is None else is_invalid | is_unstable
        valid_indices = None
        if is_invalid is not None:
            valid_indices, rewards[is_invalid] = np.flatnonzero(~is_invalid), 0
            for values in info.values():
                values[is_invalid] = np.nan
        if self.num_envs == 1:
            info = {key: float(values[0]) for key, values in info.items()}
        done = done_indices if len(done_indices) else None
        return StepBatch(next_observations, rewards, terminated, info, done, valid_indices)

    def request_reset(self) -> None:
        self._observations = self._is_done = None

    def compute_goal_rewards(
        self, achieved_goals: Array, desired_goals: Array, infos: Sequence[Info]
    ) -> tuple[Array, Array]:
        goal_space = self.spaces.observation.space["desired_goal"]
        return compute_goal_rewards(self.env, goal_space, achieved_goals, desired_goals, infos)

    def close(self) -> None:
        if not isinstance(self._core, AsyncVectorEnv):
            close_env(self.env)
            return
        # If a worker was interrupted or killed, close() raises its error and leaves the others.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            self.env.close(timeout=ASYNC_CLOSE_TIMEOUT_SECONDS)
        for process in self._core.processes:
            process.kill()
        self._core.closed = True

    def _flatten(self, observations: Any) -> Array:
        return self.spaces.observation.flatten_observations(observations, self.num_envs)

    def _validate_array(self, name: str, values: Any) -> Array:
        array = np.asarray(values)
        if array.size != self.num_envs or array.dtype.kind not in "biuf":
            raise EnvError(
                f"{name} must be one number for each of {self.num_envs} environments, but has "
                f"shape {array.shape} and dtype {array.dtype}"
            )
        numbers = array.astype(np.float64).ravel()
        if not (is_finite := np.abs(numbers) <= FLOAT32_MAX).all():
            raise EnvError(
                f"{name} is {numbers[is_finite.argmin()]} in environment {is_finite.argmin()}"
            )
        return numbers

    def _read_final_observations(self, infos: Mapping[str, Any], done_indices: Array) -> Array:
        final, layout = infos["final_obs"], self.spaces.observation
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            # Gymnasium's own vector environments give one object for each environment.
            return np.concatenate([layout.flatten_observations(final[i]) for i in done_indices])
        return self._flatten(final)[done_indices]

    def _check_aliasing(self, previous: Any, final: Array, done_indices: Array) -> None:
        assert self._observations is not None
        equals_reset = (final[done_indices] == self._observations[done_indices]).all(axis=1)
        has_changed = (final[done_indices] != previous[done_indices]).any(axis=1)
        is_aliased = (equals_reset & has_changed).all() and not isinstance(
            self._core, SyncVectorEnv
        )
        self._aliased_count = self._aliased_count + len(done_indices) if is_aliased else 0
        if self._aliased_count >= MAX_ALIASED_FINAL_OBSERVATIONS:
            raise EnvError(
                f'info["final_obs"] equaled the reset observation in {self._aliased_count} '
                "consecutive episodes with autoreset_mode=SAME_STEP. reset() probably modifies the "
                "array that step() returned. Return a copy from step(), or set "
                "autoreset_mode=NEXT_STEP."
            )

    def _extract_info(self, infos: Any) -> Info:
        """A vector info has an [env] array for each key, and its validity mask under "_key"."""
        info: Info = {}
        for key, values in infos.items() if isinstance(infos, Mapping) else ():
            is_column = isinstance(values, np.ndarray) and values.size == self.num_envs
            if not is_column or str(key).startswith("_"):
                continue
            mask, values = infos.get(f"_{key}", True), values.ravel()
            # Gymnasium stores np.bool_, the usual type of is_success, in an object array.
            if values.dtype.kind == "O" and type(values[np.argmax(mask)]) is np.bool_:
                values = values.astype(bool)
            if values.dtype.kind in "biuf":
                info[str(key)] = np.where(mask, values, np.nan).astype(float)
        return info
