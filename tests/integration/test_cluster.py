"""A real Ray cluster on loopback, with a head node and two worker nodes."""

import ipaddress
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    COLLECT_ONLY_CONFIG,
    ROOT,
    SMALL_CONFIG,
    assert_trees_equal,
    format_cli_flags,
    get_replay_columns,
    get_training_state,
    start_cli_process,
    wait_for_stdout,
    wait_until,
)

from td3 import TD3
from td3.runs.directory import RunDirectory

# Ray reads these at import. Without the first, it listens on the machine's routable address.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # Otherwise the other tests starve the workers.
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
    RAY_health_check_initial_delay_ms="1000",
    RAY_health_check_period_ms="1000",
    RAY_health_check_failure_threshold="4",
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="a multi-node Ray cluster needs Linux"),
]

NODE_OPTIONS = {"node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
# A worker cannot import this from the driver's directory, as on a machine without that disk.
REMOTE_ENV_SOURCE = """
import os, sys
from envs import KnownOptimumEnv
if "default_worker" in sys.argv[0] and os.path.dirname(__file__) == {driver_directory!r}:
    raise ImportError("a worker read the driver's disk")
class RemoteEnv(KnownOptimumEnv):
    pass
"""
# Ray is imported first, as in a user's script that also uses it.
PRINT_RUNTIME_ENV_SCRIPT = """
import sys, ray, td3
with td3.on_cluster("Pendulum-v1", sys.argv[1]):
    print(dict(ray.get_runtime_context().runtime_env))
"""


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    head_options = {"num_cpus": 0, "include_dashboard": False, **NODE_OPTIONS}
    cluster = Cluster(True, head_node_args=head_options)
    cluster.workers = [cluster.add_node(num_cpus=1, **NODE_OPTIONS) for _ in range(2)]
    yield cluster
    cluster.shutdown()


@pytest.fixture
def remote_env(working_directory):
    Path("remote.py").write_text(REMOTE_ENV_SOURCE.format(driver_directory=str(working_directory)))
    return "remote.py:RemoteEnv"


def start_training(cluster, env, options):
    return start_cli_process("train", env, "--ray", cluster.address, *format_cli_flags(options))


def test_remote_simulators_give_same_transitions_as_local(cluster, remote_env):
    settings = COLLECT_ONLY_CONFIG | {"n_envs": 3}
    wait_for_stdout(
        start_training(cluster, remote_env, settings | {"steps": 300, "out": "run"}), 300
    )
    expected = TD3(remote_env, **settings).learn(300)
    assert_trees_equal(get_replay_columns(TD3.load("run")), get_replay_columns(expected))


def test_cluster_listens_only_on_loopback(cluster):
    addresses = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in psutil.Process().children(recursive=True)
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert addresses and all(address.is_loopback for address in addresses), addresses


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_uv_run_does_not_upload_working_directory(cluster, working_directory):
    command = ["uv", "run", "--no-project", "--offline", sys.executable]
    command += ["-c", PRINT_RUNTIME_ENV_SCRIPT, cluster.address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert "working_dir" not in result.stdout


@pytest.mark.parametrize("mode_option", [{"seeds": 0}, {"n_envs": 1}], ids=["run", "simulator"])
def test_worker_warnings_reach_driver(mode_option, cluster, working_directory):
    shutil.copy(ROOT / "tests/worker_envs.py", working_directory)
    options = COLLECT_ONLY_CONFIG | mode_option | {"steps": 5}
    process = start_training(cluster, "worker_envs.py:WarningEnv", options)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    assert "solver tolerance exceeded" in stderr and "sensor is stale" in stderr


def test_signal_saves_remote_steps_since_last_checkpoint(cluster, working_directory):
    # The driver cannot see remote steps between checkpoints, so the environment marks one.
    marker = working_directory / "stepped"
    Path("marking.py").write_text(
        "from envs import ConstantRewardEnv\n"
        "class MarkingEnv(ConstantRewardEnv):\n"
        "    def step(self, action):\n"
        f"        open({str(marker)!r}, 'w').close()\n"
        "        return super().step(action)\n"
    )
    options = {"seeds": 0, "steps": 10**6, "checkpoint_every": 10**6, "out": "group"}
    process = start_training(cluster, "marking.py:MarkingEnv", COLLECT_ONLY_CONFIG | options)
    wait_until(marker.exists, process)
    process.send_signal(signal.SIGTERM)
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGTERM and "td3 resume group --ray" in stderr
    assert 0 < TD3.load("group/seed-0").steps < 10**6


def test_run_on_lost_node_resumes_from_checkpoint(cluster, remote_env, working_directory, run_cli):
    settings = SMALL_CONFIG | {"checkpoint_every": 500, "updates_per_step": 0.1, "block_size": 5}
    options = {"seeds": "0-1", "steps": 4000, "env_kwargs": '{"delay": 0.002}', "out": "group"}
    process = start_training(cluster, remote_env, settings | options)
    runs = [RunDirectory(working_directory / f"group/seed-{seed}") for seed in range(2)]
    wait_until(lambda: all(run.exists() for run in runs), process)
    cluster.remove_node(cluster.workers[0], allow_graceful=False)
    _, stderr = process.communicate(timeout=400)
    assert process.returncode == 0 and "Resuming from the last checkpoint" in stderr, stderr

    for seed, run in enumerate(runs):
        expected = TD3(remote_env, seed=seed, **settings).learn(4000, out=f"single-{seed}")
        assert_trees_equal(get_training_state(TD3.load(run.path)), get_training_state(expected))
        assert run.read_metrics() == TD3.load(run.path).metrics
    assert len(json.loads(run_cli("eval", "group", "--json")[1])["seeds"]) == 2


def test_worker_killed_by_memory_monitor_is_retried(remote_env, monkeypatch):
    from ray.cluster_utils import Cluster

    # With a threshold of zero, this cluster's memory monitor kills every one of its workers.
    monkeypatch.setenv("RAY_memory_usage_threshold", "0")
    cluster = Cluster(
        True, head_node_args={"num_cpus": 1, "include_dashboard": False, **NODE_OPTIONS}
    )
    try:
        options = COLLECT_ONLY_CONFIG | {"seeds": 0, "steps": 10**6}
        _, stderr = start_training(cluster, remote_env, options).communicate(timeout=300)
    finally:
        cluster.shutdown()
    assert stderr.count("(OutOfMemoryError). Resuming") == 2 and "lost 3 times" in stderr, stderr


def test_auto_address_is_rejected(remote_env, run_cli):
    exit_status, _, stderr = run_cli("train", remote_env, "--ray", "auto")
    assert exit_status == 1 and "HOST:PORT" in stderr
