"""td3 train."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import td3
from td3.agent import TD3
from td3.cli.common import collect_settings, format_command, get_default_directory
from td3.cli.dataset_options import read_training_dataset
from td3.cli.output_directory import OutputDirectory
from td3.cli.progress import show_group_progress
from td3.cli.single_run import open_env_factory, run_training
from td3.config.resolution import resolve_config
from td3.envs.factory import EnvFactory
from td3.errors import RunError, SettingError
from td3.experiments.jobs import TrainingLimits
from td3.runs.writer import check_directory_empty, translate_write_errors
from td3.utils.files import convert_to_path, create_unique_directory


def train(arguments: argparse.Namespace) -> None:
    """Train one run, or with --seeds a group."""
    settings, preset = collect_settings(arguments)
    resolve_config(preset, settings)  # Reject invalid settings before a large dataset is read.
    env_factory = EnvFactory(arguments.env, arguments.env_kwargs) if arguments.env else None
    if env_factory:
        env_factory.add_eval_env(arguments.eval_env, arguments.eval_env_kwargs)
    elif arguments.eval_env or arguments.eval_env_kwargs:
        raise SettingError("--eval-env needs ENV. To test an offline run, use td3 eval --env.")
    limits = {name: getattr(arguments, name) for name in ("steps", "target_return", "max_minutes")}
    with _reserve_output_directory(arguments) as output:
        dataset = read_training_dataset(arguments)
        sources = " and ".join(filter(None, [arguments.dataset, arguments.env]))
        heading = f"Training on {sources} with the {preset} preset, in {output.display_path}."
        if arguments.seeds:
            print(*filter(None, [dataset and dataset.summary, heading]), sep="\n", flush=True)
            with output.add_resume_hint_on_error(), show_group_progress() as progress_callback:
                td3.train_seeds(
                    env_factory,
                    arguments.seeds,
                    output.path,
                    preset=preset,
                    dataset=dataset,
                    ray=arguments.ray,
                    progress_callback=progress_callback,
                    **limits,
                    **settings,
                )
        else:
            seed = arguments.seed or 0
            with (
                open_env_factory(env_factory, arguments.ray) as env,
                contextlib.closing(TD3(env, preset, seed, dataset=dataset, **settings)) as agent,
            ):
                stop_criteria = TrainingLimits.from_arguments(agent.config, **limits)
                agent.state.set_stop_criteria(**dataclasses.asdict(stop_criteria))
                print(*filter(None, [agent.state.dataset_summary, heading]), sep="\n", flush=True)
                run_training(agent, output, stop_criteria.target_return)
    output.print_next_commands()


@contextlib.contextmanager
def _reserve_output_directory(arguments: argparse.Namespace) -> Iterator[OutputDirectory]:
    """Yield --out if it is missing or empty, or else a new directory under runs/."""
    if arguments.out:
        output = OutputDirectory(arguments.out, arguments)
        try:
            check_directory_empty(convert_to_path(arguments.out))
        except RunError as error:
            if output.is_resumable():
                error.add_note(f"To resume it: {format_command('resume', arguments.out)}")
            raise
        yield output
        return
    default_directory = get_default_directory(
        arguments.env or Path(arguments.dataset or "run").stem
    )
    with translate_write_errors(default_directory.parent):
        # Create it now, so that a concurrent command chooses another name.
        output = OutputDirectory(create_unique_directory(default_directory), arguments)
    runs_directory = default_directory.parent.absolute()
    try:
        yield output
    finally:
        with contextlib.suppress(OSError):  # Succeeds only if an early error left them empty.
            output.path.rmdir()
            runs_directory.rmdir()
