"""History, the rate limit, offsets and structured actions, without training."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import ImageTargetEnv, StepCounterEnv
from gymnasium import spaces
from helpers import COLLECT_ONLY_CONFIG
from hypothesis import given
from hypothesis import strategies as st

from td3 import TD3
from td3.envs.structured_actions import create_action_scaler
from td3.errors import EnvError, SettingError

SITE_ACTIONS = spaces.Dict(
    generator=spaces.Discrete(2),
    mode=spaces.Discrete(3, start=-1),
    power=spaces.Box(np.float32([-500, 7]), np.float32([750, 7])),
    valves=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())]),
)


def record_inputs(agent):
    """Return the list that receives the actor's input at each step."""
    exploration, inputs = agent.trainer.collector.exploration, []
    sample_actions = exploration.sample_actions

    def record_and_sample(actor, observations, *arguments):
        inputs.append(observations)
        return sample_actions(actor, observations, *arguments)

    exploration.sample_actions = record_and_sample
    return inputs


def test_history_repeats_the_first_observation_and_stays_within_its_episode():
    agent = TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG, history_length=3, initial_action=0.5)
    inputs = agent.learn(6).trainer.sampler.take_inputs(np.arange(6))
    actions = agent.trainer.replay_buffer.action[:, 0]
    assert inputs[1].tolist() == [1, 1, 1, 0, 1, 0, actions[0], 0.5]
    assert inputs[3].tolist() == [1, 3, 1, 2, 1, 1, actions[2], actions[1]]
    assert inputs[4].tolist() == [2, 0, 2, 0, 2, 0, 0.5, 0.5]


@pytest.mark.parametrize("history_length", [2, 4])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_replay_rebuilds_the_inputs_that_the_actor_had(mode, history_length):
    creators = [partial(StepCounterEnv, length) for length in (3, 5)]
    env = gym.vector.SyncVectorEnv(creators, autoreset_mode=mode)
    agent = TD3(env, **COLLECT_ONLY_CONFIG, history_length=history_length)
    acted = record_inputs(agent)
    sampler = agent.learn(60).trainer.sampler
    indices = np.arange(agent.steps)
    rebuilt = sampler.take_inputs(indices)
    assert set(map(bytes, rebuilt)) <= set(map(bytes, np.concatenate(acted)))
    successors = sampler.buffer.get_successors()[indices]
    next_inputs = sampler.history.take_next_observations(indices)["vector"]
    np.testing.assert_array_equal(
        next_inputs[successors >= 0], rebuilt[successors[successors >= 0]]
    )


def test_image_history_is_rebuilt_as_planes():
    env = gym.wrappers.TimeLimit(ImageTargetEnv(with_sign=True), 9)
    agent = TD3(env, **COLLECT_ONLY_CONFIG, history_length=2)
    acted = record_inputs(agent)
    rebuilt = agent.learn(5).trainer.sampler.take_inputs(np.arange(5))
    np.testing.assert_array_equal(rebuilt, np.concatenate(acted))
    assert agent.trainer.interface.input_spec.image_fields[0].image_shape == (2, 12, 13, 3)


@given(st.floats(-1e4, 1e4), st.floats(1, 100), st.floats(0.01, 2), st.booleans())
def test_exploration_never_exceeds_the_rate_limit(low, width, fraction, has_initial_action):
    space, limit = spaces.Box(low, low + width, (1,)), max(fraction * width, 0.05)
    initial_action = space.low if has_initial_action else None
    settings = COLLECT_ONLY_CONFIG | {"action_rate_limit": limit, "initial_action": initial_action}
    agent, actions = TD3.from_spaces(spaces.Box(0, 1), space, warm_up_noise=0, **settings), []
    for _ in range(40):
        actions.append(agent.act([0]))
        agent.observe([0], actions[-1], 0, [0], False, False)
    changes = np.abs(np.diff(np.float64([space.low] * has_initial_action + actions), axis=0))
    assert min(limit, width) / 2 < changes.max() <= limit


def test_the_learner_receives_the_bounds_of_the_rate_limit():
    agent = TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG, action_rate_limit=0.25).learn(4)
    sampler, action = agent.trainer.sampler, agent.trainer.replay_buffer.action[:4, 0]
    extras = sampler.buffer.gather_n_step(np.arange(2), 2, history=sampler.history).extras
    assert extras["action_high"][:, 0] == pytest.approx([1, min(1, action[0] + 0.25)], abs=1e-5)
    assert extras["next_action_low"][:, 0] == pytest.approx(
        np.maximum(-1, action[1:3] - 0.25), abs=1e-5
    )


@given(st.lists(st.floats(-1, 1, width=32), min_size=8, max_size=8))
def test_structured_actions_are_in_the_space_and_convert_back(normalized):
    scaler = create_action_scaler(SITE_ACTIONS)
    (action,) = scaler.denormalize_rows(np.float32([normalized]))
    assert SITE_ACTIONS.contains(action)
    assert action["generator"] == (normalized[2] > 0)
    assert action["mode"] == np.argmax(normalized[3:6]) - 1
    expected = scaler.compute_values(np.float32([normalized]))
    assert scaler.compute_values(scaler.normalize_action(action)) == pytest.approx(
        expected, abs=1e-3
    )


def test_a_float64_feature_keeps_its_precision_in_replay():
    space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    agent = TD3.from_spaces(space, spaces.Box(-1, 1), **COLLECT_ONLY_CONFIG)
    for step in range(3):
        agent.observe([1.7e9 + step, 5], [0], 0, [1.7e9 + step + 1, 5], False, False)
    assert agent.trainer.sampler.take_inputs(np.arange(3)).tolist() == [[0, 5], [1, 5], [2, 5]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_rate_limit": [1, 2]}, r"action_rate_limit needs one number.*\[1.0, 2.0\]"),
        ({"action_rate_limit": 0}, "action_rate_limit must be.*above 0; got 0"),
        ({"action_rate_limit": 1e-9}, "action_rate_limit must be at least"),
        ({"action_rate_limit": 1, "initial_action": 3}, r"initial_action must be within.*\[3.0\]"),
        ({"initial_action": 1}, "initial_action=.* has no effect"),
        ({"critic_only_keys": ["mass"]}, r"critic_only_keys=\['mass'\] needs a Dict"),
        ({"constraints": ["speed < fast"]}, "constraints must have the form.*'speed < fast'"),
        ({"observation_names": ["x", "y"]}, "observation_names needs 3 different names"),
        ({"history_length": 2, "hindsight": True}, "hindsight cannot be combined"),
    ],
)
def test_invalid_controller_settings_name_the_parameter_and_value(settings, message):
    with pytest.raises(SettingError, match=message):
        TD3("Pendulum-v1", **settings)


def test_an_unknown_constraint_name_stops_the_first_step():
    agent = TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG, constraints=["cots <= 3"])
    with pytest.raises(SettingError, match=r"'cots <= 3'.*Did you mean 'cost'"):
        agent.learn(5)
    assert agent.steps == len(agent.trainer.replay_buffer) == 0


def test_an_action_space_without_a_box_is_rejected():
    with pytest.raises(EnvError, match="at least one member must be a Box"):
        TD3.from_spaces(spaces.Box(0, 1), spaces.Dict(switch=spaces.Discrete(2)))
