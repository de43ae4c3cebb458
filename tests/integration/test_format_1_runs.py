"""Runs that release 0.1.0 saved, compared with their raw files without using the migration."""

import itertools
import json
import shutil
from functools import partial

import numpy as np
import pytest
from envs import ImageTargetEnv, PointGoalEnv
from helpers import (
    FORMAT_1_FIXTURES,
    assert_trees_equal,
    get_replay_columns,
    get_training_state,
    read_directory_files,
    start_python_process,
)
from two_image_env import TwoImageEnv

from td3 import TD3

BACKEND_RUN_NAMES = ("default", "td7", "extractor")  # resumed on both backends
RUN_NAMES = sorted(
    file.parent.relative_to(FORMAT_1_FIXTURES).as_posix()
    for file in FORMAT_1_FIXTURES.rglob("run.json")
)
ENVS = {
    "hindsight": PointGoalEnv,
    "images": partial(ImageTargetEnv, (8, 8), with_sign=True),
    "two-images": TwoImageEnv,
    "offline": None,
}


def reject_non_finite(constant):
    raise AssertionError(f"{constant} is not valid JSON")


def read_raw_archive(path, **json_options):
    with np.load(path) as archive:
        return json.loads(
            archive["state"].tobytes(),
            object_hook=lambda node: archive[node["$array"]] if "$array" in node else node,
            **json_options,
        )


def read_raw_replay(run):
    """Return the stored transitions in the form of `get_replay_columns`."""
    checkpoint = read_raw_archive(run / "checkpoint.npz")
    replay = checkpoint["trainer"]["replay"]
    chunks = [read_raw_archive(file) for file in sorted(run.glob("replay/*.npz"))]
    size, capacity = len(replay["successor"]), TD3.load(run, replay=False).config.buffer_size
    indices = [index % capacity for index in range(replay["added"] - size, replay["added"])]
    successors = [indices.index(x) if x >= 0 else -1 for x in replay["successor"][indices]]
    columns = {
        name: np.concatenate([chunk[name] for chunk in chunks])[-size:] for name in chunks[0]
    }
    return columns | {"successor": np.array(successors)}


def read_predictions(run):
    if (run / "predictions.json").exists():
        return json.loads((run / "predictions.json").read_text())
    recorded = json.loads((run / "predicted.json").read_text())  # the oldest fixture
    return {"observations": [recorded["observation"]], "q_actions": [[0.5]]} | {
        policy: {"actions": [recorded[policy]["action"]], "q_values": [recorded[policy]["value"]]}
        for policy in ("latest", "best")
    }


def assert_predictions_match(agent, recorded, policy):
    actions, q_values = recorded[policy]["actions"], recorded[policy]["q_values"]
    q_actions = recorded.get("q_actions", actions)
    for index, observation in enumerate(recorded["observations"]):
        assert agent.predict(observation)[0] == pytest.approx(actions[index], abs=1e-5)
        q_value = agent.q_value(observation, q_actions[index])
        assert q_value == pytest.approx(q_values[index], rel=1e-4, abs=1e-5)


def assert_variables_match(variables, raw):
    """Compare variables keyed by path with format 1's lists, in which only position names them."""
    expected = {"update_count": raw["updates"][0]}

    def find_paths(prefix, arrays):
        candidates = {x.tobytes(): path for path, x in variables.items() if path.startswith(prefix)}
        return [candidates[array.tobytes()].removeprefix(prefix) for array in arrays]

    def add_variables(prefix, paths, arrays):
        expected.update({prefix + path: x for path, x in zip(paths, arrays, strict=True)})

    def add_optimizer(prefix, paths, arrays):
        add_variables(
            prefix, ["step_count", "learning_rate", "last_loss"], arrays[:2] + arrays[-1:]
        )
        add_variables(f"{prefix}momentum/", paths, arrays[2:-1:2])
        add_variables(f"{prefix}velocity/", paths, arrays[3:-1:2])
        assert all((velocity >= 0).all() for velocity in arrays[3:-1:2])

    # The recorded predictions verify the paths of the online weights, except the critics' order.
    paths = find_paths("online/", raw["online"])
    critic_names = [path.split("/")[0] for path in paths if path.startswith("critic")]
    assert critic_names == sorted(critic_names)
    add_variables("online/", paths, raw["online"])
    add_variables("target/", paths, raw["target"])
    actor_paths = [path for path in paths if path.startswith("actor")]
    add_optimizer("actor_optimizer/", actor_paths, raw["actor_descent"])
    critic_paths = [path for path in paths if path.startswith(("critic", "encoder"))]
    add_optimizer("critic_optimizer/", critic_paths, raw["critic_descent"])
    if raw["embedding"]:
        sale_paths = [path.replace("sale", "encoder") for path in paths if path.startswith("sale")]
        weight_count = len(raw["embedding"]) // 3 - 1
        sale_paths = [*sale_paths, "delta_head/kernel", "delta_head/bias"][:weight_count]
        add_variables("embedding/", sale_paths, raw["embedding"][:weight_count])
        add_optimizer("embedding/optimizer/", sale_paths, raw["embedding"][weight_count:])
    if raw["clamp"]:
        add_variables("value_clipper/", ["running_range", "clip_range"], raw["clamp"])
    if raw["scales"][:-2]:
        add_variables("normalization/", ["mean", "inverse_std"], raw["scales"][:-2])
    add_variables("", ["reward_scale", "bc_weight"], raw["scales"][-2:])
    assert_trees_equal(variables, expected)


@pytest.fixture
def run(name, tmp_path):
    return shutil.copytree(FORMAT_1_FIXTURES / name, tmp_path / "run")


@pytest.mark.parametrize("name", RUN_NAMES)
def test_load_restores_replay_statistics_and_metrics(run):
    files, raw = read_directory_files(run), read_raw_archive(run / "checkpoint.npz")["trainer"]

    agent = TD3.load(run)

    state, lines = get_training_state(agent), (run / "metrics.jsonl").read_text().splitlines()
    assert agent.metrics == [json.loads(line) for line in lines]
    assert agent.steps == raw["replay"]["added"] - raw["logged"] + raw["offline_steps"]
    assert agent.updates == raw["updates"]
    assert state["collector"]["episode_indices"].tolist() == raw["episodes"]
    if raw["replay"]["added"]:
        assert_trees_equal(get_replay_columns(agent), read_raw_replay(run))
    for name in ("observation", "reward"):
        expected = raw[f"{name}s"]
        expected["nonzero_count"] = expected.pop("nonzero")
        assert_trees_equal(state["normalizer"][name], expected)
    for actual, expected in [
        (state["sampler"]["index_sampler"], raw["priorities"]),
        (state["sampler"]["hindsight"], raw["hindsight"]),
    ]:
        assert_trees_equal(actual and list(actual.values()), expected and list(expected.values()))
    if raw["checkpoints"]:
        assert state["schedule"]["best_min_return"] == raw["checkpoints"]["score"]
    assert read_directory_files(run) == files


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["latest", "best"])
@pytest.mark.parametrize("name", [name for name in RUN_NAMES if not name.startswith("study")])
@pytest.mark.backend
def test_load_restores_predictions_and_optimizer_state(run, policy):
    checkpoint, agent = (
        read_raw_archive(run / "checkpoint.npz"),
        TD3.load(run, best=policy == "best"),
    )
    assert_predictions_match(agent, read_predictions(run), policy)
    best = checkpoint["history"]["best"] if policy == "best" else None
    if raw_variables := (best or checkpoint)["trainer"]["learner"]:
        assert_variables_match(agent.trainer.learner.compiled.get_variables(), raw_variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.backend] * (name in BACKEND_RUN_NAMES))
        for name in RUN_NAMES
    ],
)
@pytest.mark.usefixtures("use_fast_compilation")
def test_resume_trains_and_writes_format_2(name, run):
    old_chunks, agent = set(run.glob("replay/*")), TD3.load(run, ENVS.get(name, "Pendulum-v1"))
    update_count, old_records = agent.updates, list(agent.metrics)

    agent.learn(200, out=run)

    assert agent.updates > update_count
    assert agent.metrics[: len(old_records)] == old_records
    assert_trees_equal(get_training_state(TD3.load(run)), get_training_state(agent))
    parse_json = partial(json.loads, parse_constant=reject_non_finite)
    assert parse_json((run / "run.json").read_text())["format"] == 2
    assert list(map(parse_json, (run / "metrics.jsonl").read_text().splitlines())) == agent.metrics
    # A complete replay chunk is never rewritten. Its columns are the same in both formats.
    for file in {run / "checkpoint.npz", *run.glob("replay/*")} - old_chunks:
        assert read_raw_archive(file, parse_constant=reject_non_finite)["format"] == 2


KILLED_SAVE_PROGRAM = """
import os, sys, td3
run, remaining_count = sys.argv[1], int(sys.argv[2])
agent = td3.TD3.load(run, "Pendulum-v1").learn(10)

def exit_before_file_operation(event, arguments):
    global remaining_count
    if event in ("os.rename", "os.remove") and os.path.exists(arguments[0]):
        if remaining_count == 0:
            os._exit(9)
        remaining_count -= 1

sys.addaudithook(exit_before_file_operation)
agent.save(run)
"""


@pytest.mark.slow
def test_kill_during_first_save_leaves_old_or_new_checkpoint(tmp_path):
    fixture, step_counts = FORMAT_1_FIXTURES / "default", []
    expected_states = {
        400: get_training_state(TD3.load(fixture)),
        410: get_training_state(TD3.load(fixture, "Pendulum-v1").learn(10)),
    }
    for operation_count in itertools.count():
        run = shutil.copytree(fixture, tmp_path / str(operation_count))
        process = start_python_process("-c", KILLED_SAVE_PROGRAM, run, operation_count)
        _, stderr = process.communicate(timeout=120)
        assert process.returncode in (0, 9), stderr

        agent = TD3.load(run)
        step_counts.append(agent.steps)
        agent.save(run)  # it completes the migration, and removes temporary files
        for loaded in (agent, TD3.load(run)):
            assert_trees_equal(get_training_state(loaded), expected_states[agent.steps])
        assert json.loads((run / "run.json").read_text())["format"] == 2
        assert not list(run.rglob(".partial-*"))
        if process.returncode == 0:
            break
    # Before: the new chunk, checkpoint.npz, run.json, the old chunk's removal, metrics.jsonl.
    assert step_counts == [400, 400, 410, 410, 410, 410]
