"""td3 tune."""

import argparse
from pathlib import Path

import td3
from td3.cli.common import collect_settings, format_command, get_default_directory
from td3.cli.dataset_options import format_dataset_flags, read_training_dataset
from td3.config.toml import read_settings
from td3.utils.formatting import format_number, format_with_interval


def tune(arguments: argparse.Namespace) -> None:
    """Run or resume a study, and print the comparison of its best trial with the preset."""
    settings, preset = collect_settings(arguments)
    dataset = read_training_dataset(arguments)
    name = arguments.env or Path(arguments.dataset).stem
    output_directory = arguments.out or get_default_directory(f"{name}-tuning")
    result = td3.tune(
        arguments.env,
        output_directory,
        arguments.trials,
        arguments.steps,
        preset,
        space=read_settings(arguments.space) if arguments.space else None,
        seeds_per_trial=arguments.seeds_per_trial,
        confirm_seeds=arguments.confirm_seeds,
        dataset=dataset,
        env_kwargs=arguments.env_kwargs,
        eval_env=arguments.eval_env,
        eval_env_kwargs=arguments.eval_env_kwargs,
        ray=arguments.ray,
        message_callback=lambda line: print(line, flush=True),
        **settings,
    )
    if result.won:
        outcome = "won"
    else:
        outcome = "lost" if result.interval[1] < 0 else "did not win: the interval includes 0"
    settings_file = output_directory / result.file.name
    sources = [*filter(None, [arguments.env]), *format_dataset_flags(arguments)]
    measure = "Held-out return" if arguments.env else "Estimated discounted return"
    print(
        f"\n{measure} on new seeds: tuned {format_number(result.tuned)}, "
        f"{preset} {format_number(result.untuned)}.\nThe difference and its 95% interval: "
        f"{format_with_interval(result.tuned - result.untuned, result.interval)}.\n"
        f"The tuned settings {outcome}. To use them:\n"
        f"  {format_command('train', *sources, '--config', settings_file)}"
    )
