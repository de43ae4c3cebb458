"""Evaluation during training: whole episodes, its budget, and the selection of the best policy."""

import json
import time
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import ConstantRewardEnv, KnownOptimumEnv, SingletonEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import SMALL_CONFIG, format_cli_flags

from td3 import TD3, evaluate
from td3.errors import EnvError
from td3.seeding import EVAL_SEED_START

pytestmark = pytest.mark.slow

NO_UPDATE_CONFIG = SMALL_CONFIG | {"learning_starts": 10**6}


def get_column(agent, key):
    return [record[key] for record in agent.metrics if "eval/return" in record]


@pytest.mark.parametrize("is_shared", [False, True])
def test_endless_episodes_are_capped_with_warning_and_checkpointed(is_shared, tmp_path, caplog):
    create_env = partial(ConstantRewardEnv, length=-1)
    settings = NO_UPDATE_CONFIG | {"eval_every": 100, "eval_max_steps": 50, "checkpoint_every": 100}
    agent = TD3(create_env() if is_shared else create_env, **settings).learn(400, out=tmp_path)
    assert get_column(agent, "eval/return") == [50] * 4
    assert len(agent.state.checkpoint_ids) >= 4 and caplog.text.count("capped at 50 steps") == 1
    assert evaluate(agent, create_env, 2).capped == 2
    assert caplog.text.count("capped at 50 steps") == 2


def create_limited_env():
    return TimeLimit(ConstantRewardEnv(length=-1), 300)


@pytest.mark.parametrize(
    "create_env",
    [
        create_limited_env,
        partial(gym.make, "Pendulum-v1", max_episode_steps=300),
        partial(gym.make_vec, "Pendulum-v1", 2, "sync", max_episode_steps=300),
        partial(
            gym.make_vec, "Pendulum-v1", 2, "async", {"context": "spawn"}, max_episode_steps=300
        ),
        partial(SyncVectorEnv, [create_limited_env] * 2),
        partial(AsyncVectorEnv, [create_limited_env], context="spawn"),
    ],
    ids=["TimeLimit", "make", "make_vec_sync", "make_vec_async", "sync", "async"],
)
def test_declared_time_limit_is_not_capped(create_env, caplog):
    env = create_env()
    agent = TD3(env, **NO_UPDATE_CONFIG, eval_every=100, eval_episodes=2, eval_max_steps=50)
    assert set(get_column(agent.learn(600), "eval/length")) == {300}
    assert evaluate(agent, env, 3).lengths == [300] * 3 and "capped" not in caplog.text
    env.close()


def test_single_instance_env_is_evaluated_between_episodes():
    agent = TD3(SingletonEnv, **NO_UPDATE_CONFIG, eval_every=102).learn(250)
    assert (get_column(agent, "step"), get_column(agent, "eval/return")) == ([105, 205], [5, 5])
    assert evaluate(agent, SingletonEnv, 2).returns == [5, 5]
    agent.close()
    assert not SingletonEnv.is_open


def test_error_in_evaluation_episode_does_not_recur_after_resume(tmp_path):
    class SeedDependentFaultEnv(ConstantRewardEnv):
        def reset(self, *, seed=None, options=None):
            self.reward = np.nan if seed == EVAL_SEED_START else 1.0
            return super().reset(seed=seed)

    with pytest.raises(EnvError, match="evaluation at step 20: reward is nan"):
        TD3(SeedDependentFaultEnv, **SMALL_CONFIG, eval_every=20).learn(60, out=tmp_path)
    assert get_column(TD3.load(tmp_path, SeedDependentFaultEnv).learn(None), "step") == [20, 40, 60]


@pytest.mark.parametrize("change", ["env_kwargs", "source"])
def test_resume_reevaluates_best_policy_after_reward_change(change, working_directory, run_cli):
    flags = ["--steps", 10, "--out", "run", *format_cli_flags(SMALL_CONFIG)]
    assert run_cli("train", "envs.py:ConstantRewardEnv", *flags)[0] == 0
    if change == "source":
        source = Path("envs.py")
        source.write_text(source.read_text().replace("reward=1.0", "reward=-1"))
    flags = ["--env-kwargs", '{"reward": -1}'] if change == "env_kwargs" else []
    assert run_cli("resume", "run", "--steps", 10, *flags)[0] == 0
    best = TD3.load("run").state.best_policy
    assert (best.step, best.score.mean_return) == (20, -5)
    assert json.loads(run_cli("eval", "run", "--json")[1])["mean_return"] == -5


def test_best_policy_keeps_its_own_normalization_statistics(tmp_path):
    class DriftingEnv(KnownOptimumEnv):
        step_count = 0

        def step(self, action):
            DriftingEnv.step_count += 1
            return self.observe(), -DriftingEnv.step_count, True, False, {}

        def observe(self):
            return super().observe() + DriftingEnv.step_count

    def get_outputs(agent):
        return agent.predict([150.0])[0], agent.q_value([150.0], [0.0])

    agent = TD3(DriftingEnv, **SMALL_CONFIG, eval_every=200).learn(200)
    early_outputs = get_outputs(agent)
    agent.learn(400).save(tmp_path)
    assert 550 < agent.trainer.normalizer.observation_stats.count <= agent.steps
    assert get_outputs(TD3.load(tmp_path, best=True)) == early_outputs
    assert get_outputs(TD3.load(tmp_path)) == get_outputs(agent) != early_outputs


class UnstableLinearEnv(gym.Env):
    """A continuing task. Every step has a cost, so an early termination has the highest return."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5)
        return [self.x], {}

    def step(self, action):
        self.x = 1.1 * self.x + 0.3 * float(action[0])
        terminated = abs(self.x) > 1
        return [self.x], -10 if terminated else -0.05 - 0.9 * abs(self.x), terminated, False, {}


@pytest.mark.parametrize("has_time_limit", [False, True])
def test_best_policy_does_not_terminate_early_to_avoid_costs(has_time_limit, tmp_path):
    def create_env():
        return TimeLimit(UnstableLinearEnv(), 1000) if has_time_limit else UnstableLinearEnv()

    settings = {"gamma": 0.9, "eval_every": 100, "eval_episodes": 2, "eval_max_steps": 1000}
    agent = TD3(create_env, **SMALL_CONFIG, **settings).learn(1000, out=tmp_path)
    returns, lengths = get_column(agent, "eval/return"), get_column(agent, "eval/length")
    assert lengths[np.argmax(returns)] < 100 and lengths[-1] == 1000
    assert evaluate(TD3.load(tmp_path, best=True), create_env, 3).lengths == [1000] * 3


def test_max_minutes_includes_evaluation(tmp_path, caplog):
    class SlowEnv(ConstantRewardEnv):
        call_count = 0

        def step(self, action):
            SlowEnv.call_count += 1
            time.sleep(0.02)
            return super().step(action)

    agent = TD3(partial(SlowEnv, length=-1), **SMALL_CONFIG)
    agent.learn(10**6, max_minutes=0.02, out=tmp_path)
    assert 0 < agent.steps <= SlowEnv.call_count <= 61  # 1.2 s at 20 ms or more for each call
    assert "did not fit within max_minutes" in caplog.text
    assert TD3.load(tmp_path).state.is_complete()


def test_evaluation_with_dataset_takes_bounded_share_of_steps(tmp_path):
    class CountingEnv(ConstantRewardEnv):
        call_count = 0

        def step(self, action):
            CountingEnv.call_count += 1
            return super().step(action)

    dataset = tmp_path / "log.csv"
    dataset.write_text("obs,action,reward\n" + "0,0.5,1\n0,-0.5,1\n" * 50)
    settings = SMALL_CONFIG | {"learning_starts": 0, "offline_updates": 3000}
    agent = TD3(partial(CountingEnv, length=50), dataset=dataset, **settings)
    agent.learn(200, out=tmp_path / "run")
    assert get_column(agent, "step") == [3000, 3200] and CountingEnv.call_count == 700


def test_evaluation_memory_is_independent_of_episode_length():
    def measure_peak_bytes(length):
        create_env = partial(ConstantRewardEnv, length)
        settings = {"eval_every": 1, "eval_episodes": 1, "eval_max_steps": length}
        agent = TD3(create_env, **SMALL_CONFIG, **settings)
        agent.predict([0])  # builds the networks
        tracemalloc.start()
        agent.learn(1)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert get_column(agent, "eval/length") == [length]
        return peak_bytes

    # One float object per step would add 288,000 bytes.
    assert measure_peak_bytes(12_000) < measure_peak_bytes(3000) + 100_000
