"""The compiled loop, for one seed and for several under vmap."""

import os

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_CONFIG,
    assert_resume_is_exact,
    disable_optimizations,
    format_cli_flags,
    get_replay_columns,
    run_python,
    start_cli_process,
    wait_for_stdout,
)

from td3 import TD3, evaluate, train_seeds
from td3.errors import EnvError, RunError, SettingError
from td3.replay.normalization import Normalizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.backend,
    pytest.mark.skipif(os.environ.get("KERAS_BACKEND") != "jax", reason="needs KERAS_BACKEND=jax"),
]

COUNTER_ENV, TARGET_ENV = (f"{ROOT}/tests/jax_envs.py:{x}Env" for x in ("Counter", "Target"))
# One critic and no unrolling halve the compilation time.
FAST_CONFIG = SMALL_CONFIG | {"n_critics": 1, "xla": True}


@pytest.fixture(scope="module")
def counter_agent():
    """Its buffer has wrapped around, in the middle of a vector step."""
    settings = FAST_CONFIG | {"buffer_size": 1002, "n_envs": 4, "eval_episodes": 0}
    with disable_optimizations():
        return TD3(COUNTER_ENV, **settings, updates_per_step=0.5).learn(2000)


def test_transitions_stay_within_episodes_and_truncation_bootstraps(counter_agent):
    columns = get_replay_columns(counter_agent)
    (ids, steps, _), (next_ids, next_steps, _) = (
        columns[name].T for name in ("observation", "next_observation")
    )
    assert (next_ids == ids).all() and (next_steps == steps + 1).all()
    assert ((columns["discount"] == 0) == ((ids < 0.5) & (next_steps == 3))).all()
    is_last = next_steps == np.where(ids < 0.5, 3, 5)
    assert ((columns["successor"] < 0) == is_last)[:-4].all()
    assert len(set(ids[steps == 0])) == np.count_nonzero(steps == 0)


def test_metrics_and_update_count_follow_host_rules(counter_agent):
    assert [record["step"] for record in counter_agent.metrics] == [1000, 2000]
    assert counter_agent.updates == (2000 - 100) // 2 // 32 * 32
    record = counter_agent.metrics[-1]
    # Episodes have 3 steps and return 6, or 5 steps and return 15.
    assert record["train/return"] == pytest.approx(6 + 4.5 * (record["train/length"] - 3))
    assert (record["train/info/is_success"], record["train/info/pinned"]) == (1, 7)
    assert 295 < record["train/info/level"] < 302


def test_device_batches_equal_host_batches(counter_agent):
    import jax

    from td3.device.replay import gather_batches

    trainer, loop, indices = counter_agent.trainer, counter_agent.device_loop, np.arange(1002)
    config, is_cut = counter_agent.config, trainer.sampler.trace_cutter.get_cuts()
    expected = trainer.replay_buffer.gather_n_step(indices, config.n_steps, True, is_cut=is_cut)
    assert 0 < is_cut.mean() < 1 and len(set(expected.discount)) == config.n_steps + 1
    gather = jax.jit(lambda replay, stats: gather_batches(replay, stats, indices, config, True))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6),
        gather(loop.replay, loop.state.statistics),
        expected,
    )


def test_normalization_ignores_constant_feature(counter_agent):
    variables = counter_agent.trainer.learner.get_networks_state()["variables"]
    normalizer = Normalizer(counter_agent.trainer.replay_buffer)  # of the second half of the run
    normalizer.update_statistics()
    expected = normalizer.get_normalization(np.arange(3), 0)
    assert expected.observation_inverse_std[2] == 0
    for path, value in zip(("normalization/mean", "normalization/inverse_std"), expected):  # noqa: B905
        np.testing.assert_allclose(variables[path], value, rtol=0.1)
    assert variables["reward_scale"] == pytest.approx(expected.reward_scale, rel=0.1)


def test_run_learns_resumes_exactly_and_exports(tmp_path, run_cli):
    env, run = "phys2d/Pendulum-v0", tmp_path / "run"
    agent = TD3(env, n_critics=1, xla=True, eval_every=1000).learn(130).learn(3870)
    resumed = assert_resume_is_exact(agent, env, 1100, run)
    assert evaluate(resumed, env).mean_return > -400  # random actions return about -1,200
    for arguments in (
        ["eval", run],
        ["report", run, "--out", tmp_path / "report.html"],
        ["export", run, "--out", tmp_path / "policy.onnx"],
    ):
        status, _, error = run_cli(*arguments)
        assert status == 0, error


@disable_optimizations()
def test_seeds_stop_and_fail_independently(tmp_path):
    """Seeds whose first episodes all terminate at step 3 never reach the NaN at step 4."""
    settings = FAST_CONFIG | {"eval_episodes": 0, "vmap_seeds": "always"}
    with pytest.raises(RunError, match=r"of 8 seeds failed(.|\n)*reward is \[nan\]") as error:
        train_seeds(COUNTER_ENV, range(8), tmp_path, 6, env_kwargs={"failure_step": 4}, **settings)
    for seed in range(8):
        agent, has_failed = TD3.load(tmp_path / f"seed-{seed}"), f"seed {seed}:" in str(error.value)
        assert (agent.steps < 6) == has_failed
        assert np.isfinite(get_replay_columns(agent)["reward"]).all()
    assert "8 of 8" not in str(error.value)


def test_command_selects_jax_and_trains_seeds_in_one_program(tmp_path):
    environ = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    settings = FAST_CONFIG | {"hidden_sizes": 32, "n_envs": 2, "gamma": 0.5, "steps": 2000}
    environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    flags = format_cli_flags(settings | {"seeds": "0-1", "vmap_seeds": "always", "out": tmp_path})
    wait_for_stdout(start_cli_process("train", TARGET_ENV, *flags, env=environ))
    agents = [TD3.load(tmp_path / f"seed-{seed}") for seed in range(2)]
    targets = np.float32([[-0.5], [0], [0.5]])
    for agent in agents:
        assert (agent.steps, agent.config.critic_only_keys) == (2000, ("privileged_state",))
        np.testing.assert_allclose(agent.predict({"state": targets})[0], targets, atol=0.2)
    first, second = (get_replay_columns(agent)["observation"] for agent in agents)
    assert not np.isin(first[:, 0], second[:, 0]).any()


def test_other_backend_is_rejected():
    code = f"import td3\ntry: td3.TD3({COUNTER_ENV!r})\nexcept td3.TD3Error as error: print(error)"
    output = run_python(code, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
    assert "KERAS_BACKEND=jax" in output and "compiled_loop" in output


def test_replay_larger_than_device_is_rejected():
    import dataclasses

    from td3.device.memory import count_fitting_seeds

    agent = TD3(COUNTER_ENV, **FAST_CONFIG)
    config = dataclasses.replace(agent.config, buffer_size=10**12)
    with pytest.raises(SettingError, match=r"buffer_size=1,000,000,000,000 needs .* at most"):
        count_fitting_seeds(config, agent.state.spaces.spec)


def test_untraceable_environment_is_reported():
    agent = TD3(COUNTER_ENV, env_kwargs={"terminal": lambda state, rng: bool(state[0])})
    with pytest.raises(EnvError, match=r"step\(\) raised TracerBoolConversionError"):
        agent.learn(10)
