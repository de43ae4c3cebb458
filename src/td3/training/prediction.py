"""Converts the arguments of `predict` and `q_value` to the networks' input."""

from typing import Any

import numpy as np

from td3.envs.spaces import Spaces
from td3.errors import SettingError
from td3.inference.graph import InferenceGraph
from td3.inference.interface import PolicyInterface
from td3.inference.snapshot import NetworkSnapshot
from td3.types import Array


class Omitted:
    """The default of `state`. None starts an episode, but this is an error if one is needed."""

    def __repr__(self) -> str:
        return "None"


OMITTED: Any = Omitted()


class Predictor:
    def __init__(
        self, spaces: Spaces, interface: PolicyInterface, critic_only_keys: tuple[str, ...]
    ) -> None:
        self.spaces, self.interface = spaces, interface
        # What a deployed policy observes, and where that lies in the full observation.
        self.actor_spaces = spaces.remove_keys(critic_only_keys) if critic_only_keys else spaces
        self.actor_indices = np.setdiff1d(
            np.arange(spaces.spec.observation_dim), interface.critic_only_indices
        )

    def predict_action(
        self, policy: InferenceGraph, observation: Any, state: Any, episode_start: Any
    ) -> tuple[Any, Any]:
        interface, scaler = self.interface, self.spaces.action
        observations, is_batch = self.actor_spaces.observation.flatten_maybe_batched(observation)
        if interface.critic_only_indices:
            visible, observations = (
                observations,
                np.zeros((len(observations), interface.spec.observation_dim)),
            )
            observations[:, self.actor_indices] = visible
        if interface.is_stateful:
            frames = self._create_frames(observations, state, episode_start)
            actions = interface.limit_actions(policy(interface.get_inputs(frames)), frames)
            state = interface.compute_next_state(frames, actions)
            state = state if is_batch else state[0]
        else:
            actions = policy(interface.subtract_offset(observations))
            state = None if state is OMITTED else state
        return scaler.denormalize_action(actions) if is_batch else scaler.denormalize_rows(actions)[
            0
        ], state

    def estimate_q_value(
        self, snapshot: NetworkSnapshot, observation: Any, action: Any, state: Any
    ) -> Any:
        observations, is_batch = self.spaces.observation.flatten_maybe_batched(observation)
        inputs = self.interface.get_inputs(self._create_frames(observations, state, None))
        q_values = snapshot.compute_q_values(
            inputs, self.spaces.action.normalize_action(action, len(inputs))
        )
        return q_values if is_batch else float(q_values[0])

    def _create_frames(self, observations: Array, state: Any, episode_start: Any) -> Array:
        row_count, interface = len(observations), self.interface
        states = interface.create_state(row_count)
        if not interface.is_stateful:
            return interface.create_frames(observations, states)
        if episode_start is not None and np.size(episode_start) not in (1, row_count):
            raise SettingError(
                f"episode_start needs one flag for each of {row_count} observations; "
                f"got {episode_start!r}."
            )
        if state is OMITTED or state is None:
            is_start = state is None if episode_start is None else np.all(episode_start)
            if not is_start:
                raise SettingError(
                    "This policy has history or a rate limit, so predict needs state; got "
                    f"{'no state' if state is OMITTED else 'state=None within an episode'}. Call "
                    "`action, state = agent.predict(observation, state)`, with state=None at the "
                    "start of each episode."
                )
        else:
            values = np.asarray(state)
            if (
                values.size != states.size
                or values.dtype.kind not in "fiu"
                or not np.isfinite(values).all()
            ):
                raise SettingError(
                    f"state must be what predict returned: finite numbers of shape {states.shape}; "
                    f"got {state!r:.200}."
                )
            states[:] = values.reshape(states.shape)
            if episode_start is not None:
                states[np.broadcast_to(np.ravel(episode_start).astype(bool), row_count)] = 0
        return interface.create_frames(observations, states)
