"""Returns and CPU time per update of the default preset on images, with and without random shifts.

    python benchmarks/augmentation.py [--seeds 0 1 2] [--tasks changing changing-short fixed]

A return is the mean of 20 test episodes, whose backgrounds the agent has not seen. Zero actions
return about -15.
"""

import argparse
import itertools
import time

from synthetic_envs import ChangingBackgroundEnv, PointImageEnv
from tables import format_value, print_row, print_table

import td3

EVAL_STEPS = (1500, 2000, 2500)
TASKS = {  # name: (environment, settings)
    "changing": (ChangingBackgroundEnv, {}),
    # The updates start after 20 backgrounds instead of 50.
    "changing-short": (ChangingBackgroundEnv, {"learning_starts": 400, "batch_size": 32}),
    "fixed": (PointImageEnv, {}),
}


def measure_run(env, seed, **settings):
    """Return the mean return at each of `EVAL_STEPS`, and the CPU seconds per update."""
    agent = td3.TD3(env, seed=seed, eval_episodes=0, **settings).learn(EVAL_STEPS[0])
    returns, cpu_seconds, first_update = (
        [td3.evaluate(agent, env, 20).mean_return],
        0,
        agent.updates,
    )
    for step in EVAL_STEPS[1:]:
        start_time = time.process_time()
        agent.learn(step - agent.steps)
        cpu_seconds += time.process_time() - start_time
        returns.append(td3.evaluate(agent, env, 20).mean_return)
    return returns, cpu_seconds / (agent.updates - first_update)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    arguments = parser.parse_args()

    steps = [f"Return at {step:,}" for step in EVAL_STEPS]
    print_table(["Task", "Seed", "Shifts", *steps, "CPU ms per update"])
    variants = {"on": {}, "off": {"random_shift": 0}}
    for task, seed, variant in itertools.product(arguments.tasks, arguments.seeds, variants):
        env, settings = TASKS[task]
        returns, seconds = measure_run(env, seed, **settings, **variants[variant])
        print_row([task, str(seed), variant, *map(format_value, [*returns, 1000 * seconds])])


if __name__ == "__main__":
    main()
