"""Runs an exported C header in closed loop, on the episodes that `td3 eval` uses.

    td3 train examples/reactor.py:Reactor --out runs/reactor
    python examples/c_controller.py runs/reactor

`CController` also works as a baseline for any run, with controller.h in the current directory:

    td3 export RUN --out controller.h
    td3 eval RUN --baseline examples/c_controller.py:CController
"""

import ctypes
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from reactor import Reactor

from td3 import TD3, evaluate

EPISODE_COUNT, FIRST_SEED = 10, 1_000_000
FIRMWARE_SOURCE = """
#include "controller.h"
static controller_state state;
int get_action_size(void) { return controller_ACTION_SIZE; }
void reset(void) { controller_reset(&state); }
int step(const float *observation, float *action) {
    return controller_step(&state, observation, action);
}
"""


@functools.cache
def compile_firmware(header_directory):
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "firmware.c"), Path(directory, "firmware.so")
        source.write_text(FIRMWARE_SOURCE)
        flags = ["-std=c99", "-O2", "-shared", "-fPIC", "-I", header_directory]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


class CController:
    """Runs `header_directory`/controller.h, for Box observations and actions."""

    def __init__(self, header_directory="."):
        self.firmware = compile_firmware(Path(header_directory).resolve())

    def reset(self):
        self.firmware.reset()

    def __call__(self, observation):
        observation = np.ascontiguousarray(observation, np.float32)
        action = np.zeros(self.firmware.get_action_size(), np.float32)
        self.firmware.step(observation.ctypes, action.ctypes)
        return action


def compute_mean_return(header_directory):
    env, controller, total_reward = Reactor(), CController(header_directory), 0.0
    for seed in range(FIRST_SEED, FIRST_SEED + EPISODE_COUNT):
        observation, _ = env.reset(seed=seed)
        controller.reset()
        truncated = False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(controller(observation))
            total_reward += reward
    return total_reward / EPISODE_COUNT


if __name__ == "__main__":
    agent = TD3.load(sys.argv[1], best=True)
    with tempfile.TemporaryDirectory() as directory:
        print(agent.export(Path(directory, "controller.h")).summary)
        print(f"C controller: {compute_mean_return(directory):.3f}")
    print(f"td3 eval: {evaluate(agent, Reactor, EPISODE_COUNT).mean_return:.3f}")
