"""History, smoothness, constraints, structured actions and privileged critics, against baselines.

    python benchmarks/controllers.py tank reactor --seeds 100 101 102 103 104

Each run's best policy is evaluated on 50 held-out episodes, and so is the task's baseline. The
reactor's policy also runs as a compiled C header, without and with a sensor dropout. Runs are kept
in --out, so an interrupted benchmark resumes. Use another directory for other --settings.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from control_tasks import features
from tables import print_row, print_table

from td3 import TD3, evaluate
from td3.analysis.evaluation import evaluate_baseline, get_test_seeds
from td3.envs.factory import EnvFactory
from td3.runs.directory import RunDirectory

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from c_controller import CController
from delayed_reactor import PID, DelayedReactor, LimitedPID

EPISODE_COUNT = 50
FULL_COOLING = 270.0  # K


class Case(NamedTuple):
    create_env: Callable
    baseline: Callable | None
    steps: int
    settings: dict
    create_dropout_env: Callable | None = None


LIMITS = {"history_length": 4, "action_rate_limit": 5, "initial_action": 300}
CASES = {
    "pendulum": Case(
        features.create_pendulum_without_velocity, None, 15_000, {"history_length": 3}
    ),
    "tank": Case(features.DeadTimeTank, features.TankPI, 15_000, {"history_length": 6}),
    "smoothness": Case(partial(DelayedReactor, 0), PID, 30_000, {"action_smoothness_weight": 0.3}),
    "reactor": Case(
        DelayedReactor,
        LimitedPID,
        40_000,
        LIMITS | {"constraints": "temperature <= 348"},
        partial(DelayedReactor, dropout_steps=10),
    ),
    "site": Case(features.SwitchedSite, features.SwitchedSiteRule, 15_000, {}),
    "privileged": Case(features.HiddenLoadHeater, None, 6_000, {"critic_only_keys": "parameters"}),
    "unprivileged": Case(features.create_heater_without_parameters, None, 6_000, {}),
}


def print_result(case_name, controller_name, result):
    """Travel is that of the last action. A worst value is that of the only constraint."""
    cells = [case_name, controller_name, f"{result.mean_return:.1f}"]
    cells += [f"{result.mean_action_change[-1]:.3g}", str(result.violation_episode_count)]
    cells += [", ".join(f"{value:.1f}" for value in result.worst_constraint_values.values())]
    print_row([*cells, ", ".join(f"{key} {value:.3g}" for key, value in result.info.items())])


def evaluate_controller(controller, create_env, agent):
    """Evaluate a baseline on the episodes of `evaluate`, with the agent's constraints."""
    with EnvFactory(create_env).open_envs() as envs:
        seeds, max_steps = get_test_seeds(EPISODE_COUNT), agent.config.eval_max_steps
        return evaluate_baseline(controller, envs, seeds, max_steps, agent.trainer.constraints)


def train_best_policy(case, seed, settings, directory):
    if RunDirectory(directory).exists():
        TD3.load(directory, case.create_env).learn(None, out=directory)
    else:
        TD3(case.create_env, seed=seed, **case.settings | settings).learn(case.steps, out=directory)
    return TD3.load(directory, best=True, replay=False)


def evaluate_c_controllers(agent, case):
    """Yield a label and a result for the compiled header, without and with a sensor dropout."""
    for label, create_env, fallback_action in [
        ("C", case.create_env, FULL_COOLING),
        ("C, dropout", case.create_dropout_env, FULL_COOLING),
        ("C, dropout, no fallback_action", case.create_dropout_env, None),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            agent.export(Path(directory, "controller.h"), fallback_action=fallback_action)
            yield label, evaluate_controller(CController(directory), create_env, agent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--settings", type=json.loads, default={}, help="overrides, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/controllers"))
    arguments = parser.parse_args()
    print_table(["Case", "Controller", "Return", "Travel", "Violating episodes", "Worst", "Info"])
    for name in arguments.cases:
        case = CASES[name]
        for seed in arguments.seeds:
            directory = arguments.out / f"{name}-{seed}"
            agent = train_best_policy(case, seed, arguments.settings, directory)
            print_result(name, f"seed {seed}", evaluate(agent, case.create_env, EPISODE_COUNT))
            if case.create_dropout_env:
                for label, result in evaluate_c_controllers(agent, case):
                    print_result(name, f"seed {seed}, {label}", result)
        for label, create_env in [
            ("baseline", case.create_env),
            ("baseline, dropout", case.create_dropout_env),
        ]:
            if case.baseline and create_env:
                print_result(name, label, evaluate_controller(case.baseline, create_env, agent))


if __name__ == "__main__":
    main()
