"""Image observations, with the built-in encoder and with a user's convolutional extractor."""

import shutil
from functools import partial

import numpy as np
import pytest
from envs import ImageTargetEnv
from export_runners import RUNNERS, assert_export_matches_predict, sample_observations
from helpers import (
    COLLECT_ONLY_CONFIG,
    ROOT,
    SMALL_CONFIG,
    assert_resume_is_exact,
    get_replay_columns,
)

import td3
from td3 import TD3, evaluate
from td3.backend.base import BACKEND_NAME, keras
from td3.config import resolution
from td3.errors import EnvError, ExportError

pytestmark = pytest.mark.slow

IMAGE_CONFIG = SMALL_CONFIG | {"eval_episodes": 0, "hidden_sizes": (32, 32)}
create_signed_env = partial(ImageTargetEnv, with_sign=True)
for_both_agents = pytest.mark.parametrize("agent_name", ["image_agent", "extractor_agent"])


@keras.saving.register_keras_serializable("tests")
class DoublingLayer(keras.layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.fixture(scope="module")
def image_agent():
    settings = IMAGE_CONFIG | {"embedding_size": 8, "eval_episodes": 2}
    return TD3(create_signed_env, **settings).learn(3200)


@pytest.fixture(scope="module")
def extractor_agent():
    layers, initializer = keras.layers, keras.initializers.GlorotUniform
    camera, sign = keras.Input((12, 13, 3), name="camera"), keras.Input((1,), name="sign")
    conv = layers.Conv2D(4, 3, padding="same", activation="silu", kernel_initializer=initializer(0))
    x = layers.BatchNormalization()(layers.MaxPooling2D((4, 1))(conv(camera)))
    x = layers.Dense(8, kernel_initializer=initializer(1))(layers.Flatten()(x))
    features = layers.Concatenate()([x, DoublingLayer()(sign)])
    extractor = keras.Model({"camera": camera, "sign": sign}, features)
    return TD3(create_signed_env, extractor=extractor, **IMAGE_CONFIG).learn(2000)


@pytest.mark.parametrize(
    "agent_name", [pytest.param("image_agent", marks=pytest.mark.backend), "extractor_agent"]
)
def test_agent_learns_from_image_and_vector(agent_name, request):
    baseline_return = -(0.8**2) / 3  # about the best return that ignores either input
    result = evaluate(request.getfixturevalue(agent_name), create_signed_env, 50)
    assert result.mean_return > baseline_return / 5


def test_random_shifts_generalize_to_new_backgrounds_and_resume_exactly(tmp_path):
    env = f"{ROOT / 'benchmarks/synthetic_envs.py'}:ChangingBackgroundEnv"
    agent = TD3(env, batch_size=32, learning_starts=400, eval_episodes=0).learn(1600)
    assert evaluate(agent, env, 20).mean_return > -7.5  # zero actions return about -15
    assert_resume_is_exact(agent, env, 64, tmp_path / "run")


@pytest.mark.parametrize(
    ("shape", "image_shape"),
    [
        ((12, 13, 3), (1, 12, 13, 3)),
        ((3, 12, 13), (3, 12, 13, 1)),
        ((12, 13), (1, 12, 13, 1)),
        ((2, 50, 49, 3), (2, 50, 49, 3)),
    ],
)
def test_image_is_stored_as_uint8_and_encoded_to_last_pixel(shape, image_shape):
    agent = TD3(ImageTargetEnv(shape), **COLLECT_ONLY_CONFIG, normalize_observations=False).learn(5)
    assert agent.trainer.replay_buffer.spec.fields[0].image_shape == image_shape
    columns = get_replay_columns(agent)
    assert columns["pixels"].dtype == np.uint8 and not columns["observation"].size

    frames = np.zeros((2, *shape), np.uint8)
    frames[1].flat[-1] = 255
    actions = agent.predict(frames)[0]
    learner = agent.trainer.learner.compiled.learner
    observation = learner.normalize({"image_0": frames.reshape(2, *image_shape)})
    expected = learner.online.compute_action(learner.online.encode_observation(observation))
    assert actions[0] != actions[1]
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_fractional_pixels_are_rejected():
    with pytest.raises(EnvError, match="integers 0 to 255"):
        TD3(ImageTargetEnv, **COLLECT_ONLY_CONFIG).predict(np.full((12, 13, 3), 0.5))


@pytest.mark.parametrize(("memory_limit", "replay_bytes"), [(64e9, 4e9), (3.7e9, 1e9)])
def test_default_buffer_of_large_images_fits_memory(memory_limit, replay_bytes, monkeypatch):
    monkeypatch.setattr(resolution, "get_memory_limit", lambda: int(memory_limit))
    spec = TD3(ImageTargetEnv((84, 84, 3)), buffer_size=1).trainer.replay_buffer.spec
    buffer_size = resolution.resolve_config(spec=spec).buffer_size
    assert buffer_size == pytest.approx(replay_bytes / (84 * 84 * 3), rel=0.01)


@for_both_agents
def test_image_run_resumes_exactly_and_reports(agent_name, request, tmp_path):
    agent = request.getfixturevalue(agent_name)
    assert_resume_is_exact(agent, create_signed_env, 128, tmp_path / "run")
    td3.write_report([tmp_path / "run"], tmp_path / "report.html")
    assert td3.check_env(create_signed_env).passed


@pytest.mark.parametrize("suffix", RUNNERS)
@for_both_agents
def test_image_export_matches_predict(agent_name, suffix, request, tmp_path):
    agent, path = request.getfixturevalue(agent_name), tmp_path / f"policy{suffix}"
    if agent_name == "extractor_agent" and (suffix == ".h" or BACKEND_NAME != "tensorflow"):
        with pytest.raises(ExportError, match="extractor"):
            agent.export(path)
    else:
        assert_export_matches_predict(agent, path, sample_observations(create_signed_env()))


@pytest.mark.parametrize("suffix", [".onnx", ".h", ".tflite"])
def test_stacked_frames_export_matches_predict(suffix, tmp_path):
    env = ImageTargetEnv((2, 20, 17, 3), 2)
    agent = TD3(env, **COLLECT_ONLY_CONFIG).learn(20)
    assert_export_matches_predict(agent, tmp_path / f"policy{suffix}", sample_observations(env))


@pytest.mark.usefixtures("working_directory")
def test_seed_started_by_resume_has_same_derived_settings():
    env = partial(ImageTargetEnv, (84, 84, 3))
    (run,) = td3.train_seeds(env, [0], "group", steps=1, eval_episodes=0)
    expected = TD3.load(run).config
    shutil.rmtree(run)
    assert TD3.load(*td3.resume_seeds("group", env=env)).config == expected
