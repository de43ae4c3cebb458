"""State, structured actions, offsets and input guards of exports, in each format's runtime."""

import subprocess

import envs
import gymnasium as gym
import numpy as np
import pytest
from export_runners import (
    RUNNERS,
    assert_export_matches_predict,
    encode_observations,
    load_c_step,
    load_step_and_metadata,
    run_c_header,
    sample_observations,
)
from gymnasium import spaces
from helpers import COLLECT_ONLY_CONFIG, FORMAT_1_FIXTURES, SMALL_CONFIG, needs_compilers

from td3 import TD3
from td3.backend.base import BACKEND_NAME, keras
from td3.backend.initialization import import_framework
from td3.errors import ExportError
from td3.export import export
from td3.export.policy import TrainedPolicy
from td3.inference.graph import GraphNode, InferenceGraph

pytestmark = pytest.mark.slow

OK, INVALID_INPUT, OUT_OF_RANGE = 0, 1, 2
STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion"]
FAST_C = ["cc", "-xc", "-std=c99", "-O3", "-ffast-math", *STRICT_FLAGS]
FAST_CPP = ["c++", "-xc++", "-O3", "-ffast-math", *STRICT_FLAGS]
TEMPERATURE_NAME, POWER_NAME = 'Température °C */ "??/\n\\', "功率"
RATE_LIMIT, FALLBACK_ACTION = 3.0, [3, 1, 1]
TEMPERATURE_INDEX, POWER_INDEX = 3, 1
SITE_STATE_SIZE = 1 + 2 * 5 + 2 * 5  # the flag, two normalized actions and two observations


class SiteEnv(gym.Env):
    """Has a critic-only key, a discrete observation, a float64 offset and a structured action."""

    observation_space = spaces.Dict(
        hidden=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        mode=spaces.Discrete(2, start=5),
        sensors=spaces.Box(-np.inf, np.inf, (2,), np.float64),
    )
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=2), power=spaces.Box(0, 10, (1,)), switch=spaces.Discrete(2)
    )

    def observe(self):
        values = self.np_random.normal([5000, 1e5, 350], [100, 1e3, 5])
        return {"hidden": values[:1], "mode": self.np_random.integers(5, 7), "sensors": values[1:]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, self.np_random.random() < 0.1, False, {}


class ClockEnv(envs.KnownOptimumEnv):
    """Observes a float64 timestamp with the standard deviation `std`."""

    def __init__(self, std):
        super().__init__()
        self.std = std
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def observe(self):
        return np.array([self.x, 1.7e9 + self.std * self.np_random.normal()])


@pytest.fixture(scope="module")
def site_agent():
    return TD3(
        SiteEnv,
        history_length=3,
        action_rate_limit=RATE_LIMIT,
        critic_only_keys=["hidden"],
        observation_names=["hidden", "day", "night", "pressure", TEMPERATURE_NAME],
        action_names=["gear", POWER_NAME, "switch"],
        eval_episodes=0,
        **SMALL_CONFIG,
    ).learn(120)


@pytest.fixture(scope="module", params=["site.onnx", "site.tflite", "site", "site.h", "cpp.h"])
def site_export(request, site_agent, tmp_path_factory):
    """The step function and the metadata, which is None for C."""
    path = tmp_path_factory.mktemp("export") / request.param
    site_agent.export(path, fallback_action={"gear": 3, "power": [1.0], "switch": 1})
    if path.suffix == ".h":
        return load_c_step(path, FAST_CPP if path.stem == "cpp" else FAST_C), None
    return load_step_and_metadata(path)


def sample_site_sequence(step_count):
    """Return observations without the critic-only key, and their flat form."""
    observations = sample_observations(SiteEnv(), step_count)
    visible_space = spaces.Dict(
        {key: SiteEnv.observation_space[key] for key in ("mode", "sensors")}
    )
    visible = [{key: observation[key] for key in visible_space} for observation in observations]
    return visible, encode_observations(visible_space, visible)


def run_sequence(run_step, rows, state_size=SITE_STATE_SIZE):
    """Return the actions, states and status codes of one episode."""
    state, steps = np.zeros((1, state_size), np.float32), []
    for row in rows:
        outputs = run_step(observation=row[None], state=state)
        state = outputs["next_state"]
        steps.append([outputs[key][0] for key in ("action", "next_state", "status")])
    return [np.array(values) for values in zip(*steps, strict=True)]


def test_actions_and_states_match_predict(site_agent, site_export):
    observations, rows = sample_site_sequence(30)
    actions, states, status_codes = run_sequence(site_export[0], rows)
    state = None
    for step, observation in enumerate(observations):
        action, state = site_agent.predict(observation, state)
        expected_action = [action["gear"], *action["power"], action["switch"]]
        np.testing.assert_allclose(actions[step], expected_action, atol=1e-3)
        np.testing.assert_allclose(states[step], state, atol=1e-2)  # float32 steps at 1e5: 0.008
    assert (status_codes == OK).all()
    assert len(set(actions[:, 0])) > 1, "the sequence must exercise the discrete choice"


@pytest.mark.parametrize(
    ("value", "status"),
    [(np.nan, INVALID_INPUT), (-np.inf, INVALID_INPUT), (0, OUT_OF_RANGE), (3e38, OUT_OF_RANGE)],
)
def test_dropout_moves_to_fallback_within_rate_limit(site_export, value, status):
    run_step, (_, rows) = site_export[0], sample_site_sequence(12)
    rows[4:9, TEMPERATURE_INDEX] = value
    actions, states, status_codes = run_sequence(run_step, rows)
    assert status_codes.tolist() == [OK] * 4 + [status] * 5 + [OK] * 3
    assert np.abs(np.diff(actions[:, POWER_INDEX])).max() <= RATE_LIMIT
    np.testing.assert_array_equal(actions[8], FALLBACK_ACTION)
    np.testing.assert_array_equal(states[8, -10:], states[3, -10:])  # two earlier observations


def test_first_valid_observation_fills_history_after_invalid_start(site_export):
    run_step, (_, rows) = site_export[0], sample_site_sequence(2)
    _, expected_states, _ = run_sequence(run_step, rows[1:])
    rows[0, 0] = np.nan
    actions, states, _ = run_sequence(run_step, rows)
    np.testing.assert_array_equal(actions[0], FALLBACK_ACTION)
    assert abs(actions[1, POWER_INDEX] - actions[0, POWER_INDEX]) <= RATE_LIMIT
    np.testing.assert_array_equal(states[1, -10:], expected_states[0, -10:])


def test_non_finite_state_affects_only_its_row(site_export):
    run_step, (_, rows) = site_export[0], sample_site_sequence(2)
    expected_actions, _, _ = run_sequence(run_step, rows[:1])
    state = np.zeros((2, SITE_STATE_SIZE), np.float32)
    state[1] = np.nan
    outputs = run_step(observation=rows, state=state)
    assert outputs["status"].tolist() == [OK, INVALID_INPUT]
    np.testing.assert_allclose(outputs["action"], [*expected_actions, FALLBACK_ACTION], atol=1e-5)
    assert np.isfinite(outputs["next_state"]).all()


@pytest.mark.parametrize("site_export", ["site.onnx", "site.tflite", "site"], indirect=True)
def test_metadata_has_names_and_ranges(site_export):
    _, metadata = site_export
    assert metadata["observation"] == ["day", "night", "pressure", TEMPERATURE_NAME]
    assert metadata["action"] == ["gear", POWER_NAME, "switch"]
    assert metadata["action_range"] == [[2, 4], [0, 10], [0, 1]]
    assert (metadata["fallback_action"], metadata["state_size"]) == (
        FALLBACK_ACTION,
        SITE_STATE_SIZE,
    )
    (minimum, maximum), (low, high) = metadata["training_range"][3], metadata["accepted_range"][3]
    assert 0 < low < 320 < minimum < 350 < maximum < 380 < high


@needs_compilers
def test_header_has_exact_names_and_reset(site_agent, tmp_path):
    site_agent.export(tmp_path / "site.h")
    source = """
        #include <stdio.h>
        #include "site.h"
        int main(void) {
            site_state state = {{1.0f, 1.0f}};
            site_reset(&state);
            printf("%s|%s|", site_OBSERVATION_NAMES[3], site_ACTION_NAMES[1]);
            printf("%g|%g", site_ACTION_RANGE[3], state.values[0] + state.values[1]);
        }
    """
    subprocess.run([*FAST_C, "-", "-lm"], input=source, text=True, check=True, cwd=tmp_path)
    stdout = subprocess.check_output([tmp_path / "a.out"]).decode()
    assert stdout == f"{TEMPERATURE_NAME}|{POWER_NAME}|10|0"
    assert "site_act" not in (tmp_path / "site.h").read_text()


def test_held_action_leaves_state_unchanged(site_agent, tmp_path):
    site_agent.export(tmp_path / "site.onnx")
    (run_step, _), (_, rows) = (
        load_step_and_metadata(tmp_path / "site.onnx"),
        sample_site_sequence(6),
    )
    expected_actions, _, _ = run_sequence(run_step, rows)
    actions, _, _ = run_sequence(run_step, np.insert(rows, [3, 3], np.nan, axis=0))
    np.testing.assert_array_equal(actions, expected_actions[[0, 1, 2, 2, 2, 3, 4, 5]])


@pytest.mark.parametrize(("fallback", "expected"), [(None, [1.5] * 3), (-2, [1.4, 1.3, 1.2])])
def test_invalid_start_continues_from_initial_action(fallback, expected, tmp_path):
    settings = (
        SMALL_CONFIG | COLLECT_ONLY_CONFIG | {"action_rate_limit": 0.1, "initial_action": 1.5}
    )
    TD3("Pendulum-v1", **settings).learn(20).export(tmp_path / "p.h", fallback_action=fallback)
    rows = np.float32([[np.nan, 0, 0]] * 3 + [[1, 0, 0]])
    actions, _, _ = run_sequence(load_c_step(tmp_path / "p.h", FAST_C), rows, state_size=2)
    np.testing.assert_allclose(actions[:3, 0], expected, atol=1e-4)
    assert 0.099 < abs(actions[3, 0] - actions[2, 0]) <= 0.1


@pytest.mark.parametrize("name", ["policy.onnx", "policy.tflite", "policy", "policy.h"])
def test_stateless_export_keeps_its_interface_and_stays_finite(name, tmp_path, run_cli):
    run, path = FORMAT_1_FIXTURES / "td3", tmp_path / name  # without observation normalization
    assert run_cli("export", run, "--out", path, "--last", "--fallback-action", "0.5")[0] == 0
    rows = np.float32([[1, 0, 0], [1, 0, 500], [np.nan, 0, 0], [0, np.inf, 0], [3e38, -3e38, 3e38]])
    options = {"compile_command": FAST_C} if path.suffix == ".h" else {}
    actions = RUNNERS[path.suffix](path, rows, (1,), **options)
    agent = TD3.load(run)
    np.testing.assert_allclose(actions[:2], agent.predict(rows[:2])[0], atol=4e-4)
    np.testing.assert_array_equal(actions[2:4], 0.5)
    np.testing.assert_allclose(actions[4], agent.predict(rows[4] / 1e25)[0], atol=4e-4)
    if path.suffix in (".onnx", ".tflite"):
        assert [*load_step_and_metadata(path)[0](observation=rows)] == ["action"]
    elif not path.suffix:
        outputs = import_framework("tensorflow").saved_model.load(path).serve_with_status(rows)
        assert outputs["status"].numpy().tolist() == [0, 2, 1, 1, 2]


def test_stateless_header_holds_last_valid_action(tmp_path):
    agent, path = TD3.load(FORMAT_1_FIXTURES / "default"), tmp_path / "policy.h"
    agent.export(path)
    rows = np.float32([[np.nan, 0, 0], [1, 0, 0], [1, 0, 500], [np.inf, 0, 0], [0, 1, 0]])
    actions, _, status_codes = run_sequence(load_c_step(path, FAST_C), rows, state_size=2)
    assert status_codes.tolist() == [INVALID_INPUT, OK, OUT_OF_RANGE, INVALID_INPUT, OK]
    expected_actions = [[0], *agent.predict(rows[[1, 1, 1, 4]])[0]]
    np.testing.assert_allclose(actions, expected_actions, atol=1e-4)
    assert run_c_header(path, rows[:1], (1,), FAST_C) == 0


@pytest.mark.parametrize("name", ["policy.onnx", "policy.h"])
def test_image_history_matches_predict(name, tmp_path):
    env, path = envs.ImageTargetEnv(with_sign=True), tmp_path / name
    agent = TD3(env, history_length=2, **SMALL_CONFIG | COLLECT_ONLY_CONFIG).learn(5)
    agent.export(path)
    observations, state, expected_actions = sample_observations(env, 3), None, []
    for observation in observations:
        action, state = agent.predict(observation, state)
        expected_actions.append(action)
    run_step = load_c_step(path) if path.suffix == ".h" else load_step_and_metadata(path)[0]
    rows = encode_observations(env.observation_space, observations)
    np.testing.assert_allclose(
        run_sequence(run_step, rows, len(state))[0], expected_actions, atol=1e-4
    )


def test_offset_is_rejected_only_if_float32_changes_action(tmp_path):
    settings = SMALL_CONFIG | {"eval_episodes": 0}
    with pytest.raises(ExportError, match=r"observation\[1\] \(near 1\.7e\+09\).*steps of 128"):
        TD3(ClockEnv(std=10), **settings).learn(50).export(tmp_path / "policy.onnx")
    assert not any(tmp_path.iterdir())
    env = ClockEnv(std=1e7)
    agent = TD3(env, **settings).learn(200)
    assert_export_matches_predict(agent, tmp_path / "policy.onnx", sample_observations(env))


@pytest.mark.parametrize("name", ["policy.onnx", "policy", "policy.h"])
def test_layer_norm_and_scale_match_predict(name, tmp_path):
    """No preset's actor has these operations of the networks."""
    rng, agent = np.random.default_rng(0), TD3.load(FORMAT_1_FIXTURES / "td3")
    weights = rng.normal(size=(3, 1)).astype(np.float32), np.zeros(1, np.float32)
    graph = InferenceGraph(
        (
            GraphNode("layer_norm", (0,)),
            GraphNode("scale", (1,), attributes=(0.3,)),
            GraphNode("dense", (2,), weights),
            GraphNode("tanh", (3,)),
        )
    )
    rows, predictor = rng.normal(size=(8, 3)).astype(np.float32), agent.predictor
    trained = TrainedPolicy(
        graph,
        predictor.interface,
        predictor.spaces,
        predictor.actor_indices,
        rows,
        np.array([rows.min(axis=0), rows.max(axis=0)]),
        lambda batch, state: predictor.predict_action(graph, batch, state, None),
    )
    path = export(trained, tmp_path / name, None).path
    np.testing.assert_allclose(RUNNERS[path.suffix](path, rows, (1,)), 2 * graph(rows), atol=1e-5)


def test_stateful_litert_export_is_replaced(site_agent, tmp_path):
    earlier_content = site_agent.export(tmp_path / "site.tflite").path.read_bytes()
    path = site_agent.export(tmp_path / "site.tflite", fallback_action=FALLBACK_ACTION).path
    assert path.read_bytes() != earlier_content


@pytest.mark.skipif(BACKEND_NAME != "tensorflow", reason="converting an extractor needs TensorFlow")
def test_nan_from_extractor_is_rejected(tmp_path):
    extractor = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "exponential")])
    extractor.layers[0].set_weights([np.ones((3, 2)), np.zeros(2)])
    settings = SMALL_CONFIG | COLLECT_ONLY_CONFIG | {"normalize_observations": False}
    agent = TD3("Pendulum-v1", extractor=extractor, action_rate_limit=1, **settings).learn(20)
    run_step, _ = load_step_and_metadata(agent.export(tmp_path / "policy.onnx").path)
    rows = np.float32([[1, 0, 0], [1, 0, 500]])  # exp(500) overflows
    actions, _, status_codes = run_sequence(run_step, rows, state_size=2)
    np.testing.assert_allclose(actions, [agent.predict(rows[0], None)[0]] * 2, atol=1e-4)
    assert status_codes.tolist() == [OK, INVALID_INPUT]


@pytest.mark.parametrize(
    ("fallback_action", "message"),
    [
        ([1, 2], r"one for each of the 3 actions .*got \[1, 2\]"),
        ("off", "got 'off'"),
        ({"gear": 2}, "one for each of the 3 actions"),
        ([2, 11, 0], f"{POWER_NAME} must be from 0 to 10; got 11"),
        ([2, np.nan, 0], "got nan"),
        ([2.5, 1, 0], r"is 2.5, but must be one of \[2, 3, 4\]"),
    ],
)
def test_invalid_fallback_action_is_rejected(site_agent, fallback_action, message, tmp_path):
    with pytest.raises(ExportError, match=f"fallback_action.*{message}"):
        site_agent.export(tmp_path / "site.h", fallback_action=fallback_action)
    assert not any(tmp_path.iterdir())
