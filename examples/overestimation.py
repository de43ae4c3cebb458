"""Overestimation bias of the critics in DDPG, in TD3, and in TD3 without each of its mechanisms.

    python examples/overestimation.py [--env Hopper-v5] [--steps 30000] [--seeds 3]

The seeds run in parallel. An interrupted experiment resumes when the command is repeated.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import td3

VARIANTS = {
    "DDPG": ("ddpg", {}),
    "TD3": ("td3", {}),
    "TD3, one critic": ("td3", {"n_critics": 1}),
    "TD3, no delay": ("td3", {"policy_delay": 1}),
    "TD3, no smoothing": ("td3", {"target_policy_noise": 0.0}),
}
# Small networks and a large tau show the bias in minutes. The paper's settings take hours.
SMALL_SETTINGS = {
    "hidden_sizes": (64, 64),
    "batch_size": 64,
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "tau": 0.02,
    "learning_starts": 1000,
    "xla": True,
}


def read_evaluations(run_directory):
    """Return (step, return, overestimation bias) for each evaluation of a run."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [
        (
            record["step"],
            record["eval/return"],
            record["eval/estimated_value"] - record["eval/actual_value"],
        )
        for record in records
        if "eval/return" in record
    ]


def train_variant(name, arguments):
    """Train all seeds of a variant, and return their evaluations as [seed, evaluation, 3]."""
    preset, overrides = VARIANTS[name]
    group_directory = arguments.out / name.replace(",", "").replace(" ", "-").lower()
    settings = SMALL_SETTINGS | overrides | {"eval_every": arguments.steps // 15}
    if group_directory.exists():
        runs = td3.resume_seeds(group_directory)
    else:
        runs = td3.train_seeds(
            arguments.env,
            range(arguments.seeds),
            group_directory,
            arguments.steps,
            preset,
            **settings,
        )
    return np.array([read_evaluations(run) for run in runs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/overestimation"))
    arguments = parser.parse_args()

    figure, (bias_axes, return_axes) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    print("| Variant | Overestimation bias, by seed | Return, by seed |\n| --- | --- | --- |")
    for name in VARIANTS:
        steps, returns, biases = np.moveaxis(train_variant(name, arguments), -1, 0)
        cells = [name]
        for axes, values in ((bias_axes, biases), (return_axes, returns)):
            (line,) = axes.plot(steps[0], values.mean(axis=0), label=name)
            lower, upper = values.min(axis=0), values.max(axis=0)
            axes.fill_between(steps[0], lower, upper, color=line.get_color(), alpha=0.12, lw=0)
            second_half_means = values[:, values.shape[1] // 2 :].mean(axis=1)
            cells.append(", ".join(f"{mean:.0f}" for mean in second_half_means))
        print(f"| {' | '.join(cells)} |", flush=True)
    bias_axes.axhline(0, color="black", lw=0.8)
    bias_axes.set(xlabel="steps", title="Estimated Q-value minus discounted return")
    return_axes.set(xlabel="steps", title="Evaluation return")
    bias_axes.legend(frameon=False)
    figure.suptitle(f"{arguments.env}: mean and range of {arguments.seeds} seeds")
    figure.savefig(arguments.out / "overestimation.png", dpi=110)


if __name__ == "__main__":
    main()
