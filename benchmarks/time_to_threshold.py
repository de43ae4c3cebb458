"""Seconds from process start until the evaluation return reaches a threshold, against the peers.

    python benchmarks/time_to_threshold.py [TASK ...] [--against rltools-default sbx-zoo]

td3 uses its default preset. Each peer configuration runs on the same seeds, until it reaches the
threshold or ten times td3's median time. Evaluation and RLtools' C++ compilation are not timed.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from learning_curves import find_threshold_point, plot_curves, record_curve, start_training
from tables import print_row, print_table
from workers import add_peers_argument, add_release_argument, install_peers


def define_settings(hidden_sizes, batch_size, learning_starts, **overrides):
    sizes = {"hidden_sizes": hidden_sizes, "batch_size": batch_size}
    return sizes | {"learning_rate": 1e-3, "learning_starts": learning_starts} | overrides


# A configuration's name starts with its library. Other settings are the TD3 authors'.
RLTOOLS_DEFAULT = define_settings([64, 64], 100, 100)  # also its zoo's settings for Pendulum
MUJOCO_PEERS = {
    "rltools-default": RLTOOLS_DEFAULT,
    "rltools-zoo": define_settings([256, 256], 256, 20_000),  # its zoo's settings for Ant
    "sbx-zoo": define_settings([400, 300], 100, 10_000, block_size=32),  # RL Zoo's HalfCheetah
    "sbx-small": define_settings([64, 64], 128, 10_000, block_size=32),  # more steps per second
}
PENDULUM_PEERS = {
    "rltools-default": RLTOOLS_DEFAULT,
    "sbx-tuned": define_settings([256, 256], 64, 1000, block_size=32, gamma=0.98),
}
# Stable-Baselines3's default sizes and learning rate, untuned.
SB3_OVERRIDES = {"block_size": 25, "exploration_noise": 0.2, "buffer_size": 100_000}
MAZE_PEERS = {
    "sb3-default": define_settings([400, 300], 256, 1000, hindsight=True, **SB3_OVERRIDES)
}
IMAGE_PEERS = {"sb3-default": define_settings([256, 256], 256, 1000, **SB3_OVERRIDES)}


class Task(NamedTuple):
    env: str
    threshold: float
    peers: dict = MUJOCO_PEERS
    eval_interval: int = 5120  # a multiple of the peers' block_size
    episode_count: int = 5
    env_kwargs: dict | None = None
    hindsight: bool = False


TASKS = {
    "pendulum": Task("Pendulum-v1", -200, PENDULUM_PEERS, 256, 20),
    "hopper": Task("Hopper-v5", 3000),
    "walker2d": Task("Walker2d-v5", 3500),
    "halfcheetah": Task("HalfCheetah-v5", 8000),
    "ant": Task("Ant-v5", 4000),
    "humanoid": Task("Humanoid-v5", 5000),
    # An episode ends at the goal with a reward of 1, so the mean return is the success rate.
    "maze": Task(
        "gymnasium_robotics:PointMaze_UMaze-v3",
        0.9,
        MAZE_PEERS,
        1000,
        20,
        env_kwargs={"continuing_task": False},
        hindsight=True,
    ),
    "images": Task("benchmarks/synthetic_envs.py:PointImageEnv", -4, IMAGE_PEERS, 1000, 20),
}
DEFAULT_TASKS = ["pendulum", "hopper", "walker2d", "halfcheetah", "ant"]


def create_job(task, library, seed, settings):
    names = ("env", "env_kwargs", "eval_interval", "episode_count")
    job = {name: getattr(task, name) for name in names}
    return job | {"library": library, "seed": seed, "settings": settings}


def create_stop_criterion(threshold, timeout, continue_factor=1):
    def should_stop(points):
        seconds = find_threshold_point(points, threshold).seconds
        return points[-1].seconds >= (timeout if math.isinf(seconds) else continue_factor * seconds)

    return should_stop


def compute_median_seconds(curves, threshold):
    """Return the median time to `threshold`, and whether it is only a lower bound."""
    seconds = [find_threshold_point(curve, threshold).seconds for curve in curves]
    bounds = [min(value, curve[-1].seconds) for value, curve in zip(seconds, curves, strict=True)]
    median = statistics.median(bounds)
    return median, median < statistics.median(seconds)


def format_result(curve, threshold):
    point = find_threshold_point(curve, threshold)
    if math.isinf(point.seconds):
        best_return = max(point.mean_return for point in curve)
        return f"not in {curve[-1].seconds:,.1f} s (best return {best_return:,.5g})"
    return f"{point.seconds:,.1f} s ({point.steps:,} steps)"


def run_task(name, arguments):
    """Print one row per contestant, and return {contestant: [curve of each seed]}."""
    task, seeds = TASKS[name], arguments.seeds

    def print_result(contestant, curves, speedup=""):
        results = "; ".join(format_result(curve, task.threshold) for curve in curves)
        final_returns = "; ".join(f"{curve[-1].mean_return:,.5g}" for curve in curves)
        print_row([f"{name} to {task.threshold:,}", contestant, results, final_returns, speedup])

    should_stop = create_stop_criterion(
        task.threshold, arguments.timeout, arguments.continue_factor
    )
    jobs = [create_job(task, "td3", seed, {"hindsight": task.hindsight}) for seed in seeds]
    panel = {"td3": [record_curve(job, should_stop) for job in jobs]}
    print_result("td3", panel["td3"])
    td3_seconds, td3_timed_out = compute_median_seconds(panel["td3"], task.threshold)
    should_stop = create_stop_criterion(task.threshold, arguments.peer_factor * td3_seconds)

    def add_contestant(contestant, curves):
        panel[contestant] = curves
        seconds, is_lower_bound = compute_median_seconds(curves, task.threshold)
        speedup = f"{'at least ' if is_lower_bound else ''}{seconds / td3_seconds:.2f}"
        print_result(contestant, curves, "td3 timed out" if td3_timed_out else speedup)

    if source := arguments.release_source:
        curves = [record_curve(job, should_stop, source_directory=source) for job in jobs]
        add_contestant("release", curves)
    for peer, settings in task.peers.items():
        library = peer.partition("-")[0]
        if arguments.against is not None and not {peer, library} & set(arguments.against):
            continue
        python = install_peers(arguments.peers)
        jobs = [create_job(task, library, seed, settings) for seed in seeds]
        with start_training(jobs[0], python):  # fills the compilation and bytecode caches
            pass
        add_contestant(peer, [record_curve(job, should_stop, python) for job in jobs])
    return panel


def main():
    peer_names = {name for task in TASKS.values() for name in task.peers}
    peer_names |= {name.partition("-")[0] for name in peer_names}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tasks", nargs="*", choices=list(TASKS), help=f"default: {' '.join(DEFAULT_TASKS)}")
    add("--seeds", type=int, nargs="+", default=[107, 108, 109])
    add("--against", nargs="*", choices=sorted(peer_names), help="default: all of each task")
    add("--timeout", type=float, default=900, help="seconds for each run of td3")
    add("--peer-factor", type=float, default=10, help="a peer's timeout over td3's median time")
    add("--continue-factor", type=float, default=2, help="td3's total time over time to threshold")
    add("--plot", type=Path, default=Path("runs/time_to_threshold.png"))
    add_peers_argument(parser)
    add_release_argument(parser)
    arguments = parser.parse_args()

    print_table(["Task", "", "Time to threshold, by seed", "Final return", "Median speedup of td3"])
    panels = {name: run_task(name, arguments) for name in arguments.tasks or DEFAULT_TASKS}
    plot_curves(arguments.plot, panels, {name: TASKS[name].threshold for name in panels})


if __name__ == "__main__":
    main()
