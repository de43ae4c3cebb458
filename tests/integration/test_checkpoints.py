"""Run directories: exact resume, protection against overwriting, and corrupt files."""

import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from envs import ConstantRewardEnv
from export_runners import run_onnx
from helpers import (
    COLLECT_ONLY_CONFIG,
    SMALL_CONFIG,
    assert_resume_is_exact,
    edit_run_metadata,
    read_directory_files,
    run_python,
    start_python_process,
)

from td3 import TD3
from td3.errors import DivergedError, EnvError, RunError


@pytest.mark.slow
@pytest.mark.backend
@pytest.mark.parametrize(
    "overrides",
    [
        {"noise_kind": "pink", "noise_half_life": 300, "buffer_size": 250},
        {"preset": "td7", "embedding_size": 8, "block_size": 25},
        {"n_envs": 2, "policy_averaging": 0.5},
    ],
    ids=["pink_noise", "td7", "two_envs"],
)
def test_resume_matches_uninterrupted_run_bitwise(overrides, tmp_path):
    settings = SMALL_CONFIG | {"eval_every": 300, "eval_episodes": 1} | overrides
    agent = TD3("Pendulum-v1", **settings).learn(400)
    assert assert_resume_is_exact(agent, "Pendulum-v1", 600, tmp_path).state.best_policy


@pytest.mark.slow
def test_save_does_not_overwrite_another_run_and_uses_a_new_directory(pendulum_run):
    expected_files = read_directory_files(pendulum_run)
    other_agent = TD3(ConstantRewardEnv, **COLLECT_ONLY_CONFIG).learn(3)
    for agent in (other_agent, TD3.load(pendulum_run, best=True)):
        with pytest.raises(RunError, match=r"never overwrites.*saved to .*run-\d"):
            agent.save(pendulum_run)
    assert read_directory_files(pendulum_run) == expected_files
    assert TD3.load(f"{pendulum_run}-2").steps == 3


def test_stale_agent_cannot_overwrite_newer_checkpoint(untrained_run):
    stale_agent = TD3.load(untrained_run)
    TD3.load(untrained_run, "Pendulum-v1").learn(5).save(untrained_run)
    with pytest.raises(RunError, match="never overwrites"):
        stale_agent.save(untrained_run)
    assert TD3.load(untrained_run).steps == stale_agent.steps + 5


@pytest.mark.slow
def test_divergence_keeps_last_finite_checkpoint(tmp_path):
    settings = SMALL_CONFIG | {"critic_lr": 1e9, "checkpoint_every": 50}
    agent = TD3(lambda: ConstantRewardEnv(reward=1e30), "td3", **settings)
    with pytest.raises(DivergedError):
        agent.learn(1000, out=tmp_path)
    assert np.isfinite(TD3.load(tmp_path).q_value([0], [0]))


@pytest.mark.parametrize("corruption", ["truncate", "flip_bit", "delete"])
@pytest.mark.parametrize("pattern", ["run.json", "checkpoint.npz", "replay/*"])
def test_corrupt_file_is_named_and_run_is_not_modified(pattern, corruption, untrained_run, run_cli):
    file = next(untrained_run.glob(pattern))
    data = bytearray(file.read_bytes())
    if corruption == "flip_bit":
        data[data.rfind(b"NUMPY") + 130 if file.suffix == ".npz" else 0] ^= 1  # in an array
    file.write_bytes(data[: len(data) // 2] if corruption == "truncate" else data)
    if corruption == "delete":
        file.unlink()
    expected_files = read_directory_files(untrained_run)
    exit_status, _, stderr = run_cli("resume", untrained_run, "--steps", 10)
    assert exit_status == 1 and file.name in stderr
    assert read_directory_files(untrained_run) == expected_files


@pytest.mark.slow
def test_write_error_is_reported_and_last_checkpoint_is_intact(untrained_run, run_cli):
    step_count = TD3.load(untrained_run).steps
    limit = (untrained_run / "checkpoint.npz").stat().st_size // 2
    code = "import resource; from td3.cli.main import main\n"
    code += f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); main()"
    process = start_python_process("-B", "-c", code, "resume", untrained_run, "--steps", 4000)
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 1 and "Cannot write" in stderr and "Traceback" not in stderr
    assert not list(untrained_run.rglob(".partial*"))
    assert run_cli("resume", untrained_run, "--steps", 100)[0] == 0
    assert TD3.load(untrained_run).steps == step_count + 100


def test_newer_format_is_rejected(untrained_run):
    edit_run_metadata(untrained_run, format=99)
    with pytest.raises(RunError, match=r"format 99.*Upgrade"):
        TD3.load(untrained_run)


def test_working_directory_can_be_the_run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TD3(ConstantRewardEnv, **COLLECT_ONLY_CONFIG).learn(3, lambda agent: agent.save("."), out=".")
    assert "run.json" in [file.name for file in Path.cwd().iterdir()]
    assert TD3.load(".").steps == 3


def test_chdir_in_step_does_not_move_the_run(tmp_path, monkeypatch):
    class ChdirInStepEnv(ConstantRewardEnv):
        def step(self, action):
            os.chdir(simulator_directory)
            return super().step(action)

    (simulator_directory := tmp_path / "simulator").mkdir()
    monkeypatch.chdir(tmp_path)
    TD3(ChdirInStepEnv, **COLLECT_ONLY_CONFIG, checkpoint_every=5).learn(12, out="run")
    assert TD3.load(tmp_path / "run").steps == 12 and not any(simulator_directory.iterdir())


@pytest.mark.slow
def test_run_without_replay_exports_but_cannot_train(pendulum_run, tmp_path):
    observations = np.float32([[1, 0, 2], [0, -1, -5]])
    expected_actions, _ = TD3.load(pendulum_run).predict(observations)
    shutil.rmtree(pendulum_run / "replay")
    TD3.load(pendulum_run).export(path := tmp_path / "policy.onnx")
    np.testing.assert_allclose(run_onnx(path, observations, (1,)), expected_actions, atol=1e-5)
    with pytest.raises(RunError, match="replay"):
        TD3.load(pendulum_run, "Pendulum-v1")


def test_env_with_other_spaces_is_rejected(untrained_run):
    with pytest.raises(EnvError, match="The agent observes"):
        TD3.load(untrained_run, ConstantRewardEnv)


@pytest.mark.slow
def test_predict_after_load_does_not_import_keras(pendulum_run):
    code = "import sys, td3; agent = td3.TD3.load(sys.argv[1])\n"
    code += "print(agent.predict([1, 0, 2])[0][0], 'keras' in sys.modules)"
    expected_action = TD3.load(pendulum_run).predict([1, 0, 2])[0][0]
    assert run_python(code, pendulum_run).split() == [str(expected_action), "False"]


@pytest.mark.slow
def test_predict_accepts_one_observation_or_a_batch_in_constant_memory(pendulum_run):
    agent, batch = TD3.load(pendulum_run), np.random.default_rng(0).normal(size=(64, 3))
    shapes = [agent.predict(inputs)[0].shape for inputs in (batch[0], batch[:1], batch)]
    assert shapes == [(1,), (1, 1), (64, 1)]
    assert agent.predict(list(batch[5]))[0] == pytest.approx(agent.predict(batch)[0][5], abs=1e-5)
    for invalid, message in [([1, 2], r"shape \(2,\)"), ([1, np.nan, 0], r"\[1\] is nan")]:
        with pytest.raises(EnvError, match=message):
            agent.predict(invalid)
    tracemalloc.start()
    for index in range(3000):
        agent.predict(batch[: 1 + index % 64])
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 100_000


@pytest.mark.slow
def test_jax_run_prints_nothing_to_stderr_and_resumes_on_this_backend(tmp_path):
    code = f"import sys, td3; agent = td3.TD3('Pendulum-v1', **{SMALL_CONFIG}).learn(200)\n"
    code += "agent.save(sys.argv[1]); print(agent.q_value([1, 0, 2], [1]))"
    process = start_python_process("-c", code, tmp_path, env=os.environ | {"KERAS_BACKEND": "jax"})
    stdout, stderr = process.communicate(timeout=180)
    assert (process.returncode, stderr) == (0, "")
    agent = TD3.load(tmp_path, "Pendulum-v1")
    assert agent.q_value([1, 0, 2], [1]) == pytest.approx(float(stdout))
    assert agent.learn(100).updates == 192
