"""The --time-column and --reward-function options of `td3 train`."""

from pathlib import Path

import pytest
from helpers import get_replay_columns

from td3 import TD3

pytestmark = pytest.mark.usefixtures("working_directory")

REVERSED_LOG = """\
time,day,clock,obs,action,reward
4,2026-01-02,00:00,3,0,30
3,2026-01-01,23:00,2,1,20
2,2026-01-01,22:00,1,0,10
1,2026-01-01,21:00,0,1,0
"""
REWARDS_SOURCE = """\
def compute_reward(observation, action, next_observation):
    return 100 * next_observation[:, 0] + action[:, 0]

def return_scalar(observation, action, next_observation):
    return 1.0
"""


@pytest.fixture
def train_on_log(run_cli):
    Path("log.csv").write_text(REVERSED_LOG)
    Path("rewards.py").write_text(REWARDS_SOURCE)
    return lambda *flags: run_cli("train", "--dataset=log.csv", "--steps=0", "--out=run", *flags)


@pytest.mark.parametrize(
    ("flags", "expected_rewards"),
    [
        ([], [0, 10, 20]),
        (["--time-column", "day", "clock"], [0, 10, 20]),
        (["--time-column", ""], [30, 20, 10]),
        (["--reward-function", "rewards.py:compute_reward"], [101, 200, 301]),
    ],
)
def test_flags_determine_stored_rewards(flags, expected_rewards, train_on_log):
    exit_status, _, stderr = train_on_log(*flags)
    assert exit_status == 0, stderr
    assert get_replay_columns(TD3.load("run"))["reward"].tolist() == expected_rewards


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--time-column", "clok"], "clock"),
        (["--reward-function", "compute_reward"], "FILE.py:NAME"),
        (["--reward-function", "rewards.py:compute_rewad"], "Did you mean 'compute_reward'"),
        (["--reward-function", "rewards.py:return_scalar"], "returned shape ()"),
        (["--reward-function", "rewards.py:compute_reward", "--reward-column=reward"], "not both"),
    ],
)
def test_invalid_flag_gives_error_and_no_run(flags, expected_message, train_on_log):
    exit_status, _, stderr = train_on_log(*flags)
    assert exit_status == 1 and expected_message in stderr and not Path("run").exists()
