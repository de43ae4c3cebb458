"""Studies in local worker processes."""

import json
import shutil
from pathlib import Path

import optuna
import pytest
from helpers import FORMAT_1_FIXTURES, ROOT, format_cli_flags, start_cli_process

from td3 import TD3
from td3.config.toml import read_settings

pytestmark = pytest.mark.slow


def count_complete_trials():
    trials = optuna.load_study(study_name="td3", storage="sqlite:///study/study.db").trials
    return sum(trial.state == optuna.trial.TrialState.COMPLETE for trial in trials)


def test_killed_study_resumes_and_better_settings_win(working_directory, run_cli):
    # The td3 preset does not update before step 25,000, so its return stays far below 1.
    Path("space.toml").write_text("learning_starts = [100]\nactor_lr = [3e-3]\ncritic_lr = [0.01]")
    options = {"preset": "td3", "space": "space.toml", "trials": 3, "seeds_per_trial": 1}
    options |= {"hidden_sizes": (16, 16), "batch_size": 32, "steps": 300, "out": "study"}
    shutil.copy(ROOT / "tests/worker_envs.py", working_directory)
    arguments = ["tune", "worker_envs.py:LinearRewardEnv", *format_cli_flags(options)]

    process = start_cli_process(*arguments)
    assert any(line.startswith("Trial") for line in process.stdout)
    process.kill()
    process.communicate()  # Returns when the workers, which share these pipes, have exited.

    exit_status, stdout, stderr = run_cli(*arguments)
    assert exit_status == 0, stderr
    assert count_complete_trials() == 3 and stdout.count("Trial ") < 3
    groups = [*Path("study").glob("trial-*-seeds"), "study/untuned-on-5-seeds"]
    tuned, untuned = json.loads(run_cli("eval", *groups, "--json", "--episodes", 20)[1])
    assert f"tuned {tuned['iqm']:,.5g}, td3 {untuned['iqm']:,.5g}" in stdout
    assert tuned["iqm"] > untuned["iqm"] and "The tuned settings won" in stdout
    assert read_settings(Path("study/best.toml"))["actor_lr"] == 3e-3

    Path("space.toml").write_text("actor_lr = [1e-9]")
    assert "other settings: space was" in run_cli(*arguments)[2]


@pytest.mark.usefixtures("use_small_study")
def test_format_1_study_resumes_with_stored_settings(working_directory, run_cli):
    shutil.copytree(FORMAT_1_FIXTURES / "study", "study")
    study = optuna.load_study(study_name="td3", storage="sqlite:///study/study.db")
    stored = json.loads(study.user_attrs["question"])
    del stored[2]["layer_norm"]  # As if it were added later. The preset has True.
    stored[2]["action_gain"] = 1.25  # As if the preset had changed.
    study.set_user_attr("question", json.dumps(stored))

    arguments = (
        "tune Pendulum-v1 --trials 4 --steps 200 --seeds-per-trial 1 --hidden-sizes 6 6 "
        "--batch-size 16 --learning-starts 100 --buffer-size 1000 --eval-episodes 1 --out study"
        " --confirm-seeds 2"
    )
    exit_status, stdout, stderr = run_cli(*arguments.split())
    assert exit_status == 0, stderr
    assert count_complete_trials() == 4 and stdout.count("Trial ") == 2
    tuned = TD3.load(next(Path("study").glob("trial-*/seed-1000"))).config
    untuned = TD3.load("study/untuned-on-2-seeds/seed-1000").config
    assert {(config.layer_norm, config.action_gain) for config in (tuned, untuned)} == {
        (False, 1.25)
    }

    flags = ["--config", "study/best.toml", "--steps", 1, "--out", "run"]
    assert run_cli("train", "Pendulum-v1", *flags)[0] == 0
    assert TD3.load("run").config == tuned


@pytest.mark.usefixtures("use_small_study")
def test_study_stays_in_its_directory_and_tie_is_not_a_win(working_directory, run_cli):
    Path("simulator").mkdir()
    env_kwargs = json.dumps({"directory": str(working_directory / "simulator")})
    options = {"trials": 1, "seeds_per_trial": 1, "steps": 5, "eval_episodes": 1, "out": "why?"}
    env = f"{ROOT}/tests/worker_envs.py:ChdirEnv"
    exit_status, stdout, stderr = run_cli(
        "tune", env, "--env-kwargs", env_kwargs, *format_cli_flags(options)
    )
    assert exit_status == 0, stderr
    assert "did not win" in stdout and "--config 'why?/best.toml'" in stdout
    assert (working_directory / "why?/best.toml").is_file()
    assert not any((working_directory / "simulator").iterdir())
