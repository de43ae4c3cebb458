"""`td3 check` suggests history for hidden state and dead time, and not for Markov plants."""

import re

import pytest
from control_envs import SwitchedTankEnv, TankEnv, create_pendulum_without_velocity
from helpers import ROOT

from td3 import check_env
from td3.envs import checker

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fixed_step_count(monkeypatch):
    """Ends the rollout after a number of steps, so that the result is independent of timing."""
    monkeypatch.setattr(checker, "ROLLOUT_SECONDS", 600)
    monkeypatch.setattr(checker.Config, "eval_max_steps", 2500)


def get_suggested_length(env, **env_kwargs):
    result = check_env(env, env_kwargs)
    assert result.passed
    match = re.search(r"--history-length (\d+)", result.flags)
    assert bool(match) == any("Hidden state" in finding.text for finding in result.findings)
    return match and int(match[1])


def test_hidden_velocity_needs_short_history():
    assert 2 <= get_suggested_length(create_pendulum_without_velocity) <= 4


@pytest.mark.parametrize(("env", "dead_time"), [(TankEnv, 5), (TankEnv, 12), (SwitchedTankEnv, 5)])
def test_suggested_length_covers_dead_time(env, dead_time):
    assert dead_time < get_suggested_length(env, dead_time=dead_time) <= dead_time + 2


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("Pendulum-v1", {}),
        ("HalfCheetah-v5", {}),
        ("Hopper-v5", {}),
        ("Walker2d-v5", {}),
        (f"{ROOT}/examples/reactor.py:Reactor", {}),
        (f"{ROOT}/examples/battery.py:Battery", {}),
        (SwitchedTankEnv, {}),
        (TankEnv, {"noise": 0.05}),
        (TankEnv, {"noise": 1.0}),
    ],
)
def test_markov_plant_needs_no_history(env, env_kwargs):
    assert get_suggested_length(env, **env_kwargs) is None
