"""Hindsight experience replay with the "future" strategy (Andrychowicz et al. 2017).

When an episode ends, each step is assigned a few goals that were achieved later in it, and its
n-step return for each goal is stored. Sampling therefore needs no environment.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from td3.errors import EnvError
from td3.replay.buffer import ReplayBuffer
from td3.replay.normalization import Normalizer
from td3.seeding import RandomStream, create_rng
from td3.types import VECTOR, Array, Batch, EnvSpec, Info, StateDict, StepBatch

GOALS_PER_STEP = 4  # with the original goal, 80% of samples are relabeled, as in the paper
MAX_RELABEL_STEPS = 1000  # a longer episode is relabeled in segments of this length
# The buffer indices of the goal and of the last summed step, and the n-step reward and discount.
RELABELED_DTYPE = np.dtype([("goal", "i4"), ("last", "i4"), ("reward", "f4"), ("discount", "f4")])

# Maps rows of achieved goals, desired goals and infos to rewards and termination flags.
GoalRewardFunction = Callable[[Array, Array, Sequence[Info]], tuple[Array, Array]]


def get_goal_slices(spec: EnvSpec) -> tuple[slice, slice]:
    """Return the positions of the achieved and the desired goal in the flat observation."""
    fields = {field.name: field for field in spec.fields if not field.image_shape}
    achieved, desired = fields.get("achieved_goal"), fields.get("desired_goal")
    if not (achieved and desired and achieved.shape == desired.shape):
        raise EnvError(
            "hindsight needs a goal environment: a Dict observation with achieved_goal and "
            f"desired_goal, which have one shape and are not images. It has {list(fields)}."
        )
    return achieved.index_slice, desired.index_slice


class HindsightRelabeler:
    def __init__(
        self, buffer: ReplayBuffer, normalizer: Normalizer, n_steps: int, seed: int, env_count: int
    ) -> None:
        self.buffer, self.normalizer, self.n_steps, self.seed = buffer, normalizer, n_steps, seed
        self.achieved_slice, self.desired_slice = get_goal_slices(buffer.spec)
        self.relabeled_rows = np.zeros((buffer.capacity, GOALS_PER_STEP), RELABELED_DTYPE)
        # 1 + the id that each row was computed for, because the buffer overwrites transitions.
        self.relabeled_transition_ids = np.zeros(buffer.capacity, np.int64)
        self._recent_steps: deque[tuple[Array, Info]] = deque(maxlen=MAX_RELABEL_STEPS)
        self._pending_counts = np.zeros(env_count, int)  # recent steps not yet relabeled

    def record_step(self, step: StepBatch, compute_rewards: GoalRewardFunction) -> None:
        """Record the step that was just added to the buffer, and relabel finished episodes."""
        ids = np.full(len(step.reward), -1)
        valid_indices = np.arange(len(ids)) if step.valid_indices is None else step.valid_indices
        ids[valid_indices] = self.buffer.insert_count + np.arange(-len(valid_indices), 0)
        self._recent_steps.append((ids, step.info))
        self._pending_counts += 1
        is_due = self._pending_counts == MAX_RELABEL_STEPS
        if step.done_indices is not None:
            is_due[step.done_indices] = True
        for env_index in np.flatnonzero(is_due).tolist():
            self._relabel_pending_steps(env_index, compute_rewards)

    def discard_pending_steps(self) -> None:
        """Leave the unfinished episodes with their original goals."""
        self._pending_counts[:] = 0

    def _relabel_pending_steps(self, env_index: int, compute_rewards: GoalRewardFunction) -> None:
        first = len(self._recent_steps) - self._pending_counts[env_index]
        self._pending_counts[env_index] = 0
        ids, infos = [], []
        for step_ids, info in itertools.islice(self._recent_steps, first, None):
            if step_ids[env_index] >= self.buffer.oldest_id:
                ids.append(step_ids[env_index])
                values = {key: float(np.ravel(value)[env_index]) for key, value in info.items()}
                infos.append({key: value for key, value in values.items() if math.isfinite(value)})
        if ids:
            self._relabel_segment(np.array(ids), infos, compute_rewards)

    def _relabel_segment(
        self, ids: Array, infos: Sequence[Info], compute_rewards: GoalRewardFunction
    ) -> None:
        """Relabel consecutive steps of one episode."""
        buffer, indices = self.buffer, self.buffer.layout.get_indices(ids)
        observations, achieved = buffer.take_flat_observations(indices), self._get_goals(indices)
        desired = observations[:, self.desired_slice]
        is_failure = self._find_failures(indices, *compute_rewards(achieved, desired, infos))

        step = np.arange(len(ids)).repeat(GOALS_PER_STEP)
        rng = create_rng(self.seed, RandomStream.HINDSIGHT, int(ids[0]))
        goal_step = rng.integers(step, len(ids))
        last_step, reward, discount = step.copy(), np.zeros(len(step)), np.ones(len(step))
        for offset in range(self.n_steps):
            # Stop at the goal: later actions did not pursue it, and would lower its value.
            active = np.flatnonzero((step + offset <= goal_step) & (discount > 0))
            last_step[active] = current = step[active] + offset
            step_reward, terminated = compute_rewards(
                achieved[current], achieved[goal_step[active]], [infos[index] for index in current]
            )
            reward[active] += discount[active] * step_reward
            discount[active] *= np.where(terminated | is_failure[current], 0.0, buffer.gamma)
            if not offset:
                self.normalizer.reward_stats.update_stats(step_reward[::GOALS_PER_STEP, None])

        columns = [indices[goal_step], indices[last_step], reward, discount]
        rows = np.rec.fromarrays(columns, RELABELED_DTYPE)
        self.relabeled_rows[indices] = rows.reshape(len(ids), GOALS_PER_STEP)
        self.relabeled_transition_ids[indices] = ids + 1
        # Without the new goals, an original goal that never varies would be scaled to zero.
        observations[:, self.desired_slice] = achieved[goal_step[::GOALS_PER_STEP]]
        self.normalizer.observation_stats.update_stats(observations)

    def _get_goals(self, indices: Array) -> Array:
        """Return the goals that the transitions at `indices` achieved."""
        return self.buffer.take_next_observations(indices, [VECTOR])[VECTOR][:, self.achieved_slice]

    def _find_failures(self, indices: Array, rewards: Array, is_success: Array) -> Array:
        """Return the terminations that the original goal does not explain."""
        stored_rewards = self.buffer.reward[indices]
        differs = ~np.isclose(rewards, stored_rewards, rtol=1e-3, atol=1e-6)
        if differs.sum() > len(indices) / 2 + 1:  # a few may differ, as when a goal moves
            first = differs.argmax()
            raise EnvError(
                f"step() returned a reward of {stored_rewards[first]:g} where compute_reward() "
                f"returns {rewards[first]:g}. They must agree for hindsight, so remove any wrapper "
                "that changes rewards or goals."
            )
        is_failure: Array = (self.buffer.discount[indices] == 0) & ~is_success
        return is_failure

    def relabel_batch(self, batch: Batch, indices: Array, rng: np.random.Generator) -> None:
        """Replace most goals of `batch` in place. Unfinished episodes keep their original goal."""
        choice = rng.integers(GOALS_PER_STEP + 1, size=indices.shape)
        is_current = self.relabeled_transition_ids[indices] > self.buffer.oldest_id
        selected = is_current & (choice < GOALS_PER_STEP)
        rows = self.relabeled_rows[indices[selected], choice[selected]]
        batch.reward[selected], batch.discount[selected] = rows["reward"], rows["discount"]
        for key, values in self.buffer.take_next_observations(rows["last"]).items():
            batch.next_observation[key][selected] = values
        goals = self._get_goals(rows["goal"])
        for observation in (batch.observation, batch.next_observation, batch.one_step_observation):
            if observation:
                observation[VECTOR][selected, self.desired_slice] = goals

    def get_state(self) -> StateDict:
        size = len(self.buffer)
        return {
            "relabeled_rows": self.relabeled_rows[:size],
            "relabeled_transition_ids": self.relabeled_transition_ids[:size],
        }

    def set_state(self, state: StateDict) -> None:
        size = len(self.buffer)
        self.relabeled_rows[:size] = state["relabeled_rows"]
        self.relabeled_transition_ids[:size] = state["relabeled_transition_ids"]
