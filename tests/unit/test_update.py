"""The compiled update, against float64 implementations of the papers."""

from operator import itemgetter

import numpy as np
import pytest
import reference
from helpers import are_trees_equal, assert_trees_equal, flatten_tree

from td3.algorithm import losses, targets
from td3.algorithm.categorical import project_distribution
from td3.algorithm.compiled import CompiledLearner
from td3.backend.base import keras, ops
from td3.config.resolution import resolve_config
from td3.types import VECTOR, Batch, EnvSpec, Normalization

pytestmark = [pytest.mark.backend, pytest.mark.slow]

SPEC = EnvSpec(observation_dim=3, action_dim=2)
# Large steps and noise, so that a wrong term is visible and every clip is reached.
LARGE_STEP_CONFIG = {
    "hidden_sizes": (5, 4),
    "batch_size": 8,
    "actor_lr": 0.01,
    "critic_lr": 0.02,
    "target_policy_noise": 0.8,
    "target_noise_clip": 0.9,
}


def create_learner(preset, **settings):
    config = resolve_config(preset, LARGE_STEP_CONFIG | settings)
    return CompiledLearner(config, SPEC, np.random.default_rng(0)), config


def create_normalization(mean=(0, 0, 0), inverse_std=(1, 1, 1), bc_weight=0.0):
    return Normalization(*(np.array(x, np.float32) for x in (mean, inverse_std, 1, bc_weight)))


def sample_block(config, update_count):
    """Return random batches and smoothing noise for `update_count` updates."""
    rng, shape = np.random.default_rng(1), (update_count, config.batch_size)
    columns = (
        {VECTOR: rng.normal(size=(*shape, 3))},
        rng.uniform(-1, 1, (*shape, 2)),
        2 * rng.normal(size=shape),
        0.9 * (rng.random(shape) > 0.3),
        {VECTOR: rng.normal(size=(*shape, 3))},
    )
    noise = rng.normal(size=(update_count, config.smoothing_samples, config.batch_size, 2))
    return keras.tree.map_structure(np.float32, (Batch(*columns, {}), noise))


def run_updates(learner, block, start=0, stop=None):
    batches, noise = keras.tree.map_structure(itemgetter(slice(start, stop)), block)
    return learner.run_updates(batches, noise, create_normalization())[0]


def iterate_reference_inputs(block):
    (observation, action, reward, discount, next_observation, *_), noise = block
    columns = observation[VECTOR], action, reward, discount, next_observation[VECTOR], noise
    return zip(*columns, strict=True)


def get_weights(learner, prefix):
    variables = learner.get_variables()
    paths = [path for path in variables if path.startswith(prefix)]
    weights = [np.float64(variables[p]) for p in paths if not p.endswith(("mean", "inverse_std"))]
    assert weights, prefix
    return weights


def get_networks(learner, config, name="online"):
    """Return the weights of the actor, and those of each critic."""
    critics = [get_weights(learner, f"{name}/critic_{i}/") for i in range(config.n_critics)]
    return [get_weights(learner, f"{name}/actor/"), critics]


def assert_trees_close(actual, expected):
    actual, expected = flatten_tree(actual), flatten_tree(expected)
    assert actual.keys() == expected.keys()
    for path, value in actual.items():
        np.testing.assert_allclose(value, expected[path], atol=5e-5, err_msg=str(path))


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("td3", {}),
        ("td3", {"xla": True}),
        ("td3", {"smoothing_samples": 3, "n_critics": 3, "policy_delay": 4}),
        ("ddpg", {"target_policy_noise": 0.0}),
    ],
)
def test_td3_update_matches_reference(preset, settings):
    learner, config = create_learner(preset, tau=0.3, block_size=6, **settings)
    expected, block = reference.TD3(*get_networks(learner, config), config), sample_block(config, 6)

    run_updates(learner, block)
    for inputs in iterate_reference_inputs(block):
        expected.apply_update(*inputs)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])
    assert_trees_close(
        get_networks(learner, config, "target"), [expected.actor_target, expected.critic_targets]
    )


def test_td3bc_update_matches_reference():
    learner, config = create_learner("td3bc", tau=0.3, block_size=6)
    expected = reference.TD3BC(*get_networks(learner, config), config)
    block, mean, std = sample_block(config, 6), np.float32([1, -2, 0]), np.float32([2, 4, 0.5])

    learner.run_updates(*block, create_normalization(mean, 1 / std, config.cloning))
    for s, a, r, discount, s2, noise in iterate_reference_inputs(block):
        expected.apply_update((s - mean) / std, a, r, discount, (s2 - mean) / std, noise)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])


def test_rebrac_update_matches_reference():
    settings = {"hidden_sizes": (7, 6, 6), "cloning": 0.3, "critic_cloning": 0.5}
    learner, config = create_learner("rebrac", tau=0.3, block_size=4, **settings)
    expected = reference.ReBRAC(*get_networks(learner, config), config)
    batches, noise = block = sample_block(config, 4)
    next_action = batches.action[:, ::-1]
    extras = {"next_action": next_action, "has_next_action": np.ones_like(batches.reward)}

    normalization = create_normalization(bc_weight=config.cloning)
    learner.run_updates(batches._replace(extras=extras), noise, normalization)
    for expected.logged_a2, inputs in zip(
        next_action, iterate_reference_inputs(block), strict=True
    ):
        expected.apply_update(*inputs)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])


def test_offline_update_matches_reference():
    learner, config = create_learner("offline", tau=0.3, block_size=6)
    expected = reference.OfflineTD3(*get_networks(learner, config), config)
    batches, noise = sample_block(config, 6)
    block = (
        batches._replace(reward=-np.abs(batches.reward) / 50),
        noise,
    )  # so that targets are clipped

    learner.run_updates(*block, create_normalization(bc_weight=config.cloning))
    for inputs in iterate_reference_inputs(block):
        expected.apply_update(*inputs)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])


@pytest.mark.parametrize("batch_norm", [False, True])
def test_default_update_matches_reference(batch_norm):
    settings = {"batch_norm": batch_norm, "layer_norm": not batch_norm, "pre_tanh_penalty": 0.3}
    settings["actor_loss_noise"] = 0.2 * batch_norm
    learner, config = create_learner("default", sync_every=3, block_size=6, **settings)
    expected = reference.DefaultTD3(*get_networks(learner, config), config)

    run_updates(learner, block := sample_block(config, 6))
    for inputs in iterate_reference_inputs(block):
        expected.apply_update(*inputs)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])


def test_fasttd3_update_matches_reference():
    settings = {"n_atoms": 7, "value_limit": 12, "precision": "float32", "actor_init_std": 0.5}
    learner, config = create_learner("fasttd3", block_size=4, **settings)
    expected = reference.FastTD3(*get_networks(learner, config), config)
    assert [kernel.shape[1] for kernel in expected.critics[0][::2]] == [10, 8, 7]
    assert not expected.actor[-1].any()

    run_updates(learner, block := sample_block(config, 4))
    for inputs in iterate_reference_inputs(block):
        expected.apply_update(*inputs)

    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])
    assert_trees_close(
        get_networks(learner, config, "target"), [expected.actor, expected.critic_targets]
    )


def test_projection_keeps_the_probability_and_the_mean_of_clipped_returns():
    rng, atoms = np.random.default_rng(0), np.linspace(-5, 5, 11, dtype=np.float32)
    probabilities = np.float32(rng.dirichlet(np.ones(11), 200))
    returns = np.float32(rng.integers(-14, 15, (200, 11)) / 2)  # on atoms, between, and outside

    projected = np.asarray(project_distribution(probabilities, returns, atoms))

    assert projected.min() >= 0 and projected.sum(1) == pytest.approx(1, abs=1e-5)
    expected_means = (probabilities * returns.clip(-5, 5)).sum(1)
    assert projected @ atoms == pytest.approx(expected_means, abs=1e-5)


def test_td7_update_matches_reference():
    learner, config = create_learner("td7", embedding_size=4, sync_every=3, block_size=8)
    encoder, block = get_weights(learner, "online/sale/"), sample_block(config, 8)
    expected = reference.TD7(*get_networks(learner, config), encoder, config)

    td_errors = run_updates(learner, block)

    expected_errors = [expected.apply_update(*inputs) for inputs in iterate_reference_inputs(block)]
    assert_trees_close(td_errors, np.array(expected_errors))
    assert_trees_close(get_networks(learner, config), [expected.actor, expected.critics])
    assert_trees_close(
        get_networks(learner, config, "target"), [expected.actor_target, expected.critic_targets]
    )
    assert_trees_close(get_weights(learner, "online/sale/"), expected.fixed_encoder)
    assert_trees_close(get_weights(learner, "target/sale/"), expected.fixed_encoder_target)
    assert_trees_close(get_weights(learner, "embedding/encoder/"), expected.encoder)


def test_embedding_predicts_one_step_observation_change():
    settings = {"embedding_size": 16, "predict_changes": True, "batch_size": 64, "critic_lr": 3e-3}
    learner, config = create_learner("default", block_size=601, **settings)
    batches, noise = sample_block(config, 601)
    observation, delta = batches.observation[VECTOR], 0.5 * batches.action[..., [0, 1, 0]]

    batches = batches._replace(one_step_observation={VECTOR: observation + delta})
    run_updates(learner, (batches, noise))

    sale, action = learner.learner.embedding, config.action_gain * batches.action[0]
    embedding = sale.encoder.embed_state_action(sale.encoder.embed_state(observation[0]), action)
    assert np.abs(sale.delta_head(embedding) - delta[0]).mean() < 0.03  # mean |delta| is 0.25


def test_block_equals_single_updates():
    def train_in_blocks(block_size):
        settings = {"embedding_size": 4, "sync_every": 3, "block_size": block_size}
        learner, config = create_learner("default", **settings)
        for start in range(0, 12, block_size):
            run_updates(learner, sample_block(config, 12), start, start + block_size)
        return learner.get_variables()

    expected = train_in_blocks(1)
    assert_trees_close(train_in_blocks(3), expected)
    assert_trees_close(
        train_in_blocks(4), expected
    )  # a multiple of policy_delay, so it is unrolled


def test_actor_and_targets_change_only_every_policy_delay():
    learner, config = create_learner("td3", policy_delay=3, block_size=1)
    assert_trees_equal(get_networks(learner, config, "target"), get_networks(learner, config))
    assert not are_trees_equal(*get_networks(learner, config)[1])  # the two critics differ

    block = sample_block(config, 7)
    for index in range(7):
        previous = {
            prefix: get_weights(learner, prefix)
            for prefix in ("online/actor/", "actor_optimizer/", "target/")
        }
        run_updates(learner, block, index, index + 1)
        for prefix, weights in previous.items():
            has_changed = not are_trees_equal(get_weights(learner, prefix), weights)
            assert has_changed == (index % 3 == 0), (index, prefix)


def test_td_target_rejects_shapes_that_would_broadcast():
    with pytest.raises(AssertionError):
        targets.compute_td_target(np.ones(4), np.ones(4), np.ones((4, 1)))


def test_pal_gradient_equals_expected_huber_gradient_under_lap():
    td_errors, exponent, h = np.float32([[0.3], [-2.0], [5.0], [-0.7]]), 0.4, 1e-2
    priorities = np.maximum(np.abs(td_errors), 1) ** exponent
    expected = priorities / priorities.sum() * np.clip(td_errors, -1, 1)

    def compute_numerator(offset):
        return float(losses.compute_huber_loss(td_errors + offset, exponent))

    offsets = h * np.eye(4, dtype=np.float32)[:, :, None]
    slopes = np.array([compute_numerator(x) - compute_numerator(-x) for x in offsets]) / (2 * h)
    scale = float(losses.compute_pal_loss(td_errors, exponent)) / compute_numerator(0)
    np.testing.assert_allclose(scale * slopes, expected[:, 0], rtol=2e-3)


@pytest.mark.parametrize(
    ("preset", "settings", "tolerance"),
    [
        ("td3", {}, 1e-5),
        ("default", {}, 1e-5),
        ("td7", {}, 1e-5),
        ("td3", {"batch_norm": True, "n_atoms": 5, "value_limit": 3}, 1e-5),
        ("default", {"precision": "mixed"}, 0.1),
    ],
)
def test_numpy_inference_matches_keras(preset, settings, tolerance):
    compiled, config = create_learner(preset, hidden_sizes=(16, 16), **settings)
    learner, online, rng = compiled.learner, compiled.learner.online, np.random.default_rng(0)
    for variable in online.variables.values():
        assert variable.dtype == "float32"
        variable.assign(variable.numpy() + 0.05 * rng.normal(size=variable.shape))
    learner.set_normalization(create_normalization([1, -2, 3], [0.5, 0, 30]))
    observation, action = next(iterate_reference_inputs(sample_block(config, 1)))[:2]

    snapshot = compiled.create_snapshot()

    with compiled.backend.use_precision():
        state = online.encode_observation(learner.normalize({VECTOR: observation}))
        expected_actions = online.compute_action(state)
        expected_q_values = online.compute_q_values(state, ops.convert_to_tensor(action))
    assert_allclose = np.testing.assert_allclose
    assert_allclose(snapshot.actor(observation), expected_actions, atol=tolerance)
    assert_allclose(snapshot.critics(observation, action), expected_q_values, atol=tolerance)
