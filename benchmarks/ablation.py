"""A fractional factorial ablation of the default preset on small tasks.

    python benchmarks/ablation.py [TASK ...]

Each task has 16 runs, and each component is removed in eight of them, in an orthogonal design
(Plackett and Burman 1946). Every run therefore contributes to the effect of every component. The
design confounds an effect with interactions, so each task assigns its columns differently.

A run's score is the mean of all its evaluations, which rewards both fast and stable learning. An
effect is the mean rank of the runs with a component, less that of the runs without it. An
interrupted benchmark resumes.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from scipy.linalg import hadamard
from scipy.stats import rankdata
from suite import create_job, exit_if_runs_failed, run_missing_jobs
from tables import print_table

RUN_COUNT = 16
TASK_STEPS = {
    "storage": 12_000,
    "building": 12_000,
    "reactor": 12_000,
    "servo": 12_000,
    "tanks": 12_000,
    "mountain-car": 15_000,
    "hopper": 30_000,
}
REMOVALS = {  # for each component, the settings that remove it
    "N-step returns": {"n_steps": 1},
    "Their cut at noisy actions": {"n_steps_max_noise": 0.0},
    "Pink noise": {"noise_kind": "gaussian"},
    "A noise scale per episode": {"max_exploration_noise": 0.0},
    "Correlated warm-up": {"warm_up_noise": 0.0},
    "Recency": {"recency": 0.0},
    "Action and value gains": {"action_gain": 1.0, "value_gain": 1.0},
    "LayerNorm": {"layer_norm": False},
    "PAL": {"critic_loss": "squared"},
    "Hard target updates": {"tau": 0.015, "sync_every": 0},
    "Saturation penalty": {"saturation_penalty": 0.0},
    "Pre-tanh penalty": {"pre_tanh_penalty": 0.0},
    "Mean of the critics": {"actor_climbs": "first"},
    "Weight averaging": {"policy_averaging": 0.0},
}


def create_design(task_name):
    """Return [run, component]: 1 where the run has the component, and -1 where it does not."""
    rng = np.random.default_rng(list(task_name.encode()))
    columns = rng.permutation(hadamard(RUN_COUNT)[:, 1:], axis=1)[:, : len(REMOVALS)]
    return columns * rng.choice([-1, 1], len(REMOVALS))


def measure_effects(task_name, output_path):
    design, jobs = create_design(task_name), []
    for seed, levels in enumerate(design):
        removals = [x for x, level in zip(REMOVALS.values(), levels, strict=True) if level < 0]
        settings = {name: value for removal in removals for name, value in removal.items()}
        jobs.append(create_job(task_name, seed, settings, TASK_STEPS[task_name]))
    results = run_missing_jobs(jobs, output_path)
    exit_if_runs_failed(jobs, results)
    scores = [statistics.fmean(point[2] for point in result["curve"]) for result in results]
    return rankdata(scores) @ design / (RUN_COUNT / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=list(TASK_STEPS))
    parser.add_argument("--output", type=Path, default=Path("runs/ablation.jsonl"))
    arguments = parser.parse_args()
    task_names = arguments.tasks or list(TASK_STEPS)
    effects = np.transpose([measure_effects(name, arguments.output) for name in task_names])
    rows = [
        [name, *(f"{effect:+.1f}" for effect in (*row, row.mean()))]
        for name, row in zip(REMOVALS, effects, strict=True)
    ]
    print_table(["Component", *task_names, "Mean"], rows)
    std = np.sqrt((RUN_COUNT + 1) / 3)  # of an effect, if the ranks are a random permutation
    print(f"\nBy chance: ±{std:.1f} on one task, and ±{std / len(task_names) ** 0.5:.1f} on all.")


if __name__ == "__main__":
    main()
