"""Checks the controller settings against the spaces, and builds the policy's interface."""

import numpy as np
from gymnasium.spaces import Dict

from td3.config.schema import Config
from td3.envs.observations import iterate_subspaces
from td3.envs.spaces import Spaces
from td3.errors import SettingError
from td3.inference.interface import UNLIMITED_CHANGE, PolicyInterface
from td3.types import Array
from td3.utils.formatting import format_unknown_name

ROUNDING_MARGIN = 4 * float(np.finfo(np.float32).eps)


def create_policy_interface(config: Config, spaces: Spaces) -> PolicyInterface:
    """Raises SettingError if a setting does not fit the spaces."""
    return PolicyInterface(
        spaces.spec,
        config.history_length,
        compute_max_change(config, spaces),
        normalize_initial_action(config, spaces),
        find_critic_only_indices(config.critic_only_keys, spaces),
        # Hindsight copies goals between features, which would need equal offsets.
        find_float64_features(spaces)
        if config.normalize_observations and not config.hindsight
        else None,
    )


def broadcast_to_actions(name: str, values: tuple[float, ...], spaces: Spaces) -> Array:
    action_names = spaces.get_names()[1]
    if len(values) not in (1, len(action_names)):
        raise SettingError(
            f"{name} needs one number, or one for each of the {len(action_names)} actions "
            f"{action_names}; got {list(values)}."
        )
    return np.broadcast_to(values, len(action_names))


def compute_max_change(config: Config, spaces: Spaces) -> Array | None:
    """Return the normalized rate limit, reduced so that float32 rounding cannot exceed it."""
    if config.action_rate_limit is None:
        return None
    scaler, active = spaces.action, spaces.action.active_indices
    limits = broadcast_to_actions("action_rate_limit", config.action_rate_limit, spaces)[active]
    rounding = ROUNDING_MARGIN * (np.abs(scaler.center) + 2 * scaler.half_range)[active]
    if (limits < 2 * rounding).any():
        raise SettingError(
            f"action_rate_limit must be at least {(2 * rounding).tolist()}, which float32 can "
            f"resolve in this action range; got {list(config.action_rate_limit)}."
        )
    max_change = np.full(scaler.action_dim, UNLIMITED_CHANGE)  # discrete members have no limit
    max_change[: len(active)] = (limits - rounding) / scaler.half_range[active]
    return np.asarray(np.minimum(max_change, UNLIMITED_CHANGE), np.float32)


def normalize_initial_action(config: Config, spaces: Spaces) -> Array | None:
    if config.initial_action is None:
        return None
    values = broadcast_to_actions("initial_action", config.initial_action, spaces)
    low, high = (
        spaces.action.center - spaces.action.half_range,
        spaces.action.center + spaces.action.half_range,
    )
    tolerance = ROUNDING_MARGIN * np.abs(values)
    if ((values < low - tolerance) | (values > high + tolerance)).any():
        raise SettingError(
            f"initial_action must be within the action bounds {low.tolist()} and {high.tolist()}; "
            f"got {list(config.initial_action)}."
        )
    return np.asarray(np.clip(spaces.action.normalize_action(values)[0], -1, 1), np.float32)


def find_critic_only_indices(keys: tuple[str, ...], spaces: Spaces) -> tuple[int, ...]:
    space, indices = spaces.observation.space, list[int]()
    if keys and not isinstance(space, Dict):
        raise SettingError(f"critic_only_keys={list(keys)} needs a Dict observation; got {space}.")
    for key in keys:
        if key not in space.spaces:
            raise SettingError(
                f"In critic_only_keys: {format_unknown_name('key', key, space.spaces)}"
            )
    for leaf, field in zip(spaces.observation.leaves, spaces.observation.get_fields(), strict=True):
        if leaf.path[:1] and leaf.path[0] in keys:
            if leaf.image_shape:
                raise SettingError(f"critic_only_keys cannot contain an image; got {leaf.key!r}.")
            indices += range(field.start, field.index_slice.stop)
    if len(indices) == spaces.spec.observation_dim:
        raise SettingError(f"critic_only_keys={list(keys)} leaves no observation for the actor.")
    return tuple(indices)


def find_float64_features(spaces: Spaces) -> Array:
    subspaces = dict(iterate_subspaces(spaces.observation.space))
    leaves = spaces.observation.leaves
    is_64_bit = [subspaces[leaf.path].dtype.itemsize == 8 for leaf in leaves]
    return np.repeat(is_64_bit, [leaf.flat_dim for leaf in leaves])
