"""SavedModel export. It is built from the inference graph, so it also supports JAX runs."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from td3.backend.initialization import import_framework
from td3.errors import ExportError, MissingExtraError
from td3.export.controller import Controller
from td3.export.graph import ExportGraph
from td3.export.metadata import create_metadata
from td3.export.verification import SequenceRunner, create_sequence_runner
from td3.inference.numpy_ops import L1_EPSILON, LAYER_NORM_EPSILON, OBSERVATION_CLIP

RUNTIME_NAME = "TensorFlow"
OUTPUT_TYPE = None

try:
    tf = import_framework("tensorflow")
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"{error.name} is not installed. Install tensorflow, or set format to onnx or c."
    ) from error


def convert_to_channels_last(x: Any) -> Any:
    _, plane_count, height, width, channel_count = x.shape
    shape = (-1, height, width, plane_count * channel_count)
    return tf.reshape(tf.transpose(x, (0, 2, 3, 1, 4)), shape)


def build_extractor_function(graph: ExportGraph) -> Callable[..., Any] | None:
    """Return the feature extractor as a function with constant weights, if there is one."""
    node = graph.get_extractor_node()
    if not node:
        return None
    from td3.backend.base import keras
    from td3.inference.feature_extractor import build_extractor

    if (backend := keras.backend.backend()) != "tensorflow":
        raise ExportError(
            f"A policy with an extractor cannot be exported with KERAS_BACKEND={backend}. Export "
            "the saved run in a process with KERAS_BACKEND=tensorflow."
        )
    model = build_extractor(node.attributes[0], node.weights)

    def extract_features(x: Any, *_: Any) -> Any:
        constants = zip(model.weights, map(tf.constant, node.weights), strict=True)
        with keras.StatelessScope(list(constants)):
            return tf.cast(model(x), tf.float32)

    return extract_features


def apply_layer_norm(x: Any) -> Any:
    mean, variance = tf.nn.moments(x, axes=[1], keepdims=True)
    return (x - mean) / tf.sqrt(variance + LAYER_NORM_EPSILON)


OPERATIONS: dict[str, Any] = {
    "slice_reshape": lambda x, start, *shape: tf.reshape(
        x[:, start : start + math.prod(shape)], (-1, *shape)
    ),
    "channels_last": convert_to_channels_last,
    "conv": lambda x, kernel, bias, stride: tf.nn.conv2d(x, kernel, stride, "VALID") + bias,
    "flatten": lambda x: tf.reshape(x, (-1, math.prod(x.shape[1:]))),
    "dense": lambda x, kernel, bias: tf.matmul(x, kernel) + bias,
    "clip": lambda x, low, high: tf.minimum(tf.maximum(x, low), high),
    "standardize": lambda x, mean, inverse_std: tf.clip_by_value(
        (x - mean) * inverse_std, -OBSERVATION_CLIP, OBSERVATION_CLIP
    ),
    "avg_l1_norm": lambda x: (
        x / tf.maximum(tf.reduce_mean(tf.abs(x), 1, keepdims=True), L1_EPSILON)
    ),
    "concatenate": lambda *inputs: tf.concat(inputs, axis=1),
    "relu": tf.nn.relu,
    "elu": tf.nn.elu,
    "tanh": tf.tanh,
    "layer_norm": apply_layer_norm,
    "scale": tf.multiply,
    "gather": lambda x, indices: tf.gather(x, tf.constant(indices), axis=1),
    "constant": tf.constant,
    "add": tf.add,
    "subtract": tf.subtract,
    "multiply": tf.multiply,
    "minimum": tf.minimum,
    "maximum": tf.maximum,
    "select": lambda condition, x, y: tf.where(condition > 0, x, y),
    "argmax": lambda x: tf.cast(tf.argmax(x, axis=1, output_type=tf.int32), tf.float32)[:, None],
    "all_within": lambda x, low, high: tf.reduce_min(
        tf.cast((x >= low) & (x <= high), tf.float32), axis=1, keepdims=True
    ),
}


def save_module(controller: Controller, path: Path) -> None:
    """Write the functions and the signature of `controller` as a SavedModel."""
    graph, input_shapes = controller.graph, controller.input_shapes
    operations: dict[str, Any] = OPERATIONS | {"feature_extractor": build_extractor_function(graph)}
    input_signature = [
        tf.TensorSpec([None, *shape], tf.float32, key) for key, shape in input_shapes.items()
    ]

    def compute_outputs(observation: Any, *state: Any) -> dict[str, Any]:
        flat_observation = tf.reshape(observation, [-1, math.prod(controller.observation_shape)])
        outputs = graph.compute_outputs([flat_observation, *state], operations)
        outputs["status"] = tf.cast(outputs["status"], tf.int32)
        shapes = controller.output_shapes
        return {key: tf.reshape(value, [-1, *shapes[key]]) for key, value in outputs.items()}

    def trace(function: Callable[..., Any]) -> Any:
        return tf.function(function, input_signature, autograph=False)

    module = tf.Module()
    if graph.state_dim:
        module.serve = trace(lambda observation, state: compute_outputs(observation, state))
        signature = module.serve
    else:
        module.serve = trace(lambda observation: compute_outputs(observation)["action"])
        module.serve_with_status = trace(lambda observation: compute_outputs(observation))
        signature = trace(lambda observation: {"action": compute_outputs(observation)["action"]})
    # A second signature would rename the output tensor, which callers may select by name.
    tf.saved_model.save(module, os.fspath(path), signatures=signature)


def write_model(controller: Controller, path: Path, name: str) -> str:
    save_module(controller, path)
    metadata_path = path / "assets.extra" / "metadata.json"
    metadata_path.parent.mkdir()
    metadata_path.write_text(json.dumps(create_metadata(controller)), encoding="ascii")
    return f"`serve`, like its default signature, {controller.describe_signature()}."


def load_model(controller: Controller, path: Path, name: str) -> SequenceRunner:
    """Run on the CPU, as the other formats do. A GPU would round the products to TF32."""
    with tf.device("CPU"):
        model = tf.saved_model.load(os.fspath(path))

    def run_step(**inputs: Any) -> Any:
        with tf.device("CPU"):
            return model.signatures["serving_default"](**inputs)

    return create_sequence_runner(run_step, controller)
