"""Settings, process launchers and comparisons that tests share."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from td3 import TD3
from td3.training.checkpoint import get_checkpoint_state

ROOT = Path(__file__).parents[1]
FORMAT_1_FIXTURES = ROOT / "tests/fixtures/format-1"

# Small networks without an embedding, which would double the compilation time.
SMALL_CONFIG = {
    "hidden_sizes": (16, 16),
    "embedding_size": 0,
    "batch_size": 32,
    "learning_starts": 100,
    "buffer_size": 5000,
}
# Never updates, so nothing is compiled: for tests of what is stored.
COLLECT_ONLY_CONFIG = {"learning_starts": 10**6, "buffer_size": 5000, "eval_episodes": 0}

needs_compilers = pytest.mark.skipif(not shutil.which("c++"), reason="needs C and C++ compilers")


@contextlib.contextmanager
def disable_optimizations():
    """Make JAX compile sooner, for a test that takes few steps."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


def format_cli_flags(settings):
    return [
        argument
        for name, value in settings.items()
        for argument in ("--" + name.replace("_", "-"), str(value))
    ]


def start_python_process(*arguments, **options):
    """Start this interpreter with `arguments`, and capture its output as text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **pipes | options)


def start_cli_process(*arguments, **options):
    return start_python_process("-m", "td3", *arguments, **options)


def restore_default_signal_handlers():
    """Undo `nohup` or a shell's background mode, under which the tests may run."""
    for stop_signal in (signal.SIGHUP, signal.SIGINT):
        signal.signal(stop_signal, signal.SIG_DFL)


def wait_for_stdout(process, timeout=180):
    """Return the output of a process that must succeed."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout


def run_python(code, *arguments, timeout=180, **options):
    return wait_for_stdout(start_python_process("-c", code, *arguments, **options), timeout)


def wait_until(condition, process=None, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_process_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(pids):
    wait_until(lambda: not any(map(is_process_running, pids)), timeout=60)


def flatten_tree(tree, path=()):
    """Return the leaves of nested dicts, lists and tuples, keyed by path."""
    if not isinstance(tree, dict | list | tuple) or not tree:
        return {path: [] if isinstance(tree, tuple) else tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {
        leaf_path: leaf
        for key, child in children
        for leaf_path, leaf in flatten_tree(child, (*path, key)).items()
    }


def find_differing_paths(actual, expected):
    actual, expected = flatten_tree(actual), flatten_tree(expected)
    return [
        path
        for path in actual | expected
        if path not in actual
        or path not in expected
        or not np.array_equal(actual[path], expected[path])
    ]


def are_trees_equal(actual, expected):
    return not find_differing_paths(actual, expected)


def assert_trees_equal(actual, expected):
    assert find_differing_paths(actual, expected) == []


def get_training_state(agent):
    """Return all of an agent's state except its timings."""
    state = get_checkpoint_state(agent.trainer)
    state["history"] = remove_timings(state["history"])
    state["history"]["records"] = [remove_timings(record) for record in agent.metrics]
    del state["progress"]["stop_criteria"]  # these differ between one call of learn and two
    if state["best_policy"]:
        del state["best_policy"]["needs_reevaluation"]  # set by every resume
    return state | {"columns": get_replay_columns(agent)}


def remove_timings(record):
    return {key: value for key, value in record.items() if "seconds" not in key}


def assert_resume_is_exact(agent, env, step_count, directory):
    """Save and load `agent`, train both copies for `step_count` steps, and return the new one."""
    agent.save(directory)
    resumed = TD3.load(directory, env).learn(step_count)
    assert_trees_equal(get_training_state(resumed), get_training_state(agent.learn(step_count)))
    return resumed


def get_replay_columns(agent):
    """Return the stored transitions, oldest first. `successor` holds row indices, or -1."""
    buffer = agent.trainer.replay_buffer
    ids, successors = buffer.get_ids_since(0), buffer.get_successors()[buffer.get_indices_since(0)]
    successors = np.where(successors < 0, -1, np.searchsorted(ids, buffer.get_ids(successors)))
    columns = buffer.get_columns(0, buffer.insert_count)
    return {name: rows[ids] for name, rows in columns.items()} | {"successor": successors}


def edit_run_metadata(run, **changes):
    file = run / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def read_directory_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}
