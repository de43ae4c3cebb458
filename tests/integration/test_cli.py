"""The td3 command: help, output, settings precedence, paths and errors."""

import argparse
import contextlib
import json
import os
import pty
import sys
from pathlib import Path

import pytest
from helpers import (
    COLLECT_ONLY_CONFIG,
    ROOT,
    SMALL_CONFIG,
    format_cli_flags,
    read_directory_files,
    run_python,
    start_cli_process,
)

from td3 import TD3
from td3.cli.flags import COMMON_SETTINGS, add_setting_flags
from td3.config.schema import SETTING_GROUPS

WORKER_ENVS = ROOT / "tests/worker_envs.py"
NO_UPDATE_FLAGS = format_cli_flags(SMALL_CONFIG | {"eval_every": 50, "learning_starts": 10**6})


@pytest.mark.slow
def test_help_does_not_import_numpy_or_a_backend():
    code = (
        "import sys, contextlib; from td3.cli.main import run_command\n"
        "with contextlib.suppress(SystemExit): run_command(['train', '--help'])\n"
        "assert not {'keras', 'tensorflow', 'jax', 'numpy', 'gymnasium'} & set(sys.modules)"
    )
    assert "--learning-starts" in run_python(code)


def test_help_lists_common_options_first_and_settings_by_group(run_cli):
    sections = run_cli("train", "--help")[1].split("\n\n")
    sections = {section.partition(":\n")[0]: section for section in sections}
    assert all(flag in sections["options"] for flag in ("--steps", "--preset", "--seeds", "--out"))
    titles = list(sections)
    for group, names in SETTING_GROUPS.items():
        for name in names:
            title = "Common settings" if name in COMMON_SETTINGS else f"Settings: {group}"
            assert f"  --{name.replace('_', '-')} " in sections[title]
    assert titles.index("Common settings") == titles.index("options") + 1


@pytest.mark.parametrize(
    "values", [["a,b c,x[0, 1]"], ["a", "b c", "x[0, 1]"], ["a,", "b c, x[0, 1]"]]
)
def test_names_are_separated_by_commas_or_as_arguments(values):
    add_setting_flags(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--observation-names", *values])
    assert arguments.observation_names == ["a", "b c", "x[0, 1]"]


@pytest.mark.slow
def test_closed_stdout_causes_no_traceback():
    process = start_cli_process("presets", "default")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)


@pytest.mark.slow
@pytest.mark.backend
def test_default_training_solves_pendulum_and_prints_next_commands(working_directory, run_cli):
    process = start_cli_process("train", "Pendulum-v1")
    stdout, stderr = process.communicate(timeout=600)
    assert (process.returncode, stderr) == (0, "")
    assert "steps/s" in stdout and "\x1b" not in stdout and "td3 eval runs/Pendulum-v1" in stdout
    assert stdout.count("\nDevice: ") == 1
    result = json.loads(run_cli("eval", "runs/Pendulum-v1", "--json", "--episodes", 30)[1])
    assert result["mean_return"] > -200


@pytest.mark.slow
def test_terminal_shows_progress_bar(working_directory):
    reader, writer = pty.openpty()
    process = start_cli_process(
        *("train", "Pendulum-v1", "--steps", 1500, *format_cli_flags(COLLECT_ONLY_CONFIG)),
        stdout=writer,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(writer)
    output = b""
    with contextlib.suppress(OSError):  # Linux raises EIO when the process has exited.
        while chunk := os.read(reader, 4096):
            output += chunk
    os.close(reader)
    assert process.wait() == 0
    assert all(text in output.decode() for text in ("━", "1,500/1,500", "return", "steps/s"))


@pytest.mark.slow
def test_flags_override_file_and_file_overrides_preset(working_directory, run_cli):
    Path("settings.toml").write_text(
        'preset = "tutorial"\nsteps = 7\ngamma = 0.5\ntau = 0.5\n[env_kwargs]\nlength = 3'
    )
    flags = "--config settings.toml --tau 1e-1 --hidden_sizes 4,5 --layer-norm --out run"
    assert run_cli("train", "envs.py:ConstantRewardEnv", *flags.split())[0] == 0
    agent = TD3.load("run")
    config = agent.config
    assert (agent.steps, config.batch_size, config.gamma, config.tau) == (7, 64, 0.5, 0.1)
    assert (config.hidden_sizes, config.layer_norm) == ((4, 5), True)
    exit_status, stdout, stderr = run_cli("eval", "run", "--json")
    assert (exit_status, json.loads(stdout)["mean_return"]) == (0, 3)
    assert "envs.py:ConstantRewardEnv" in stderr
    assert "is finished" in run_cli("resume", "run")[1]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["Pendulm-v1"], "Did you mean: `Pendulum`"),
        (["CartPole-v1"], "continuous actions"),
        (["Pendulum-v1", "--gama", "0.9"], "Did you mean '--gamma'"),
        (["Pendulum-v1", "--gamma", "0,9"], "gamma must be a number"),
        (["Pendulum-v1", "--steps", "-5e3"], "steps must be"),
        (["Pendulum-v1", "--config", "none.toml"], "Cannot read none.toml"),
        (["Pendulum-v1", "--env-kwargs", '{"wind": 1}'], "wind"),
        (["Pendulum-v1", "--seeds", "0-1", "--tau", "7"], "tau must be"),
        (["Pendulum-v1", "--out", "envs.py"], "never overwrites"),
        (["Pendulum-v1", "--reward-column", "cost"], "--reward-column requires --dataset"),
        (["envs.py:Constnt"], "Did you mean 'ConstantRewardEnv'"),
        (["envs.py"], "envs.py:Name"),
        (["missing.py:Tank"], "There is no file"),
        ([f"{WORKER_ENVS}:exit_during_construction"], "raised SystemExit: 0 (worker_envs.py"),
    ],
)
def test_invalid_input_gives_one_line_error_and_no_directory(
    arguments, expected_message, working_directory, run_cli
):
    exit_status, stdout, stderr = run_cli("train", *arguments)
    assert (exit_status, stdout, stderr.count("\n")) == (1, "", 1) and expected_message in stderr
    assert not (working_directory / "runs").exists()


@pytest.mark.slow
def test_existing_run_is_not_overwritten(pendulum_run, run_cli):
    expected_files = read_directory_files(pendulum_run)
    exit_status, _, stderr = run_cli("train", "Pendulum-v1", "--out", pendulum_run)
    assert exit_status == 1 and "td3 resume" in stderr
    assert read_directory_files(pendulum_run) == expected_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "display_path", "run_path"),
    [
        (["--out", "run"], "run", "run"),
        ([], "runs/ChdirEnv", "runs/ChdirEnv"),
        (["--seeds", 0, "--out", "group"], "group", "group/seed-0"),
    ],
)
def test_output_path_is_unaffected_by_chdir_in_env(
    flags, display_path, run_path, working_directory, run_cli
):
    simulator_directory = working_directory / "simulator"
    simulator_directory.mkdir()
    Path("tank.py").write_text(WORKER_ENVS.read_text())
    env_kwargs = json.dumps({"directory": str(simulator_directory)})
    flags = [*flags, "--env-kwargs", env_kwargs, *format_cli_flags(COLLECT_ONLY_CONFIG)]
    stdout = run_cli("train", "tank.py:ChdirEnv", "--steps", 5, *flags)[1]
    assert f"td3 resume {display_path} --steps" in stdout
    os.chdir(working_directory)
    assert f"Saved in {display_path}." in run_cli("resume", display_path, "--steps", 5)[1]
    assert TD3.load(working_directory / run_path).steps == 10
    assert not any(simulator_directory.iterdir())


@pytest.mark.slow
def test_progress_and_summary_show_evaluation_episode_length(working_directory, run_cli):
    flags = ["--env-kwargs", '{"length": 7, "reward": 2}', "--steps", 50, *NO_UPDATE_FLAGS]
    stdout = run_cli("train", "envs.py:ConstantRewardEnv", *flags)[1]
    assert "eval 14  eval length 7 " in stdout
    assert "episode length: 7 for the best policy, 7 for the latest" in stdout


@pytest.mark.slow
def test_training_stops_at_target_return_time_limit_or_callback(working_directory, run_cli):
    arguments = ["train", "envs.py:ConstantRewardEnv", *NO_UPDATE_FLAGS]
    assert "was reached" in run_cli(*arguments, "--target-return", 5, "--out", "target")[1]
    assert TD3.load("target").steps == 50
    assert run_cli(*arguments, "--max-minutes", 0.005, "--out", "time")[0] == 0
    assert 0 < TD3.load("time").steps < 10**6
    assert TD3("Pendulum-v1").learn(100, lambda agent: agent.steps < 42).steps == 42


@pytest.mark.slow
def test_missing_extra_error_has_install_command(pendulum_run, run_cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    exit_status, _, stderr = run_cli("export", pendulum_run, "--out", tmp_path / "policy.onnx")
    assert (exit_status, stderr.count("\n")) == (1, 1)
    assert 'pip install "keras-td3[export]"' in stderr
