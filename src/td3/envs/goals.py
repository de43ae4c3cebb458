"""Computes a goal environment's rewards for relabeled goals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from td3.envs.validation import call_user_code, validate_scalar
from td3.envs.wrappers import get_wrapper_attribute
from td3.errors import EnvError
from td3.types import Array, Info


def compute_goal_rewards(
    env: Any, goal_space: Any, achieved_goals: Array, desired_goals: Array, infos: Sequence[Info]
) -> tuple[Array, Array]:
    """Return rewards and termination flags, row by row: few environments accept a batch."""
    if not get_wrapper_attribute(env, "compute_reward"):
        raise EnvError(
            "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info). "
            "In place of an AsyncVectorEnv, pass a single environment and set n_envs."
        )
    if not isinstance(goal_space, Box | MultiBinary):
        raise EnvError(f"hindsight needs goals in a Box or MultiBinary space; got {goal_space}.")
    achieved, desired = (
        goals.astype(goal_space.dtype).reshape(-1, *goal_space.shape)
        for goals in (achieved_goals, desired_goals)
    )

    def call_method(name: str) -> Array:
        if not (method := get_wrapper_attribute(env, name)):
            return np.zeros(len(infos))
        rows = zip(achieved, desired, infos, strict=True)
        results = (call_user_code(f"{name}()", method, *row) for row in rows)
        return np.array([validate_scalar(f"{name}()", result) for result in results])

    return call_method("compute_reward"), call_method("compute_terminated").astype(bool)
