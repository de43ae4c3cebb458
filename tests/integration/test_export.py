"""Runs each export format in its runtime and compares it with `predict`."""

import json
import os
import subprocess

import envs
import gymnasium as gym
import numpy as np
import pytest
from export_runners import (
    assert_actions_match_predict,
    assert_export_matches_predict,
    encode_observations,
    sample_observations,
)
from gymnasium import spaces
from helpers import (
    COLLECT_ONLY_CONFIG,
    FORMAT_1_FIXTURES,
    SMALL_CONFIG,
    needs_compilers,
    read_directory_files,
    run_python,
)

from td3 import TD3
from td3.backend.base import keras
from td3.errors import ExportError

pytestmark = pytest.mark.slow

STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wdouble-promotion", "-O2"]
STANDALONE_PROGRAM = """
import json, sys, numpy as np
sys.modules["tensorflow"] = sys.modules["td3"] = None
path, inputs = sys.argv[1], np.load(sys.argv[2])
if path.endswith(".onnx"):
    from onnxruntime import InferenceSession
    run_model = lambda x: InferenceSession(path).run(["action"], {"observation": x})[0]
else:
    from ai_edge_litert.interpreter import Interpreter
    run_model = lambda x: Interpreter(path).get_signature_runner()(observation=x)["action"]
print(json.dumps([*run_model(inputs[:1]).tolist(), *run_model(inputs[1:]).tolist()]))
"""
ENVS_BY_PRESET = {
    "default": envs.RawUnitsEnv,
    "td3": envs.NestedSpacesEnv,
    "td7": envs.KnownOptimumEnv,
}
PENDULUM_RUN = FORMAT_1_FIXTURES / "td3"

needs_tensorflow_backend = pytest.mark.skipif(
    os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow",
    reason="converting an extractor needs the TensorFlow backend",
)


@pytest.fixture(scope="module", params=ENVS_BY_PRESET)
def agent_and_observations(request):
    preset, env_class = request.param, ENVS_BY_PRESET[request.param]
    settings = SMALL_CONFIG | {"embedding_size": 0 if preset == "td3" else 8}
    return TD3(env_class, preset, **settings).learn(200), sample_observations(env_class())


def create_extractor_agent(*layers):
    extractor = keras.Sequential([keras.Input((3,)), *layers])
    return TD3("Pendulum-v1", extractor=extractor, **SMALL_CONFIG | COLLECT_ONLY_CONFIG).learn(5)


@pytest.mark.parametrize("name", ["policy.onnx", "policy.tflite"])
def test_export_runs_without_tensorflow_or_td3(name, agent_and_observations, tmp_path):
    agent, observations = agent_and_observations
    agent.export(tmp_path / name)
    np.save(tmp_path / "inputs.npy", encode_observations(agent.observation_space, observations))
    stdout = run_python(STANDALONE_PROGRAM, tmp_path / name, tmp_path / "inputs.npy")
    assert_actions_match_predict(json.loads(stdout), agent, observations)


@pytest.mark.parametrize("name", ["savedmodel", "policy.h"])
def test_export_matches_predict(name, agent_and_observations, tmp_path):
    agent, observations = agent_and_observations
    assert (
        "Checked with"
        in assert_export_matches_predict(agent, tmp_path / name, observations).summary
    )


@pytest.mark.parametrize("name", ["policy.onnx", "policy.tflite", "savedmodel", "policy.h"])
def test_images_follow_vector_features_in_exported_layout(name, tmp_path):
    env = envs.ImageTargetEnv(with_sign=True)
    agent = TD3(env, **SMALL_CONFIG | COLLECT_ONLY_CONFIG).learn(5)
    assert_export_matches_predict(agent, tmp_path / name, sample_observations(env))


@needs_compilers
def test_header_is_strict_c_and_cpp_and_depends_only_on_libm(agent_and_observations, tmp_path):
    agent, _ = agent_and_observations
    assert "bytes of flash" in agent.export(tmp_path / "my-policy.h").summary
    source = '#include "my-policy.h"\n#include "my-policy.h"\n'
    source += "void act(const float *x, float *y) { my_policy_act(x, y); }\n"
    (tmp_path / "main.c").write_text(source)
    for command in (
        ["cc", "-std=c99", *STRICT_FLAGS, "-fno-builtin", "-fno-stack-protector", "-c", "main.c"],
        ["c++", "-x", "c++", *STRICT_FLAGS, "-c", "main.c", "-o", "cpp.o"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "-u", "main.o"], cwd=tmp_path, text=True).split()
    allowed_symbols = {"U", "tanhf", "expf", "fabsf", "GLOBAL_OFFSET_TABLE"}
    assert {symbol.strip("_") for symbol in symbols} <= allowed_symbols


def test_observation_names_cannot_inject_code_into_header(tmp_path):
    key = "*/ #error é??/\n\\"
    agent = TD3.from_spaces(spaces.Dict({key: spaces.Box(0, 1)}), spaces.Box(0, 1), **SMALL_CONFIG)
    result = assert_export_matches_predict(agent, tmp_path / "1.h", [{key: [0.5]}])
    assert result.error is None and "no stored observations" in result.summary


def test_failed_verification_keeps_earlier_export_and_suggested_fix_works(tmp_path):
    def create_agent(low):
        env = envs.KnownOptimumEnv([low], [low + 1], "float64")
        return TD3(env, **SMALL_CONFIG | COLLECT_ONLY_CONFIG).learn(20)

    TD3.load(PENDULUM_RUN).export(tmp_path / "policy.onnx")
    original_files = read_directory_files(tmp_path)
    with pytest.raises(ExportError, match=r"differs from predict's.*as an offset"):
        create_agent(low=1e6).export(tmp_path / "policy.onnx")
    assert read_directory_files(tmp_path) == original_files
    assert_export_matches_predict(create_agent(low=0), tmp_path / "policy.onnx", [[-1.0], [0.5]])


def test_missing_compiler_is_reported(pendulum_run, tmp_path, monkeypatch, run_cli):
    monkeypatch.setenv("PATH", "")
    status, stdout, _ = run_cli("export", pendulum_run, "--out", tmp_path / "policy.h")
    assert status == 0
    assert "the best policy" in stdout and "Not checked, because a C compiler" in stdout


def test_unknown_format_error_suggests_valid_format(tmp_path, run_cli):
    command = ["export", PENDULUM_RUN, "--out", tmp_path / "policy.bin"]
    assert "--format) to one of onnx, litert" in run_cli(*command)[2]
    assert "Did you mean 'litert'" in run_cli(*command, "--format", "tflite")[2]
    assert run_cli(*command, "--format", "litert")[0] == 0


def test_group_error_suggests_seed_that_exports(tmp_path, run_cli):
    flags = ["--out", tmp_path / "policy.onnx"]
    status, _, stderr = run_cli("export", FORMAT_1_FIXTURES / "group", *flags)
    assert status == 1 and "is a group of seeds" in stderr
    assert run_cli("export", stderr.partition("for example: ")[2].strip(), *flags)[0] == 0


@needs_tensorflow_backend
def test_recurrent_extractor_exports_to_litert(tmp_path):
    agent = create_extractor_agent(
        keras.layers.Reshape((3, 1)),
        keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True)),
        keras.layers.GRU(4),
    )
    observations = sample_observations(gym.make("Pendulum-v1"))
    assert_export_matches_predict(agent, tmp_path / "policy.tflite", observations)


@keras.saving.register_keras_serializable("test_export")
class InverseSinh(keras.layers.Layer):
    def call(self, x):
        return keras.ops.arcsinh(x)


@needs_tensorflow_backend
def test_unsupported_litert_operation_is_named_and_suggested_format_works(tmp_path, capfd):
    agent = create_extractor_agent(InverseSinh())
    with pytest.raises(ExportError, match=r"operations Asinh\. Use format='savedmodel'"):
        agent.export(tmp_path / "policy.tflite")
    assert "error" not in capfd.readouterr().err and not any(tmp_path.iterdir())
    observations = sample_observations(gym.make("Pendulum-v1"))
    assert_export_matches_predict(agent, tmp_path / "savedmodel", observations)
