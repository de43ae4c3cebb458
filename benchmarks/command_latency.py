"""Seconds to load, save, evaluate, report and export a run, by its number of transitions.

    python benchmarks/command_latency.py [TRANSITION_COUNT ...]

Each run has HalfCheetah-v5's dimensions and the default preset, with a trivial environment and few
updates. Commands are timed from process start.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import synthetic_envs
from tables import print_table
from timing import measure_seconds

import td3

ENV = f"{synthetic_envs.__file__}:TrivialEnv"
CHECKPOINT_STEPS = 70_000
C_TIMER = """
#include <stdio.h>
#include <time.h>
#include "policy.h"
int main(void) {
    float observation[policy_OBSERVATION_SIZE] = {0}, action[policy_ACTION_SIZE];
    clock_t start_time = clock();
    for (int call = 0; call < 100000; ++call) {
        policy_act(observation, action);
        observation[call % policy_OBSERVATION_SIZE] = action[call % policy_ACTION_SIZE];
    }
    printf("%.1f", 10.0 * (clock() - start_time) / CLOCKS_PER_SEC);
    return observation[0] > 9; /* uses the result, so that the loop is not optimized away */
}
"""


def time_call(function, *args):
    return f"{measure_seconds(function, *args):.2f} s"


def time_command(*words):
    command = [sys.executable, "-m", "td3", *map(str, words)]
    return time_call(subprocess.check_output, command)


def time_c_policy(directory):
    (directory / "timer.c").write_text(C_TIMER)
    command = ["cc", "-std=c99", "-O2", "timer.c", "-o", "timer", "-lm"]
    subprocess.run(command, cwd=directory, check=True)
    return subprocess.check_output([directory / "timer"], text=True) + " µs"


def measure_operations(transition_count, directory):
    """Yield (operation, formatted duration) for a new run in `directory`."""
    run, copy = directory / "run", directory / "copy"
    settings = {"updates_per_step": 0.001, "buffer_size": transition_count, "eval_episodes": 1}
    td3.TD3(ENV, **settings).learn(transition_count, out=run)
    yield "`td3 --help`", time_command("--help")
    yield "`TD3.load`", time_call(td3.TD3.load, run, ENV)
    agent = td3.TD3.load(run, ENV)
    yield "First `save`", time_call(agent.save, copy)
    agent.learn(CHECKPOINT_STEPS)
    yield f"`save` after {CHECKPOINT_STEPS:,} more steps", time_call(agent.save, copy)
    yield "`td3 eval`", time_command("eval", run, "--env", ENV)
    yield "`td3 resume --steps 1`", time_command("resume", copy, "--env", ENV, "--steps", 1)
    yield "`td3 report`", time_command("report", run, "--out", directory / "report.html")
    for name in ("policy.h", "policy.onnx", "policy.tflite"):
        yield f"`td3 export --out {name}`", time_command("export", run, "--out", directory / name)
    yield "One action in C, at `-O2`", time_c_policy(directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transition_counts", type=int, nargs="*", default=[100_000, 1_000_000])
    transition_counts, columns = parser.parse_args().transition_counts, []
    for transition_count in transition_counts:
        with tempfile.TemporaryDirectory(dir=".") as directory:
            columns.append(dict(measure_operations(transition_count, Path(directory).resolve())))
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table(["Transitions", *(f"{count:,}" for count in transition_counts)], rows)


if __name__ == "__main__":
    main()
