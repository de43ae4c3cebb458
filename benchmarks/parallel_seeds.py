"""Total steps per second of `td3 train --seeds`, with one seed per core, against one pinned run.

    python benchmarks/parallel_seeds.py [--against rltools sbx] [--hidden-sizes 64 64]

Every run does reference TD3 on HalfCheetah-v5, and is timed from process start to exit. A peer has
one pinned run per core. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

from learning_curves import start_training
from tables import print_rates
from throughput import CORE_COUNT, PEER_OPTIONS
from throughput_worker import RANDOM_STEPS
from timing import measure_rounds, measure_seconds
from workers import (
    SOURCE_DIRECTORY,
    add_peers_argument,
    add_release_argument,
    create_td3_environ,
    install_peers,
    map_on_pinned_cores,
)

ENV = "HalfCheetah-v5"


def train_td3(arguments, source_directory, seed_count=1):
    with tempfile.TemporaryDirectory() as directory:
        flags = {
            "--preset": ["td3"],
            "--hidden-sizes": arguments.hidden_sizes,
            "--batch-size": [arguments.batch_size],
            "--steps": [RANDOM_STEPS + arguments.steps],
            "--learning-starts": [RANDOM_STEPS],
            "--eval-episodes": [0],
            "--out": [f"{directory}/run"],
        }
        if seed_count > 1:
            flags["--seeds"] = [f"0-{seed_count - 1}"]
        words = [str(word) for flag, values in flags.items() for word in (flag, *values)]
        subprocess.run(
            [sys.executable, "-m", "td3", "train", ENV, *words],
            env=os.environ | create_td3_environ(source_directory),
            stdout=subprocess.DEVNULL,
            check=True,
        )


def train_peer(arguments, library, steps):
    settings = PEER_OPTIONS[library][0] | {"learning_starts": RANDOM_STEPS}
    settings |= {"hidden_sizes": arguments.hidden_sizes, "batch_size": arguments.batch_size}
    job = {"library": library, "env": ENV, "seed": 0, "settings": settings, "episode_count": 1}
    python = install_peers(arguments.peers)
    with start_training(job | {"eval_interval": RANDOM_STEPS + steps}, python) as worker:
        worker.send_request()


def run_pinned(train, run_count):
    map_on_pinned_cores(lambda _: train(), range(run_count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8192, help="steps with updates in each run")
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[256, 256])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=list(PEER_OPTIONS), default=[])
    add_peers_argument(parser)
    add_release_argument(parser)
    arguments = parser.parse_args()

    contestants = {}  # name: (run count, function)
    for name, source in {"td3": SOURCE_DIRECTORY, "release": arguments.release_source}.items():
        if source:
            train = partial(train_td3, arguments, source)
            contestants[f"{name} --seeds"] = CORE_COUNT, partial(train, CORE_COUNT)
            contestants[f"{name}, one run on one core"] = 1, partial(run_pinned, train, 1)
    for library in arguments.against:
        train_peer(arguments, library, 0)  # fills the compilation and bytecode caches
        train = partial(train_peer, arguments, library, arguments.steps)
        run_all = partial(run_pinned, train, CORE_COUNT)
        contestants[f"{library}, one run per core"] = CORE_COUNT, run_all

    def measure_rate(name):
        run_count, train = contestants[name]
        return run_count * arguments.steps / measure_seconds(train)

    print_rates(measure_rounds(contestants, measure_rate, arguments.rounds), "Total steps/s")


if __name__ == "__main__":
    main()
