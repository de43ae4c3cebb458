"""Environments in worker processes, with subprocesses=True."""

import os

import envs
import pytest
import worker_envs
from helpers import (
    COLLECT_ONLY_CONFIG,
    SMALL_CONFIG,
    assert_trees_equal,
    get_training_state,
    run_python,
    start_python_process,
    wait_for_exit,
)

from td3 import TD3
from td3.errors import EnvError

pytestmark = pytest.mark.slow


def test_workers_started_after_the_framework_give_identical_run():
    settings = SMALL_CONFIG | {"n_envs": 2, "eval_every": 200, "eval_episodes": 1}
    expected = TD3("Pendulum-v1", **settings).learn(400)
    actual = TD3("Pendulum-v1", **settings, subprocesses=True).learn(400)
    actual.close()
    assert_trees_equal(get_training_state(actual), get_training_state(expected))


@pytest.mark.parametrize(
    ("env_class", "kwargs", "message"),
    [
        (envs.FaultInjectionEnv, {"fault": "crash", "fault_step": 9}, "17: .*exited with code 3$"),
        (envs.FaultInjectionEnv, {"fault": "exception", "fault_step": 9}, "17: .*singular matrix"),
        (worker_envs.ProcessFaultEnv, {"fault": "segfault"}, "1: .*killed by SIGSEGV.*native code"),
        (worker_envs.ProcessFaultEnv, {"fault": "sys_exit"}, "1: .*SystemExit"),
    ],
    ids=["os_exit", "exception", "segfault", "sys_exit"],
)
def test_worker_failure_raises_error_with_its_cause(env_class, kwargs, message, working_directory):
    agent = TD3(env_class, env_kwargs=kwargs, n_envs=2, subprocesses=True, **COLLECT_ONLY_CONFIG)
    with pytest.raises(EnvError, match=f"step {message}") as error:
        agent.learn(100)
    agent.close()
    assert "__main__" not in str(error.value)


def test_worker_crash_is_detected_while_its_simulator_runs(working_directory):
    class CrashingEnv(envs.ConstantRewardEnv):
        def step(self, action):
            os.system("sleep 600 &")  # inherits every inheritable file descriptor
            os._exit(3)

    agent = TD3(CrashingEnv, subprocesses=True)
    with pytest.raises(EnvError, match="exited with code 3"):
        agent.learn(1)
    agent.close()


def test_missing_main_guard_error_has_working_fix(tmp_path):
    script, statement = tmp_path / "script.py", "td3.TD3('Pendulum-v1', subprocesses=True).close()"
    guard = 'if __name__ == "__main__":'
    script.write_text(f"import td3\n{statement}")
    assert guard in start_python_process(script).communicate(timeout=60)[1].splitlines()[-1]
    script.write_text(f"import td3\n{guard} {statement}")
    process = start_python_process(script)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def test_script_exits_without_calling_close():
    # TemporaryDirectory registers weakref's exit hook early, so it runs after multiprocessing's.
    code = "import tempfile; directory = tempfile.TemporaryDirectory(); import td3\n"
    code += "agent = td3.TD3('Pendulum-v1', subprocesses=True).learn(5); print(agent.steps)"
    assert run_python(code, timeout=120) == "5\n"


@pytest.mark.parametrize("terminates_simulator", [False, True])
def test_simulator_process_ends_on_close(terminates_simulator, working_directory):
    kwargs = {"terminates_simulator": terminates_simulator}
    agent = TD3(worker_envs.SimulatorEnv, env_kwargs=kwargs, subprocesses=True)
    agent.learn(1).close()
    wait_for_exit([int((working_directory / "simulator.pid").read_text())])
    # The file is absent if the simulator inherited an ignored SIGTERM.
    assert (working_directory / "terminated").exists() == terminates_simulator
