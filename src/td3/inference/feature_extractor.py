"""A user's Keras model from the observation to features: serialization and execution.

A run stores the model's JSON configuration and weights, and rebuilds it in Keras's safe mode.
"""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from td3.backend.base import create_backend, keras
from td3.errors import SettingError
from td3.types import Array, EnvSpec, FeatureExtractorSpec, ObservationField


@contextlib.contextmanager
def translate_keras_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ImportError, NotImplementedError) as error:
        raise SettingError(
            "Keras cannot rebuild the extractor safely. Use no Lambda layer. Give each custom "
            "layer a get_config, decorate it with keras.saving.register_keras_serializable(), and "
            f"import it before loading a run. Keras reports: {' '.join(str(error).split())[:300]}"
        ) from None


def serialize_extractor(model: Any, spec: EnvSpec) -> FeatureExtractorSpec:
    """Serialize `model`, and verify that the rebuilt copy computes the same output.

    Raises:
        SettingError: The model does not fit the observation, or cannot be rebuilt.
    """
    if not isinstance(model, keras.Model) or not getattr(model, "inputs", None):
        raise SettingError(
            f"extractor must be a keras.Model that starts from a keras.Input; got {model!r}."
        )
    fields = {field.name: field for field in spec.fields}
    by_name = not isinstance(model, keras.Sequential) and isinstance(model.input, dict)
    inputs = model.input if by_name else dict(zip(fields, model.inputs[:1], strict=False))
    input_shapes = {name: tuple(tensor.shape[1:]) for name, tensor in inputs.items()}
    field_shapes = {name: field.shape for name, field in fields.items()}
    if not input_shapes.items() <= field_shapes.items() or not (
        by_name or len(fields) == len(model.inputs) == 1
    ):
        raise SettingError(
            f"The extractor takes {input_shapes if by_name else model.input_shape[1:]}, but the "
            f"observation is {field_shapes}. For several members, give the model a dict of inputs "
            "with those names."
        )
    if any("float" not in tensor.dtype for tensor in model.inputs):
        dtypes = [tensor.dtype for tensor in model.inputs]
        raise SettingError(f"The extractor's inputs must be floats, images too; got {dtypes}.")
    if len(model.outputs) != 1 or len(model.outputs[0].shape) != 2:
        raise SettingError(
            f"The extractor must output one vector, but outputs {model.output_shape}. Flatten it."
        )
    with translate_keras_errors():
        model_config = keras.saving.serialize_keras_object(model)
    config = {
        "model": model_config,
        "fields": [fields[name][:3] for name in inputs],
        "by_name": by_name,
        "observation_dim": spec.observation_dim,
        "finalize_state": True,
    }
    extractor = FeatureExtractorSpec(json.dumps(config), model.get_weights())
    observations = np.random.default_rng(0).standard_normal((4, spec.observation_dim), np.float32)
    expected, actual = (
        np.asarray(keras.ops.cast(flat_model(observations), "float32"))
        for flat_model in (wrap_with_flat_input(model, config), build_extractor(*extractor))
    )
    if not np.allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise SettingError(
            "The extractor's output changes by up to "
            f"{np.abs(actual - expected).max():.3g} when it is rebuilt from get_config() and "
            "get_weights(). Keep all state of custom layers in their configuration or weights."
        )
    return extractor


def wrap_with_flat_input(model: Any, config: dict[str, Any]) -> Any:
    flat = keras.Input((config["observation_dim"],), dtype="float32")
    fields = [
        ObservationField(name, start, tuple(shape)) for name, start, shape in config["fields"]
    ]
    inputs = {
        field.name: keras.layers.Reshape(field.shape, dtype="float32")(flat[:, field.index_slice])
        for field in fields
    }
    features = model(inputs if config["by_name"] else inputs[fields[0].name], training=False)
    return keras.Model(flat, keras.tree.flatten(features)[0])


def build_extractor(config_json: str, weights: Sequence[Array]) -> Any:
    """Return a new copy of the model that takes a flat observation."""
    config = json.loads(config_json)
    # enable_unsafe_deserialization() overrides safe_mode=True, but only in the calling thread.
    with translate_keras_errors(), ThreadPoolExecutor(1) as new_thread:
        deserialize = keras.saving.deserialize_keras_object
        model = new_thread.submit(deserialize, config["model"], safe_mode=True).result()
    flat_model = wrap_with_flat_input(model, config)
    flat_model.set_weights(weights)
    if config["finalize_state"]:  # a format-1 run was trained without it
        for layer in iterate_layers(flat_model):
            if hasattr(layer, "finalize_state"):  # Normalization derives constants from its weights
                layer.finalize_state()
    return flat_model


def iterate_layers(layer: Any) -> Iterator[Any]:
    """Yield `layer` and all layers within it, also those that a custom layer holds."""
    visited, pending = set(), [layer]
    while pending:
        if id(layer := pending.pop()) not in visited:
            visited.add(id(layer))
            yield layer
            members = keras.tree.flatten([*getattr(layer, "layers", ()), *vars(layer).values()])
            pending += [member for member in members if isinstance(member, keras.layers.Layer)]


@functools.lru_cache(maxsize=8)
def get_thread_local_model(config_json: str, thread_id: int) -> dict[str, Any]:
    """Return the cache entry for one thread's model and the weights that it was last given."""
    return {}


def run_extractor(observations: Array, *weights_and_config: Any) -> Array:
    """The "feature_extractor" operation of an inference graph."""
    *weights, config_json = weights_and_config
    cache = get_thread_local_model(config_json, threading.get_ident())
    if not cache:
        cache["model"] = build_extractor(config_json, weights)
    elif list(map(id, cache["weights"])) != list(map(id, weights)):
        triples = zip(cache["model"].weights, cache["weights"], weights, strict=True)
        if all(variable.trainable or np.array_equal(old, new) for variable, old, new in triples):
            cache["model"].set_weights(weights)
        else:  # the compiled model holds Normalization's statistics as constants
            cache["model"] = build_extractor(config_json, weights)
    cache["weights"] = weights
    # Pad to a power of two, so that a long-lived policy compiles few batch sizes.
    row_count = len(observations)
    padded = np.zeros((1 << (row_count - 1).bit_length(), observations.shape[1]), np.float32)
    padded[:row_count] = observations
    with create_backend().use_precision():
        return np.asarray(cache["model"].predict_on_batch(padded), np.float32)[:row_count]
