"""Trains a group: one run per seed, all with the same settings."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from td3.agent import TD3
from td3.config.validation import validate_integer
from td3.datasets import OfflineDataset
from td3.envs.metadata import (
    is_same_env,
    load_trusted_env_factory,
    resolve_env_override,
    restore_eval_env,
)
from td3.errors import RunError, SettingError
from td3.experiments.executors.base import run_tasks
from td3.experiments.executors.selection import open_executor
from td3.experiments.jobs import (
    Job,
    JobFactory,
    TrainingLimits,
    complete_stored_settings,
    create_job_factory,
)
from td3.experiments.vmapped import run_vmapped_jobs, should_vmap_seeds
from td3.runs.directory import translate_read_errors
from td3.runs.group import GroupDirectory, list_runs
from td3.utils.files import PathLike, convert_to_path

MAX_SEED_COUNT = 10_000

type ProgressCallback = Callable[[list[Job]], None]


def train_seeds(
    env: Any,
    seeds: Iterable[int],
    out: PathLike,
    steps: int | None = None,
    preset: str | None = None,
    *,
    dataset: OfflineDataset | PathLike | None = None,
    env_kwargs: dict[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: dict[str, Any] | None = None,
    target_return: float | None = None,
    max_minutes: float | None = None,
    ray: str | None = None,
    progress_callback: ProgressCallback | None = None,
    **settings: Any,
) -> list[Path]:
    """Train one run per seed in parallel, in `out`/seed-N.

    Args:
        env: A Gymnasium id, "file.py:Name", a class, a factory function, or None with `dataset`.
        seeds: Up to 10,000 distinct non-negative integers.
        out: The group's directory, which must be missing or empty.
        steps: The steps of each run. The default is 10,000 after `learning_starts`, or enough
            for 10,000 updates if parallel environments share them.
        preset: The name of the preset: "default", or "offline" without an environment.
        dataset: A path, or the result of `read_log`. The group keeps a copy, for resuming.
        env_kwargs: Keyword arguments of the environment.
        eval_env: The validation environment, which selects each run's best policy.
        eval_env_kwargs: Keyword arguments of `eval_env`, or without it, overrides of `env_kwargs`.
        target_return: Stop a run when its evaluation return reaches this value.
        max_minutes: Stop a run after this many minutes.
        ray: The HOST:PORT of a Ray cluster to train on. The default is local processes.
        progress_callback: Called a few times a second with the jobs being trained.
        **settings: Overrides of the preset.

    Returns:
        The absolute path of each run, in the order of `seeds`.

    Raises:
        SettingError: If an argument is invalid, or one run exceeds the memory limit.
        EnvError: If the environment is an instance or cannot be created.
        RunError: If `out` is not empty, or a seed failed. The other seeds finish first.
    """
    seeds = [validate_integer("seed", seed) for seed in seeds]
    if not 0 < len(seeds) <= MAX_SEED_COUNT or len(set(seeds)) < len(seeds):
        raise SettingError(
            f"seeds must be 1 to {MAX_SEED_COUNT:,} distinct integers; got {len(seeds):,} "
            f"values, of which {len(set(seeds)):,} are distinct."
        )
    group = GroupDirectory(convert_to_path(out).resolve())
    job_factory = create_job_factory(env, env_kwargs, eval_env, eval_env_kwargs, dataset, preset)
    config = job_factory.resolve_config(settings)
    stop_criteria = TrainingLimits.from_arguments(config, steps, target_return, max_minutes)
    resolved_settings = dataclasses.asdict(config)
    return train_group(
        group, job_factory, seeds, resolved_settings, stop_criteria, ray, progress_callback
    )


def resume_seeds(
    group: PathLike,
    steps: int | None = None,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: dict[str, Any] | None = None,
    ray: str | None = None,
    progress_callback: ProgressCallback | None = None,
) -> list[Path]:
    """Train the unfinished seeds of a group, with the settings that it was created with.

    Args:
        group: The group's directory.
        steps: Additional steps for every seed, including the finished ones.
        env: The environment. The default is the recorded one, if it is trusted.
        env_kwargs: Keyword arguments of `env`.
        eval_env: The validation environment. The default is the recorded one, if it is trusted.
        eval_env_kwargs: Keyword arguments of `eval_env`.
        ray: The HOST:PORT of a Ray cluster to train on. The default is local processes.
        progress_callback: Called a few times a second with the jobs being trained.

    Returns:
        The absolute path of each run.

    Raises:
        SettingError: If `steps` is invalid, or one run exceeds the memory limit.
        EnvError: If the environment is not trusted or cannot be created.
        RunError: If the group is corrupt, or a seed failed. The other seeds finish first.
    """
    directory, working_directory = GroupDirectory(convert_to_path(group).resolve()), Path.cwd()
    metadata = directory.read_metadata()
    with translate_read_errors(directory.metadata_file):
        seeds = [validate_integer("seed", seed) for seed in metadata["seeds"]]
        settings = complete_stored_settings(metadata["settings"])
        stop_criteria = TrainingLimits(**metadata["budget"])
        state = directory.read_dataset() if metadata["dataset"] else None
        dataset = OfflineDataset.from_state(state) if state else None
    env_factory = None
    if env is not None:
        env_factory = resolve_env_override(metadata["env"], env, env_kwargs)
    elif not metadata["is_offline"]:
        env_factory = load_trusted_env_factory(metadata["env"], directory.path)
    if env_factory:
        env_factory.add_eval_env(eval_env, eval_env_kwargs)
        restore_eval_env(env_factory, metadata["env"], directory.path)
    job_factory = JobFactory(env_factory, metadata["preset"], working_directory, dataset)

    changes: dict[str, Any] = {}
    if not env_factory or (
        is_same_env(metadata["env"], job_factory.env_metadata) and not env_factory.eval_factory
    ):
        job_factory.env_metadata = metadata["env"]
    else:
        changes |= {"env": job_factory.env_metadata, "is_offline": False}
    if steps is not None:
        steps = validate_integer("steps", steps)
        stop_criteria = dataclasses.replace(stop_criteria, steps=stop_criteria.steps + steps)
        changes["budget"] = dataclasses.asdict(stop_criteria)
        for run_directory in list_runs(directory.path):
            _extend_run(run_directory, steps)
    if changes:
        directory.write_metadata(metadata | changes)
    return train_group(
        directory, job_factory, seeds, settings, stop_criteria, ray, progress_callback, resume=True
    )


def train_group(
    group: GroupDirectory,
    job_factory: JobFactory,
    seeds: list[int],
    settings: dict[str, Any],
    stop_criteria: TrainingLimits,
    ray_address: str | None,
    progress_callback: ProgressCallback | None = None,
    *,
    resume: bool = False,
) -> list[Path]:
    """Train the unfinished seeds of a new or existing group.

    Args:
        group: The group, at an absolute path.
        job_factory: Supplies the environment and the preset's name.
        seeds: The seeds of the group.
        settings: A value for every setting.
        stop_criteria: Applies to the seeds that have not started.
        ray_address: The HOST:PORT of a Ray cluster, or None for local processes.
        progress_callback: Called periodically with the unfinished jobs.
        resume: Whether the group exists. Otherwise it is created.

    Returns:
        The path of each run.

    Raises:
        RunError: If a new group's directory is not empty, or a seed failed.
    """
    jobs = [
        job_factory.create_job(settings, seed, stop_criteria, group.get_run_path(seed))
        for seed in seeds
    ]
    if pending_jobs := [job for job in jobs if not resume or _is_pending(job)]:
        replay_bytes = job_factory.compute_replay_bytes(settings)
        report_progress = partial(progress_callback, pending_jobs) if progress_callback else None
        with (
            contextlib.nullcontext()
            if should_vmap_seeds(job_factory, settings, len(pending_jobs), ray_address)
            else open_executor(ray_address, len(pending_jobs), replay_bytes, job_factory, settings)
        ) as executor:
            if not resume:  # Only now, so that a rejected request leaves no directory.
                dataset = job_factory.dataset
                group.create_directory(
                    {
                        "seeds": seeds,
                        "env": job_factory.env_metadata,
                        "preset": job_factory.preset,
                        "settings": settings,
                        "budget": dataclasses.asdict(stop_criteria),
                        "is_offline": not job_factory.env_factory,
                        "dataset": dataset and (dataset.source or {"path": None}),
                    },
                    dataset.get_state() if dataset else None,
                )
            if executor:
                tasks = [partial(executor.run_job, job) for job in pending_jobs]
                errors = run_tasks(tasks, executor, report_progress)
            else:
                errors = run_vmapped_jobs(pending_jobs, report_progress)
        results = zip(pending_jobs, errors, strict=True)
        if failures := [f"\n  seed {job.seed}: {error}" for job, error in results if error]:
            raise RunError(f"{len(failures)} of {len(jobs)} seeds failed." + "".join(failures))
    return [job.output_directory for job in jobs]


def _extend_run(run_directory: Path, step_count: int) -> None:
    """Raise a run's step limit in its checkpoint, so that it survives an interruption."""
    agent = TD3.load(run_directory)
    if agent.state.is_stop_criterion_met():
        agent.state.set_stop_criteria(step_count, None, None)
    else:
        agent.state.stop_criteria.steps += step_count
    agent.save(run_directory)


def _is_pending(job: Job) -> bool:
    try:
        return not job.is_finished()
    except RunError:  # A corrupt run fails as a job, and does not block the other seeds.
        return True
