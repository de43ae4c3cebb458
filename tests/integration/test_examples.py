"""The programs in examples/."""

import pytest
from helpers import ROOT, SMALL_CONFIG, needs_compilers, start_python_process, wait_for_stdout
from reactor import PID, Reactor

from td3 import TD3, check_env
from td3.analysis.comparison import evaluate_runs
from td3.envs.factory import EnvFactory

pytestmark = pytest.mark.slow


def run_example(name, *arguments):
    """Return the lines that the example prints."""
    return wait_for_stdout(start_python_process(ROOT / "examples" / name, *arguments)).splitlines()


def test_own_loop_example_improves_return():
    first, _, last = (float(line.split()[-1]) for line in run_example("own_loop.py", 30))
    assert last > first + 300


@needs_compilers
def test_c_controller_return_matches_evaluation(tmp_path):
    assert {finding.level for finding in check_env(Reactor).findings} == {"ok"}
    TD3(Reactor, **SMALL_CONFIG).learn(3000, out=tmp_path)
    summary = evaluate_runs(tmp_path, EnvFactory(Reactor), 10, baseline=PID)
    lines = run_example("c_controller.py", tmp_path)
    c_return, python_return = (float(line.split()[-1]) for line in lines[-2:])
    assert python_return == pytest.approx(summary["mean_return"], abs=1e-3)
    assert c_return == pytest.approx(python_return, rel=1e-3)
    assert summary["baseline"]["mean_return"] > summary["random"]["mean_return"] / 4
