"""Tunes settings with Optuna, then compares the best trial with the preset on new seeds."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from td3.analysis.comparison import evaluate_runs, load_policy
from td3.analysis.offline import evaluate_offline
from td3.analysis.statistics import MIN_SEED_COUNT, compare_seeds, summarize_seeds
from td3.config import Config
from td3.config.toml import write_settings
from td3.config.validation import validate_integer
from td3.datasets import OfflineDataset
from td3.errors import SettingError
from td3.experiments.jobs import JobFactory, TrainingLimits, create_job_factory
from td3.experiments.search import TrialRunner
from td3.experiments.search_space import (
    DEFAULT_SEARCH_SPACE,
    OFFLINE_SEARCH_SPACE,
    SearchSpace,
    suggest_settings,
    validate_search_space,
)
from td3.experiments.seeds import train_group
from td3.experiments.study import StudyArguments, load_or_store_signature, open_study
from td3.replay.segments import MIN_VALIDATION_ROWS
from td3.runs.group import GroupDirectory, list_runs
from td3.utils.files import PathLike, convert_to_path
from td3.utils.intervals import Interval

FIRST_CONFIRMATION_SEED = 1000  # Trials use the seeds 0, 1, ...
CONFIRMATION_EPISODE_COUNT = 20


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """The best trial, and its comparison with the untuned preset on the confirmation seeds.

    Attributes:
        settings: The values that the best trial sampled.
        file: The absolute path of a TOML file that reproduces it with `td3 train --config`.
        tuned: The interquartile mean of the held-out return with `settings`.
        untuned: The same without them.
        interval: The 95% confidence interval of `tuned - untuned`.
    """

    settings: dict[str, Any]
    file: Path
    tuned: float
    untuned: float
    interval: Interval

    @property
    def won(self) -> bool:
        """Whether `interval` lies above 0."""
        return self.interval[0] > 0


def tune(
    env: Any,
    out: PathLike,
    trials: int = 20,
    steps: int | None = None,
    preset: str | None = None,
    *,
    dataset: OfflineDataset | PathLike | None = None,
    space: SearchSpace | None = None,
    seeds_per_trial: int = 2,
    confirm_seeds: int = MIN_SEED_COUNT,
    env_kwargs: dict[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: dict[str, Any] | None = None,
    ray: str | None = None,
    message_callback: Callable[[str], None] = lambda line: None,
    **settings: Any,
) -> TuningResult:
    """Search for better settings, and test the best trial against the preset on new seeds.

    A second call with the same arguments resumes the study, with the settings that it stored.

    Args:
        env: A Gymnasium id, "file.py:Name", a class, a factory function, or None with `dataset`.
        out: The study's directory.
        trials: The total number of trials. It may be raised when a study is resumed.
        steps: The steps of each run. The default is 10,000 after `learning_starts`, or enough
            for 10,000 updates if parallel environments share them.
        preset: The preset that the trials modify: "default", or "offline" without `env`.
        dataset: A path, or the result of `read_log`. Without `env`, every return is an estimate
            from the dataset, as in `evaluate_offline`.
        space: A list of choices, or {"low": ..., "high": ..., "log": ...}, for each setting to
            tune. The default is `DEFAULT_SEARCH_SPACE`, or `OFFLINE_SEARCH_SPACE` without `env`.
        seeds_per_trial: The number of runs whose mean scores a trial.
        confirm_seeds: The number of new seeds on each side of the final comparison, at least 5.
        env_kwargs: Keyword arguments of the environment.
        eval_env: The validation environment, which selects each run's best policy.
        eval_env_kwargs: Keyword arguments of `eval_env`, or without it, overrides of `env_kwargs`.
        ray: The HOST:PORT of a Ray cluster to train on. The default is local processes.
        message_callback: Receives each line of progress.
        **settings: Fixed overrides of the preset. They are removed from `space`.

    Returns:
        The best settings and the result of the comparison.

    Raises:
        SettingError: If an argument is invalid.
        EnvError: If the environment is an instance, cannot be created, or fails in a trial.
        RunError: If `out` contains another study or other files, or no trial completed.
    """
    trial_count = validate_integer("trials", trials, at_least=1)
    seeds_per_trial = validate_integer("seeds_per_trial", seeds_per_trial, at_least=1)
    seed_count = validate_integer("confirm_seeds", confirm_seeds, at_least=MIN_SEED_COUNT)
    directory = convert_to_path(out).resolve()
    job_factory = create_job_factory(env, env_kwargs, eval_env, eval_env_kwargs, dataset, preset)
    requested, resolved = _resolve_arguments(job_factory, settings, steps, seeds_per_trial, space)

    with open_study(directory) as study:
        signature = load_or_store_signature(study, directory, requested, resolved)
        runner = TrialRunner(study, signature, job_factory, directory / "trials", message_callback)
        message_callback(f"Tuning in {out}. If it is interrupted, the same command resumes it.")
        best_trial = runner.run_trials(trial_count, ray)
        best_settings = suggest_settings(best_trial, runner.space)
        tuned_config = job_factory.resolve_config(signature.get_trial_overrides(best_settings))
        tuned_settings = dataclasses.asdict(tuned_config)

        def train_and_evaluate(name: str, group_settings: dict[str, Any]) -> list[float]:
            group = GroupDirectory(directory / f"{name}-on-{seed_count}-seeds")
            seeds = [FIRST_CONFIRMATION_SEED + index for index in range(seed_count)]
            criteria, resume = runner.stop_criteria, group.exists()
            train_group(group, job_factory, seeds, group_settings, criteria, ray, resume=resume)
            return _score_group(group.path, job_factory)

        message_callback(
            f"Comparing trial {best_trial.number} with {job_factory.preset} on {seed_count} "
            "new seeds."
        )
        tuned = train_and_evaluate(f"trial-{best_trial.number}", tuned_settings)
        untuned = train_and_evaluate("untuned", signature.resolved.settings)

    interval = compare_seeds(tuned, untuned)[1]
    assert interval  # Both groups have at least `MIN_SEED_COUNT` seeds.
    result = TuningResult(
        best_settings,
        directory / "best.toml",
        summarize_seeds(tuned)[0],
        summarize_seeds(untuned)[0],
        interval,
    )
    _write_best_settings(result, job_factory, runner.stop_criteria.steps, settings, tuned_settings)
    return result


def _score_group(path: Path, job_factory: JobFactory) -> list[float]:
    """Return each seed's return. An estimate that the dataset does not support shows no gain."""
    if env_factory := job_factory.env_factory:
        test_env = env_factory.eval_factory or env_factory
        summary = evaluate_runs(path, test_env, CONFIRMATION_EPISODE_COUNT)
        return [run["mean_return"] for run in summary["seeds"]]
    assert job_factory.dataset
    agents = (load_policy(run, last=False) for run in list_runs(path))
    return [
        result.estimated_return
        if result.interval
        else min(result.estimated_return, result.behavior_return)
        for result in [evaluate_offline(agent, job_factory.dataset) for agent in agents]
    ]


def _check_offline_study(config: Config, dataset: OfflineDataset, space: SearchSpace) -> None:
    if fixed_names := sorted(space.keys() & {"gamma", "validation_fraction"}):
        raise SettingError(f"Without env, {fixed_names} define the score, so they cannot be tuned.")
    if dataset.spaces.spec.has_images or config.constraints:
        raise SettingError("Tuning on a dataset with images or constraints needs env.")
    if config.validation_fraction * dataset.size < MIN_VALIDATION_ROWS:
        raise SettingError(
            f"Tuning without env needs {MIN_VALIDATION_ROWS} held-out transitions; got "
            f"validation_fraction={config.validation_fraction} of {dataset.size:,}."
        )


def _resolve_arguments(
    job_factory: JobFactory,
    settings: dict[str, Any],
    steps: int | None,
    seeds_per_trial: int,
    space: SearchSpace | None,
) -> tuple[StudyArguments, StudyArguments]:
    """Validate the arguments of `tune`, and return them as requested and as resolved."""
    config = job_factory.resolve_config(settings)
    if not config.eval_episodes:
        raise SettingError("Tuning scores trials by evaluation, so eval_episodes cannot be 0.")
    dataset, is_offline = job_factory.dataset, not job_factory.env_factory
    default_space = OFFLINE_SEARCH_SPACE if is_offline else DEFAULT_SEARCH_SPACE
    full_space = default_space if space is None else space
    tuned_space = {name: values for name, values in full_space.items() if name not in settings}
    validate_search_space(tuned_space, job_factory.preset)
    if dataset and is_offline:
        _check_offline_study(config, dataset, tuned_space)
    resolved = StudyArguments(
        job_factory.env_metadata,
        job_factory.preset,
        dataclasses.asdict(config),
        TrainingLimits.from_arguments(config, steps).steps,
        seeds_per_trial,
        tuned_space,
        dataset.compute_fingerprint() if dataset else None,
    )
    requested = dataclasses.replace(
        resolved,
        settings={name: resolved.settings[name] for name in settings},
        steps=None if steps is None else resolved.steps,
        space=None if space is None else tuned_space,
    )
    return requested, resolved


def _write_best_settings(
    result: TuningResult,
    job_factory: JobFactory,
    steps: int,
    fixed_settings: dict[str, Any],
    tuned_settings: dict[str, Any],
) -> None:
    """Write the overrides that turn the current preset into `tuned_settings`."""
    entries: dict[str, Any] = {"preset": job_factory.preset, "steps": steps}
    if job_factory.env_metadata and job_factory.env_metadata["kwargs"]:
        entries["env_kwargs"] = job_factory.env_metadata["kwargs"]
    factory = job_factory.env_factory
    if factory and factory.eval_factory and factory.eval_factory.env == factory.env:
        entries["eval_env_kwargs"] = factory.eval_factory.kwargs
    overrides = fixed_settings | result.settings
    # These differ if the preset has changed since the study was created.
    current_settings = dataclasses.asdict(job_factory.resolve_config(overrides))
    overrides |= {
        name: value for name, value in tuned_settings.items() if value != current_settings[name]
    }
    outcome = "It beat" if result.won else "It was not shown to beat"
    heading = f"The best trial. {outcome} the preset on new seeds."
    write_settings(result.file, entries | overrides, heading)
