"""The speed of the compiled loop on JAX Pendulum, on JAX's default device.

    python benchmarks/compiled_loop.py wide seeds    # on a GPU
    python benchmarks/compiled_loop.py wide rejax    # on a CPU

wide:  1,024 environments, batch 8,192, 512-512 networks and two updates per vector step, against
       single_file_td3.py.
seeds: the whole `td3 train` command with the default preset, for 32 seeds and for one.
rejax: one environment, batch 256, 64-64 networks and one update per step, against Rejax's TD3, for
       one seed and for 16 under vmap.

Rates exclude compilation and evaluation. The times of `seeds` include everything.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from compiled_loop_worker import ENV
from tables import format_value, print_rates, print_table
from timing import measure_rounds, measure_seconds
from workers import SOURCE_DIRECTORY, Worker, add_peers_argument, install_peers

ENVIRON = {
    "PYTHONPATH": os.pathsep.join([str(SOURCE_DIRECTORY), os.environ.get("PYTHONPATH", "")]),
    "KERAS_BACKEND": "jax",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
WIDE_WORK = {"env_count": 1024, "update_count": 2, "batch_size": 8192, "hidden_sizes": [512, 512]}
NARROW_WORK = {"env_count": 1, "update_count": 1, "batch_size": 256, "hidden_sizes": [64, 64]}


def compare_rates(pythons, work, arguments, title):
    """Start each library with its Python, and measure them in turns."""

    def start_worker(library):
        job = work | {"library": library}
        return Worker("compiled_loop_worker.py", job, pythons[library], ENVIRON)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        started = map(stack.enter_context, threads.map(start_worker, pythons))
        workers = dict(zip(pythons, started, strict=True))
        rates = measure_rounds(
            workers, lambda name: workers[name].send_request(arguments.seconds), arguments.rounds
        )
    print_rates(rates, f"Steps per second, {title}")


def measure_wide(arguments):
    pythons = dict.fromkeys(["td3", "single file"], sys.executable)
    for precision in arguments.precisions:
        work = WIDE_WORK | {"seed_count": 1, "precision": precision, "buffer_size": 1_000_000}
        compare_rates(pythons, work, arguments, precision)


def measure_rejax(arguments):
    pythons = {"td3": sys.executable, "Rejax": install_peers(arguments.peers, "rejax.txt")}
    for seed_count, buffer_size in product(arguments.rejax_seeds, arguments.rejax_buffer_sizes):
        work = NARROW_WORK | {"seed_count": seed_count, "actor_climbs": "mean"}
        title = f"{seed_count} seed(s), buffer of {buffer_size:,}"
        compare_rates(pythons, work | {"buffer_size": buffer_size}, arguments, title)


def measure_seeds(arguments):
    rows = []
    for seed_count in (1, arguments.seeds):
        with tempfile.TemporaryDirectory() as directory:
            flags = ["--steps", str(arguments.steps), "--out", directory]
            if seed_count > 1:
                flags += ["--seeds", f"0-{seed_count - 1}", "--vmap-seeds", "always"]
            command = [sys.executable, "-m", "td3", "train", ENV, *flags]
            run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
            seconds = measure_seconds(partial(run, command, env=os.environ | ENVIRON))
            runs = [
                [json.loads(line) for line in file.read_text().splitlines()]
                for file in Path(directory).rglob("metrics.jsonl")
            ]
        steady_seconds = runs[0][-1]["seconds"] - runs[0][1]["seconds"]
        returns = [records[-1]["eval/return"] for records in runs]
        rows.append([seed_count, seconds, steady_seconds, min(returns), max(returns)])
    rows.append(["Ratio", rows[1][1] / rows[0][1], rows[1][2] / rows[0][2]])
    print_table(
        ["Seeds", "Seconds", "Seconds after step 2,000", "Worst final return", "Best"],
        [[str(label), *map(format_value, values)] for label, *values in rows],
    )


def main():
    benchmarks = {"wide": measure_wide, "seeds": measure_seeds, "rejax": measure_rejax}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each turn")
    parser.add_argument("--precisions", nargs="+", choices=["float32", "tf32"], default=["float32"])
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--steps", type=int, default=20_000, help="of each run of `seeds`")
    parser.add_argument("--rejax-seeds", type=int, nargs="+", default=[1, 16])
    parser.add_argument(
        "--rejax-buffer-sizes",
        type=int,
        nargs="+",
        default=[131_072, 10_000],
        help="for both libraries. The first is Rejax's default, and a smaller one speeds it up",
    )
    add_peers_argument(parser, ".venv-rejax")
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        benchmarks[name](arguments)


if __name__ == "__main__":
    main()
