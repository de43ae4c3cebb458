"""Runs whose updates share one vmapped program remain ordinary, independent runs."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ROOT, SMALL_CONFIG, assert_trees_equal

import td3
from td3 import TD3
from td3.backend.base import BACKEND_NAME
from td3.backend.update_client import UpdateClient
from td3.backend.update_server import UpdateServer
from td3.errors import RunError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.backend,
    pytest.mark.skipif(BACKEND_NAME != "jax", reason="needs KERAS_BACKEND=jax"),
]

CONFIG = SMALL_CONFIG | {"eval_episodes": 0, "block_size": 8, "policy_delay": 1, "n_critics": 1}
CONFIG |= {"checkpoint_every": 132}


@pytest.fixture
def server():
    server = UpdateServer(3)
    yield server
    server.close()


def connect_client(server):
    return UpdateClient(server.connect_client())


def compute_product(values, count):
    return {"product": values @ values, "count": count + 1}


def create_arguments(seed):
    return np.random.default_rng(seed).random((4, 4), np.float32), np.int32(2**30 + seed)


def test_result_does_not_depend_on_other_requests_in_the_call(server):
    functions = [connect_client(server).compile_function(compute_product) for _ in range(3)]

    def run_requests(seed):
        return [functions[seed](*create_arguments(seed)) for _ in range(20)]

    # The other clients are connected but idle, which must not block a request.
    expected = [run_requests(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert_trees_equal(list(threads.map(run_requests, range(3))), expected)

    assert server.get_program.cache_info().currsize == 1
    for seed, results in enumerate(expected):
        reference = compute_product(*create_arguments(seed))
        assert results[0]["count"] == reference["count"]
        np.testing.assert_allclose(results[0]["product"], reference["product"], rtol=2e-3)


def test_different_functions_do_not_share_a_program(server):
    double, triple = (
        connect_client(server).compile_function(lambda x, factor=factor: factor * x)
        for factor in (np.float32([2, 2]), np.float32([3, 3]))
    )
    assert [function(np.ones(2, np.float32))[0] for function in (double, triple, double)] == [
        2,
        3,
        2,
    ]


def test_call_completes_locally_once_server_is_gone(server):
    increment = connect_client(server).compile_function(lambda x: x + 1)
    assert increment(np.float32(1)) == 2
    server.close()
    assert increment(np.float32(2)) == 3


def test_server_error_is_raised_in_client(server):
    client = UpdateClient(server.connect_client()._replace(platform="tpu"))
    with pytest.raises(RunError, match=r"(?s)vectorized update of 3 runs failed.*tpu"):
        client.compile_function(lambda x: x + 1)(np.float32(1))


def test_seeds_match_single_runs_although_one_crashes(tmp_path, caplog):
    env = f"{ROOT / 'tests/worker_envs.py'}:LateCrashEnv"
    options = {"env_kwargs": {"trigger_file": str(tmp_path / "armed")}, **CONFIG}
    (tmp_path / "armed").touch()

    with caplog.at_level(logging.INFO, "td3.device"), pytest.raises(RunError, match="1 of 2 seeds"):
        td3.train_seeds(env, range(2), tmp_path / "group", 164, vmap_seeds="always", **options)

    assert caplog.text.count("(JAX), vectorized over 2 runs") == 1
    agents = [TD3.load(tmp_path / f"group/seed-{seed}", env) for seed in range(2)]
    assert sorted(agent.steps for agent in agents) == [132, 164]
    for seed, agent in enumerate(agents):
        expected = TD3(env, seed=seed, **options).learn(164)
        variables = [
            x.trainer.learner.compiled.get_variables() for x in (agent.learn(None), expected)
        ]
        for path, value in variables[0].items():
            np.testing.assert_allclose(value, variables[1][path], atol=1e-4, err_msg=path)
