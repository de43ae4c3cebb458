"""Total steps per second of `td3 train --seeds` on a host environment, with and without vmap_seeds.

    python benchmarks/vectorized_seeds.py [--env Pendulum-v1] [--preset default] [--seed-count 16]

Every run uses JAX, and is timed from process start to exit, with compilation and no evaluation.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time

from tables import format_value, print_row, print_table

LEARNING_STARTS = 1000
# name: (vmap_seeds, environment variables)
VARIANTS = {
    "vectorized": ("always", {}),
    "processes": ("never", {}),
    "cpu-processes": ("never", {"JAX_PLATFORMS": "cpu"}),
}


def measure_group(arguments, seed_count, vmap_seeds, variables):
    """Return the device that the command printed, and its wall-clock seconds."""
    with tempfile.TemporaryDirectory() as directory:
        flags = {
            "--preset": arguments.preset,
            "--seeds": f"0-{seed_count - 1}",
            "--vmap-seeds": vmap_seeds,
            "--steps": LEARNING_STARTS + arguments.steps,
            "--learning-starts": LEARNING_STARTS,
            "--eval-episodes": 0,
            "--out": f"{directory}/group",
        }
        words = [str(word) for flag_and_value in flags.items() for word in flag_and_value]
        start_time = time.perf_counter()
        stdout = subprocess.check_output(
            [sys.executable, "-m", "td3", "train", arguments.env, *words],
            env=os.environ | {"KERAS_BACKEND": "jax"} | variables,
            text=True,
        )
        return re.search("Device: (.*)", stdout)[1], time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--seed-count", type=int, default=16)
    parser.add_argument("--steps", type=int, default=15_000, help="steps with updates in each run")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    arguments = parser.parse_args()

    print_table(["Variant", "Seeds", "Device", "Seconds", "Total steps/s"])
    groups = [("processes", 1), *((name, arguments.seed_count) for name in arguments.variants)]
    for name, seed_count in groups:
        device, seconds = measure_group(arguments, seed_count, *VARIANTS[name])
        rate = seed_count * arguments.steps / seconds
        print_row([name, str(seed_count), device, format_value(seconds), format_value(rate)])


if __name__ == "__main__":
    main()
