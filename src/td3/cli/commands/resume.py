"""td3 resume."""

import argparse
import contextlib

import td3
from td3.agent import TD3
from td3.analysis.comparison import resolve_run_env_factory
from td3.cli.common import format_command, print_env_name
from td3.cli.output_directory import OutputDirectory
from td3.cli.progress import show_group_progress
from td3.cli.single_run import open_env_factory, run_training
from td3.envs.metadata import restore_eval_env
from td3.runs.directory import translate_read_errors
from td3.runs.group import GroupDirectory, read_env_metadata
from td3.runs.writer import lock_directory


def resume(arguments: argparse.Namespace) -> None:
    """Resume a run or a group from its last checkpoint."""
    output = OutputDirectory(arguments.run, arguments)
    env_factory = None
    if arguments.env or not output.is_offline_run():
        env_factory = resolve_run_env_factory(
            output.path, arguments.env, arguments.env_kwargs, for_training=True
        )
        print_env_name(env_factory)
        env_factory.add_eval_env(arguments.eval_env, arguments.eval_env_kwargs)
        with translate_read_errors(output.path):
            restore_eval_env(env_factory, read_env_metadata(output.path), output.path)
    if GroupDirectory(output.path).exists():
        with output.add_resume_hint_on_error(), show_group_progress() as progress_callback:
            td3.resume_seeds(
                output.path,
                arguments.steps,
                env_factory,
                ray=arguments.ray,
                progress_callback=progress_callback,
            )
    else:
        agent = TD3.load(output.path)
        agent.state.check_replay_loaded()
        # If another process is training the run, fail before connecting to its environment.
        lock_directory(output.path).release()
        if arguments.steps is None and agent.state.is_complete():
            command = format_command("resume", arguments.run, "--steps", "N")
            print(f"{arguments.run} is finished, at step {agent.steps:,}. To extend it: {command}")
            return
        with open_env_factory(env_factory, arguments.ray) as env, contextlib.closing(agent):
            if env:
                agent.set_env(env)
            if arguments.steps is not None:
                agent.state.set_stop_criteria(arguments.steps, None, None)
            print(f"Resuming {arguments.run} from step {agent.steps:,}.", flush=True)
            run_training(agent, output)
    output.print_next_commands()
