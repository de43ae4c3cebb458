"""Turns vector steps into linked transitions, and tracks each environment's episode."""

from typing import NamedTuple

import numpy as np

from td3.collection.episodes import EpisodeAccumulator, EpisodeBatch
from td3.collection.exploration import ExplorationPolicy, Policy
from td3.envs.adapters.base import VectorEnvAdapter
from td3.errors import EnvError
from td3.inference.interface import PolicyInterface
from td3.seeding import TRAINING_SEED_START, RandomStream, create_rng
from td3.types import Array, StateDict, StepBatch, TransitionBatch

MAX_CONSECUTIVE_EMPTY_STEPS = 100


class CollectedStep(NamedTuple):
    transitions: TransitionBatch
    step: StepBatch
    episodes: EpisodeBatch | None  # those that the step ended
    policy_actions: Array | None = None  # the transitions' actions without exploration noise


class Collector:
    """`collect_step` drives `envs`. A user's own loop calls `select_actions` and `record_step`."""

    def __init__(
        self, exploration: ExplorationPolicy, interface: PolicyInterface, env_count: int, seed: int
    ) -> None:
        self.exploration, self.interface = exploration, interface
        self.env_count, self.seed = env_count, seed
        self.policy_state = interface.create_state(env_count)
        self.envs: VectorEnvAdapter | None = None
        self.episode_indices = np.zeros(env_count, np.int64)
        self.accumulator = EpisodeAccumulator(env_count)
        self.has_completed_episode = np.zeros(env_count, bool)  # since the last truncate_episodes
        # The predecessor distances of the next step, if every environment gives a transition.
        self._distances = np.zeros(env_count, np.int32)
        self._continuing_distances = np.full(env_count, env_count, np.int32)
        self._empty_step_count = 0

    def collect_step(self, actor: Policy, step_count: int) -> CollectedStep:
        """Step every environment once. If any fails, nothing of the step is recorded."""
        assert self.envs
        observations = self.envs.reset_envs(self.get_reset_seeds)
        actions = self.select_actions(actor, observations, step_count)
        return self.record_step(observations, actions, self.envs.step(actions))

    def select_actions(self, actor: Policy, observations: Array, step_count: int) -> Array:
        interface, sample_actions = self.interface, self.exploration.sample_actions
        if interface.is_identity:
            return sample_actions(actor, observations, step_count, self.episode_indices)
        interface.initialize_offset(observations[0])
        frames = interface.create_frames(observations, self.policy_state)
        actions = sample_actions(
            actor, interface.get_inputs(frames), step_count, self.episode_indices
        )
        self.exploration.policy_actions = interface.limit_actions(
            self.exploration.policy_actions, frames
        )
        return interface.limit_actions(actions, frames)

    def record_step(self, observations: Array, actions: Array, step: StepBatch) -> CollectedStep:
        interface, next_observations = self.interface, step.next_observation
        if not interface.is_identity:
            interface.initialize_offset(observations[0])
            frames = interface.create_frames(observations, self.policy_state)
            self.policy_state = interface.compute_next_state(frames, actions)
            observations, next_observations = map(
                interface.subtract_offset, (observations, next_observations)
            )
        transitions = TransitionBatch(
            observations, actions, step.reward, next_observations, step.terminated, self._distances
        )
        policy_actions = self.exploration.policy_actions
        if step.valid_indices is None:
            self._distances, self._empty_step_count = self._continuing_distances, 0
        else:
            transitions = self._select_transitions(transitions, step.valid_indices)
            policy_actions = policy_actions[step.valid_indices]
        self.accumulator.add_step(step)
        episodes = None if step.done_indices is None else self.end_episodes(step.done_indices)
        return CollectedStep(transitions, step, episodes, policy_actions)

    def _select_transitions(
        self, transitions: TransitionBatch, env_indices: Array
    ) -> TransitionBatch:
        """Keep the rows of `env_indices`, and correct the distances for the omitted rows."""
        self._empty_step_count = 0 if len(env_indices) else self._empty_step_count + 1
        if self._empty_step_count == MAX_CONSECUTIVE_EMPTY_STEPS:
            raise EnvError(
                f"the simulation was unstable in {MAX_CONSECUTIVE_EMPTY_STEPS} consecutive steps. "
                "Reduce its time step or the action bounds"
            )
        selected = TransitionBatch(*(column[env_indices] for column in transitions))
        omitted_before, distances = env_indices - np.arange(len(env_indices)), selected[-1]
        distances -= np.where(distances > 0, omitted_before, 0).astype(np.int32)
        self._distances = np.zeros(self.env_count, np.int32)
        self._distances[env_indices] = len(env_indices) + omitted_before
        self.policy_state[self._distances == 0] = 0
        return selected

    def end_episodes(self, env_indices: Array) -> EpisodeBatch:
        self.policy_state[env_indices] = 0
        self._distances = self._distances.copy()
        self._distances[env_indices] = 0
        self.episode_indices[env_indices] += 1
        self.has_completed_episode[env_indices] = True
        self.exploration.end_episodes(env_indices, has_new_first_episode=env_indices[0] == 0)
        return self.accumulator.pop_episodes(env_indices)

    def truncate_episodes(self, advance_all_seeds: bool = False) -> None:
        """Abandon the unfinished episodes, so that nothing is linked to their last steps.

        Args:
            advance_all_seeds: Also skip the seeds of episodes that have no step yet, in case one of
                them caused a failure.
        """
        self.episode_indices += advance_all_seeds | (self.accumulator.lengths > 0)
        self.accumulator = EpisodeAccumulator(self.env_count)
        self.has_completed_episode[:] = False
        self.policy_state[:] = 0
        self._distances = np.zeros(self.env_count, np.int32)
        self.exploration.end_episodes(np.arange(self.env_count), has_new_first_episode=True)
        if self.envs:
            self.envs.request_reset()

    def get_reset_seeds(self, env_indices: Array) -> Array:
        first = int(env_indices[0])
        rng = create_rng(self.seed, RandomStream.RESETS, first, int(self.episode_indices[first]))
        return rng.integers(TRAINING_SEED_START, 2**31, len(env_indices))

    def get_state(self) -> StateDict:
        """Unfinished episodes are saved as truncated, because an environment cannot be restored."""
        return {
            "episode_indices": self.episode_indices + (self.accumulator.lengths > 0),
            "has_observed": self.interface.offset_mask is None,
            "observation_offset": self.interface.offset,
        }

    def set_state(self, state: StateDict) -> None:
        self.episode_indices[:] = state["episode_indices"]
        if state["has_observed"]:
            self.interface.set_offset(state["observation_offset"])
