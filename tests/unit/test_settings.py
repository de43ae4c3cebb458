"""Validation, resolution and the TOML form of settings."""

import dataclasses
import re
import tomllib
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from td3 import TD3
from td3.config import SETTINGS
from td3.config.presets import PRESETS
from td3.config.resolution import resolve_config
from td3.config.toml import format_toml_line, read_settings
from td3.errors import SettingError
from td3.experiments.jobs import TrainingLimits, create_job_factory
from td3.types import EnvSpec
from td3.utils import resources

pytestmark = pytest.mark.backend


def create_agent(observation_dim, action_dim, preset="default", **settings):
    spaces = Box(-1, 1, (observation_dim,)), Box(-1, 1, (action_dim,))
    return TD3.from_spaces(*spaces, preset, **settings)


@pytest.fixture
def set_memory_limit(tmp_path, monkeypatch):
    """Return a function that sets the memory limit of a cgroup tree, which td3 then reads."""
    for path, text in {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max"}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    read_limit = partial(resources.read_cgroup_memory_limit, tmp_path)
    monkeypatch.setattr(resources, "read_cgroup_memory_limit", read_limit)
    return lambda byte_count: (tmp_path / "sys/fs/cgroup/memory.max").write_text(str(byte_count))


def test_default_preset_depends_on_task_size_except_for_overrides():
    learning_starts = [create_agent(dim, 8).config.learning_starts for dim in (7, 8, 63, 64)]
    assert learning_starts == [1000, 5000, 5000, 10_000]
    assert create_agent(1000, 4).config.learning_starts == 1000
    assert {create_agent(dim, 8).config.gamma for dim in (7, 8, 64)} == {0.99}
    assert create_agent(64, 8).config.n_steps_need_ends
    assert not create_agent(64, 8, n_steps=3).config.n_steps_need_ends
    assert create_agent(64, 8, learning_starts=1000).config.learning_starts == 1000


@pytest.mark.parametrize(
    ("observation_dim", "preset", "settings", "expected"),
    [
        (8, "default", {}, True),
        (8, "td3", {"hidden_sizes": [128]}, True),
        (7, "td3", {"xla": True}, True),
        (7, "default", {}, False),
        (4, "default", {"history_length": 2}, True),
        (8, "td3", {}, False),
        (8, "td7", {"hidden_sizes": [128]}, False),
        (8, "default", {"xla": False}, False),
    ],
)
def test_xla_defaults_to_narrow_layers_on_large_task(observation_dim, preset, settings, expected):
    assert create_agent(observation_dim, 2, preset, **settings).config.xla == expected


def test_default_explores_with_small_independent_noise_under_constraints():
    config = resolve_config("default", {"constraints": ["level <= 1"]}, EnvSpec(3, 1))
    assert (config.noise_kind, config.max_exploration_noise) == ("gaussian", 0)
    assert resolve_config("default", {}, EnvSpec(3, 1)).max_exploration_noise > 0


def test_default_buffer_and_block_shrink_for_large_observation(set_memory_limit):
    set_memory_limit(1_900_000_000)
    config = create_agent(10_000, 1).config
    # A transition takes 40,024 bytes. Replay gets a third of the 1.2 GB that the framework leaves.
    assert config.buffer_size == 400_000_000 // 40_024
    assert config.block_size == 6  # each update holds 2 × 128 observations, and a block 64 MB
    config = create_agent(10_000, 1, buffer_size=20_000, block_size=32).config
    assert (config.buffer_size, config.block_size) == (20_000, 32)
    config = create_agent(3, 1).config
    assert (config.buffer_size, config.block_size) == (10**6, 32)


def test_buffer_above_memory_limit_is_rejected_with_size_that_fits(set_memory_limit):
    set_memory_limit(1_900_000_000)
    with pytest.raises(SettingError, match=r"needs 4\.7 GB, .* limit is 1\.9 GB") as error:
        create_agent(10_000, 1, buffer_size=100_000)
    max_size = int(re.search(r"at most ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert max_size == 1_200_000_000 // 40_024
    assert create_agent(10_000, 1, buffer_size=max_size).config.buffer_size == max_size
    with pytest.raises(SettingError, match="buffer_size"):
        create_agent(10_000, 1, buffer_size=max_size + 1)


def test_memory_limit_below_framework_size_is_rejected(set_memory_limit):
    set_memory_limit(500_000_000)
    with pytest.raises(SettingError, match=r"limit is 0\.5 GB\. Raise the limit"):
        create_agent(3, 1)


def test_numpy_values_are_accepted():
    values = {"layer_norm": np.False_, "hidden_sizes": np.array([3, 4]), "gamma": np.float32(0.5)}
    expected = {"layer_norm": False, "hidden_sizes": (3, 4), "gamma": 0.5}
    assert resolve_config("default", values) == resolve_config("default", expected)


@given(
    st.dictionaries(
        st.text(max_size=4).filter(str.isprintable),
        st.floats(allow_nan=False) | st.lists(st.integers(0, 9)) | st.booleans(),
    )
)
def test_toml_table_round_trip(table):
    assert tomllib.loads(format_toml_line("env_kwargs", table)) == {"env_kwargs": table}


def test_td3_preset_matches_reference_implementation():
    expected = {
        "hidden_sizes": (256, 256),
        "actor_lr": 3e-4,
        "critic_lr": 3e-4,
        "batch_size": 256,
        "buffer_size": 10**6,
        "learning_starts": 25_000,
        "gamma": 0.99,
        "tau": 0.005,
        "exploration_noise": 0.1,
        "target_policy_noise": 0.2,
        "target_noise_clip": 0.5,
        "policy_delay": 2,
        "updates_per_step": 1,
        "n_critics": 2,
        "n_steps": 1,
    }
    assert {name: getattr(resolve_config("td3"), name) for name in expected} == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"preset": "TD-3"}, "Did you mean 'td3'"),
        ({"gamma": 1.5}, "gamma must be a number, at least 0 and at most 1; got 1.5"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"batch_size": True}, "batch_size must be"),
        ({"hidden_sizes": []}, "hidden_sizes must be a list"),
        ({"precision": "half"}, "one of float32, tf32, mixed"),
        ({"seed": -1}, "seed must be"),
        ({"buffer_size": 1e10}, "needs 360.7 GB"),
        ({"preset": "td7", "n_envs": 2}, "needs n_envs = 1"),
    ],
)
def test_invalid_setting_error_names_setting(settings, message):
    with pytest.raises(SettingError, match=message):
        TD3("Pendulum-v1", **settings)


@pytest.mark.parametrize("name", PRESETS)
def test_printed_preset_round_trip(name, run_cli, tmp_path):
    text = run_cli("presets", name)[1]
    (tmp_path / "preset.toml").write_text(text, encoding="utf-8")
    settings = read_settings(tmp_path / "preset.toml")
    assert settings.pop("preset") == name
    specs = None, EnvSpec(3, 1), EnvSpec(10_000, 8)
    for spec, flags, dataset_size in product(specs, [{}, {"constraints": ["x <= 1"]}], [0, 100]):
        expected = resolve_config(name, flags, spec, dataset_size)
        assert resolve_config(name, settings | flags, spec, dataset_size) == expected
    assert not settings.keys() & {"n_envs", "critic_only_keys"}  # an environment may imply them
    assert re.findall(r"^(?:# )?(\w+) = ", text, re.MULTILINE) == ["preset", *SETTINGS]


@pytest.mark.parametrize("preset", ["default", "offline", "td7"])
def test_categorical_critic_replaces_a_presets_value_clipping(preset):
    config = resolve_config(preset, {"n_atoms": 11}, EnvSpec(3, 1), dataset_size=100)
    assert not config.value_bounds and not config.value_clamp
    with pytest.raises(SettingError, match="value_bounds needs a scalar critic"):
        resolve_config(preset, {"n_atoms": 11, "value_bounds": True})


def test_single_environment_overrides_a_presets_env_count():
    for agent in TD3(gymnasium.make("Pendulum-v1"), "fasttd3"), create_agent(3, 1, "fasttd3"):
        assert (agent.config.n_envs, agent.config.updates_per_step) == (1, 2)


@pytest.mark.parametrize("settings", [{}, {"n_envs": 1}])
@pytest.mark.parametrize("preset", ["default", "fasttd3"])
def test_group_and_single_run_fit_a_vector_environment_alike(preset, settings):
    create_env = partial(gymnasium.make_vec, "Pendulum-v1", 64)
    config = create_job_factory(create_env, None, None, None, None, preset).resolve_config(settings)
    assert config == TD3(create_env, preset, **settings).config
    assert config.n_envs == 64 and config.updates_per_step < 1


@pytest.mark.parametrize(
    "content",
    [
        b"gamma = 0.9\nbatch_size = 64\n",
        b"\xef\xbb\xbfgamma = 0.9\r\nbatch_size = 64",
        b"gamma = 0.9\rbatch_size = 64\r",
        "# Réacteur\n\n  Gamma=9e-1\t\nBATCH-SIZE = 64.0\n\n".encode(),
    ],
)
def test_settings_file_accepts_bom_line_endings_and_key_variants(content, tmp_path):
    (tmp_path / "settings.toml").write_bytes(content)
    expected = dataclasses.replace(resolve_config(), gamma=0.9, batch_size=64)
    assert resolve_config("default", read_settings(tmp_path / "settings.toml")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gamma = 0.9".encode("utf-16"), "Save it as UTF-8"),
        (b"tau = 1\ngamma = 0,9\n", "line 2.*gamma = 0,9"),
        (b"layer_norm = True", "layer_norm = True"),
        (b"gamma = 0.9\nGAMMA = 0.8", "gamma twice"),
    ],
)
def test_invalid_settings_file_error_names_cause(content, message, tmp_path):
    (tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(SettingError, match=message):
        read_settings(tmp_path / "settings.toml")


@pytest.mark.parametrize(
    ("preset", "env_count", "update_count", "batch_size"),
    [
        ("default", 16, 16, 128),
        ("default", 64, 16, 256),
        ("default", 4096, 16, 2048),
        ("fasttd3", 1024, 2, 32_768),
        ("td3", 4096, 4096, 256),
    ],
)
def test_updates_per_vector_step(preset, env_count, update_count, batch_size):
    config = resolve_config(preset, {"n_envs": env_count}, EnvSpec(3, 1))
    assert (config.updates_per_step * env_count, config.batch_size) == (update_count, batch_size)


@pytest.mark.parametrize(
    ("settings", "expected_steps"),
    [
        ({}, 10_000),
        ({"updates_per_step": 0.5}, 10_000),
        ({"n_envs": 16}, 10_000),
        ({"n_envs": 4096}, 10_000 // 16 * 4096),  # 16 updates per vector step
    ],
)
def test_default_step_count_grows_when_environments_share_updates(settings, expected_steps):
    config = resolve_config("default", settings, create_agent(3, 1).state.spaces.spec)
    steps = TrainingLimits.from_arguments(config, None).steps
    assert steps - config.learning_starts == expected_steps
