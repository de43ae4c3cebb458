"""Computes rewards with a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from td3.errors import DatasetError
from td3.types import Array

RewardFunction = Callable[[Any, Array, Any], Any]


def compute_rewards(
    reward_function: RewardFunction, observation: Any, action: Array, next_observation: Any
) -> Array:
    """Call `reward_function` on a batch of transitions, which it is allowed to modify.

    Returns:
        One float32 reward per transition.

    Raises:
        DatasetError: The function raises, or does not return one finite number per transition.
    """
    batch_size = len(action)
    try:
        rewards = np.asarray(reward_function(observation, action, next_observation), np.float32)
    except Exception as error:
        raise DatasetError(
            f"reward_function(observation, action, next_observation) raised {error!r} on a batch "
            f"of {batch_size} transitions. Each argument has one row per transition."
        ) from error
    if rewards.shape not in ((batch_size,), (batch_size, 1)):
        raise DatasetError(
            f"reward_function returned shape {rewards.shape} for {batch_size} transitions, but "
            f"({batch_size},) is expected. Select a feature with observation[:, index]."
        )
    if len(invalid := np.flatnonzero(~np.isfinite(rewards))):
        raise DatasetError(
            f"reward_function returned {rewards.flat[invalid[0]]} for the transition with action "
            f"{action[invalid[0]]}. Every reward must be finite."
        )
    return rewards.ravel()
