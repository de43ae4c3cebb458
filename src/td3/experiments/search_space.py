"""Search spaces, which map each tuned setting to a list of choices or to a range."""

from collections.abc import Mapping
from typing import Any

from td3.config import SETTINGS
from td3.config.resolution import resolve_config
from td3.errors import SettingError

type SearchSpace = Mapping[str, Any]

# The settings that depend most on the environment's horizon, delay and noise.
DEFAULT_SEARCH_SPACE: SearchSpace = {
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
    "n_steps": [1, 2, 3, 5],
    "actor_lr": {"low": 1e-4, "high": 3e-3, "log": True},
    "critic_lr": {"low": 3e-4, "high": 3e-3, "log": True},
    "exploration_noise": {"low": 0.03, "high": 0.4, "log": True},
    "target_policy_noise": [0.05, 0.1, 0.2],
    "noise_kind": ["gaussian", "pink"],
}
# For a dataset alone. gamma is fixed, because it defines the estimated return that scores a trial.
OFFLINE_SEARCH_SPACE: SearchSpace = {
    "cloning": {"low": 0.02, "high": 4.0, "log": True},
    "n_steps": [1, 3, 5],
    "critic_lr": {"low": 3e-4, "high": 3e-3, "log": True},
}


def get_boundary_values(name: str, distribution: Any) -> list[Any]:
    """Return the choices of setting `name`, or the two ends of its range.

    Raises:
        SettingError: If `distribution` is neither a non-empty list nor a range.
    """
    match distribution:
        case [_, *_]:
            return list(distribution)
        case {"low": low, "high": high, **other_keys} if set(other_keys) <= {"log"}:
            return [low, high]
    raise SettingError(
        f"In a search space, {name} must be a list of choices or "
        f"{{ low = ..., high = ..., log = true }}; got {distribution!r}."
    )


def validate_search_space(space: SearchSpace, preset: str) -> None:
    """Check that every value in `space` is a valid override of `preset`.

    Raises:
        SettingError: If `space` is empty, or has an unknown name, invalid value or invalid range.
    """
    if not space:
        raise SettingError("The search space is empty. Add a setting that is not fixed.")
    for name, distribution in space.items():
        values = get_boundary_values(name, distribution)
        for value in values:
            resolve_config(preset, {name: value})
        if isinstance(distribution, Mapping) and (
            SETTINGS[name].type not in (int, float)
            or values[0] >= values[1]
            or (distribution.get("log") and values[0] <= 0)
        ):
            raise SettingError(
                f"The range of {name} must be numeric with low < high, and low > 0 if log is "
                f"true; got {distribution!r}."
            )


def suggest_settings(trial: Any, space: SearchSpace) -> dict[str, Any]:
    """Sample settings from a search space.

    Args:
        trial: An Optuna trial. A finished trial returns the values that it used.
        space: The search space.

    Returns:
        A value for each setting in `space`.
    """
    settings = {}
    for name, distribution in space.items():
        if isinstance(distribution, Mapping):
            suggest_number = (
                trial.suggest_int if SETTINGS[name].type is int else trial.suggest_float
            )
            settings[name] = suggest_number(
                name, distribution["low"], distribution["high"], log=bool(distribution.get("log"))
            )
        else:  # Optuna cannot store a choice that is a list, so it stores each as a string.
            choices = {str(choice): choice for choice in distribution}
            settings[name] = choices[trial.suggest_categorical(name, list(choices))]
    return settings
