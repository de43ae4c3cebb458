"""Inspects an environment's wrappers and its simulator."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from td3.errors import EnvError

# mjWARN_BADQPOS, mjWARN_BADQVEL and mjWARN_BADQACC each make MuJoCo reset its state.
MUJOCO_RESET_WARNINGS = ("mjWARN_BADQPOS", "mjWARN_BADQACC")


def is_vector_env(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_action_space")


def is_jax_env(env: Any) -> bool:
    """Return whether pure JAX functions define all of `env`. This does not import JAX.

    A Gymnasium wrapper or an overridden `step` is Python code, which only the host can run.
    """
    if hasattr(env, "action_size") and hasattr(env, "step"):  # Playground and Brax
        return not hasattr(env, "action_space")
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        env = env.env
    modules = {getattr(getattr(env, name, None), "__module__", "") for name in ("reset", "step")}
    return isinstance(env, FuncEnv) or modules == {"gymnasium.envs.functional_jax_env"}


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """Yield `env` and each environment within it, down to a SyncVectorEnv's first one."""
    while hasattr(env, "__dict__"):
        yield env
        inner_envs = vars(env).get("envs") if is_vector_env(env) else None
        env = inner_envs[0] if inner_envs else vars(env).get("env")


def get_wrapper_attribute(env: Any, name: str) -> Any:
    """Return the outermost attribute `name`, or None. Gymnasium's wrappers do not forward it."""
    values = (getattr(layer, name, None) for layer in iterate_wrappers(env))
    return next((value for value in values if value is not None), None)


def get_remote_attribute(env: Any, name: str) -> Any:
    """Return the attribute `name` of an AsyncVectorEnv's first environment, or None."""
    core = getattr(env, "unwrapped", env)
    if hasattr(core, "call_async") and core.call("has_wrapper_attr", name)[0]:
        return core.get_attr(name)[0]
    return None


def get_time_limit(env: Any) -> int | None:
    """Return the largest episode length that a spec, a TimeLimit or the environment declares."""
    limits = [get_remote_attribute(env, "_max_episode_steps")]
    for layer in iterate_wrappers(env):
        spec = getattr(layer, "spec", None)
        limits += [
            getattr(spec, "max_episode_steps", None),
            getattr(spec, "kwargs", {}).get("max_episode_steps"),  # where make_vec records it
            getattr(layer, "max_episode_steps", None),
            getattr(layer, "_max_episode_steps", None),  # TimeLimit has no public attribute
        ]
    return max(
        (int(limit) for limit in limits if isinstance(limit, int | np.integer)), default=None
    )


def reject_normalization_wrappers(env: Any) -> None:
    """Their running statistics would differ in evaluation, and no save or export has them."""
    names = [
        type(layer).__name__
        for layer in iterate_wrappers(env)
        if getattr(layer, "update_running_mean", False)
    ]
    if names or get_remote_attribute(env, "update_running_mean"):
        raise EnvError(
            f"Remove the {' and '.join(names) or 'NormalizeObservation or NormalizeReward'} "
            "wrapper: its running statistics would differ in evaluation, and no save or export "
            "would contain them. Use normalize_observations=True and scale_rewards=True instead, "
            "which the default preset sets."
        )


def create_instability_check(env: Any) -> Callable[[], bool] | None:
    """For a MuJoCo environment, return a function that checks if the last step diverged.

    MuJoCo then resets its state without ending the episode, so that step is not a transition.
    """
    data: Any = getattr(getattr(env, "unwrapped", env), "data", None)
    if type(data).__name__ != "MjData":
        return None
    import mujoco

    first, last = (int(getattr(mujoco.mjtWarning, name)) for name in MUJOCO_RESET_WARNINGS)
    warning_counts = data.warning.number[first : last + 1]  # a view

    def check_instability() -> bool:
        if not np.count_nonzero(warning_counts):
            return False
        warning_counts[:] = 0
        return True

    return check_instability
