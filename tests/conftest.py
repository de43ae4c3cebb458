"""Shared fixtures."""

import gc
import importlib.util
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from helpers import COLLECT_ONLY_CONFIG, SMALL_CONFIG, disable_optimizations
from hypothesis import settings

from td3 import TD3
from td3.backend.devices import disable_gpu_preallocation
from td3.backend.initialization import import_framework, initialize_backend
from td3.cli.main import run_command

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the many processes that tests start
gc.set_threshold(50_000)  # tracing an update allocates many objects, and few are in cycles
disable_gpu_preallocation()  # the test processes share one GPU

# A GPU image may have only JAX. In a full installation, a missing package is a failure.
SKIPS_MISSING_PACKAGES = not importlib.util.find_spec("tensorflow")


def pytest_configure(config):
    """Let JAX reuse its executables within one test session, where many updates are equal."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="td3-jax-cache-")
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def skip_if_package_is_missing(report, node):
    pattern = r"ModuleNotFoundError: No module named '(?!td3)(\w+)'"
    if (
        SKIPS_MISSING_PACKAGES
        and report.failed
        and (match := re.search(pattern, report.longreprtext))
    ):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {match[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_package_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_package_is_missing((yield), item)


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command in this process and returns (status, stdout, stderr)."""

    def call_command(*arguments):
        capsys.readouterr()
        try:
            exit_status = run_command([str(argument) for argument in arguments])
        except SystemExit as error:
            exit_status = error.code
        return exit_status, *capsys.readouterr()

    return call_command


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A temporary current directory that contains a copy of envs.py."""
    shutil.copy(Path(__file__).with_name("envs.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def use_fast_compilation():
    """Skip graph optimizations, for a test that compiles an update and runs it briefly.

    They change the rounding, so such a test cannot compare its run with another process's.
    """
    if initialize_backend() == "jax":
        with disable_optimizations():
            yield
    else:
        optimizer = import_framework("tensorflow").config.optimizer
        optimizer.set_experimental_options({"disable_meta_optimizer": True})
        yield
        optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture
def use_small_study(monkeypatch):
    """Allow confirm_seeds=2 and use one worker, because each process imports the framework."""
    monkeypatch.setattr("td3.experiments.tuning.MIN_SEED_COUNT", 2)
    monkeypatch.setattr("td3.experiments.executors.local.get_cpu_count", lambda: 1)


@pytest.fixture
def untrained_run(tmp_path):
    """A Pendulum run with 50 transitions and no networks, which needs no framework."""
    TD3("Pendulum-v1", **COLLECT_ONLY_CONFIG).learn(50, out=tmp_path / "untrained")
    return tmp_path / "untrained"


@pytest.fixture(scope="session")
def pendulum_original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run"
    TD3("Pendulum-v1", **SMALL_CONFIG, eval_every=400, eval_episodes=2).learn(1200, out=path)
    return path


@pytest.fixture
def pendulum_run(pendulum_original, tmp_path):
    """A copy of a 1,200-step run, which the test may modify."""
    return Path(shutil.copytree(pendulum_original, tmp_path / "run"))
