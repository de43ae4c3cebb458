"""The public agent. All values cross this interface in the environment's own units."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from td3.config import Config
from td3.config.presets import get_default_preset
from td3.config.resolution import resolve_config
from td3.config.sb3_names import format_unknown_parameter
from td3.datasets import OfflineDataset
from td3.datasets.reading import resolve_dataset
from td3.device.support import prepare_compiled_loop
from td3.envs.adapters.base import VectorEnvAdapter, merge_env_settings
from td3.envs.factory import EnvFactory
from td3.envs.loading import reject_sb3_policy_name
from td3.envs.metadata import resolve_env_override, restore_eval_env
from td3.envs.spaces import Spaces
from td3.envs.wrappers import is_jax_env
from td3.errors import EnvError, RunExistsError, SettingError
from td3.export import ExportResult, export
from td3.export.policy import TrainedPolicy
from td3.runs.directory import RunDirectory
from td3.training.builder import build_new_trainer, resolve_seed
from td3.training.callbacks import MetricsCallback
from td3.training.checkpoint import (
    get_observation_range,
    load_checkpoint,
    open_writer,
    sample_observations,
    save_checkpoint,
)
from td3.training.env_binding import EnvBinding
from td3.training.loop import DeviceLoop, run_training_loop
from td3.training.offline_selection import OfflineSelectionCallback
from td3.training.own_loop import OwnLoop
from td3.training.prediction import OMITTED, Predictor
from td3.training.trainer import Trainer
from td3.types import MetricsRecord
from td3.utils.files import PathLike, convert_to_path, create_unique_directory
from td3.utils.signals import mark_interruptible

LEARN_PARAMETERS = ("steps", "callback", "target_return", "max_minutes", "out")
REQUIRED: Any = object()


class TD3:
    """A TD3 agent.

    Args:
        env: A Gymnasium id, "module:id", "file.py:Name", an environment class, a function that
            creates an environment, or an instance. It may be a JAX environment, such as
            "mujoco_playground:CheetahRun". None learns from `dataset` alone.
        preset: The name of a preset: "default", or "offline" without an environment.
        seed: The seed of all randomness in the run. None draws one.
        env_kwargs: Keyword arguments for creating the environment.
        eval_env: The validation environment, which selects the best policy. By default, `env`.
        eval_env_kwargs: Keyword arguments for `eval_env`, or without it, overrides of `env_kwargs`.
        dataset: Logged transitions to start from: a path, or the result of `read_log`.
        extractor: A Keras model from the observation to a feature vector.
        **settings: Overrides of the preset's settings.

    Raises:
        SettingError: A setting is unknown or invalid, or replay would not fit in memory.
        EnvError: The environment cannot be created, or its spaces are unsupported.
        DatasetError: The dataset is unreadable.
    """

    device_loop: DeviceLoop | None = None  # from the first `learn` in a JAX environment
    _binding: EnvBinding | None = None
    _own_loop: OwnLoop | None = None
    _user_directories: Mapping[Path, Path] = {}  # keyed by the directory that an environment left

    def __init__(
        self,
        env: Any = None,
        preset: str | None = None,
        seed: int | None = 0,
        *,
        env_kwargs: dict[str, Any] | None = None,
        eval_env: Any = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        dataset: OfflineDataset | PathLike | None = None,
        extractor: Any = None,
        **settings: Any,
    ) -> None:
        reject_sb3_policy_name(env)
        preset, seed = preset or get_default_preset(env is not None), resolve_seed(seed)
        config = resolve_config(preset, settings)  # validate before the slow steps below
        data = resolve_dataset(dataset)
        if env is None:
            if eval_env is not None or eval_env_kwargs is not None:
                raise SettingError("eval_env needs env. To test an offline agent, use evaluate().")
            if not data:
                raise EnvError("Pass an environment, a dataset, or both.")
            self._set_trainer(build_new_trainer(preset, seed, settings, None, data, extractor))
            return
        factory = EnvFactory.from_env(env, env_kwargs).add_eval_env(eval_env, eval_env_kwargs)
        if factory.is_instance and not is_jax_env(factory.env):  # it cannot be replicated
            settings.setdefault("n_envs", 1)
            config = resolve_config(preset, settings)
        with self._attach_envs(factory, None, config) as envs:
            settings = merge_env_settings(envs.get_default_settings(), settings)
            self._set_trainer(
                build_new_trainer(preset, seed, settings, envs.spaces, data, extractor)
            )
        prepare_compiled_loop(self.trainer)

    @classmethod
    def from_spaces(
        cls,
        observation_space: Any,
        action_space: Any,
        preset: str = "default",
        seed: int | None = 0,
        *,
        extractor: Any = None,
        **settings: Any,
    ) -> Self:
        """Create an agent without an environment, for your own loop with `act` and `observe`.

        Args:
            observation_space: A Gymnasium space.
            action_space: A Gymnasium space.
            preset: The name of a preset.
            seed: The seed of all randomness in the run. None draws one.
            extractor: A Keras model from the observation to a feature vector.
            **settings: Overrides of the preset's settings.

        Returns:
            The agent.
        """
        agent, spaces = cls.__new__(cls), Spaces(observation_space, action_space)
        settings.setdefault("n_envs", 1)  # the loop steps one environment, whatever the preset
        agent._set_trainer(
            build_new_trainer(preset, resolve_seed(seed), settings, spaces, None, extractor)
        )
        return agent

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: Any = None,
        *,
        best: bool = False,
        env_kwargs: dict[str, Any] | None = None,
        replay: bool = True,
        eval_env: Any = None,
        eval_env_kwargs: dict[str, Any] | None = None,
    ) -> Self:
        """Open a saved run. No code from its directory is executed.

        Args:
            path: The run directory.
            env: The environment to continue learning in, in any form that `TD3` accepts.
            best: Use the best policy that evaluation found, instead of the latest.
            env_kwargs: Keyword arguments for `env`. The recorded environment keeps its own.
            replay: False skips the replay buffer, for an agent that only predicts.
            eval_env: The validation environment, if the run has one that differs from `env`.
            eval_env_kwargs: Keyword arguments for it.

        Returns:
            The agent.

        Raises:
            RunError: The run is missing, corrupt, or from a newer release.
        """
        directory = RunDirectory(convert_to_path(path))
        if env is None and directory.exists() and not directory.replay_directory.exists():
            replay = replay and not directory.read_header()["chunks"]  # it was sent without them
        agent = cls.__new__(cls)
        agent._set_trainer(load_checkpoint(directory.path, best, replay))
        if env is not None:
            agent.set_env(env, env_kwargs, eval_env=eval_env, eval_env_kwargs=eval_env_kwargs)
        return agent

    def set_env(
        self,
        env: Any,
        env_kwargs: dict[str, Any] | None = None,
        *,
        eval_env: Any = None,
        eval_env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Learn in `env` from now on. The best policy is evaluated again there.

        Args:
            env: An environment with the agent's spaces, in any form that `TD3` accepts.
            env_kwargs: Keyword arguments for creating it.
            eval_env: The validation environment. By default, the agent keeps the one that it has.
            eval_env_kwargs: Keyword arguments for it.

        Raises:
            EnvError: Its spaces differ from the agent's.
        """
        factory = resolve_env_override(self.state.env_metadata, env, env_kwargs)
        factory.add_eval_env(eval_env, eval_env_kwargs)
        if self._binding and not factory.eval_factory:
            factory.eval_factory = self._binding.factory.eval_factory
        restore_eval_env(factory, self.state.env_metadata, None)
        if self._binding and not factory.is_equivalent(self._binding.factory):
            self.trainer.schedule.reset_threshold()
        self.close()  # first, because the environment may allow only one instance
        with self._attach_envs(factory, self.state.spaces, self.config):
            self._own_loop = None

    def learn(
        self,
        steps: int | None = REQUIRED,
        callback: Callable[[Self], bool | None] | None = None,
        *,
        target_return: float | None = None,
        max_minutes: float | None = None,
        out: PathLike | None = None,
        **unknown: Any,
    ) -> Self:
        """Train, with periodic evaluations. Two calls equal one longer call.

        Args:
            steps: The number of further steps. None finishes an interrupted call.
            callback: Called with the agent after each step, or each call of a compiled loop.
                Returning False stops training.
            target_return: Stop when an evaluation reaches this mean return.
            max_minutes: Stop after this long, including evaluation.
            out: A run directory to keep up to date. Without it, nothing is written.

        Returns:
            The agent.

        Raises:
            EnvError: The environment raised, or returned an invalid value. The run is saved.
            DivergedError: An update produced non-finite values. The last checkpoint is kept.
            RunError: `out` contains other files, or cannot be written.
        """
        for name in unknown:
            raise SettingError(format_unknown_parameter("argument", name, LEARN_PARAMETERS))
        state, binding = self.state, self._binding
        if not (binding or state.is_offline):
            raise EnvError("This agent has no environment. Pass env to TD3.load, or call set_env.")
        state.check_replay_loaded()
        if steps is REQUIRED or (steps is None and (target_return, max_minutes) != (None, None)):
            raise SettingError("Pass steps, the largest number of steps to take.")
        if not self.device_loop and prepare_compiled_loop(self.trainer):
            from td3.device.loop import CompiledLoop

            self.device_loop = CompiledLoop([self.trainer])
        if steps is not None:
            state.set_stop_criteria(steps, target_return, max_minutes)

        @mark_interruptible
        def should_continue() -> bool:
            result = callback(self)  # type: ignore[misc]
            return result is None or bool(result)

        with contextlib.ExitStack() as cleanup:
            if out is not None:
                self._metrics.writer = cleanup.enter_context(
                    open_writer(self.trainer, self._resolve_path(out))
                )
                cleanup.callback(setattr, self._metrics, "writer", None)
            cleanup.enter_context(self._track_working_directory())
            if self._own_loop:
                self.trainer.truncate_episodes()
                self._own_loop = None
            if binding:
                binding.detect_external_use()
                cleanup.callback(binding.update_fingerprint)
            evaluator = binding.evaluator if binding else None
            run_training_loop(
                self.trainer,
                self._metrics,
                evaluator,
                self._selection,
                should_continue if callback else None,
                self.device_loop,
            )
        return self

    def predict(
        self,
        observation: Any,
        state: Any = OMITTED,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """Return the policy's action, with the signature of Stable-Baselines3.

        Args:
            observation: One observation, or a batch.
            state: With `history_length` or `action_rate_limit`, the state that the previous call
                returned, or None at the start of an episode. Other policies return it unchanged.
            episode_start: Flags for the observations whose state is reset.
            deterministic: Unused: the action never has noise. `act` explores.

        Returns:
            `(action, state)`. The action is a batch if the observation is.

        Raises:
            EnvError: The observation has the wrong shape, or is not finite.
            SettingError: The policy needs `state`, and it is missing or has the wrong shape.
        """
        policy = self.trainer.schedule.get_eval_policy()
        return self.predictor.predict_action(policy, observation, state, episode_start)

    def q_value(self, observation: Any, action: Any, state: Any = None) -> Any:
        """Return the critics' mean estimate of the discounted return, less constraint penalties.

        Args:
            observation: One observation, or a batch. It includes any `critic_only_keys`.
            action: One action for each observation.
            state: For a policy with history, the state that `predict` takes with `observation`.

        Returns:
            A float, or an array for a batch.
        """
        snapshot = self.trainer.learner.get_critics_snapshot()
        return self.predictor.estimate_q_value(snapshot, observation, action, state)

    def act(self, observation: Any) -> Any:
        """Return an exploring action for your own loop: random at first, then with noise.

        The first call of `act` or `observe` compiles the update, which takes seconds.

        Args:
            observation: One observation.
        """
        return (self._own_loop or self._start_own_loop()).select_action(observation)

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
    ) -> None:
        """Store one step of your own loop, and start updates if they are due.

        Args:
            observation: The observation before the step.
            action: The action that was applied.
            reward: The reward that followed.
            next_observation: The observation after the step.
            terminated: Whether the episode reached a terminal state.
            truncated: Whether the episode was stopped for another reason, such as a time limit.
            info: The step's `info`, for metrics and `constraints`.

        Raises:
            EnvError: A value has the wrong shape, or is not finite. Nothing is stored.
        """
        own_loop = self._own_loop or self._start_own_loop()
        own_loop.record_step(
            observation, action, reward, next_observation, terminated, truncated, info
        )

    def save(self, path: PathLike) -> None:
        """Write a run directory, or update the one that this agent came from.

        Args:
            path: The run directory.

        Raises:
            RunExistsError: `path` contains something else. The agent was saved to `path`-2.
        """
        path, writer = self._resolve_path(path), self._metrics.writer
        if writer and writer.directory.path == path.resolve():  # called from a callback
            save_checkpoint(self.trainer, writer)
            return
        try:
            writer = open_writer(self.trainer, path)
        except RunExistsError as error:
            self.save(fallback := create_unique_directory(path.resolve()))
            raise RunExistsError(f"{error} This agent was saved to {fallback} instead.") from None
        with writer:
            save_checkpoint(self.trainer, writer)

    def export(
        self, path: PathLike, format: str | None = None, *, fallback_action: Any = None
    ) -> ExportResult:
        """Write the policy as a file that runs without td3, and verify it against `predict`.

        Args:
            path: The file, or the new directory of a SavedModel.
            format: "onnx", "litert", "savedmodel" or "c". By default the suffix selects it.
            fallback_action: The action for an invalid input, instead of the last valid action.

        Returns:
            The `path`, the `format`, the largest relative `error` and a printable `summary`.

        Raises:
            ExportError: The format cannot hold the policy, or `path` is some other file.
        """
        trainer, predictor = self.trainer, self.predictor
        policy = TrainedPolicy(
            trainer.schedule.get_eval_policy(),
            trainer.interface,
            predictor.actor_spaces,
            predictor.actor_indices,
            sample_observations(trainer),
            get_observation_range(trainer),
            self.predict,
        )
        return export(policy, self._resolve_path(path), format, fallback_action)

    def close(self) -> None:
        """Close the environments that the agent created. It can still predict."""
        if self._binding:
            self._binding = self.device_loop = None
            self._close_binding()

    @contextlib.contextmanager
    def open_eval_envs(self, factory: EnvFactory) -> Iterator[VectorEnvAdapter]:
        """Yield environments from `factory`, or the agent's own if those are equivalent."""
        if self._binding and factory.is_equivalent(self._binding.evaluator.env_factory):
            yield self._binding.evaluator.acquire_eval_envs()
            self._binding.update_fingerprint()
        else:
            with factory.open_envs(self.state.spaces) as envs:
                yield envs

    @property
    def config(self) -> Config:
        """The resolved settings, as attributes."""
        return self.state.config

    @property
    def steps(self) -> int:
        """The number of transitions taken. Each update on a dataset alone counts as one."""
        return self.state.step_count

    @property
    def updates(self) -> int:
        """The number of critic updates."""
        return self.trainer.learner.update_count

    @property
    def metrics(self) -> list[MetricsRecord]:
        """The records of metrics.jsonl."""
        return self.state.history.records

    @property
    def observation_space(self) -> Any:
        """The Gymnasium observation space."""
        return self.state.spaces.observation.space

    @property
    def action_space(self) -> Any:
        """The Gymnasium action space."""
        return self.state.spaces.action.space

    def _set_trainer(self, trainer: Trainer) -> None:
        self.trainer, self.state, self._metrics = trainer, trainer.state, MetricsCallback(trainer)
        self._selection = OfflineSelectionCallback(self._metrics)
        self.predictor = Predictor(
            self.state.spaces, trainer.interface, self.config.critic_only_keys
        )

    def _resolve_path(self, path: PathLike) -> Path:
        """Ignore a change of the working directory that the environment made."""
        directory = Path.cwd()
        return self._user_directories.get(directory, directory) / convert_to_path(path)

    @contextlib.contextmanager
    def _track_working_directory(self) -> Iterator[None]:
        user_directory = self._resolve_path("")
        try:
            yield
        finally:
            self._user_directories = {Path.cwd(): user_directory}

    def _start_own_loop(self) -> OwnLoop:
        self._own_loop = OwnLoop(self.trainer, self._metrics)
        return self._own_loop

    @contextlib.contextmanager
    def _attach_envs(
        self, factory: EnvFactory, spaces: Spaces | None, config: Config
    ) -> Iterator[VectorEnvAdapter]:
        """Create environments, and bind them after the block. On an error, close them."""
        with self._track_working_directory():
            envs = factory.create_envs(spaces, config.n_envs, config.subprocesses)
        try:
            yield envs
            self._binding = EnvBinding(self.trainer, factory, envs)
        except BaseException:
            factory.close_envs(envs)
            raise
        self._close_binding = weakref.finalize(self, self._binding.close)
