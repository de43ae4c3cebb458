"""Decides whether a run uses the compiled loop. This module does not import JAX."""

import os
import sys

from td3.config import Config
from td3.envs.spaces import Spaces
from td3.errors import SettingError
from td3.training.trainer import Trainer

HOST_FIX = "set compiled_loop to false, which steps the same environment from the host trainer"
HOST_ONLY_SETTINGS = (
    "history_length",
    "action_rate_limit",
    "constraints",
    "prioritized",
    "hindsight",
    "policy_checkpoints",
    "cloning",
    "critic_cloning",
)


def prepare_compiled_loop(trainer: Trainer) -> bool:
    """Return whether `trainer` uses the compiled loop. If so, select Keras's JAX backend.

    Raises:
        SettingError: The run needs a feature of the host trainer, or Keras uses another backend.
    """
    state, envs = trainer.state, trainer.collector.envs
    if not (envs and envs.jax_env and state.config.compiled_loop):
        return False
    check_loop_support(state.config, state.spaces, state.dataset_size, trainer.learner.extractor)
    select_jax_backend()
    return True


def check_loop_support(
    config: Config, spaces: Spaces, dataset_size: int, extractor: object = None
) -> None:
    """Raise SettingError, naming each feature of the run that only the host trainer has."""
    features = {
        "dataset": dataset_size,
        "extractor": extractor,
        **dict.fromkeys(spaces.describe_non_vector_parts(), True),
    } | {
        f"{name}={getattr(config, name)!r}": getattr(config, name) != getattr(Config, name)
        for name in HOST_ONLY_SETTINGS
        if not (dataset_size and name.endswith("cloning"))  # the dataset implies them
    }
    if names := [name for name, is_used in features.items() if is_used]:
        raise SettingError(
            f"The compiled loop does not support {', '.join(names)}. Omit them, or {HOST_FIX}."
        )
    if config.buffer_size < 2 * config.n_envs:
        raise SettingError(
            f"buffer_size must hold two vector steps, which is {2 * config.n_envs:,} transitions "
            f"for n_envs={config.n_envs}; got {config.buffer_size:,}."
        )


def select_jax_backend() -> None:
    keras = sys.modules.get("keras")
    name = keras.backend.backend() if keras else os.environ.setdefault("KERAS_BACKEND", "jax")
    if name != "jax":
        raise SettingError(
            f"The compiled loop of a JAX environment needs Keras on JAX, but this process uses "
            f"{name}. Start it with KERAS_BACKEND=jax, or {HOST_FIX}."
        )
