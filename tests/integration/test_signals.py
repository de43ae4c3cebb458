"""Signals and exits during training. Set TD3_KILLS=50 for a long run of the SIGKILL test."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from envs import ConstantRewardEnv
from helpers import (
    COLLECT_ONLY_CONFIG,
    ROOT,
    SMALL_CONFIG,
    assert_trees_equal,
    format_cli_flags,
    get_training_state,
    restore_default_signal_handlers,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from td3 import TD3
from td3.runs.directory import RunDirectory
from td3.seeding import EVAL_SEED_START
from td3.utils.signals import SIGINT_DEBOUNCE_SECONDS

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("TD3_KILLS", 2))
WORKER_ENVS = ROOT / "tests/worker_envs.py"


@pytest.fixture
def start_training(working_directory):
    """A function that starts `td3 train` without updates, in a new process group."""
    processes = []

    def start_process(env, *flags, out="run"):
        settings = COLLECT_ONLY_CONFIG | {"steps": 10**9, "learning_starts": 10**9, "out": out}
        arguments = ["train", env, *flags, *format_cli_flags(settings)]
        options = {"process_group": 0, "preexec_fn": restore_default_signal_handlers}
        processes.append(start_cli_process(*arguments, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def get_saved_step_count(run):
    directory = RunDirectory(Path(run))
    return directory.read_header()["progress"]["step_count"] if directory.exists() else 0


def get_descendant_pids(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.parametrize(
    ("env", "signal_number"),
    [
        ("Pendulum-v1", signal.SIGINT),
        ("Pendulum-v1", signal.SIGTERM),
        ("Pendulum-v1", signal.SIGHUP),
        ("async_env.py:create_env", signal.SIGINT),
        ("async_env.py:create_env", signal.SIGTERM),
    ],
)
def test_signal_saves_run_and_prints_resume_command(env, signal_number, start_training, run_cli):
    source = "import gymnasium\ndef create_env(): "
    Path("async_env.py").write_text(source + "return gymnasium.make_vec('Pendulum-v1', 2, 'async')")
    process = start_training(env, "--checkpoint-every", 1000, out="my run")
    wait_until(lambda: get_saved_step_count("my run") > 0, process)
    assert "Another process" in run_cli("resume", "my run")[2]
    descendant_pids = get_descendant_pids(process)
    os.killpg(process.pid, signal_number)  # a terminal signals the whole process group
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number, stderr
    assert stderr.splitlines()[-1].strip() == "td3 resume 'my run'", stderr
    assert env != "Pendulum-v1" or "Traceback" not in stderr  # Gymnasium's workers print their own
    agent = TD3.load("my run")
    assert agent.steps > 0 and agent.state.stop_criteria.steps == 10**9
    wait_for_exit(descendant_pids)


def test_sys_exit_in_step_saves_run_and_fails(working_directory, run_cli):
    flags = ["--env-kwargs", '{"fault": "sys_exit", "fault_step": 8}', "--out", "run"]
    exit_status, _, stderr = run_cli("train", "envs.py:FaultInjectionEnv", *flags)
    assert exit_status == 1 and "SystemExit" in stderr and "td3 resume run" in stderr
    assert TD3.load("run").steps == 7


@pytest.mark.parametrize(
    ("location", "subprocesses", "signal_numbers"),
    [
        ("python", False, [signal.SIGTERM]),
        ("python", False, [signal.SIGINT, signal.SIGINT]),
        ("native", False, [signal.SIGTERM]),
        ("native", False, [signal.SIGINT, signal.SIGINT]),
        ("native_with_gil", True, [signal.SIGINT]),
    ],
)
def test_signal_during_blocked_step_saves_completed_steps(
    location, subprocesses, signal_numbers, start_training
):
    process, descendant_pids = start_blocked_training(start_training, location, subprocesses)
    for signal_number in signal_numbers:
        process.send_signal(signal_number)
        time.sleep(SIGINT_DEBOUNCE_SECONDS + 0.2)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_numbers[0], stderr
    assert TD3.load("run").steps == 7
    wait_for_exit(descendant_pids)


def test_blocked_worker_and_its_simulator_end_after_trainer_is_killed(start_training):
    process, descendant_pids = start_blocked_training(start_training, "native_with_gil", True)
    process.kill()
    wait_for_exit(descendant_pids)


def start_blocked_training(start_training, location, subprocesses):
    """Return the process, once its eighth step blocks, and the ids of its descendants."""
    flags = ["--env-kwargs", f'{{"location": "{location}"}}', "--subprocesses", subprocesses]
    process = start_training(f"{WORKER_ENVS}:BlockingEnv", *flags)
    wait_until(Path("blocked").exists, process)
    descendant_pids = get_descendant_pids(process)
    assert int(Path("simulator.pid").read_text()) in descendant_pids
    return process, descendant_pids


@pytest.mark.parametrize(("delay", "expected_steps"), [(0, 7), (SIGINT_DEBOUNCE_SECONDS + 0.1, 0)])
def test_second_sigint_outside_user_code_skips_save_unless_duplicate(
    delay, expected_steps, tmp_path
):
    agent = TD3("Pendulum-v1", **COLLECT_ONLY_CONFIG)
    add_batch = agent.trainer.replay_buffer.add_batch

    def add_batch_with_interrupts(transitions):
        if agent.steps == 6:
            signal.raise_signal(signal.SIGINT)
            time.sleep(delay)
            signal.raise_signal(signal.SIGINT)
        add_batch(transitions)

    agent.trainer.replay_buffer.add_batch = add_batch_with_interrupts
    with pytest.raises(KeyboardInterrupt):
        agent.learn(100, out=tmp_path)
    assert TD3.load(tmp_path).steps == expected_steps


def test_second_sigint_in_callback_saves_run(tmp_path):
    def interrupt_twice(agent):
        if agent.steps == 7:
            signal.raise_signal(signal.SIGINT)
            time.sleep(SIGINT_DEBOUNCE_SECONDS + 0.1)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("The second SIGINT must interrupt the callback.")

    with pytest.raises(KeyboardInterrupt):
        TD3("Pendulum-v1", **COLLECT_ONLY_CONFIG).learn(100, interrupt_twice, out=tmp_path)
    assert TD3.load(tmp_path).steps == 7


def test_signal_interrupts_evaluation_and_resume_repeats_it(tmp_path):
    class SignalingEnv(ConstantRewardEnv):
        def step(self, action):
            if self.np_random_seed == EVAL_SEED_START and pending_signals:
                signal.raise_signal(pending_signals.pop())
            return super().step(action)

    pending_signals, settings = [signal.SIGTERM], SMALL_CONFIG | {"eval_every": 50}
    with pytest.raises(KeyboardInterrupt):
        TD3(SignalingEnv, **settings).learn(100, out=tmp_path)
    resumed = TD3.load(tmp_path, SignalingEnv)
    assert (resumed.steps, resumed.metrics) == (50, [])
    expected = TD3(SignalingEnv, **settings).learn(100)
    assert_trees_equal(get_training_state(resumed.learn(None)), get_training_state(expected))


def test_run_killed_at_random_times_matches_uninterrupted_run(tmp_path, run_cli):
    # A checkpoint after every episode makes it likely that a kill interrupts one.
    settings = SMALL_CONFIG | {"checkpoint_every": 200, "updates_per_step": 0.1}
    settings |= {"eval_every": 600, "eval_episodes": 1}
    run, step_count, rng = tmp_path / "run", 1000 + 3000 * KILL_COUNT, random.Random(0)
    arguments = ["train", "Pendulum-v1", "--steps", step_count, "--out", run]
    arguments += format_cli_flags(settings)
    for _ in range(KILL_COUNT):
        initial_count, process = get_saved_step_count(run), start_cli_process(*arguments)
        wait_until(lambda count=initial_count: get_saved_step_count(run) > count, process)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()
        arguments = ["resume", run]
    assert get_saved_step_count(run) < step_count
    assert run_cli(*arguments)[0] == 0

    expected = TD3("Pendulum-v1", **settings).learn(step_count, out=tmp_path / "expected")
    resumed = TD3.load(run)
    assert_trees_equal(get_training_state(resumed), get_training_state(expected))
    assert RunDirectory(run).read_metrics() == resumed.metrics
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/return")
    records = [record for record in resumed.metrics if "train/return" in record]
    assert [event.step for event in events] == [record["step"] for record in records]
    expected_returns = [record["train/return"] for record in records]
    assert [event.value for event in events] == pytest.approx(expected_returns)
    assert not list(run.rglob(".partial*"))
