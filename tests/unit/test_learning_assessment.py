"""Whether a run has learned, from its evaluations and the random episodes of its warm-up."""

import pytest

from td3.training.assessment import describe_learning_failure
from td3.training.history import MetricsHistory, WarmUp

NO_BETTER, FLAT = "no better than random", "flat from the start"


def create_warm_up(returns, length, **fields):
    return WarmUp(returns, [length] * len(returns), sum(returns) / len(returns) / length, **fields)


def describe_failure(warm_up, returns, length, metrics=None, update_count=1):
    history = MetricsHistory()
    history.warm_up = warm_up
    for index, value in enumerate(returns, 2):
        evaluation = {"eval/return": value, "eval/length": length, "train/action_std": 0.5}
        history.append_metrics(1000 * index, update_count, evaluation | (metrics or {}))
    return describe_learning_failure(history, eval_episodes=10)


PENDULUM = create_warm_up([-900.0, -1100.0, -1200.0, -1400.0, -1600.0], 200)
ACTION_COST = create_warm_up([-33.0], 999)
UNFINISHED = WarmUp(mean_reward=-2.0)
UNSAFE = create_warm_up([50.0, 60.0], 100, has_violation=True)
CASES = {
    "within the variation": (PENDULUM, [-1500, -1100], 200, {}, NO_BETTER),
    "learned": (PENDULUM, [-1500, -200], 200, {}, None),
    "learned before the environment changed": (PENDULUM, [-200, -5000], 200, {}, None),
    "one outlier episode": (create_warm_up([-100.0] * 4 + [-1e4], 10), [-10], 10, {}, None),
    "survives longer at a lower cost": (create_warm_up([-20.0, -22.0], 10), [-100], 500, {}, None),
    "survives longer for a reward": (create_warm_up([20.0, 20.0], 20), [500], 500, {}, None),
    "reaches the goal sooner": (create_warm_up([-200.0, -200.0], 200), [-30], 30, {}, None),
    "fails sooner": (create_warm_up([20.0, 22.0], 20), [15], 5, {}, NO_BETTER),
    "no episode, better": (UNFINISHED, [-5000], 5000, {}, None),
    "no episode, equal": (UNFINISHED, [-10_000], 5000, {}, "reward per step is -2,"),
    "no episode, improving": (UNFINISHED, [-90_000, -20_000], 5000, {}, None),
    "no warm-up": (WarmUp(), [-1500, -1400, -1500], 200, {}, None),
    "no evaluation": (WarmUp(), [], 0, {}, None),
    "idle policy": (ACTION_COST, [-1, 0, -0.1], 999, {"train/action_std": 0.01}, FLAT),
    "solved before the first evaluation": (ACTION_COST, [-1, 0, -0.1], 999, {}, None),
    "safer": (UNSAFE, [30], 100, {"eval/violation_episode_count": 0}, None),
    "not safer": (UNSAFE, [30], 100, {"eval/violation_episode_count": 10}, NO_BETTER),
    "validation is harder": (
        PENDULUM,
        [-3000, -2000],
        200,
        {"train/return": -200, "train/length": 200},
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_failure_is_described_only_if_run_has_not_learned(case):
    *arguments, expected = CASES[case]
    failure = describe_failure(*arguments)
    assert expected in failure if expected else failure is None


def test_run_without_updates_is_not_judged():
    assert describe_failure(PENDULUM, [-1500], 200, update_count=0) is None
