"""One Gymnasium environment, with validated results."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from td3.envs.goals import compute_goal_rewards
from td3.envs.spaces import Spaces
from td3.envs.validation import (
    GYMNASIUM_TEMPLATE,
    call_user_code,
    close_env,
    extract_numeric_info,
    validate_flag,
    validate_scalar,
)
from td3.envs.wrappers import (
    create_instability_check,
    get_time_limit,
    is_jax_env,
    is_vector_env,
    reject_normalization_wrappers,
)
from td3.errors import EnvError
from td3.types import Array, Info

# The next observation as [1, dim], the reward, terminated, whether the episode ended, and info.
# The reward is None if the simulator diverged, so that the step is not a transition.
StepResult = tuple[Array, float | None, bool, bool, dict[str, float]]


def create_old_api_error(cause: str) -> EnvError:
    return EnvError(f"{cause}, as in the old Gym API. {GYMNASIUM_TEMPLATE}")


class SingleEnvAdapter:
    def __init__(self, env: Any, agent_spaces: Spaces | None = None) -> None:
        if is_vector_env(env):
            raise EnvError(
                "A vector environment steps its own copies, so it cannot run in a worker. Pass a "
                "single environment, or omit subprocesses."
            )
        if is_jax_env(env) and not isinstance(env, gymnasium.Env):
            raise EnvError(
                "A JAX environment is batched within one process, so it cannot run in a worker. "
                "Omit subprocesses and ray."
            )
        required_names = ("observation_space", "action_space", "reset", "step")
        if missing := [name for name in required_names if getattr(env, name, None) is None]:
            raise EnvError(
                f"{type(env).__name__} is not a Gymnasium environment: it has no "
                f"{' or '.join(missing)}. {GYMNASIUM_TEMPLATE}"
            )
        self.env, self.spaces = env, Spaces(env.observation_space, env.action_space)
        self.spaces.read_metadata_names(env)
        if agent_spaces:
            agent_spaces.align_spaces(self.spaces)
        parameters = inspect.signature(env.reset).parameters.values()
        if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
            raise create_old_api_error("reset() takes no seed")
        reject_normalization_wrappers(env)
        self.raw_observation: Any = None  # the input of a user's baseline controller
        self._check_instability = create_instability_check(env)

    def get_properties(self) -> tuple[Spaces, int | None]:
        return self.spaces, get_time_limit(self.env)

    def reset(self, seed: int) -> Array:
        result = call_user_code("reset()", self.env.reset, seed=seed)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)
        ):
            raise create_old_api_error("reset() does not return (observation, info)")
        self.raw_observation = result[0]
        return self.spaces.observation.flatten_observations(result[0])

    def step(self, action: Any) -> StepResult:
        """Apply one action, which is in the environment's units."""
        result = call_user_code("step()", self.env.step, action)
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            raise create_old_api_error("step() does not return five values")
        observation, reward, terminated, truncated, info = result
        flatten = self.spaces.observation.flatten_observations
        if self._check_instability and self._check_instability():
            return flatten(self.raw_observation), None, False, True, {}
        self.raw_observation = observation
        terminated = validate_flag("terminated", terminated)
        return (
            flatten(observation),
            validate_scalar("reward", reward),
            terminated,
            validate_flag("truncated", truncated) or terminated,
            extract_numeric_info(info),
        )

    def compute_goal_rewards(
        self, achieved_goals: Array, desired_goals: Array, infos: Sequence[Info]
    ) -> tuple[Array, Array]:
        goal_space = self.spaces.observation.space["desired_goal"]
        return compute_goal_rewards(self.env, goal_space, achieved_goals, desired_goals, infos)

    def close(self) -> None:
        close_env(self.env)
