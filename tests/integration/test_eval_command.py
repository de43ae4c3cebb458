"""`td3 eval`: returns, baselines, comparisons and videos."""

import ctypes.util
import json
import re
import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import scipy.stats
from control_envs import HeaterEnv
from envs import IntegratingController
from helpers import COLLECT_ONLY_CONFIG, FORMAT_1_FIXTURES, ROOT, start_cli_process

from td3 import TD3, evaluate
from td3.runs.directory import RunDirectory

pytestmark = pytest.mark.slow

CONTROL_ENVS = ROOT / "tests/control_envs.py"
FIRST_HELD_OUT_SEED = 1_000_000
USER_MODULE = """
import os
import gymnasium as gym
import numpy as np
from envs import ConstantRewardEnv

class TorqueInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"torque": float(action[0])}

def create_pendulum():
    return TorqueInfo(gym.make("Pendulum-v1", max_episode_steps=20))

def apply_unit_torque(observation):
    return [1.0]

class ChdirEnv(ConstantRewardEnv):
    def __init__(self, directory, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        os.chdir(directory)

    def render(self):
        return np.full((8, 8, 3), 40 * self.step_number, np.uint8)
"""


@pytest.fixture
def user_directory(working_directory):
    (working_directory / "user.py").write_text(USER_MODULE)
    return working_directory


def save_run(path, env="envs.py:ConstantRewardEnv", eval_max_steps=10, **env_kwargs):
    settings = COLLECT_ONLY_CONFIG | {"hidden_sizes": (4,), "embedding_size": 0}
    TD3(env, env_kwargs=env_kwargs, eval_max_steps=eval_max_steps, **settings).save(path)


def compute_pendulum_returns(create_controller, episode_count):
    env, returns = gym.make("Pendulum-v1"), []
    for episode_index in range(episode_count):
        observation, _ = env.reset(seed=FIRST_HELD_OUT_SEED + episode_index)
        controller, episode_return = create_controller(), 0
        for _ in range(200):
            observation, reward, *_ = env.step(np.float32(controller(observation)))
            episode_return += reward
        returns.append(episode_return)
    return returns


def test_policy_and_baseline_run_same_episodes(pendulum_run, working_directory, run_cli):
    flags = ["--episodes", 3, "--baseline", "envs.py:IntegratingController", "--json", "--last"]
    summary, agent = json.loads(run_cli("eval", pendulum_run, *flags)[1]), TD3.load(pendulum_run)
    returns = compute_pendulum_returns(lambda: lambda x: agent.predict(x)[0], 3)
    baseline_returns = compute_pendulum_returns(IntegratingController, 3)
    assert summary["returns"] == pytest.approx(returns) == evaluate(agent, "Pendulum-v1", 3).returns
    assert summary["baseline"]["returns"] == pytest.approx(baseline_returns)
    assert summary["interval"] == pytest.approx(
        scipy.stats.ttest_1samp(returns, 0).confidence_interval(), rel=1e-3
    )
    assert summary["over_baseline"]["interval"] == pytest.approx(
        scipy.stats.ttest_rel(returns, baseline_returns).confidence_interval(), rel=1e-2
    )
    assert summary["random"]["mean_return"] < -700


def test_eval_reports_selected_policy_and_episode_length(pendulum_run, run_cli):
    metrics = RunDirectory(pendulum_run).read_metrics()
    best_step = max(metrics, key=lambda record: record.get("eval/return", -np.inf))["step"]
    title, header, *rows = run_cli("eval", pendulum_run, "--episodes", 1)[1].splitlines()[:4]
    assert f"the best policy, from step {best_step:,}" in title
    assert [row[header.index("mean episode length") :] for row in rows] == ["200", "200"]
    stdout = run_cli("eval", pendulum_run, "--episodes", 1, "--last")[1]
    assert "the latest policy, from step 1,200" in stdout


def test_group_is_compared_with_baseline_and_reports_info(user_directory, run_cli):
    shutil.copytree(FORMAT_1_FIXTURES / "group", "group")
    command = ["eval", "group", "--episodes", 3, "--env", "user.py:create_pendulum"]
    command += ["--baseline", "user.py:apply_unit_torque"]
    summary = json.loads(run_cli(*command, "--json")[1])
    seeds, baseline = summary["seeds"], summary["baseline"]
    differences = [seed["mean_return"] - baseline["mean_return"] for seed in seeds]
    assert [seed["over_baseline"]["mean"] for seed in seeds] == pytest.approx(differences)
    assert summary["over_baseline"]["iqm"] == pytest.approx(np.mean(differences))
    assert summary["over_baseline"]["interval"] == pytest.approx(
        scipy.stats.ttest_1samp(differences, 0).confidence_interval(), rel=1e-2
    )
    mean_torque = np.mean([seed["info"]["torque"] for seed in seeds])
    assert summary["info"] == {"torque": pytest.approx(mean_torque)}

    stdout = run_cli(*command)[1]
    assert f"seed-1 minus baseline, by episode: {differences[1]:.5g} (" in stdout
    assert f"minus baseline, interquartile mean over seeds: {np.mean(differences):.5g} (" in stdout
    assert summary["info_min"] == {"torque": min(seed["info_min"]["torque"] for seed in seeds)}
    assert summary["mean_action_change"] == pytest.approx(
        np.mean([seed["mean_action_change"] for seed in seeds], axis=0)
    )
    assert f"info: torque  {mean_torque:.5g} (" in stdout and stdout.endswith("1 (1 to 1)\n")


def test_baseline_has_travel_and_violations_without_rate_limit(tmp_path, run_cli):
    constraints = ["temperature <= 307", "temperature >= 299"]
    settings = {"action_rate_limit": 0.5, "critic_only_keys": ["limit"], "constraints": constraints}
    agent = TD3(HeaterEnv, **COLLECT_ONLY_CONFIG, hidden_sizes=(4,), embedding_size=0, **settings)
    agent.save(tmp_path / "run")
    command = ["eval", tmp_path / "run", "--episodes", 3, "--env", f"{CONTROL_ENVS}:HeaterEnv"]
    command += ["--baseline", f"{CONTROL_ENVS}:alternate_power"]
    summary = json.loads(run_cli(*command, "--json")[1])
    baseline = summary["baseline"]
    assert summary["action_names"] == ["power_kw", "switch"]
    assert summary["mean_action_change"][0] <= 0.5 + 1e-6
    assert baseline["mean_action_change"] == pytest.approx([8, 0])
    assert baseline["violation_episode_count"] == 3
    assert baseline["worst_constraint_values"] == pytest.approx(
        {"temperature <= 307": 308, "temperature >= 299": 300}
    )
    for controller in (summary, summary["random"]):
        assert list(controller["worst_constraint_values"].values()) == pytest.approx(
            [controller[key]["temperature"] for key in ("info_max", "info_min")]
        )

    lines = [re.split(r"  +", line) for line in run_cli(*command)[1].splitlines()]
    baseline_cells = {cells[0]: cells[2] for cells in lines if len(cells) > 2}
    assert ["", "policy", "baseline", "random"] in lines
    assert baseline_cells["travel per step: power_kw"] == "8"
    assert baseline_cells["episodes with a violation"] == "3 of 3"
    assert baseline_cells["worst value: temperature <= 307"] == "308"
    assert baseline_cells["info: temperature"] == "304 (300 to 308)"


def test_runs_are_compared_only_on_same_environment(working_directory, run_cli):
    save_run("a")
    save_run("b", reward=3, length=4)
    save_run("c", length=4, reward=3)
    _, stdout, stderr = run_cli("eval", "a", "b", "c", "--json")
    a, b, c = json.loads(stdout)
    assert [summary["mean_return"] for summary in (a, b, c)] == [5, 12, 12]
    assert "comparison" not in b
    assert c["comparison"] == {"against": "b", "difference": 0, "interval": None}
    assert stderr.count("Environment:") == 2

    notice = run_cli("eval", "a", "b")[1].splitlines()[-1]
    assert notice.startswith("Not compared with a, because the environments differ.")
    _, stdout, stderr = run_cli("eval", "a", "b", *shlex.split(notice.partition("add: ")[2]))
    assert stdout.endswith("Minus a: 0\n") and stderr.count("Environment:") == 1


def test_returns_truncated_at_different_lengths_are_not_compared(working_directory, run_cli):
    save_run("a", eval_max_steps=10, length=-1)
    save_run("b", eval_max_steps=20, length=-1)
    stdout = run_cli("eval", "a", "b")[1]
    assert "Minus" not in stdout and "Give the environment a time limit" in stdout
    assert "Minus a: 0" in run_cli("eval", "a", "b", "--env-kwargs", '{"length": 5}')[1]


def test_paths_are_resolved_before_environment_changes_directory(user_directory, run_cli):
    Path("simulator").mkdir()
    shutil.copytree(FORMAT_1_FIXTURES / "group", "group")
    Path("chdir_on_import.py").write_text(
        "import os\nfrom user import create_pendulum\nos.chdir('simulator')"
    )
    flags = ["--episodes", 1, "--baseline", "user.py:apply_unit_torque", "--json"]
    stdout = run_cli("eval", "group", "--env", "chdir_on_import.py:create_pendulum", *flags)[1]
    assert [Path(seed["run"]) for seed in json.loads(stdout)["seeds"]] == [
        Path("group/seed-0"),
        Path("group/seed-1"),
    ]

    save_run("a", reward=1)
    save_run("b", reward=2)
    for name in "ab":
        metadata = json.loads(Path(name, "run.json").read_text())
        metadata["env"]["name"] = "user.py:ChdirEnv"
        metadata["env"]["kwargs"]["directory"] = str(user_directory / "simulator")
        Path(name, "run.json").write_text(json.dumps(metadata))
    stdout = run_cli("eval", "a", "b", "--video", "episode.gif", *flags)[1]
    assert [summary["mean_return"] for summary in json.loads(stdout)] == [5, 10]
    assert (user_directory / "episode.gif").exists()
    assert not any((user_directory / "simulator").iterdir())


@pytest.mark.parametrize("name", ["episode.gif", "episode.mp4"])
def test_video_replaces_only_earlier_video(name, user_directory, run_cli):
    save_run("run", "user.py:ChdirEnv", directory=".")
    imageio.mimwrite(name, np.zeros((2, 16, 16, 3), np.uint8))
    user_video = Path(name).read_bytes()
    status, _, stderr = run_cli("eval", "run", "--video", name)
    assert status == 1 and "remove it first" in stderr and Path(name).read_bytes() == user_video

    Path(name).unlink()
    assert run_cli("eval", "run", "--video", name)[0] == 0
    assert run_cli("eval", "run", "--video", name, "--env-kwargs", '{"length": 3}')[0] == 0
    assert len(imageio.mimread(name)) == 3


@pytest.mark.parametrize(
    ("env", "name"), [("Pendulum-v1", "episode.mp4"), ("InvertedPendulum-v5", "episode.gif")]
)
def test_video_is_written_without_display(env, name, tmp_path, monkeypatch):
    if env.endswith("v5") and not ctypes.util.find_library("EGL"):
        pytest.skip("headless MuJoCo rendering needs Mesa's EGL")
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    TD3(env).save(tmp_path / "run")
    process = start_cli_process("eval", "run", "--episodes", 1, "--video", name, cwd=tmp_path)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 0 and "Traceback" not in stderr, stderr
    with imageio.get_reader(tmp_path / name) as frames:
        assert (frames.get_data(0)[..., :3] != frames.get_data(3)[..., :3]).any()
