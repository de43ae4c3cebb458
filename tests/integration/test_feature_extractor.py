"""A user's Keras model as the feature extractor."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from export_runners import assert_export_matches_predict, sample_observations
from helpers import SMALL_CONFIG, are_trees_equal, assert_trees_equal, run_python

from td3 import TD3
from td3.backend.base import BACKEND_NAME, keras
from td3.errors import ExportError, SettingError
from td3.inference.feature_extractor import build_extractor, run_extractor, serialize_extractor
from td3.runs.archive import read_archive, write_archive
from td3.types import EnvSpec, ObservationField

pytestmark = pytest.mark.slow

SPEC = EnvSpec(3, 1, (ObservationField("", 0, (3,)),))
OBSERVATIONS = np.array(sample_observations(gym.make("Pendulum-v1")))
EXTRACTOR_CONFIG = SMALL_CONFIG | {"eval_episodes": 0, "normalize_observations": False}
needs_tensorflow = pytest.mark.skipif(
    BACKEND_NAME != "tensorflow", reason="exporting an extractor needs the TensorFlow backend"
)


def create_normalizing_model(mean=3.0, is_nested=False):
    """Return a model that computes (x - mean) / 2. Its configuration is independent of `mean`."""
    layer = keras.layers.Normalization(name="normalization")
    layer.adapt(np.float32([[mean - 2] * 3, [mean + 2] * 3]))
    if is_nested:
        layer = keras.Sequential([keras.Input((3,)), layer])
    return keras.Sequential([keras.Input((3,), name="input"), layer], name="extractor")


def get_extractor_weights(agent):
    actor = agent.trainer.learner.get_latest_snapshot().actor
    return next(node.weights for node in actor.nodes if node.operation == "feature_extractor")


def edit_saved_extractor(run, edit_model_config):
    """Apply `edit_model_config` to every copy of the extractor's configuration in a checkpoint."""
    state = read_archive(run / "checkpoint.npz")
    config = json.loads(state["learner"]["extractor"]["config_json"])
    edit_model_config(config["model"])
    assert state["learner"]["networks"] is None  # so there is only this copy
    state["learner"]["extractor"]["config_json"] = json.dumps(config)
    write_archive(run / "checkpoint.npz", state)


@pytest.mark.backend
@pytest.mark.parametrize("is_nested", [False, True])
def test_copy_keeps_adapted_normalization(is_nested):
    extractor = serialize_extractor(create_normalizing_model(is_nested=is_nested), SPEC)
    features = build_extractor(*extractor)(OBSERVATIONS)
    np.testing.assert_allclose(features, (OBSERVATIONS - 3) / 2, rtol=1e-5)


@pytest.mark.backend
def test_extractors_with_equal_configuration_keep_their_own_statistics():
    config_json = serialize_extractor(create_normalizing_model(), SPEC).config_json
    for mean in (3.0, -5.0, 3.0):
        weights = create_normalizing_model(mean).get_weights()
        features = run_extractor(OBSERVATIONS, *weights, config_json)
        np.testing.assert_allclose(features, (OBSERVATIONS - mean) / 2, rtol=1e-5)


@pytest.fixture(scope="module")
def normalizing_agent():
    return TD3("Pendulum-v1", extractor=create_normalizing_model(), **EXTRACTOR_CONFIG).learn(200)


@pytest.mark.backend
def test_adapted_normalization_applies_in_training_and_after_load(normalizing_agent, tmp_path):
    compiled = normalizing_agent.trainer.learner.compiled
    features = (OBSERVATIONS - 3) / 2
    for networks in (compiled.learner.online, compiled.learner.target):
        np.testing.assert_allclose(networks.encoder({"vector": OBSERVATIONS}), features, rtol=1e-5)
    actor = normalizing_agent.trainer.schedule.get_eval_policy()
    assert actor.nodes[0].operation == "feature_extractor"
    np.testing.assert_allclose(actor.evaluate_nodes([OBSERVATIONS])[1], features, rtol=1e-5)

    normalizing_agent.save(tmp_path / "run")
    code = "import sys, td3; print(td3.TD3.load(sys.argv[1]).predict([1, 0, 2])[0][0])"
    expected = normalizing_agent.predict([1, 0, 2])[0][0]
    assert float(run_python(code, tmp_path / "run")) == pytest.approx(expected, abs=1e-6)


@needs_tensorflow
@pytest.mark.parametrize("file_name", ["policy.onnx", "policy.tflite", "saved_model"])
def test_export_keeps_adapted_normalization(normalizing_agent, file_name, tmp_path):
    assert_export_matches_predict(normalizing_agent, tmp_path / file_name, list(OBSERVATIONS))


def test_layer_with_unserialized_state_is_rejected():
    @keras.saving.register_keras_serializable("tests")
    class OffsetLayer(keras.layers.Layer):
        offset = 0.0

        def call(self, x):
            return x + self.offset

    layer = OffsetLayer()
    layer.offset = 5.0
    with pytest.raises(SettingError, match="output changes by up to 5 "):
        serialize_extractor(keras.Sequential([keras.Input((3,)), layer]), SPEC)


@needs_tensorflow
def test_onnx_error_names_unsupported_operation(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "gelu")])
    with pytest.raises(ExportError, match="Erfc"):
        TD3("Pendulum-v1", extractor=model).export(tmp_path / "policy.onnx")


@pytest.mark.backend
def test_training_changes_only_trainable_layers_of_a_copy():
    layers = [keras.layers.Dense(4, trainable=False), keras.layers.Dense(5)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    initial = model.get_weights()
    trained = get_extractor_weights(TD3("Pendulum-v1", extractor=model, **SMALL_CONFIG).learn(200))
    assert_trees_equal(model.get_weights(), initial)
    assert_trees_equal(trained[:2], initial[:2])
    assert len(trained) == 4 and not are_trees_equal(trained[2:], initial[2:])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([keras.Input((4,)), keras.layers.Dense(2)], r"takes \(4,\)"),
        ([keras.Input((3,)), keras.layers.Reshape((3, 1))], "one vector"),
        ([keras.Input((3,)), keras.layers.Lambda(lambda x: x)], "no Lambda"),
        ([keras.layers.Dense(2)], "keras.Input"),
        ([keras.Input((3,), dtype="uint8"), keras.layers.Dense(2)], "must be floats"),
    ],
)
def test_invalid_extractor_is_rejected_at_construction(layers, message):
    with pytest.raises(SettingError, match=message):
        TD3("Pendulum-v1", extractor=keras.Sequential(layers))


def test_loading_runs_no_extractor_code_even_with_unsafe_deserialization(working_directory):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    TD3("Pendulum-v1", extractor=model).save("module-run")
    shutil.copytree("module-run", "lambda-run")
    (working_directory / "untrusted.py").write_text("open('executed', 'w')\nclass Dense: ...")
    lambda_layer = keras.layers.Lambda(lambda x: (open("executed", "w").close(), x)[1])  # noqa: PTH123
    lambda_config = keras.saving.serialize_keras_object(lambda_layer)
    edit_saved_extractor(
        working_directory / "module-run",
        lambda config: config["config"]["layers"][-1].update(module="untrusted"),
    )
    edit_saved_extractor(
        working_directory / "lambda-run",
        lambda config: config["config"]["layers"].append(lambda_config),
    )
    code = """
import td3
from td3.backend.base import keras
keras.config.enable_unsafe_deserialization()
for run in ("module-run", "lambda-run"):
    try:
        td3.TD3.load(run).predict([0, 0, 0])
    except td3.TD3Error as error:
        print(error)
"""
    module_error, lambda_error = run_python(code).splitlines()
    assert "cannot rebuild the extractor safely" in module_error
    assert "Lambda" in lambda_error.partition("Keras reports")[2]
    assert not (working_directory / "executed").exists()
