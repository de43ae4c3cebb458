"""`td3 check`: its findings, and the commands that it suggests."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from envs import RawUnitsEnv
from helpers import format_cli_flags

from td3 import TD3
from td3.envs import checker

pytestmark = pytest.mark.usefixtures("working_directory")

SLOW_ENVS_SOURCE = """\
import time
import gymnasium
import envs

class SlowMixin:
    def step(self, action):
        time.sleep(DELAY)
        return super().step(action)

class RawUnits(SlowMixin, envs.RawUnitsEnv): ...
class Singleton(SlowMixin, envs.SingletonEnv): ...
def create_vector_env(): return gymnasium.vector.SyncVectorEnv([RawUnits] * 3)
"""


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    """Shortens the rollout, and starts 2 workers instead of 16."""
    monkeypatch.setattr(checker, "ROLLOUT_SECONDS", 0.5)
    monkeypatch.setattr(checker, "IO_BOUND_ENV_COUNT", 2)


def write_slow_envs(delay):
    Path("slow envs.py").write_text(SLOW_ENVS_SOURCE.replace("DELAY", str(delay)))


@pytest.mark.parametrize(
    ("env", "kwargs", "expected_status", "expected_phrases"),
    [
        (
            "envs.py:NonCompliantEnv",
            {},
            0,
            ["outside the observation space", "looks like a time limit", "self.np_random"],
        ),
        ("envs.py:ConstantRewardEnv", {"length": -1}, 0, ["No episode ended", "reward was 1"]),
        (
            "envs.py:FaultInjectionEnv",
            {"fault": "observation", "fault_step": 9},
            1,
            ["Step 9", "observation[0] is nan"],
        ),
        ("envs.py:LegacyStepEnv", {}, 1, ["old Gym API"]),
        ("CartPole-v1", {}, 1, ["continuous actions"]),
    ],
)
def test_check_reports_each_fault(env, kwargs, expected_status, expected_phrases, run_cli):
    exit_status, stdout, _ = run_cli("check", env, "--env-kwargs", json.dumps(kwargs))
    assert exit_status == expected_status
    assert [phrase for phrase in expected_phrases if phrase not in stdout] == []


@pytest.mark.parametrize("env", ["Pendulum-v1", "envs.py:NestedSpacesEnv"])
def test_check_has_no_warning_for_valid_env(env, run_cli):
    exit_status, stdout, _ = run_cli("check", env)
    assert exit_status == 0 and "warning" not in stdout and "td3 train" in stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs", "delay", "expected_flags"),
    [
        ("RawUnits", {"reward_unit": 5}, 0.002, "--preset default --n-envs 2 --subprocesses true"),
        ("RawUnits", {}, 0.03, "--preset td7 --n-envs 2 --subprocesses true"),
        ("Singleton", {"length": 2}, 0.03, "--preset td7 --n-envs 1 --normalize"),
        ("create_vector_env", {}, 0.03, "--preset td7 --n-envs 3 --normalize"),
    ],
)
def test_suggested_command_runs_as_printed(name, kwargs, delay, expected_flags, run_cli):
    write_slow_envs(delay)
    stdout = run_cli("check", f"slow envs.py:{name}", "--env-kwargs", json.dumps(kwargs))[1]
    assert expected_flags in stdout
    flags_in_warnings = re.findall(r"--[\w-]+ [\w.]*\w", stdout.partition("Suggested")[0])
    _, *arguments = shlex.split(" ".join([stdout.splitlines()[-1], *flags_in_warnings]))
    exit_status, _, stderr = run_cli(*arguments, "--steps", 6, "--eval-episodes", 0)
    assert exit_status == 0, stderr


@pytest.mark.slow
def test_suggested_settings_learn_slow_env_in_raw_units(run_cli):
    write_slow_envs(0.03)
    stdout = run_cli("check", "slow envs.py:RawUnits", "--env-kwargs", '{"reward_unit": 5e3}')[1]
    write_slow_envs(0)
    small_networks = {"hidden_sizes": "32,32", "embedding_size": 16, "batch_size": 32}
    flags = format_cli_flags(small_networks | {"steps": 4000, "out": "run"})
    assert run_cli(*shlex.split(stdout.splitlines()[-1])[1:], *flags)[0] == 0
    agent, env = TD3.load("run"), RawUnitsEnv()
    errors = [env.compute_error(agent.predict(env.reset(seed=seed)[0])[0]) for seed in range(30)]
    assert agent.state.preset == "td7" and np.abs(errors).mean() < 0.04
