"""Groups of seeds in local worker processes."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import envs
import gymnasium
import psutil
import pytest
from helpers import (
    COLLECT_ONLY_CONFIG,
    FORMAT_1_FIXTURES,
    ROOT,
    SMALL_CONFIG,
    assert_trees_equal,
    format_cli_flags,
    get_training_state,
    read_directory_files,
    restore_default_signal_handlers,
    start_cli_process,
    start_python_process,
    wait_for_exit,
    wait_for_stdout,
    wait_until,
)

import td3
from td3 import TD3
from td3.envs.factory import EnvFactory
from td3.errors import RunError, SettingError
from td3.experiments.jobs import JobFactory
from td3.runs.directory import RunDirectory
from td3.utils.resources import get_cpu_count, get_memory_limit

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WORKER_ENVS = ROOT / "tests/worker_envs.py"
COLLECT_ONLY_FLAGS = format_cli_flags(COLLECT_ONLY_CONFIG)


def test_crash_fails_one_seed_and_resume_trains_only_that_seed(working_directory, run_cli, caplog):
    (working_directory / "armed").touch()
    flags = format_cli_flags(SMALL_CONFIG | {"seeds": "0-2", "steps": 300, "out": "group"})
    with caplog.at_level("INFO", "td3.device"):
        exit_status, _, stderr = run_cli("train", "envs.py:CrashOnceEnv", *flags)
    assert caplog.text.count("Device: ") == 1
    assert exit_status == 1 and "1 of 3 seeds failed" in stderr and "td3 resume group" in stderr
    runs = [working_directory / f"group/seed-{seed}" for seed in range(3)]
    finished_files = {run: read_directory_files(run) for run in runs if TD3.load(run).steps == 300}
    assert len(finished_files) == 2

    assert run_cli("resume", "group")[0] == 0
    assert all(read_directory_files(run) == files for run, files in finished_files.items())
    for seed in (0, 2):
        expected = TD3("envs.py:CrashOnceEnv", seed=seed, **SMALL_CONFIG)
        expected.learn(300, out=f"single-{seed}")
        assert_trees_equal(get_training_state(TD3.load(runs[seed])), get_training_state(expected))

    group, single_run = json.loads(run_cli("eval", "group", "single-0", "--json")[1])
    returns = [run["mean_return"] for run in group["seeds"]]
    assert group["iqm"] == pytest.approx(sum(returns) / 3)
    assert single_run["mean_return"] == returns[0]
    assert "Interquartile mean" in run_cli("eval", "group")[1]
    assert run_cli("report", "group", "single-0")[0] == 0


def test_group_of_locally_registered_id_can_be_extended(working_directory):
    gymnasium.register("Local-v0", envs.ConstantRewardEnv, kwargs={"length": 4})
    settings = COLLECT_ONLY_CONFIG | {"hidden_sizes": [4], "eval_episodes": 1, "eval_every": 8}
    (run,) = td3.train_seeds("Local-v0", [3], "group", target_return=4, **settings)
    assert TD3.load(run).steps == 8
    assert TD3.load(*td3.resume_seeds("group", steps=20)).steps == 28


def test_unstarted_seed_of_format_1_group_uses_stored_settings(working_directory):
    group = shutil.copytree(FORMAT_1_FIXTURES / "group", working_directory / "group")
    metadata = json.loads((group / "group.json").read_text())
    del metadata["settings"]["layer_norm"]  # As if it were added later. The preset has True.
    metadata["settings"]["action_gain"] = 1.25  # As if the preset had changed.
    (group / "group.json").write_text(json.dumps(metadata))

    agents = [TD3.load(run) for run in td3.resume_seeds(group)]
    assert [agent.steps for agent in agents] == [200, 200, 200]
    config = agents[2].config
    assert (config.layer_norm, config.action_gain, config.hidden_sizes) == (False, 1.25, (6, 6))


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGKILL"])
def test_signal_to_parent_saves_seed_and_ends_workers(signal_name, working_directory):
    stop_signal = signal.Signals[signal_name]
    process = start_cli_process(
        *("train", "Pendulum-v1", "--seeds", "4,7", "--steps", 10**6, "--out", "group"),
        *COLLECT_ONLY_FLAGS,
        preexec_fn=restore_default_signal_handlers,
    )
    run = RunDirectory(working_directory / "group/seed-4")
    wait_until(lambda: run.exists() and run.read_metrics(), process)
    children = psutil.Process(process.pid).children()
    process.send_signal(stop_signal)
    _, stderr = process.communicate(timeout=120)
    if stop_signal != signal.SIGKILL:
        assert process.returncode == 128 + stop_signal
        assert signal_name in stderr and "td3 resume group" in stderr
    wait_for_exit([child.pid for child in children])
    assert 1000 <= TD3.load(run.path).steps < 10**6


BLOCKED_JOB_SCRIPT = """
import sys
from pathlib import Path
from td3.envs.factory import EnvFactory
from td3.experiments.executors.local import LocalExecutor
from td3.experiments.jobs import JobFactory, TrainingLimits

factory = JobFactory(EnvFactory(sys.argv[1], {"fault": "block"}), "td3", Path.cwd())
job = factory.create_job({}, 0, TrainingLimits(10), Path.cwd() / "run")
LocalExecutor(1, 0, Path.cwd(), shutdown_timeout=0.5).run_job(job)
"""


@linux_only
def test_blocked_worker_and_its_simulator_do_not_outlive_killed_parent(working_directory):
    parent = start_python_process("-c", BLOCKED_JOB_SCRIPT, f"{WORKER_ENVS}:ProcessFaultEnv")
    wait_until(Path("pids.json").exists, parent)
    parent.kill()
    parent.wait()
    wait_for_exit(json.loads(Path("pids.json").read_text()))


@linux_only
def test_workers_have_disjoint_cpus_and_ignore_no_signal(working_directory):
    process = start_cli_process(
        *("train", f"{WORKER_ENVS}:ProcessStateEnv", "--seeds", "0-1", "--steps", 5),
        *COLLECT_ONLY_FLAGS,
        preexec_fn=restore_default_signal_handlers,
    )
    wait_for_stdout(process)
    states = [json.loads(path.read_text()) for path in working_directory.glob("state-*.json")]
    assert [state["ignored"] for state in states] == [[]] * min(2, get_cpu_count())
    cpu_ids = sorted(cpu_id for state in states for cpu_id in state["cpu_ids"])
    assert cpu_ids == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("segfault", "Segmentation fault"),
        ("os_exit", "exited with status 0"),
        ("sys_exit", "(?i)exit"),
    ],
)
def test_abnormal_end_of_worker_is_reported(fault, expected_message, working_directory):
    env = f"{WORKER_ENVS}:ProcessFaultEnv"
    with pytest.raises(RunError, match=expected_message) as error:
        td3.train_seeds(env, [0], "group", 5, env_kwargs={"fault": fault}, **COLLECT_ONLY_CONFIG)
    assert "__main__" not in str(error.value)


def test_missing_main_guard_is_reported_and_adding_it_works(working_directory):
    call = f"td3.train_seeds('Pendulum-v1', [0], sys.argv[1], 5, **{COLLECT_ONLY_CONFIG})"
    guard = 'if __name__ == "__main__":'
    Path("script.py").write_text(f"import sys, td3\n{call}")
    assert guard in start_python_process("script.py", "first").communicate()[1].splitlines()[-1]
    Path("script.py").write_text(f"import sys, td3\n{guard} {call}")
    wait_for_stdout(start_python_process("script.py", "second"))


@pytest.mark.skipif(get_cpu_count() < 2, reason="needs two CPUs")
def test_seeds_that_exceed_memory_together_train_in_sequence(working_directory, caplog):
    env, env_kwargs = "envs.py:ImageTargetEnv", {"shape": [64, 64, 3]}
    job_factory = JobFactory(EnvFactory(env, env_kwargs), "default", working_directory)
    bytes_per_step = job_factory.compute_replay_bytes({"buffer_size": 1})
    buffer_size = int(0.6 * get_memory_limit() / bytes_per_step)  # Allocated, but never touched.
    settings = COLLECT_ONLY_CONFIG | {"env_kwargs": env_kwargs, "buffer_size": buffer_size}
    with pytest.raises(SettingError, match="buffer_size"):
        td3.train_seeds(env, [0, 1], "group", 2, **settings | {"buffer_size": 10 * buffer_size})
    assert not Path("group").exists()
    assert len(td3.train_seeds(env, [0, 1], "group", 2, **settings)) == 2
    assert "Training 1 run(s) at a time" in caplog.text
