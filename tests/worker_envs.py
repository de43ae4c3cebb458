"""Environments for the tests of workers. Most affect the process that runs them."""

import contextlib
import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

from envs import ConstantRewardEnv


class LinearRewardEnv(ConstantRewardEnv):
    """One-step episodes whose reward is the action, so the optimal return is 1."""

    def step(self, action):
        return self.observe(), float(action[0]), True, False, {}


class ChdirEnv(ConstantRewardEnv):
    """Changes the current directory, as simulator wrappers do."""

    def __init__(self, directory):
        super().__init__()
        os.chdir(directory)


class ProcessFaultEnv(ConstantRewardEnv):
    """Ends or blocks its process in the first call of `step`."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "os_exit":
            os._exit(0)
        if self.fault == "sys_exit":
            sys.exit(0)
        simulator = subprocess.Popen(["sleep", "600"])
        Path("pids.tmp").write_text(json.dumps([os.getpid(), simulator.pid]))
        Path("pids.tmp").rename("pids.json")
        while True:
            ctypes.PyDLL(None).system(b"sleep 600")  # Holds the GIL, and continues after SIGTERM.


class SimulatorEnv(ConstantRewardEnv):
    """Starts a simulator process, and writes its id to simulator.pid."""

    def __init__(self, terminates_simulator=True):
        super().__init__(length=-1)
        self.simulator = subprocess.Popen(["sleep", "600"])
        self.terminates_simulator = terminates_simulator
        Path("simulator.pid").write_text(str(self.simulator.pid))

    def close(self):
        if self.terminates_simulator:
            self.simulator.terminate()
            self.simulator.wait()
            Path("terminated").touch()


class BlockingEnv(SimulatorEnv):
    """Creates the file `blocked` in its eighth step, and never returns from that step."""

    def __init__(self, location):
        super().__init__()
        self.location = location

    def step(self, action):
        if self.step_number == 7:
            Path("blocked").touch()
            if self.location == "python":
                time.sleep(600)
            # Locking a mutex twice deadlocks, and signals do not interrupt it.
            libc = (ctypes.PyDLL if self.location == "native_with_gil" else ctypes.CDLL)(None)
            mutex = ctypes.create_string_buffer(128)
            libc.pthread_mutex_init(mutex, None)
            for _ in range(2):
                libc.pthread_mutex_lock(mutex)
        return super().step(action)


class ProcessStateEnv(ConstantRewardEnv):
    """Writes its CPU affinity and the stop signals that it ignores, which children inherit."""

    def close(self):
        if not hasattr(self, "step_number"):  # The parent's instance, which is never reset.
            return
        stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        ignored = [number for number in stop_signals if signal.getsignal(number) == signal.SIG_IGN]
        state = {"cpu_ids": sorted(os.sched_getaffinity(0)), "ignored": ignored}
        Path(f"state-{os.getpid()}.json").write_text(json.dumps(state))


class WarningEnv(ConstantRewardEnv):
    def reset(self, *, seed=None, options=None):
        if not hasattr(self, "step_number"):
            warnings.warn("solver tolerance exceeded", stacklevel=1)
            logging.getLogger("td3").warning("sensor is stale")
        return super().reset(seed=seed)


def exit_during_construction():
    sys.exit(0)


class LateCrashEnv(LinearRewardEnv):
    """The first process to take 150 steps while `trigger_file` exists removes it and exits."""

    def __init__(self, trigger_file):
        super().__init__()
        self.trigger_file, self.total_step_count = Path(trigger_file), 0

    def step(self, action):
        self.total_step_count += 1
        if self.total_step_count == 150:
            with contextlib.suppress(FileNotFoundError):
                self.trigger_file.unlink()
                os._exit(3)
        return super().step(action)
