"""Updates per second of TD3+BC, against d3rlpy's.

    python -m venv d3rlpy-env && d3rlpy-env/bin/pip install d3rlpy==2.8.1
    python benchmarks/offline_throughput.py d3rlpy-env/bin/python

Both train two critics and an actor in float32, with a policy delay of 2 and standardized
observations, on random transitions of Hopper's dimensions. Sampling is included. d3rlpy needs its
own environment, because it pins an older Gymnasium.
"""

import argparse
import contextlib
import os
from pathlib import Path

import numpy as np
from tables import print_rates
from timing import measure_rounds
from workers import Worker, create_td3_environ

DATASET = Path("runs/offline/throughput.npz")
ROW_COUNT, EPISODE_LENGTH = 100_000, 500


def write_dataset():
    rng = np.random.default_rng(0)
    DATASET.parent.mkdir(parents=True, exist_ok=True)
    np.savez(
        DATASET,
        observations=rng.standard_normal((ROW_COUNT, 11), np.float32),
        actions=rng.uniform(-1, 1, (ROW_COUNT, 3)).astype(np.float32),
        rewards=rng.standard_normal(ROW_COUNT, np.float32),
        terminals=np.arange(1, ROW_COUNT + 1) % EPISODE_LENGTH == 0,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has d3rlpy")
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[256, 256])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=2, help="duration of each turn")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    write_dataset()
    job = {
        "path": str(DATASET),
        "hidden_sizes": arguments.hidden_sizes,
        "batch_size": arguments.batch_size,
    }
    script = "offline_throughput_worker.py"
    with contextlib.ExitStack() as stack:
        workers = {"td3": stack.enter_context(Worker(script, job, environ=create_td3_environ()))}
        for count in sorted({1, len(os.sched_getaffinity(0))}):
            worker = Worker(script, job | {"torch_thread_count": count}, arguments.python)
            workers[f"d3rlpy, {count} threads"] = stack.enter_context(worker)
        rates = measure_rounds(
            workers, lambda name: workers[name].send_request(arguments.seconds), arguments.rounds
        )
    print_rates(rates, "Updates/s")


if __name__ == "__main__":
    main()
