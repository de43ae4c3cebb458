"""The cases of overhead.py. They use only td3's public API, so that they also run on a release.

Each case returns {label: function}. A function takes the duration of a turn in seconds, and
returns a measurement in the unit that ends its label.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import synthetic_envs
from arithmetic import create_matmul_metrics
from gymnasium.vector import AutoresetMode
from learners import create_td3_learner
from synthetic_envs import CpuBoundEnv, PointGoalEnv, PointImageEnv, TrivialEnv, TrivialVectorEnv
from timing import RateMeter, repeat_call
from workers import serve_requests

import td3

VECTOR_ENV_COUNT = 1024
ACTOR_PHASE = {"learning_starts": 0, "updates_per_step": 1e-9}  # no update becomes due
PHASES = {"random actions": {"learning_starts": 10**9}, "actor": ACTOR_PHASE}
FIRST_UPDATE_SCRIPT = """
import sys, td3
agent = td3.TD3(sys.argv[1], sys.argv[2], eval_episodes=0)
agent.learn(agent.config.learning_starts + agent.config.block_size)
while not agent.updates:
    agent.learn(agent.config.block_size)
agent.predict(agent.observation_space.sample())
print(open("/proc/self/status").read(), flush=True)
"""
RESUME_SCRIPT = """
import sys, td3
agent = td3.TD3.load(sys.argv[1], sys.argv[2])
update_count = agent.updates
agent.learn(10**6, lambda agent: agent.updates == update_count, out=sys.argv[1])
print(open("/proc/self/status").read(), flush=True)
"""


def get_env_name(env_class):
    return f"{synthetic_envs.__file__}:{env_class.__name__}"


def parse_peak_megabytes(process_status):
    return int(process_status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure_peak_megabytes(seconds):
    return parse_peak_megabytes(Path("/proc/self/status").read_text())


def run_script(script, *arguments):
    """Return the seconds from process start to the script's first output, and its peak MB."""
    command, start_time = [sys.executable, "-c", script, *arguments], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        seconds, output = time.perf_counter() - start_time, process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, parse_peak_megabytes(output)


def create_microsecond_meter(run):
    meter = RateMeter(run, multiple=synthetic_envs.EPISODE_LENGTH)
    return lambda seconds: 1e6 / meter(seconds)


def run_own_loop(agent, env, step_count):
    observation, _ = env.reset()
    for _ in range(step_count):
        action = agent.act(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, next_observation, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else next_observation


def create_step_metrics():
    metrics = {}
    for phase, settings in PHASES.items():
        agent, env = td3.TD3(TrivialEnv, eval_episodes=0, **settings), TrivialEnv()
        metrics[f"`learn`, {phase} (µs per step)"] = create_microsecond_meter(agent.learn)
        agent = td3.TD3.from_spaces(env.observation_space, env.action_space, **settings)
        own_loop = partial(run_own_loop, agent, env)
        metrics[f"`act` and `observe`, {phase} (µs per step)"] = create_microsecond_meter(own_loop)
    return metrics


def create_transition_meter(env, run, multiple):
    """Return a function of seconds: the µs per transition of `run`, excluding `env.step`."""
    meter = RateMeter(run, multiple)

    def measure_microseconds(seconds):
        env.step_seconds, env.transition_count, start_time = 0.0, 0, time.perf_counter()
        meter(seconds)
        return 1e6 * (time.perf_counter() - start_time - env.step_seconds) / env.transition_count

    return measure_microseconds


def create_vector_metrics():
    metrics = {}
    for mode in AutoresetMode:
        env, eval_env = (TrivialVectorEnv(VECTOR_ENV_COUNT, mode) for _ in range(2))
        agent = td3.TD3(env, eval_episodes=0, **ACTOR_PHASE)
        agent.learn(100 * VECTOR_ENV_COUNT)  # until episodes end in every step
        prefix = f"{VECTOR_ENV_COUNT:,} environments, {mode.name}"
        metrics[f"{prefix}, training (µs per transition)"] = create_transition_meter(
            env, agent.learn, 16 * VECTOR_ENV_COUNT
        )
        metrics[f"{prefix}, evaluation (µs per transition)"] = create_transition_meter(
            eval_env, partial(td3.evaluate, agent, eval_env), VECTOR_ENV_COUNT
        )
    return metrics


def create_predict_metrics():
    metrics = {}
    for preset in ("default", "td3"):
        learner = create_td3_learner(TrivialEnv, 0, preset=preset)
        run = repeat_call(learner.predict, learner.observation)
        metrics[f"`predict`, `{preset}` preset (µs)"] = create_microsecond_meter(run)
    return metrics


def create_startup_metrics():
    def measure_startup(env, preset, seconds):
        return run_script(FIRST_UPDATE_SCRIPT, env, preset)[0]

    return {
        f"Process start to first update, `{preset}`, {env} (s)": partial(
            measure_startup, env, preset
        )
        for env, preset in (("Pendulum-v1", "default"), ("HalfCheetah-v5", "td3"))
    }


def create_subprocess_metrics():
    metrics, core_count = {}, len(os.sched_getaffinity(0))
    for env_count, description, settings in (
        (core_count, "no updates", ACTOR_PHASE),
        (4 * core_count, "no updates", ACTOR_PHASE),
        (4 * core_count, "with updates", {"learning_starts": 0}),
    ):
        for placement, subprocesses in (("in-process", False), ("subprocesses", True)):
            learner = create_td3_learner(
                get_env_name(CpuBoundEnv),
                0,
                env_kwargs={"step_seconds": 0.0002},
                n_envs=env_count,
                subprocesses=subprocesses,
                **settings,
            )
            label = f"{env_count} environments of 0.2 ms, {description}, {placement} (steps/s)"
            metrics[label] = RateMeter(learner.learn, 64 * env_count)
    return metrics


def create_throughput_metrics(description, run, multiple):
    return {
        f"{description} (steps/s)": RateMeter(run, multiple),
        f"{description}, peak memory (MB)": measure_peak_megabytes,
    }


def create_training_metrics(description, env, multiple=256, **settings):
    learner = create_td3_learner(env, 0, learning_starts=256, **settings)
    learner.learn(256)
    return create_throughput_metrics(description, learner.learn, multiple)


def create_extractor_metrics():
    import keras

    layers = [keras.Input((synthetic_envs.OBSERVATION_DIM,)), keras.layers.Dense(64, "tanh")]
    extractor = keras.Sequential(layers)
    return create_training_metrics("Feature extractor", TrivialEnv, extractor=extractor)


def create_offline_metrics(row_count=100_000):
    rng = np.random.default_rng(0)
    np.savez(
        "dataset.npz",
        observation=rng.standard_normal((row_count, synthetic_envs.OBSERVATION_DIM)),
        action=rng.uniform(-1, 1, (row_count, synthetic_envs.ACTION_DIM)),
        reward=rng.standard_normal(row_count),
        episode=np.arange(row_count) // synthetic_envs.EPISODE_LENGTH,
    )
    learner = create_td3_learner(None, 0, dataset="dataset.npz")
    return create_throughput_metrics(f"Offline, {row_count:,} rows", learner.learn, 128)


def create_evaluation_metrics():
    agent, episode_length = td3.TD3(TrivialEnv), synthetic_envs.EPISODE_LENGTH

    def run_evaluation(step_count):
        td3.evaluate(agent, TrivialEnv, step_count // episode_length)

    return create_throughput_metrics("`evaluate`", run_evaluation, episode_length)


def create_resume_metrics(step_count=50_000):
    env, peak_megabytes = get_env_name(TrivialEnv), []
    td3.TD3(env, eval_episodes=0, updates_per_step=0.02).learn(step_count, out="run")

    def measure_resume(seconds):
        seconds, megabytes = run_script(RESUME_SCRIPT, "run", env)
        peak_megabytes.append(megabytes)
        return seconds

    return {
        f"Resume {step_count:,} transitions, update and save (s)": measure_resume,
        "Resume, peak memory (MB)": lambda _: peak_megabytes.pop(),
    }


CASES = {
    "step": create_step_metrics,
    "vector": create_vector_metrics,
    "predict": create_predict_metrics,
    "startup": create_startup_metrics,
    "subprocesses": create_subprocess_metrics,
    "wide": partial(
        create_training_metrics,
        "Observation of 10,000 numbers",
        partial(TrivialEnv, 10_000),
        multiple=64,
        buffer_size=5000,
    ),
    "images": partial(create_training_metrics, "48×48 images", PointImageEnv, multiple=64),
    "extractor": create_extractor_metrics,
    "hindsight": partial(create_training_metrics, "Hindsight", PointGoalEnv, hindsight=True),
    "offline": create_offline_metrics,
    "evaluation": create_evaluation_metrics,
    "resume": create_resume_metrics,
    "matmul": create_matmul_metrics,
}


def serve_case(case, options):
    """Yield the case's labels, and then the measurement for each requested (label, seconds)."""
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        metrics = CASES[case](**options)
        label, seconds = yield list(metrics)
        while True:
            label, seconds = yield metrics[label](seconds)


if __name__ == "__main__":
    serve_requests(serve_case)
