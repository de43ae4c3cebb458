"""Trains one run in this process, for `td3 train` and `td3 resume`."""

import contextlib
from typing import Any

import td3
from td3.agent import TD3
from td3.cli.output_directory import OutputDirectory
from td3.cli.progress import open_progress_display
from td3.envs.factory import EnvFactory
from td3.experiments.jobs import create_device_reporter
from td3.training.history import get_latest_metric
from td3.types import MetricsRecord
from td3.utils.formatting import format_number


def open_env_factory(
    env_factory: EnvFactory | None, ray_address: str | None
) -> contextlib.AbstractContextManager[Any]:
    """Return a context that yields `env_factory`, moved to the Ray cluster if there is one."""
    if ray_address and env_factory:
        return td3.on_cluster(env_factory, ray_address)
    return contextlib.nullcontext(env_factory)


def run_training(agent: TD3, output: OutputDirectory, target_return: float | None = None) -> None:
    """Train `agent` to its stop criteria with a progress display, and print a summary.

    Args:
        agent: An agent whose stop criteria are set.
        output: The directory for the checkpoints.
        target_return: If given, the summary states whether it was reached.
    """
    total_steps, report_device = agent.state.stop_criteria.steps, create_device_reporter(agent)
    with output.add_resume_hint_on_error(), open_progress_display() as display:

        def update_display(agent: TD3) -> None:
            report_device()
            display.update_run("", agent.steps, total_steps, agent.metrics)

        update_display(agent)
        agent.learn(None, update_display, out=output.path)
        update_display(agent)
    _print_summary(agent, target_return)


def _print_summary(agent: TD3, target_return: float | None) -> None:
    history = agent.state.history
    print(f"\nTrained to step {agent.steps:,} in {history.seconds:,.0f} s.")
    if agent.state.is_offline:
        _print_offline_summary(agent)
    elif best := agent.state.best_policy:
        print(
            f"Evaluation return: best {format_number(best.score.mean_return)} at step "
            f"{best.step:,}, latest {_format_latest(agent.metrics, 'eval/return')}.\n"
            f"Evaluation episode length: {format_number(best.score.mean_length)} for the best "
            f"policy, {_format_latest(agent.metrics, 'eval/length')} for the latest."
        )
        if target_return is not None:
            negation = "" if best.score.mean_return >= target_return else "not "
            print(f"The target of {target_return:,g} was {negation}reached.")
    if not agent.updates:
        print(
            f"No update has run yet: the first {agent.config.learning_starts:,} steps use random "
            "actions (--learning-starts)."
        )


def _print_offline_summary(agent: TD3) -> None:
    if best := agent.state.best_policy:
        print(
            "Discounted return on held-out episodes: logged "
            f"{_format_latest(agent.metrics, 'offline/behavior_return')}, and an estimated "
            f"{format_number(best.score.mean_return)} for the best policy, at step {best.step:,}."
        )
    elif fraction := get_latest_metric(agent.metrics, "offline/unsupported_fraction"):
        print(
            f"No policy was selected: {fraction:.0%} of the latest one's steps lie outside what "
            "the dataset supports. A larger --cloning keeps it closer to the logged actions."
        )


def _format_latest(records: list[MetricsRecord], key: str) -> str:
    value = get_latest_metric(records, key)
    return "unknown" if value is None else format_number(value)
