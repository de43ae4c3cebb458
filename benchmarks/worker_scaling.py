"""Steps per second with an I/O-bound simulator, by the number of environment workers.

    python benchmarks/worker_scaling.py [--ray HOST:PORT] [--step-seconds 0.05] [--workers 1 4 16]

The default preset is updating throughout. Startup and evaluation are not timed.
"""

import argparse
import contextlib
from functools import partial

import synthetic_envs
from tables import print_row, print_table
from timing import measure_seconds

import td3


def measure_rate(worker_count, arguments):
    name = f"{synthetic_envs.__file__}:SleepingPendulum"
    kwargs, address = {"step_seconds": arguments.step_seconds}, arguments.ray
    settings = {"n_envs": worker_count, "subprocesses": True, "learning_starts": 0}
    with (
        td3.on_cluster(name, address, kwargs) if address else contextlib.nullcontext(name) as env,
        contextlib.closing(td3.TD3(env, env_kwargs=kwargs, eval_episodes=0, **settings)) as agent,
    ):
        agent.learn(128)  # compiles the update
        start_step = agent.steps
        seconds = measure_seconds(partial(agent.learn, 10**9, max_minutes=arguments.seconds / 60))
        return (agent.steps - start_step) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", help="the cluster's address; default: local subprocesses")
    parser.add_argument("--step-seconds", type=float, default=0.05)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--seconds", type=float, default=8, help="duration of each measurement")
    arguments = parser.parse_args()
    print_table(["Workers", "Steps/s", "Speedup over the first row"])
    rates = []
    for worker_count in arguments.workers:
        rates.append(measure_rate(worker_count, arguments))
        print_row([str(worker_count), f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.1f}"])


if __name__ == "__main__":
    main()
