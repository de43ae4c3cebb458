"""Jobs: serializable descriptions of runs. Executing a job again resumes from its checkpoint."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from td3.agent import TD3
from td3.backend.devices import disable_gpu_preallocation
from td3.config import Config
from td3.config.presets import get_default_preset
from td3.config.resolution import resolve_config
from td3.config.validation import validate_integer
from td3.datasets import OfflineDataset
from td3.datasets.reading import resolve_dataset
from td3.device.support import check_loop_support
from td3.envs.adapters.base import merge_env_settings
from td3.envs.factory import EnvFactory
from td3.envs.metadata import get_env_metadata
from td3.envs.spaces import Spaces
from td3.errors import EnvError, SettingError
from td3.runs.directory import RunDirectory
from td3.training.control import create_policy_interface
from td3.types import StateDict
from td3.utils.files import PathLike

device_logger = logging.getLogger("td3.device")

DEFAULT_TRAINING_STEPS = 10_000  # In addition to `learning_starts`.
TARGET_RETURN_MAX_STEPS = 1_000_000  # The step limit when only `target_return` is given.
UNLIMITED_STEPS = 10**12  # The step limit when `max_minutes` is given.


@dataclasses.dataclass(frozen=True)
class TrainingLimits:
    """The arguments of `TD3.learn` that end training. The field names are keys in group.json."""

    steps: int
    target_return: float | None = None
    max_minutes: float | None = None

    @classmethod
    def from_arguments(
        cls,
        config: Config,
        steps: int | None,
        target_return: float | None = None,
        max_minutes: float | None = None,
    ) -> Self:
        """Validate the user's limits, and choose a step limit if `steps` is None.

        Raises:
            SettingError: If `steps` is not a non-negative integer.
        """
        if steps is None:
            if max_minutes is not None:
                steps = UNLIMITED_STEPS
            elif target_return is not None:
                steps = TARGET_RETURN_MAX_STEPS
            else:
                # With many environments, 10,000 steps would be only a few vector steps and updates.
                update_ratio = min(1, max(config.updates_per_step, 1 / config.n_envs))
                steps = config.learning_starts + round(DEFAULT_TRAINING_STEPS / update_ratio)
        limits = (None if limit is None else float(limit) for limit in (target_return, max_minutes))
        return cls(validate_integer("steps", steps), *limits)


@dataclasses.dataclass(frozen=True)
class Job:
    """One run that an executor trains in another process.

    Attributes:
        env_factory: Creates the run's environments. None for a run on a dataset alone.
        env_metadata: The environment's name and arguments as the submitting process sees them.
        preset: The name of the preset.
        settings: Overrides of the preset.
        seed: The run's seed.
        stop_criteria: Applies to a new run. An existing run has its own in its checkpoint.
        output_directory: The absolute path of the run directory.
        dataset: The transitions that a new run starts from.
        is_trial: Whether the run scores a tuning trial. It then gives no warning for not learning.
    """

    env_factory: EnvFactory | None
    env_metadata: StateDict | None
    preset: str
    settings: dict[str, Any]
    seed: int
    stop_criteria: TrainingLimits
    output_directory: Path
    dataset: OfflineDataset | None = None
    is_trial: bool = False

    def load_or_create_agent(self) -> TD3:
        """Return the agent at the run's last checkpoint, or a new one if the run does not exist."""
        if RunDirectory(self.output_directory).exists():
            agent = TD3.load(self.output_directory, self.env_factory)
        else:
            agent = TD3(
                self.env_factory, self.preset, self.seed, dataset=self.dataset, **self.settings
            )
            agent.state.set_stop_criteria(**dataclasses.asdict(self.stop_criteria))
        agent.state.env_metadata, agent.state.is_trial = self.env_metadata, self.is_trial
        return agent

    def is_finished(self) -> bool:
        """Return whether the run has met its stop criteria and had its final evaluation.

        Raises:
            RunError: If the run directory is corrupt.
        """
        directory = self.output_directory
        return (
            RunDirectory(directory).exists()
            and TD3.load(directory, replay=False).state.is_complete()
        )


class JobFactory:
    """Creates jobs for one environment, dataset and preset.

    The constructor instantiates the environment once, so that its errors precede any job.

    Args:
        env_factory: Creates the environments. None trains on `dataset` alone.
        preset: The name of the preset.
        working_directory: The current directory before any of the environment's code ran. Local
            workers start in it, and the environment's file is recorded relative to it.
        dataset: The transitions that each run starts from.

    Raises:
        EnvError: If `env_factory` wraps an instance, or the environment is invalid.
    """

    def __init__(
        self,
        env_factory: EnvFactory | None,
        preset: str,
        working_directory: Path,
        dataset: OfflineDataset | None = None,
    ) -> None:
        disable_gpu_preallocation()  # This process shares the GPU with the workers.
        self.env_factory, self.preset, self.dataset = env_factory, preset, dataset
        self.working_directory = working_directory
        self.env_metadata = get_env_metadata(env_factory) if env_factory else None
        if env_factory:
            self._spaces, self._env_settings = self._inspect_envs(env_factory)
        elif dataset:
            self._spaces, self._env_settings = copy.copy(dataset.spaces), {}
        else:
            raise EnvError("Pass an environment, a dataset, or both.")
        if dataset:
            dataset.check_spaces(self._spaces)

    @staticmethod
    def _inspect_envs(env_factory: EnvFactory) -> tuple[Spaces, dict[str, Any]]:
        require_constructible_env(env_factory)
        with env_factory.open_envs() as envs:
            spaces = envs.spaces
        if env_factory.eval_factory:
            require_constructible_env(env_factory.eval_factory)
            with env_factory.eval_factory.open_envs(spaces):
                pass
        return spaces, envs.get_default_settings()

    @property
    def dataset_size(self) -> int:
        return self.dataset.size if self.dataset else 0

    def resolve_config(self, settings: dict[str, Any]) -> Config:
        """Return the config of a run with `settings`, or raise `SettingError`."""
        settings = merge_env_settings(self._env_settings, settings)
        config = resolve_config(self.preset, settings, self._spaces.spec, self.dataset_size)
        if config.compiled_loop and self.env_factory and self.env_factory.jax_env:
            check_loop_support(config, self._spaces, self.dataset_size)
        self._spaces.set_names(config.observation_names, config.action_names)
        create_policy_interface(config, self._spaces)  # validates the controller settings
        return config

    def compute_replay_bytes(self, settings: dict[str, Any]) -> int:
        """Return the size of the full replay buffer of a run with `settings`."""
        row_count = self.resolve_config(settings).buffer_size + self.dataset_size
        return row_count * self._spaces.spec.transition_bytes

    def create_job(
        self,
        settings: dict[str, Any],
        seed: int,
        stop_criteria: TrainingLimits,
        output_directory: Path,
        is_trial: bool = False,
    ) -> Job:
        """Return a job. The arguments are the `Job` attributes of the same names."""
        return Job(
            self.env_factory,
            self.env_metadata,
            self.preset,
            settings,
            seed,
            stop_criteria,
            output_directory,
            self.dataset,
            is_trial,
        )


def create_job_factory(
    env: Any,
    env_kwargs: dict[str, Any] | None,
    eval_env: Any,
    eval_env_kwargs: dict[str, Any] | None,
    dataset: OfflineDataset | PathLike | None,
    preset: str | None,
) -> JobFactory:
    """Return the factory for the arguments that `train_seeds` and `tune` share."""
    env_factory, working_directory = None, Path.cwd()
    if env is not None:
        env_factory = EnvFactory.from_env(env, env_kwargs).add_eval_env(eval_env, eval_env_kwargs)
    elif any(value is not None for value in (env_kwargs, eval_env, eval_env_kwargs)):
        raise SettingError("env_kwargs, eval_env and eval_env_kwargs need env.")
    preset = preset or get_default_preset(env is not None)
    return JobFactory(env_factory, preset, working_directory, resolve_dataset(dataset))


def log_device(description: str) -> None:
    device_logger.info(f"Device: {description}")


def create_device_reporter(
    agent: TD3, report: Callable[[str], None] = log_device
) -> Callable[[], None]:
    """Return a function that passes the device's name to `report` once, after the next update.

    The framework is not imported before that update.
    """
    initial_update_count, has_reported = agent.updates, False

    def report_device() -> None:
        nonlocal has_reported
        if not has_reported and agent.updates > initial_update_count:
            from td3.backend.base import create_backend

            has_reported = True
            report(create_backend().describe_device())

    return report_device


def require_constructible_env(env_factory: EnvFactory) -> None:
    """Raise `EnvError` if `env_factory` wraps an instance, which workers cannot recreate."""
    if env_factory.is_instance:
        raise EnvError(
            f"env is an instance of {type(env_factory.env).__name__}, but each worker creates "
            "its own environment. Pass an id, a class or a factory function."
        )


def complete_stored_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every setting, so that the preset's current values have no effect.

    Args:
        stored_settings: The resolved settings in a group or a study.

    Returns:
        `stored_settings`, plus the declared default of each setting that was added after they
        were stored. That default reproduces the behavior from before the setting existed.

    Raises:
        SettingError: If a name is unknown or a value is invalid.
    """
    return dataclasses.asdict(Config.from_mapping(stored_settings))
