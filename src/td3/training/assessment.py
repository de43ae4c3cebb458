"""Decides from a run's metrics whether it has learned. In case of doubt, it reports no failure."""

import math
from typing import NamedTuple

import numpy as np

from td3.training.history import MetricsHistory, WarmUp, get_latest_metric
from td3.utils.formatting import format_number

STANDARD_ERROR_COUNT = 2  # by which a mean return must exceed that of the random actions
MIN_FLAT_EVALUATION_COUNT = 3
FLAT_RANGE_FRACTION = 0.1  # of the policy's advantage over random actions
CONSTANT_ACTION_STD = 0.05  # in normalized action units

LIKELY_CAUSES = """Likely causes:
  - Too few steps. Resume the run with more.
  - Hidden state or dead time: one observation does not determine the best action. Set
    history_length (--history-length); `td3 check` suggests a value.
  - Exploration never reaches a reward. Reward progress toward the goal, or set
    noise_kind to pink and raise max_exploration_noise.
  - The reward has the wrong sign, or does not depend on the action."""


class Score(NamedTuple):
    mean_return: float
    mean_length: float
    std_return: float = 0.0


def describe_learning_failure(history: MetricsHistory, eval_episodes: int) -> str | None:
    """Return one sentence on why the run appears not to have learned, or None.

    Args:
        history: The run's metrics and warm-up.
        eval_episodes: The number of episodes in each evaluation.
    """
    scores, warm_up = (
        get_evaluation_scores(history) or get_training_scores(history),
        history.warm_up,
    )
    if not scores:
        return None
    # Respecting constraints that the random actions violated may cost return.
    is_safer = warm_up.has_violation and any(
        record.get("eval/violation_episode_count", eval_episodes) < max(1, eval_episodes)
        for record in history.records
    )
    is_comparable = warm_up.mean_reward is not None and not is_safer
    if is_comparable and not is_better_than_random(history, eval_episodes):
        best = max(scores, key=lambda score: score.mean_return)
        quantity, policy_value, random_value = (
            ("return", best.mean_return, float(np.mean(warm_up.returns)))
            if warm_up.returns
            else (
                "reward per step",
                best.mean_return / best.mean_length,
                warm_up.mean_reward or 0.0,
            )
        )
        return (
            "The policy is no better than random actions, within the variation between episodes: "
            f"its best mean {quantity} is {format_number(policy_value)}, and that of the warm-up "
            f"is {format_number(random_value)}."
        )
    if is_flat(history, get_evaluation_scores(history)):
        latest_return = format_number(scores[-1].mean_return)
        return (
            f"The return has been flat from the start, near {latest_return}, and the action "
            "barely depends on the observation."
        )
    return None


def get_evaluation_scores(history: MetricsHistory) -> list[Score]:
    """Return the evaluations since the first update."""
    return [
        Score(record["eval/return"], record["eval/length"], record.get("eval/return_std", 0.0))
        for record in history.records
        if record["updates"] and "eval/return" in record and record.get("eval/length")
    ]


def get_training_scores(history: MetricsHistory) -> list[Score]:
    """Return the mean of the last quarter of the training episodes, or an empty list."""
    scores = [
        (record["train/return"], record["train/length"])
        for record in history.records
        if record["updates"] and "train/return" in record and record.get("train/length")
    ][1:]  # the first record may include episodes of the warm-up
    return [Score(*np.mean(scores[-math.ceil(len(scores) / 4) :], axis=0))] if scores else []


def is_better_than_random(history: MetricsHistory, eval_episodes: int) -> bool:
    """Return whether the policy has ever exceeded the warm-up, by return or by reward per step.

    Training episodes count, because evaluation may be off or use another environment.
    """
    scores = get_evaluation_scores(history) + get_training_scores(history)
    for score in scores:
        standard_error = score.std_return / math.sqrt(max(1, eval_episodes))
        if exceeds_warm_up(score, standard_error, history.warm_up):
            return True
        # The start of an episode may not be representative of its rewards, so progress counts too.
        first_return = scores[0].mean_return
        margin = max(STANDARD_ERROR_COUNT * standard_error, abs(first_return) / 2)
        if not history.warm_up.returns and score.mean_return > first_return + margin:
            return True
    return False


def exceeds_warm_up(score: Score, standard_error: float, warm_up: WarmUp) -> bool:
    if warm_up.mean_reward is None:
        return False
    if not warm_up.returns:
        random_return = warm_up.mean_reward * score.mean_length
        return exceeds_samples(score.mean_return, standard_error, [random_return])
    # A sum of costs favors the episode that fails first, so extend shorter ones at their own rate.
    extended_returns = [
        episode_return * max(1, score.mean_length / length)
        for episode_return, length in zip(warm_up.returns, warm_up.lengths, strict=True)
    ]
    return any(
        exceeds_samples(score.mean_return, standard_error, returns)
        for returns in (warm_up.returns, extended_returns)
    )


def exceeds_samples(mean: float, standard_error: float, samples: list[float]) -> bool:
    """Return whether `mean` is significantly above the mean of `samples`, or above all of them."""
    sample_error = np.std(samples, ddof=1) / math.sqrt(len(samples)) if len(samples) > 1 else 0.0
    margin = STANDARD_ERROR_COUNT * math.hypot(standard_error, sample_error)
    threshold = min(float(np.mean(samples)) + margin, max(samples) + standard_error)
    return mean > threshold and not math.isclose(mean, threshold, rel_tol=1e-6)


def is_flat(history: MetricsHistory, evaluations: list[Score]) -> bool:
    """Return whether a nearly constant action has had the same return since the first evaluation.

    Such a policy beats random actions wherever actions have a cost. The return alone does not
    distinguish it from a policy that solved the task before its first evaluation.
    """
    action_std = get_latest_metric(history.records, "train/action_std")
    if len(evaluations) < MIN_FLAT_EVALUATION_COUNT or action_std is None:
        return False
    returns = [score.mean_return for score in evaluations]
    random_return = (history.warm_up.mean_reward or 0.0) * evaluations[0].mean_length
    tolerance = FLAT_RANGE_FRACTION * abs(max(returns) - random_return)
    return action_std < CONSTANT_ACTION_STD and max(returns) - returns[0] <= tolerance
