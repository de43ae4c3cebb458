"""Warnings about failed training."""

import pytest
from envs import ConstantRewardEnv
from helpers import SMALL_CONFIG, format_cli_flags

from td3 import TD3
from td3.envs.factory import EnvFactory
from td3.experiments.jobs import JobFactory, TrainingLimits
from td3.training.assessment import describe_learning_failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "message"),
    [("actor", "action[0] at its upper bound"), ("critic", "critics diverge")],
)
def test_large_output_bias_causes_one_warning(network, message, caplog):
    agent = TD3(ConstantRewardEnv, "td3", **SMALL_CONFIG, updates_per_step=0.05, eval_episodes=0)
    agent.learn(1000)
    assert "td3" not in {record.name for record in caplog.records}
    networks = agent.trainer.learner.compiled.learner.online
    module = networks.actor if network == "actor" else networks.critics[0]
    *_, output_bias = module.variables.values()
    output_bias.assign([1e4])
    agent.learn(4000)
    assert caplog.text.count(message) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("value_limit", "warning_count"), [(1, 1), (4, 0)])
def test_returns_beyond_value_limit_cause_one_warning(value_limit, warning_count, caplog):
    # A reward of 1 is worth 1 / (1 - gamma) = 2.
    settings = {"n_atoms": 11, "value_limit": value_limit, "gamma": 0.5, "critic_lr": 0.01}
    TD3(ConstantRewardEnv, "td3", **SMALL_CONFIG | settings, eval_episodes=0).learn(2000)
    assert caplog.text.count("have reached value_limit") == warning_count


class BoundOptimumEnv(ConstantRewardEnv):
    """The reward is `sign` times the action."""

    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def step(self, action):
        self.reward = self.sign * float(action[0])
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "expects_warning"), [(1, False), (-1, True)])
def test_saturation_warns_only_if_return_is_no_better(sign, expects_warning, caplog):
    settings = SMALL_CONFIG | {"updates_per_step": 0.05, "eval_episodes": 0}
    agent = TD3(BoundOptimumEnv, "td3", env_kwargs={"sign": sign}, **settings)
    agent.learn(200)
    *_, output_bias = agent.trainer.learner.compiled.learner.online.actor.variables.values()
    output_bias.assign([1e4])
    agent.learn(4000)
    assert agent.metrics[-1]["train/at_bounds"] == 1
    assert ("at its upper bound" in caplog.text) == expects_warning


@pytest.mark.slow
def test_failure_is_reported_after_resume_and_for_groups(working_directory, run_cli, caplog):
    agent = TD3("envs.py:ConstantRewardEnv", **SMALL_CONFIG).learn(150)
    agent.save("run")
    assert "no better than random" not in caplog.text
    status, stdout, _ = run_cli("resume", "run", "--steps", 50)
    assert status == 0 and "td3 export" not in stdout
    assert (
        "no better than random" in stdout and "return is 5, and that of the warm-up is 5" in stdout
    )
    assert caplog.text.count("no better than random") == 1 and "history_length" in caplog.text

    flags = format_cli_flags({"learning_starts": 20, "hidden_sizes": 4, "embedding_size": 0})
    command = ["train", "envs.py:ConstantRewardEnv", "--seeds", 1, "--steps", 150, "--out", "seeds"]
    assert "seed-1: The policy is no better than random" in run_cli(*command, *flags)[1]


@pytest.mark.slow
def test_tuning_trial_does_not_warn_about_learning_failure(tmp_path, caplog):
    job_factory = JobFactory(EnvFactory(ConstantRewardEnv), "default", tmp_path)
    job = job_factory.create_job(SMALL_CONFIG, 0, TrainingLimits(200), tmp_path, is_trial=True)
    agent = job.load_or_create_agent().learn(None, out=tmp_path)
    assert describe_learning_failure(agent.state.history, agent.config.eval_episodes)
    assert "no better than random" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("limit", [-1, 1])
def test_export_is_suggested_only_if_learned_policy_is_feasible(
    limit, working_directory, run_cli, caplog
):
    constraint = f"observation[0] <= {limit}"
    agent = TD3(
        "envs.py:KnownOptimumEnv", **SMALL_CONFIG, constraints=[constraint], eval_episodes=4
    )
    agent.learn(1000, out="run")
    stdout = run_cli("resume", "run", "--steps", 10)[1]
    assert ("still violates a constraint, in 4 of 4" in stdout) == (limit < 0)
    assert ("td3 export" in stdout) == (limit > 0)
    assert limit < 0 or "Likely causes" not in caplog.text
