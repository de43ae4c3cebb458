"""Every setting changes the result of a short run."""

import functools
from functools import partial

import pytest
from envs import ConstantRewardEnv
from helpers import are_trees_equal, assert_trees_equal

from td3 import TD3
from td3.config import SETTINGS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("use_fast_compilation")]

BASE_CONFIG = {
    "hidden_sizes": (6, 6),
    "batch_size": 8,
    "learning_starts": 20,
    "block_size": 5,
    "critic_loss": "pal",
    "eval_episodes": 0,
}
# Each of these needs its own compiled update.
LEARNER_OVERRIDES = {
    "tau": 0.5,
    "policy_delay": 3,
    "sync_every": 7,
    "target_policy_noise": 1.0,
    "target_noise_clip": 0.01,
    "smoothing_samples": 2,
    "n_critics": 1,
    "critic_loss": "squared",
    "priority_exponent": 0.9,
    "value_clamp": True,
    "actor_climbs": "mean",
    "cloning": 1.0,
    "critic_cloning": 1.0,
    "actor_lr": 0.01,
    "critic_lr": 0.01,
    "batch_size": 9,
    "block_size": 3,
    "hidden_sizes": (6, 7),
    "embedding_size": 4,
    "action_gain": 2.0,
    "value_gain": 2.0,
    "critic_activation": "elu",
    "layer_norm": True,
    "normalize_observations": True,
    "scale_rewards": True,
    "precision": "mixed",
    "action_smoothness_weight": 10.0,
    "pre_tanh_penalty": 10.0,
}
# These act outside the update, so their runs share one compiled learner.
DATA_PATH_OVERRIDES = {
    "gamma": 0.5,
    "n_steps": 3,
    "recency": 2.0,
    "buffer_size": 10,
    "prioritized": True,
    "learning_starts": 25,
    "exploration_noise": 0.5,
    "noise_kind": "pink",
    "max_exploration_noise": 1.0,
    "warm_up_noise": 1.0,
    "noise_half_life": 5,
    "n_envs": 2,
    "updates_per_step": 2,
    "policy_checkpoints": True,
    "policy_averaging": 0.5,
    "seed": 1,
}
# These must not change learning, or need a particular task to do so.
SEPARATELY_TESTED_SETTINGS = {
    *("xla", "subprocesses", "checkpoint_every", "eval_every", "eval_episodes", "eval_max_steps"),
    "random_shift",
    *("hindsight", "offline_updates", "cloning_half_life", "validation_fraction"),
    *("dataset_fraction", "cloning_reduction", "layer_norm_position", "value_bounds"),
    *("saturation_penalty", "predict_changes", "n_steps_need_ends"),
    *("history_length", "action_rate_limit", "initial_action", "constraints", "critic_only_keys"),
    *("observation_names", "action_names", "n_steps_max_noise"),
    *("batch_norm", "n_atoms", "value_limit", "weight_decay", "target_actor", "actor_init_std"),
    *("critic_width_factor", "actor_loss_noise", "noise_scale_distribution"),
    *("compiled_loop", "vmap_seeds"),
}


@functools.cache
def build_shared_learner(env):
    compiled = TD3(env, "td3", **BASE_CONFIG).trainer.learner.compiled
    return compiled, compiled.get_variables()


def create_agent(env="Pendulum-v1", shares_learner=False, **overrides):
    agent = TD3(env, "td3", **BASE_CONFIG | overrides)
    if shares_learner:
        compiled, initial_variables = build_shared_learner(env)
        compiled.set_variables(initial_variables)
        agent.trainer.learner.compiled = compiled
    return agent


@functools.cache
def train_and_predict(**options):
    agent = create_agent(**options).learn(60)
    return [agent.predict([1, 0, 2])[0], agent.q_value([1, 0, 2], [1])]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *LEARNER_OVERRIDES.items(),
        *(pytest.param(*item, marks=pytest.mark.backend) for item in DATA_PATH_OVERRIDES.items()),
    ],
)
def test_setting_changes_result(name, value):
    result = train_and_predict(shares_learner=name in DATA_PATH_OVERRIDES, **{name: value})
    assert not are_trees_equal(result, train_and_predict())


@pytest.mark.backend
def test_all_learner_settings_train_together():
    """The update is written once, so one compilation shows that a backend supports them all."""
    agent = create_agent(**LEARNER_OVERRIDES).learn(20)
    initial_action = agent.predict([1, 0, 2])[0]
    assert 0 < abs(agent.learn(40).predict([1, 0, 2])[0] - initial_action) <= 4


@pytest.mark.backend
def test_evaluation_and_shared_learner_do_not_change_result():
    """The control for `test_setting_changes_result`."""
    train_and_predict(shares_learner=True, gamma=0.1)
    result = train_and_predict(shares_learner=True, eval_episodes=1, eval_every=30)
    assert_trees_equal(result, train_and_predict())


def test_override_tables_cover_all_settings():
    assert (
        SETTINGS.keys() - LEARNER_OVERRIDES - DATA_PATH_OVERRIDES.keys()
        == SEPARATELY_TESTED_SETTINGS
    )


@pytest.mark.parametrize("penalty", [0.0, 0.01])
@pytest.mark.backend
def test_only_saturation_penalty_recovers_saturated_actor(penalty):
    agent = create_agent(actor_lr=0.1, saturation_penalty=penalty)
    compiled, path = agent.trainer.learner.compiled, "online/actor/output/bias"
    variables = compiled.get_variables()
    variables[path][:] = 30
    compiled.set_variables(variables)
    agent.learn(400)
    (bias,) = compiled.get_variables()[path]
    assert bias < 29 if penalty else bias == pytest.approx(30)


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.backend
def test_n_steps_need_ends_uses_one_step_until_termination(terminates):
    env = partial(ConstantRewardEnv, terminates=terminates)

    def train_and_estimate(**settings):
        return create_agent(env, shares_learner=True, **settings).learn(40).q_value([0], [0])

    one_step, three_steps = train_and_estimate(n_steps=1), train_and_estimate(n_steps=3)
    assert one_step != three_steps
    expected = three_steps if terminates else one_step
    assert train_and_estimate(n_steps=3, n_steps_need_ends=True) == expected
