"""Off-policy estimates against derivable returns, in runs, groups and studies too."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_resume_is_exact, assert_trees_equal, edit_run_metadata, format_cli_flags

import td3
from td3.errors import DatasetError, RunError, SettingError
from td3.inference.graph import GraphNode, InferenceGraph

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]

GAMMA, EPISODE_LENGTH, BEHAVIOR_GAIN = 0.9, 20, 0.3
SETTINGS = {"gamma": GAMMA, "hidden_sizes": (16, 16), "batch_size": 32, "xla": False}
BOUNDS = {"action_low": -1, "action_high": 1}


def simulate_log(gain, action_noise=0.0, episode_count=100, limit=np.inf):
    """Return the columns of a log of x′ = x + u + disturbance, with u = -gain × x + noise.

    The reward is -x′². With a `limit`, it is 1, and |x′| > `limit` terminates the episode.
    """
    rng, rows = np.random.default_rng(0), []
    for episode in range(episode_count):
        x, noises = rng.uniform(-0.6, 0.6), rng.normal(size=(EPISODE_LENGTH, 2))
        for disturbance, noise in noises * [0.1, action_noise]:
            action = np.clip(noise - gain * x, -1, 1)
            next_x = x + action + disturbance
            reward, terminated = 1 if limit < np.inf else -(next_x**2), abs(next_x) > limit
            rows.append((episode, x, action, reward, next_x, terminated))
            if terminated:
                break
            x = next_x
    names = "episode", "obs", "action", "reward", "next_obs", "terminated"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def compute_mean_return(columns):
    episodes = [columns["reward"][columns["episode"] == i] for i in set(columns["episode"])]
    return np.mean([rewards @ GAMMA ** np.arange(len(rewards)) for rewards in episodes])


def write_log(path="log.npz", action_noise=0.2, **options):
    np.savez(path, **simulate_log(BEHAVIOR_GAIN, action_noise, **options))
    return td3.read_log(path, **BOUNDS)


def evaluate_gain(dataset, gain, **settings):
    """Evaluate an agent whose actor is replaced by u = -gain × x."""
    agent = td3.TD3(dataset=dataset, **SETTINGS, **settings)
    kernel = np.zeros((agent.trainer.interface.input_spec.observation_dim, 1), np.float32)
    kernel[0] = -gain
    policy = InferenceGraph((GraphNode("dense", (0,), (kernel, np.zeros(1, np.float32))),))
    agent.trainer.schedule.get_eval_policy = lambda: policy
    return td3.evaluate_offline(agent, dataset)


@pytest.mark.backend
def test_estimates_match_true_returns_within_support():
    dataset = write_log()
    logged_return = compute_mean_return(simulate_log(BEHAVIOR_GAIN, 0.2))
    for gain in (0.9, 0.3, 0.04):
        result, true_return = evaluate_gain(dataset, gain), compute_mean_return(simulate_log(gain))
        assert result.behavior_return == pytest.approx(logged_return, rel=1e-5)
        assert result.estimated_return == pytest.approx(true_return, rel=0.15, abs=0.03)
        assert result.interval[0] < true_return - logged_return < result.interval[1]
        assert (result.verdict == "better") == (true_return > logged_return)
    result = evaluate_gain(dataset, -1)
    assert (result.interval, result.verdict) == (None, "unsupported")


def test_deterministic_log_supports_only_its_own_controller():
    dataset = write_log(action_noise=0)
    result = evaluate_gain(dataset, BEHAVIOR_GAIN, history_length=2)
    assert result.estimated_return == pytest.approx(result.behavior_return, rel=1e-3)
    assert result.unsupported_fraction < 0.01
    assert evaluate_gain(dataset, 0.9, history_length=2).verdict == "unsupported"


def test_estimate_accounts_for_terminations():
    dataset = write_log(limit=0.5, episode_count=200)
    for gain in (0.8, 0):
        expected = compute_mean_return(simulate_log(gain, episode_count=200, limit=0.5))
        assert evaluate_gain(dataset, gain).estimated_return == pytest.approx(expected, rel=0.1)


def test_dataset_with_other_columns_or_too_few_rows_is_rejected():
    agent = td3.TD3(dataset=write_log())
    with pytest.raises(DatasetError, match="same columns"):
        td3.evaluate_offline(agent, td3.read_log("log.npz", ["obs", "episode"], episode_column=""))
    with pytest.raises(DatasetError, match="got 20"):
        td3.evaluate_offline(agent, write_log(episode_count=1))


def test_run_keeps_best_estimate_and_resumes_exactly(run_cli):
    settings = {"validation_fraction": 0.25, "history_length": 2, "action_rate_limit": 0.8}
    agent = td3.TD3(dataset=write_log(), cloning=2.5, eval_every=320, **SETTINGS, **settings)
    assert_resume_is_exact(agent.learn(640), None, 640, "run").save("run")
    records = [record for record in agent.metrics if "offline/difference_low" in record]
    highest = max(record["offline/estimated_return"] for record in records)
    *_, best_record = (
        x for x in records if x["offline/behavior_return"] + x["offline/difference_high"] >= highest
    )
    assert agent.state.best_policy.step == best_record["step"]
    assert max(record.get("train/value", -1) for record in agent.metrics) < 0  # as every reward is

    summary = json.loads(run_cli("eval", "run", "--dataset", "log.npz", "--json")[1])
    assert (summary["step"], summary["verdict"]) == (best_record["step"], "better")
    assert run_cli("report", "run")[0] == 0
    assert "logged actions" in Path("report.html").read_text()


def test_eval_imports_recorded_reward_function_only_if_trusted(run_cli):
    write_log(episode_count=10)
    Path("reward.py").write_text("def compute_reward(x, u, next_x):\n    return 0 * u + 2\n")
    flags = ["--dataset", "log.npz", "--out", "run", *format_cli_flags(SETTINGS), "--steps", 32]
    assert run_cli("train", *flags, "--reward-function", "reward.py:compute_reward")[0] == 0
    stdout = run_cli("eval", "run", "--dataset", "log.npz")[1]
    assert f"logged controller  {2 * (1 - GAMMA**10) / (1 - GAMMA):.3g}" in stdout

    Path("run/sent.py").write_text("open('imported', 'w').close()")
    edit_run_metadata(Path("run"), dataset={"options": {"reward_function": "run/sent.py:f"}})
    exit_code, _, stderr = run_cli("eval", "run", "--dataset", "log.npz")
    assert exit_code == 1
    assert "--reward-function" in stderr
    assert not Path("imported").exists()


def test_group_resumes_without_the_dataset_file(run_cli):
    write_log(episode_count=5)
    flags = ["--dataset", "log.npz", "--out", "group", *format_cli_flags(SETTINGS), "--steps", 64]
    assert run_cli("train", *flags, "--seeds", "3")[0] == 0
    expected = td3.TD3.load("group/seed-3").predict([0.5])
    Path("log.npz").unlink()
    shutil.rmtree("group/seed-3")
    assert run_cli("resume", "group")[0] == 0
    assert_trees_equal(td3.TD3.load("group/seed-3").predict([0.5]), expected)


@pytest.mark.usefixtures("use_small_study")
def test_study_is_scored_by_estimates_and_bound_to_its_dataset():
    options = {"trials": 1, "steps": 640, "seeds_per_trial": 1, **SETTINGS, "eval_every": 640}
    options |= {"space": {"cloning": [2.5]}, "validation_fraction": 0.5, "cloning_half_life": 0}
    options |= {"confirm_seeds": 2}
    dataset = write_log(episode_count=50)
    result = td3.tune(None, "study", dataset=dataset, **options)
    assert result.tuned > compute_mean_return(simulate_log(BEHAVIOR_GAIN, 0.2, 50))
    with pytest.raises(RunError, match="dataset was"):
        td3.tune(None, "study", dataset=write_log(episode_count=60), **options)
    with pytest.raises(SettingError, match="gamma"):
        td3.tune(None, "other", dataset=dataset, space={"gamma": [0.5]})
