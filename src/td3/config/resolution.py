"""Resolves a preset, the user's overrides and the task into one `Config`.

Every rule that derives one setting from another is here. None changes a setting that the user set.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from td3.config.presets import MIN_LARGE_ACTION_DIM, OFFLINE_OVERRIDES, PRESETS
from td3.config.schema import SETTINGS, Config
from td3.config.validation import validate_setting
from td3.errors import SettingError
from td3.utils.formatting import format_unknown_name
from td3.utils.resources import get_memory_limit

if TYPE_CHECKING:  # `td3 --help` does not import NumPy
    from td3.types import EnvSpec

DERIVED_SETTINGS = ("buffer_size", "block_size", "xla")

FRAMEWORK_BYTES = 700_000_000  # resident memory of a training process without its replay buffer
REPLAY_MEMORY_FRACTION = 1 / 3  # one-step episodes store two observations per transition
MAX_IMAGE_REPLAY_BYTES = 4e9
MAX_BUFFER_SIZE = 2**31 - 1  # replay links are int32
MAX_BLOCK_BYTES = 64e6
CONSTRAINT_EVAL_EPISODES = 20  # five episodes would often miss a rare violation
XLA_BLOCK_SIZE = 64  # narrow networks update so quickly that the fixed cost of a call matters
XLA_MAX_WIDTH = 128  # on wider layers, the TensorFlow graph executor is faster
XLA_MIN_TASK_SIZE = 16  # a smaller task is learned before the compilation time is recovered


def resolve_config(
    preset: str = "default",
    overrides: Mapping[str, Any] | None = None,
    spec: "EnvSpec | None" = None,
    dataset_size: int = 0,
    has_extractor: bool = False,
) -> Config:
    """Return the validated settings of a new run.

    Args:
        preset: The name of a preset.
        overrides: The settings that the user set.
        spec: The task's dimensions. Without them, settings are validated but not fitted.
        dataset_size: The number of transitions in the offline dataset, if there is one.
        has_extractor: Whether the user supplies a feature extractor.

    Raises:
        SettingError: A name or value is invalid, or two settings conflict.
    """
    if not isinstance(preset, str) or preset not in PRESETS:
        raise SettingError(format_unknown_name("preset", str(preset), PRESETS))
    overrides = overrides or {}
    values = dict(PRESETS[preset].overrides)
    if overrides.get("constraints"):
        values |= PRESETS[preset].constraint_overrides | {"eval_episodes": CONSTRAINT_EVAL_EPISODES}
    # Many sensors alone do not make a task large: a plant with forecasts explores as one without.
    if spec and spec.action_dim >= MIN_LARGE_ACTION_DIM:
        for min_task_size, size_overrides in PRESETS[preset].size_overrides:
            if spec.vector_dim * spec.action_dim >= min_task_size:
                values |= size_overrides
    env_count = validate_setting(SETTINGS["n_envs"], {"n_envs": 1, **values, **overrides}["n_envs"])
    values |= PRESETS[preset].task_rule(values, env_count, spec.action_dim if spec else 1)
    if "n_steps" in overrides:
        values["n_steps_need_ends"] = False
    if "exploration_noise" in overrides:
        values["max_exploration_noise"] = 0.0
    if dataset_size and "cloning" not in values:
        values |= OFFLINE_OVERRIDES | PRESETS[preset].dataset_overrides
    if overrides.get("prioritized"):
        values |= {"dataset_fraction": 0.0, "validation_fraction": 0.0}
    if overrides.get("n_atoms"):  # the atoms already bound the values
        values |= {"value_bounds": False, "value_clamp": False}
    config = Config.from_mapping({**values, **overrides})
    if dataset_size and config.hindsight:
        raise SettingError("hindsight cannot relabel a dataset. Omit hindsight or the dataset.")
    if has_extractor and (config.history_length > 1 or config.critic_only_keys):
        raise SettingError("extractor cannot be combined with history_length or critic_only_keys.")
    if not spec:
        return config
    uses_xla = should_use_xla(config, spec, 0 if values.get("xla") else XLA_MIN_TASK_SIZE)
    derived = {
        "buffer_size": fit_buffer_size(config, spec),
        "block_size": fit_block_size(config, spec),
        "xla": uses_xla and not has_extractor,  # XLA may lack its operations
    }
    changes: dict[str, Any] = {name: derived[name] for name in derived.keys() - overrides.keys()}
    return dataclasses.replace(config, **changes)


def get_task_dependent_settings(preset_name: str) -> set[str]:
    """Return the settings that depend on the environment, a dataset or `constraints`."""
    preset = PRESETS[preset_name]
    names = {"n_envs", "eval_episodes", *DERIVED_SETTINGS, *preset.constraint_overrides}
    names.update(preset.task_rule(preset.overrides, 1, 1))
    names.update(*(overrides for _, overrides in preset.size_overrides))
    if "cloning" not in preset.overrides:
        names.update(OFFLINE_OVERRIDES, preset.dataset_overrides)
    return names


def fit_buffer_size(config: Config, spec: "EnvSpec") -> int:
    byte_limit = REPLAY_MEMORY_FRACTION * (get_memory_limit() - FRAMEWORK_BYTES)
    if spec.has_images:
        byte_limit = min(byte_limit, MAX_IMAGE_REPLAY_BYTES)
    return max(1, min(config.buffer_size, int(byte_limit / spec.transition_bytes)))


def fit_block_size(config: Config, spec: "EnvSpec") -> int:
    max_updates = int(
        MAX_BLOCK_BYTES / (2 * config.batch_size * config.history_length * spec.transition_bytes)
    )
    delay_count = max(1, max_updates // config.policy_delay)
    block_size = max(config.block_size, XLA_BLOCK_SIZE * should_use_xla(config, spec))
    return min(block_size, delay_count * config.policy_delay)


def should_use_xla(config: Config, spec: "EnvSpec", min_task_size: int = XLA_MIN_TASK_SIZE) -> bool:
    return (
        config.max_width <= XLA_MAX_WIDTH
        and config.history_length * spec.vector_dim * spec.action_dim >= min_task_size
        and not spec.has_images
    )


def check_memory(config: Config, spec: "EnvSpec", dataset_size: int) -> None:
    """Raise SettingError if full replay would exceed the machine's or the container's memory."""
    memory_limit = get_memory_limit()
    max_rows = min(MAX_BUFFER_SIZE, (memory_limit - FRAMEWORK_BYTES) // spec.transition_bytes)
    if config.buffer_size > (max_size := max_rows - dataset_size):
        run_bytes = FRAMEWORK_BYTES + (dataset_size + config.buffer_size) * spec.transition_bytes
        fix = f"Set buffer_size to at most {max_size:,}" if max_size > 0 else "Raise the limit"
        raise SettingError(
            f"Training with buffer_size={config.buffer_size:,} needs "
            f"{run_bytes / 1e9:,.1f} GB, and the memory limit is "
            f"{memory_limit / 1e9:,.1f} GB. {fix}."
        )
