"""The tasks of benchmarks/suite.py, with their baseline controllers.

Controller gains come from grid searches on other episodes than the suite evaluates on.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym

from control_tasks import building, external, regulator, servo, storage, tanks

REACTOR = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reactor.py"))


@dataclass(frozen=True)
class Task:
    """A benchmark task.

    Attributes:
        create_env: Returns a new environment.
        steps: Training steps of each run.
        create_baseline: Returns a controller for one episode, from observation to action.
        score: The return to reach. None derives it from the baseline's return.
        eval_episodes: Episodes in each evaluation.
        eval_max_steps: Step limit of an evaluation episode.
        settings: Settings that define the objective, such as `gamma`.
    """

    create_env: Callable
    steps: int
    create_baseline: Callable | None = None
    score: float | None = None
    eval_episodes: int = 10
    eval_max_steps: int = 1000
    settings: dict = field(default_factory=dict)


def create_registered_task(env_id, *args, **kwargs):
    return Task(partial(gym.make, env_id), *args, **kwargs)


CONTROL_TASKS = {
    "storage": Task(
        storage.StorageSite, 15_000, storage.PriceThresholdRule, score=750, eval_episodes=50
    ),
    "building": Task(building.FloorHeating, 20_000, building.HeatingCurve),
    "reactor": Task(REACTOR["Reactor"], 20_000, REACTOR["PID"]),
    "regulator": Task(
        regulator.UnstableRegulator, 10_000, regulator.DeadbeatController, settings={"gamma": 0.9}
    ),
    "servo": Task(servo.NoisyServo, 20_000, servo.ServoPD),
    "tanks": Task(tanks.QuadrupleTank, 20_000, tanks.DecentralizedPI),
    "motor": create_registered_task(
        "gym_electric_motor:Cont-CC-PermExDc-v0", 20_000, external.CurrentPI, eval_episodes=3
    ),
    "pcgym": Task(external.create_pcgym_reactor, 10_000, external.ConcentrationPI, eval_episodes=1),
}
CLASSIC_TASKS = {
    "pendulum": create_registered_task("Pendulum-v1", 10_000, external.SwingUp),
    "mountain-car": create_registered_task(
        "MountainCarContinuous-v0", 30_000, external.EnergyPumping, score=90
    ),
}
MUJOCO_TASKS = {
    name.lower(): create_registered_task(f"{name}-v5", steps, score=score, eval_episodes=5)
    for name, steps, score in [
        ("HalfCheetah", 300_000, 8000),
        ("Hopper", 200_000, 3000),
        ("Walker2d", 200_000, 3500),
        ("Ant", 300_000, 4000),
        ("Humanoid", 200_000, 5000),
    ]
}
TASKS = CONTROL_TASKS | CLASSIC_TASKS | MUJOCO_TASKS
TASK_GROUPS = {"control": CONTROL_TASKS, "classic": CLASSIC_TASKS, "mujoco": MUJOCO_TASKS}
