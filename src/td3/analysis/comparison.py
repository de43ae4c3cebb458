"""Evaluates a run or a group of seeds. The summaries are the JSON output of `td3 eval`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from td3.agent import TD3
from td3.analysis.evaluation import (
    evaluate_agent,
    evaluate_baseline,
    evaluate_random_policy,
    get_test_seeds,
)
from td3.analysis.statistics import compare_seeds, compute_mean_interval, summarize_seeds
from td3.collection.rollouts import EvaluationResult, Rollout, reduce_by_key
from td3.config.constraints import parse_constraint
from td3.envs.factory import EnvFactory
from td3.envs.metadata import load_trusted_env_factory, resolve_env_override, select_eval_metadata
from td3.runs.directory import translate_read_errors
from td3.runs.group import GroupDirectory, list_runs, read_env_metadata
from td3.utils.formatting import format_number
from td3.utils.intervals import Interval


class BaselineDifference(TypedDict):
    """The policy's return minus the baseline's on the same episodes."""

    mean: float
    iqm: NotRequired[float]  # over the seeds of a group
    interval: Interval | None  # of `iqm` for a group, of `mean` for a run


class Comparison(TypedDict):
    """The IQM of a run or group minus that of the one named by `against`."""

    against: str
    difference: float
    interval: Interval | None


class EvaluationSummary(TypedDict, total=False):
    """The result of evaluating a run, a group, a baseline or the random policy."""

    mean_return: float
    interval: Interval | None  # of `iqm` for a group, otherwise of `mean_return`
    mean_length: float
    info: dict[str, float]
    info_min: dict[str, float]
    info_max: dict[str, float]
    mean_action_change: list[float]  # in the order of `action_names`
    violation_episode_count: int  # of `total_episode_count`, which sums over a group's seeds
    total_episode_count: int
    worst_constraint_values: dict[str, float]

    # One policy, so not a group.
    std_return: float
    returns: list[float]
    lengths: list[int]
    capped: int  # the number of episodes that eval_max_steps truncated
    notice: str  # present if `capped` is positive

    # A run.
    policy: str
    step: int

    # A group.
    iqm: float
    seeds: list["EvaluationSummary"]

    # A run or a group.
    run: str
    episodes: int
    action_names: list[str]
    constraints: list[str]
    random: "EvaluationSummary"
    baseline: "EvaluationSummary"
    over_baseline: BaselineDifference
    comparison: Comparison
    comparison_notice: str  # the reason why `comparison` is absent


def load_policy(run_directory: Path, last: bool) -> TD3:
    """Load the run's best policy, or its latest if `last`, without the replay buffer."""
    return TD3.load(run_directory, best=not last, replay=False)


def resolve_run_env_factory(
    run: Path, env: Any, env_kwargs: dict[str, Any] | None, for_training: bool = False
) -> EnvFactory:
    """Return the factory of `env`, or else that of the environment that `run` records.

    Args:
        run: The directory of a run or a group.
        env: An environment in any form that `TD3` accepts, or None.
        env_kwargs: Its keyword arguments, or overrides of the recorded ones.
        for_training: Whether to ignore a recorded validation environment, which is otherwise used.

    Raises:
        EnvError: If `env` is None and the recorded environment is missing or not trusted.
        RunError: If `run` is not a run or a group.
    """
    metadata = read_env_metadata(run)
    with translate_read_errors(run):
        if not for_training:
            metadata = select_eval_metadata(metadata, env)
        if env is not None:
            return resolve_env_override(metadata, env, env_kwargs)
        env_factory = load_trusted_env_factory(metadata, run)
        env_factory.kwargs |= env_kwargs or {}
        return env_factory


def evaluate_runs(
    path: Path,
    env_factory: EnvFactory,
    episode_count: int,
    last: bool = False,
    baseline: Any = None,
    *,
    display_path: Path | None = None,
    on_rollout: Callable[[str, Rollout], None] = lambda controller, rollout: None,
) -> EvaluationSummary:
    """Evaluate a run or a group, the random policy and a baseline on the same held-out episodes.

    Args:
        path: The directory of a run or a group.
        env_factory: Creates the evaluation environment.
        episode_count: The number of episodes for each policy.
        last: Whether to evaluate the latest policy instead of the best.
        baseline: A controller to compare with, or None.
        display_path: The spelling of `path` in the summary. Defaults to `path`.
        on_rollout: Receives "policy" or "baseline", and each finished round of its episodes.

    Returns:
        The summary. The score of each seed in a group is its mean return.

    Raises:
        RunError: If `path` is not a readable run or group.
        EnvError: If the environment or the baseline fails, or the spaces do not match.
    """
    # Read all files first, because the environment may change the working directory.
    display_path, is_group = display_path or path, GroupDirectory(path).exists()
    agents = {
        display_path / run.relative_to(path): load_policy(run, last) for run in list_runs(path)
    }
    first_agent = next(iter(agents.values()))
    seeds, max_steps = get_test_seeds(episode_count), first_agent.config.eval_max_steps

    runs: list[EvaluationSummary] = []
    constraints = first_agent.trainer.constraints
    references: EvaluationSummary = {
        "episodes": episode_count,
        "action_names": first_agent.state.spaces.get_names()[1],
        "constraints": list(first_agent.config.constraints),
    }
    with env_factory.open_envs(first_agent.state.spaces) as envs:
        for run_path, agent in agents.items():
            metadata = agent.state.get_policy_metadata(not last)
            runs.append(
                {
                    "run": str(run_path),
                    "policy": metadata["policy"],
                    "step": metadata["step"],
                    **summarize_evaluation(
                        evaluate_agent(agent, envs, seeds, partial(on_rollout, "policy"))
                    ),
                }
            )
        references["random"] = summarize_evaluation(
            evaluate_random_policy(envs, seeds, max_steps, constraints)
        )
        if baseline is not None:
            evaluation = evaluate_baseline(
                baseline, envs, seeds, max_steps, constraints, partial(on_rollout, "baseline")
            )
            references["baseline"] = summarize_evaluation(evaluation)
            for run in runs:
                run["over_baseline"] = subtract_baseline(run["returns"], evaluation.returns)
    return (summarize_group(display_path, runs) if is_group else runs[0]) | references


def summarize_evaluation(evaluation: EvaluationResult) -> EvaluationSummary:
    summary: EvaluationSummary = {
        "mean_return": evaluation.mean_return,
        "std_return": evaluation.std_return,
        "interval": compute_mean_interval(evaluation.returns),
        "returns": evaluation.returns,
        "mean_length": float(np.mean(evaluation.lengths)),
        "lengths": evaluation.lengths,
        "info": evaluation.info,
        "info_min": evaluation.info_min,
        "info_max": evaluation.info_max,
        "mean_action_change": evaluation.mean_action_change,
        "violation_episode_count": evaluation.violation_episode_count,
        "total_episode_count": len(evaluation.returns),
        "worst_constraint_values": evaluation.worst_constraint_values,
        "capped": evaluation.capped,
    }
    if evaluation.capped:
        summary["notice"] = evaluation.format_step_limit_warning()
    return summary


def subtract_baseline(returns: list[float], baseline_returns: list[float]) -> BaselineDifference:
    # Pairing by episode removes the variance that both policies share, such as the initial state's.
    differences = np.subtract(returns, baseline_returns).tolist()
    return {"mean": float(np.mean(differences)), "interval": compute_mean_interval(differences)}


def summarize_group(path: Path, runs: list[EvaluationSummary]) -> EvaluationSummary:
    scores = [run["mean_return"] for run in runs]
    iqm, interval = summarize_seeds(scores)
    worst_values = [run["worst_constraint_values"] for run in runs]
    lowest, highest = reduce_by_key(worst_values, np.min), reduce_by_key(worst_values, np.max)
    summary: EvaluationSummary = {
        "run": str(path),
        "mean_return": float(np.mean(scores)),
        "iqm": iqm,
        "interval": interval,
        "mean_length": float(np.mean([run["mean_length"] for run in runs])),
        "info": reduce_by_key([run["info"] for run in runs], np.mean),
        "info_min": reduce_by_key([run["info_min"] for run in runs], np.min),
        "info_max": reduce_by_key([run["info_max"] for run in runs], np.max),
        "mean_action_change": np.mean([run["mean_action_change"] for run in runs], 0).tolist(),
        "violation_episode_count": sum(run["violation_episode_count"] for run in runs),
        "total_episode_count": sum(run["total_episode_count"] for run in runs),
        "worst_constraint_values": {
            text: (highest if parse_constraint(text).sign > 0 else lowest)[text] for text in lowest
        },
        "seeds": runs,
    }
    if differences := [run["over_baseline"]["mean"] for run in runs if "over_baseline" in run]:
        iqm, interval = summarize_seeds(differences)
        mean = float(np.mean(differences))
        summary["over_baseline"] = {"mean": mean, "iqm": iqm, "interval": interval}
    return summary


def format_control_cells(
    summary: EvaluationSummary, action_names: Sequence[str], has_constraints: bool
) -> dict[str, str]:
    """Return the actuator travel and the violations of one controller, keyed by their labels."""
    changes = zip(action_names, summary["mean_action_change"], strict=True)
    cells = {f"travel per step: {name}": format_number(change) for name, change in changes}
    if has_constraints:
        cells["episodes with a violation"] = (
            f"{summary['violation_episode_count']} of {summary['total_episode_count']}"
        )
    worst_values = summary["worst_constraint_values"].items()
    return cells | {f"worst value: {text}": format_number(value) for text, value in worst_values}


def get_run_summaries(summary: EvaluationSummary) -> list[EvaluationSummary]:
    """Return the summaries of a group's seeds, or a run's own summary as a list."""
    return summary.get("seeds", [summary])


def have_comparable_horizons(first: EvaluationSummary, second: EvaluationSummary) -> bool:
    """Return False if eval_max_steps truncated an episode at a length that another exceeded."""
    runs = get_run_summaries(first) + get_run_summaries(second)
    max_length = max(max(run["lengths"]) for run in runs)
    return all(max(run["lengths"]) == max_length for run in runs if run["capped"])


def compare_groups(summary: EvaluationSummary, reference: EvaluationSummary) -> Comparison:
    """Subtract the IQM of `reference` from that of `summary`.

    Args:
        summary: A result of `evaluate_runs`.
        reference: Another result, from the same environment and episodes.

    Returns:
        The difference, with an interval if both have at least two seeds.
    """
    scores, reference_scores = (
        [run["mean_return"] for run in get_run_summaries(group)] for group in (summary, reference)
    )
    difference, interval = compare_seeds(scores, reference_scores)
    return {"against": reference["run"], "difference": difference, "interval": interval}
