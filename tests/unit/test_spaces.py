"""Conversion between an environment's spaces and flat observations and normalized actions."""

import numpy as np
import pytest
from envs import NestedSpacesEnv
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from td3 import TD3
from td3.envs.actions import ActionScaler
from td3.envs.spaces import Spaces
from td3.errors import EnvError

LOW_AND_WIDTH = st.tuples(st.floats(-1e6, 1e6, width=32), st.floats(0, 1e3, width=32))


@given(
    st.lists(LOW_AND_WIDTH, max_size=5), st.sampled_from([np.float32, np.float64]), st.floats(-1, 1)
)
def test_denormalized_action_is_in_space_and_round_trips(ranges, dtype, normalized):
    low, width = np.array([(0, 1), *ranges], dtype).T
    scaler = ActionScaler(spaces.Box(low, low + width, dtype=dtype))
    for value in (-1, normalized, 1):
        action = scaler.denormalize_action(np.full((1, scaler.action_dim), value, np.float32))[0]
        assert scaler.space.contains(action) and action.dtype == dtype
        assert scaler.normalize_action(action)[0, 0] == pytest.approx(value, abs=1e-6)


def test_deserialized_layout_matches_gymnasium_flatten():
    env = NestedSpacesEnv()
    observation, _ = env.reset(seed=0)
    restored = Spaces.from_state(Spaces(env.observation_space, env.action_space).get_state())
    assert restored.observation.space == env.observation_space
    assert restored.action.space == env.action_space
    np.testing.assert_allclose(
        restored.observation.flatten_observations(observation)[0],
        spaces.flatten(env.observation_space, observation),
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("action_space", "message"),
    [
        (spaces.Box(-np.inf, np.inf, (1,)), "real limits"),
        (spaces.Box(-3e38, 3e38, (1,)), "real limits"),
        (spaces.Discrete(3), "continuous actions"),
        (spaces.Box(0, 5, (1,), int), "continuous actions"),
        (spaces.Dict(a=spaces.Box(0, np.inf)), "real limits"),
        ([spaces.Box(0, 1)] * 2, "Wrap it in gymnasium.spaces.Tuple"),
    ],
)
def test_unsupported_action_space_is_rejected_at_construction(action_space, message):
    with pytest.raises(EnvError, match=message):
        TD3.from_spaces(spaces.Box(0, 1), action_space)
