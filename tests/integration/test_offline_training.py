"""Agents and commands that start from an offline dataset."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import PointGoalEnv
from helpers import (
    SMALL_CONFIG,
    assert_resume_is_exact,
    format_cli_flags,
    get_replay_columns,
)

from td3 import TD3, read_log
from td3.analysis.evaluation import evaluate_baseline
from td3.envs.factory import EnvFactory
from td3.errors import EnvError

NETWORK_CONFIG = {k: SMALL_CONFIG[k] for k in ("hidden_sizes", "batch_size", "embedding_size")}
VALVE_CSV = "episode,obs,action,reward\na,0,1.5,0\na,1,2,0\na,2,3,0\nb,3,4,0\nb,4,5.5,0\n"

pytestmark = pytest.mark.usefixtures("working_directory")


def read_csv_text(content, **options):
    Path("log.csv").write_text(content)
    return read_log("log.csv", **options)


def test_action_bounds_come_from_options_or_data():
    agent = TD3(dataset=read_csv_text(VALVE_CSV))
    assert "from the data: action 1.5 to 5.5" in agent.state.dataset_summary
    agent = TD3(dataset=read_csv_text(VALVE_CSV, action_low=0, action_high=8))
    assert "from the options: action 0 to 8" in agent.state.dataset_summary
    assert get_replay_columns(agent)["action"][:, 0].tolist() == [-0.625, -0.5, 0]
    assert get_replay_columns(agent)["successor"].tolist() == [1, -1, -1]


def test_dataset_must_fit_environment():
    with pytest.raises(EnvError, match="'obs'"):
        TD3("Pendulum-v1", dataset=read_csv_text(VALVE_CSV))


def test_logged_action_range_restricts_agent_but_not_baseline(caplog):
    header = "obs0,obs1,obs2,obs3,obs4,obs5,act0,act1,reward"
    log = read_csv_text(f"{header}\n0,0,0,0,0,0,0,0.5,0\n0,0,0,0,0,0,0.1,0.5,0")
    agent, env = TD3(dataset=log), PointGoalEnv(length=1)
    agent.set_env(env)
    assert TD3(dataset=log).observation_space.shape == (6,)  # set_env did not modify the dataset
    assert "keeps the action bounds" in caplog.text
    assert agent.predict(env.reset()[0])[0][1] == 0.5
    with agent.open_eval_envs(EnvFactory(env)) as envs:
        evaluate_baseline(lambda _: [-1, -1], envs, range(1), 1)
    assert env.position == pytest.approx(PointGoalEnv().reset(seed=0)[0]["achieved_goal"] - 0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_minari_dataset_fills_replay_with_or_without_environment(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env, positions = minari.DataCollector(PointGoalEnv(length=4, ends_on_goal=False)), []
    for seed in range(2):
        env.reset(seed=seed)
        positions += [env.step(np.float32([0.5, -1]))[0]["achieved_goal"] for _ in range(4)]
    env.create_dataset("tests/goal-v0")
    for agent in (TD3(dataset="tests/goal-v0"), TD3(PointGoalEnv, dataset="tests/goal-v0")):
        columns = get_replay_columns(agent)
        assert agent.observation_space == env.observation_space
        assert np.array_equal(columns["next_observation"][:, :2], positions)
        assert columns["successor"].tolist() == [1, 2, 3, -1, 5, 6, 7, -1]


@pytest.mark.slow
@pytest.mark.backend
def test_offline_training_removes_bias_that_cloning_keeps():
    # One-step episodes. The optimal action is 300 + state, and the behavior policy's bias is 1.
    rng = np.random.default_rng(0)
    states = rng.uniform(-2, 2, 2000)
    actions = 301 + states + rng.normal(0, 1, 2000)
    rows = np.column_stack(
        [1e4 + 50 * states, actions, -((actions - 300 - states) ** 2), np.ones(2000)]
    )
    np.savetxt("log.csv", rows, "%.4f", ",", header="obs,action,reward,terminated")

    def measure_bias(**settings):
        agent = TD3(dataset="log.csv", **NETWORK_CONFIG, actor_lr=3e-3, critic_lr=3e-3, **settings)
        states = np.linspace(-1.5, 1.5, 7)
        actions, _ = agent.learn(1500).predict(1e4 + 50 * states[:, None])
        return np.mean(actions[:, 0] - 300 - states)

    assert measure_bias() == pytest.approx(0, abs=0.3)
    assert measure_bias(cloning=1e4) == pytest.approx(1, abs=0.3)


@pytest.fixture
def pendulum_flags(working_directory):
    """Write two Pendulum episodes to swing.csv, and return the flags that read it."""
    env, rows = gym.make("Pendulum-v1"), []
    for episode in range(2):
        observation, _ = env.reset(seed=episode)
        for action in np.random.default_rng(episode).uniform(-1, 1.5, (200, 1)):
            next_observation, reward, *_ = env.step(action)
            rows.append([episode, *observation, *action, reward])
            observation = next_observation
    np.savetxt("swing.csv", rows, delimiter=",", header="Run,x,y,w,u,Reward")
    column_flags = ["--obs-columns", *"xyw", "--action-columns", "u", "--episode-column", "run"]
    return ["--dataset", "swing.csv", *column_flags]


@pytest.mark.slow
def test_cli_trains_resumes_evaluates_and_exports_offline_run(run_cli, pendulum_flags):
    flags = [*pendulum_flags, *format_cli_flags(NETWORK_CONFIG)]
    exit_code, stdout, _ = run_cli("train", *flags, "--steps", 64)
    assert exit_code == 0
    for text in ("398 transitions from 400 rows", "from the data", "offline", "swing --dataset"):
        assert text in stdout
    assert "is finished" in run_cli("resume", "runs/swing")[1]
    assert run_cli("resume", "runs/swing", "--steps", 32)[0] == 0
    agent = TD3.load("runs/swing")
    assert agent.updates == agent.steps == 96
    assert len(get_replay_columns(agent)["reward"]) == 398

    _, stdout, _ = run_cli("eval", "runs/swing", "--env", "Pendulum-v1", "--json", "--episodes", 1)
    env, expected_return = gym.make("Pendulum-v1"), 0
    observation, _ = env.reset(seed=1_000_000)
    for _ in range(200):  # the policy keeps the logged range, which is narrower than Pendulum's
        observation, reward, *_ = env.step(agent.predict(observation)[0])
        expected_return += reward
    assert json.loads(stdout)["mean_return"] == pytest.approx(expected_return, rel=1e-4)
    assert run_cli("report", "runs/swing")[0] == 0
    assert run_cli("export", "runs/swing", "--out", "policy.h")[0] == 0
    assert "2: w" in Path("policy.h").read_text()
    assert TD3.load("runs/swing", "Pendulum-v1").state.remaining_offline_updates == 10_000 - 96


@pytest.mark.slow
def test_offline_updates_precede_online_steps_and_cloning_decays(pendulum_flags):
    log = read_log("swing.csv", ["x", "y", "w"], "u", episode_column="run")
    settings = {"offline_updates": 96, "cloning_half_life": 32, "eval_episodes": 0}
    agent = TD3("Pendulum-v1", dataset=log, **NETWORK_CONFIG, **settings)
    agent.learn(200, lambda agent: agent.steps < 50)
    assert len(get_replay_columns(agent)["reward"]) == 398
    resumed = assert_resume_is_exact(agent, "Pendulum-v1", None, "run")
    assert (resumed.steps, resumed.updates) == (296, 288)
    assert len(get_replay_columns(resumed)["reward"]) == 598
    variables = resumed.trainer.learner.get_networks_state()["variables"]
    assert variables["bc_weight"] == pytest.approx(agent.config.cloning / 2**6)


@pytest.mark.slow
def test_online_steps_never_overwrite_the_dataset(pendulum_flags):
    log = read_log("swing.csv", ["x", "y", "w"], "u", episode_column="run")
    settings = {"offline_updates": 32, "buffer_size": 150, "history_length": 2, "eval_episodes": 0}
    agent = TD3("Pendulum-v1", dataset=log, **NETWORK_CONFIG | settings).learn(400)
    columns = get_replay_columns(assert_resume_is_exact(agent, "Pendulum-v1", 200, "run"))
    assert len(columns["reward"]) == 398 + 150
    assert np.array_equal(columns["reward"][:398], np.float32(log.transitions.reward))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--dataset"),
        (["--dataset", "none.csv"], "no file"),
        (["--dataset", "envs.py"], "'.py' is not supported"),
        (["--dataset", "swing.csv"], "--obs-columns"),
        (["Pendulum-v1", "--obs-columns", "x"], "--dataset"),
        (["Pendulum-v1", "--dataset", "swing.csv", "--action-low", "-1e1"], "bounds"),
    ],
)
def test_invalid_arguments_fail_without_creating_run(run_cli, pendulum_flags, arguments, message):
    exit_code, _, stderr = run_cli("train", *arguments)
    assert exit_code == 1
    assert message in stderr
    assert not Path("runs").exists()
