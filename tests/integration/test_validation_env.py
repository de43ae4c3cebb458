"""`eval_env` selects the best policy, in a run, after resuming, and in a group."""

import json
from pathlib import Path

import pytest
from envs import ConstantRewardEnv, StepCounterEnv
from helpers import SMALL_CONFIG, format_cli_flags

from td3 import TD3
from td3.analysis.comparison import resolve_run_env_factory
from td3.errors import EnvError

pytestmark = pytest.mark.slow

CONFIG = SMALL_CONFIG | {"eval_every": 10, "eval_episodes": 1}


def get_eval_returns(agent):
    return {record["eval/return"] for record in agent.metrics if "eval/return" in record}


@pytest.mark.parametrize(
    "options", [{"eval_env_kwargs": {"reward": 3}}, {"eval_env": ConstantRewardEnv(4, reward=3)}]
)
def test_evaluation_uses_the_validation_environment(options):
    agent = TD3(ConstantRewardEnv, env_kwargs={"length": 4}, **options, **CONFIG).learn(20)
    assert get_eval_returns(agent) == {12}
    assert set(agent.trainer.replay_buffer.reward[:20]) == {1}


def test_load_restores_the_validation_environment_or_asks_for_it(tmp_path):
    TD3(ConstantRewardEnv, eval_env_kwargs={"reward": 3}, **CONFIG).save(tmp_path / "named")
    assert get_eval_returns(TD3.load(tmp_path / "named", ConstantRewardEnv).learn(10)) == {15}

    eval_env = ConstantRewardEnv(reward=2)
    TD3(ConstantRewardEnv, eval_env=eval_env, **CONFIG).save(tmp_path / "instance")
    with pytest.raises(EnvError, match="Name it with eval_env"):
        TD3.load(tmp_path / "instance", ConstantRewardEnv)
    agent = TD3.load(tmp_path / "instance", ConstantRewardEnv, eval_env=eval_env)
    assert get_eval_returns(agent.learn(10)) == {10}


def test_an_incompatible_validation_environment_is_rejected_before_training():
    with pytest.raises(EnvError, match="eval_env cannot be used: The agent observes"):
        TD3(ConstantRewardEnv, eval_env=StepCounterEnv)


@pytest.mark.parametrize(("flags", "run"), [([], "out"), (["--seeds", 0], "out/seed-0")])
def test_the_command_keeps_the_validation_environment(flags, run, working_directory, run_cli):
    (working_directory / "winter.py").write_text(
        "import envs\ndef create(reward):\n    return envs.ConstantRewardEnv(reward=reward)"
    )
    flags += ["--eval-env", "winter.py:create", "--eval-env-kwargs", json.dumps({"reward": 7})]
    flags += ["--steps", 10, "--out", "out", *format_cli_flags(CONFIG)]
    assert run_cli("train", "envs.py:ConstantRewardEnv", *flags)[0] == 0
    assert run_cli("resume", "out", "--steps", 10)[0] == 0
    agent = TD3.load(run)
    assert agent.steps == 20 and get_eval_returns(agent) == {35}

    def get_mean_return(*flags):
        return json.loads(run_cli("eval", "out", "--json", *flags)[1])["mean_return"]

    assert get_mean_return() == get_mean_return("--env", "winter.py:create") == 35
    assert get_mean_return("--env", "envs.py:ConstantRewardEnv") == 5
    assert resolve_run_env_factory(Path("out"), None, None).kwargs == {
        "reward": 7
    }  # as in a report
