"""Runs exported policies in their runtimes, independently of td3's own verification."""

import ctypes
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from td3.backend.initialization import import_framework


def run_onnx(path, inputs, action_shape):
    from onnxruntime import InferenceSession

    return InferenceSession(str(path)).run(["action"], {"observation": inputs})[0]


def run_litert(path, inputs, action_shape):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(path)).get_signature_runner()(observation=inputs)["action"]


def run_savedmodel(path, inputs, action_shape):
    tf = import_framework("tensorflow")
    with tf.device("CPU"):
        model = tf.saved_model.load(str(path))
        actions = model.signatures["serving_default"](observation=inputs)["action"].numpy()
        np.testing.assert_array_equal(model.serve(inputs).numpy(), actions)
    return actions


def compile_library(header_path, source, compile_command):
    with tempfile.TemporaryDirectory() as directory:
        library_path = Path(directory, "policy.so")
        # Linking with -ffast-math would enable flush-to-zero for the whole test process.
        compile_flags = ["-c", "-fPIC", "-include", header_path.absolute(), "-", "-o", "policy.o"]
        command = [*compile_command, *compile_flags]
        subprocess.run(command, input=source, text=True, check=True, cwd=directory)
        command = [compile_command[0], "-shared", "policy.o", "-o", library_path, "-lm"]
        subprocess.run(command, check=True, cwd=directory)
        return ctypes.CDLL(str(library_path))


def run_c_header(path, inputs, action_shape, compile_command=("cc", "-xc")):
    if not shutil.which("cc"):
        pytest.skip("running a C export needs a C compiler")
    function_name = re.search(r"void (\w+_act)\(", path.read_text())[1]
    source = f"void act(const float *x, float *y) {{ {function_name}(x, y); }}"
    library = compile_library(path, source, compile_command)
    actions = np.full((len(inputs), *action_shape), np.nan, np.float32)
    for index in range(len(inputs)):
        library.act(inputs[index:].ctypes, actions[index:].ctypes)
    return actions


def load_c_step(path, compile_command=("cc", "-xc")):
    """Compile a header. Returns `NAME_step` with the named inputs and outputs of other formats."""
    if not shutil.which(compile_command[0]):
        pytest.skip(f"running a C export needs {compile_command[0]}")
    prefix = re.search(r"int (\w+)_step\(", path.read_text())[1]
    source = """
        #ifdef __cplusplus
        extern "C"
        #endif
        int step(NAME_state *state, const float *x, float *y) { return NAME_step(state, x, y); }
    """
    library = compile_library(path, source.replace("NAME", prefix), compile_command)
    action_size = int(re.search(r"_ACTION_SIZE = (\d+)", path.read_text())[1])

    def run_step(observation, state):
        state, action = state.copy(), np.full((len(state), action_size), np.nan, np.float32)
        status = [
            library.step(state[row:].ctypes, observation[row:].ctypes, action[row:].ctypes)
            for row in range(len(state))
        ]
        return {"action": action, "next_state": state, "status": np.int32(status)}

    return run_step


def load_step_and_metadata(path):
    """Return a function from named inputs to named outputs, and the metadata. Not for C."""
    if path.suffix == ".onnx":
        from onnxruntime import InferenceSession

        session = InferenceSession(str(path))
        names = [output.name for output in session.get_outputs()]
        properties = session.get_modelmeta().custom_metadata_map
        return (
            lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True)),
            {key: json.loads(value) for key, value in properties.items()},
        )
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter
        from ai_edge_litert.schema_py_generated import ModelT

        model = ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        (index,) = (entry.buffer for entry in model.metadata if entry.name == b"keras-td3")
        metadata = json.loads(bytes(model.buffers[index].data))
        return Interpreter(str(path)).get_signature_runner(), metadata
    model = import_framework("tensorflow").saved_model.load(str(path))
    return (
        lambda **inputs: {key: value.numpy() for key, value in model.serve(**inputs).items()},
        json.loads((path / "assets.extra/metadata.json").read_text()),
    )


RUNNERS = {".onnx": run_onnx, ".tflite": run_litert, "": run_savedmodel, ".h": run_c_header}


def flatten_members(space, value):
    """Return `(is_image, flat_value)` for each member of a nested observation, in order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [member for key in keys for member in flatten_members(space[key], value[key])]
    is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
    return [(is_image, spaces.flatten(space, value))]


def encode_observations(space, observations):
    """Return a float32 batch in the documented layout: Gymnasium's order, with images last."""
    if isinstance(space, spaces.Box):
        return np.array(observations, np.float32)
    rows = [
        sorted(flatten_members(space, observation), key=lambda member: member[0])
        for observation in observations
    ]
    return np.array([np.concatenate([value for _, value in row]) for row in rows], np.float32)


def sample_observations(env, observation_count=8):
    """Return the initial observations of `env` for the seeds 0, 1, ..."""
    return [env.reset(seed=seed)[0] for seed in range(observation_count)]


def assert_actions_match_predict(actions, agent, observations):
    expected = np.array([agent.predict(observation)[0] for observation in observations])
    tolerance = 1e-4 * (agent.action_space.high - agent.action_space.low)
    assert np.shape(actions) == expected.shape
    assert (np.abs(actions - expected) <= tolerance).all(), (actions, expected)


def assert_export_matches_predict(agent, path, observations):
    """Export `agent`, run the export and compare it with `predict`. Skips C without a compiler.

    Args:
        agent: The agent to export.
        path: The destination, whose suffix selects the format.
        observations: A list of observations as the environment returns them.

    Returns:
        The `ExportResult`.
    """
    path = Path(path)
    result = agent.export(path)
    inputs = encode_observations(agent.observation_space, observations)
    actions = RUNNERS[path.suffix](path, inputs, agent.action_space.shape)
    assert_actions_match_predict(actions, agent, observations)
    return result
