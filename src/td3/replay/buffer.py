"""A circular replay buffer whose transitions are linked within their episodes."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from td3.replay.ring import RingLayout
from td3.replay.storage import InitialObservationPool, ObservationStorage, flatten_observations
from td3.types import Array, Batch, EnvSpec, StateDict, TransitionBatch

NO_SUCCESSOR = -1
MAX_QUEUED_NUMBERS = 4096


def compute_n_step_returns(
    indices: Any,
    get_rewards: Callable[[Any], Any],
    discounts: Any,
    successors: Any,
    n_steps: int,
    is_cut: Any = None,
    xp: Any = np,
) -> tuple[Any, Any, Any]:
    """Sum up to `n_steps` discounted rewards, within one episode.

    Args:
        indices: The buffer indices to start from, of any shape.
        get_rewards: Returns the rewards at buffer indices.
        discounts: γ, or 0 after a termination, [capacity].
        successors: The index of the next step of the episode, or NO_SUCCESSOR, [capacity].
        n_steps: The largest number of rewards to sum.
        is_cut: If given, no sum extends into the indices that it flags, [capacity].
        xp: The array module: `numpy` or `jax.numpy`.

    Returns:
        The sums, the discounts of the bootstrap values, and the index of each last summed step.
    """
    reward, discount, last_indices = get_rewards(indices), discounts.take(indices), indices
    for _ in range(n_steps - 1):
        successor = successors.take(last_indices)
        has_successor = successor != NO_SUCCESSOR
        if is_cut is not None:
            has_successor &= ~is_cut.take(successor)
        last_indices = xp.where(has_successor, successor, last_indices)
        reward = reward + has_successor * discount * get_rewards(last_indices)
        discount = discount * xp.where(has_successor, discounts.take(last_indices), 1)
    return reward, discount, last_indices


class ObservationReader(Protocol):
    def take_observations(self, indices: Array) -> dict[str, Array]: ...

    def take_next_observations(self, indices: Array) -> dict[str, Array]: ...

    def get_extras(self, indices: Array, last_indices: Array) -> dict[str, Array]: ...


class ReplayBuffer:
    """Transitions get consecutive ids, which `layout` maps to buffer indices.

    Each stores only its next observation. Its own observation is the next observation of its
    predecessor or, at the start of an episode, a row of the InitialObservationPool.

    Args:
        size: How many of the latest transitions are kept.
        spec: The task's dimensions.
        gamma: The discount factor.
        env_count: The largest number of transitions in a vector step.
        pinned_count: How many of the first transitions are kept as well. They are a dataset's.
    """

    def __init__(
        self, size: int, spec: EnvSpec, gamma: float, env_count: int = 1, pinned_count: int = 0
    ) -> None:
        self.layout, self.spec, self.gamma = RingLayout(size, pinned_count), spec, gamma
        self.capacity = capacity = self.layout.row_count
        self.insert_count = 0
        self._columns: dict[str, Array] = {
            "action": np.zeros((capacity, spec.action_dim), np.float32),
            "reward": np.zeros(capacity, np.float32),
            "discount": np.zeros(capacity, np.float32),
            "predecessor_distance": np.zeros(capacity, np.int32),
        }
        self._queued_batches: list[TransitionBatch] = []
        self._written_count = 0
        self._max_queued_count = min(size - env_count, MAX_QUEUED_NUMBERS // spec.observation_dim)
        # A predecessor is at most two vector steps older, so it outlives its transition here.
        self._observation_layout = RingLayout(size + 2 * env_count, pinned_count)
        self._next_observations = ObservationStorage(self._observation_layout.row_count, spec)
        self._initial_observations = InitialObservationPool(capacity + env_count, spec)
        self._initial_indices = np.zeros(capacity, np.int32)
        self._successors = np.zeros(capacity, np.int32)
        self._linked_count = 0  # transitions that `_successors` accounts for

    def __len__(self) -> int:
        return min(self.insert_count, self.capacity)

    @property
    def oldest_id(self) -> int:
        """Of the transitions that are not pinned."""
        return self.layout.get_oldest_id(self.insert_count)

    @property
    def action(self) -> Array:
        return self._get_column("action")

    @property
    def reward(self) -> Array:
        return self._get_column("reward")

    @property
    def discount(self) -> Array:
        """γ, or 0 for a transition that terminated its episode."""
        return self._get_column("discount")

    @property
    def predecessor_distance(self) -> Array:
        return self._get_column("predecessor_distance")

    def _get_column(self, name: str) -> Array:
        self._write_queued_batches()
        return self._columns[name]

    def add_batch(self, transitions: TransitionBatch) -> None:
        """Add transitions. Their arrays may be read later, so the caller must not modify them.

        Small batches are queued until the next read, because each NumPy call has a fixed cost.
        """
        self._queued_batches.append(transitions)
        self.insert_count += len(transitions.reward)
        if self.insert_count - self._written_count >= self._max_queued_count:
            self._write_queued_batches()

    def _write_queued_batches(self) -> None:
        batches, self._queued_batches = self._queued_batches, []
        if not batches:
            return
        observation, action, reward, next_observation, terminated, distance = (
            batches[0] if len(batches) == 1 else map(np.concatenate, zip(*batches, strict=True))
        )
        first_id, count, columns = self._written_count, len(reward), self._columns
        self._written_count = self.insert_count
        indices = self.layout.get_index_range(first_id, count)
        columns["action"][indices], columns["reward"][indices] = action, reward
        columns["discount"][indices] = np.where(terminated, np.float32(0), np.float32(self.gamma))
        columns["predecessor_distance"][indices] = distance
        self._next_observations.write_rows(
            self._observation_layout.get_index_range(first_id, count), next_observation
        )
        if np.count_nonzero(distance) < count:
            rows = np.flatnonzero(distance == 0)
            ids = first_id + rows
            # The pool reuses a row once the id of its owner is below `oldest_id`.
            owner_ids = np.where(ids < self.layout.pinned_count, np.iinfo(np.int64).max, ids)
            self._initial_indices[self.layout.get_indices(ids)] = (
                self._initial_observations.add_rows(observation[rows], owner_ids, self.oldest_id)
            )

    def is_stored(self, ids: Array) -> Array:
        return (ids >= self.oldest_id) | ((ids >= 0) & (ids < self.layout.pinned_count))

    def get_ids_since(self, transition_id: int) -> Array:
        """Return the ids of the stored transitions from `transition_id` on, oldest first."""
        pinned_ids = np.arange(max(transition_id, 0), min(self.layout.pinned_count, len(self)))
        later_ids = np.arange(max(transition_id, self.oldest_id), self.insert_count)
        return np.concatenate([pinned_ids, later_ids])

    def get_indices_since(self, transition_id: int) -> Array:
        return self.layout.get_indices(self.get_ids_since(transition_id))

    def get_ids(self, indices: Array) -> Array:
        if self.insert_count <= self.capacity:
            return indices
        ids = self.oldest_id + (indices.astype(np.int64) - self.oldest_id) % self.layout.size
        return np.where(indices < self.layout.pinned_count, indices, ids)

    def take_next_observations(
        self, indices: Array, keys: Iterable[str] | None = None
    ) -> dict[str, Array]:
        self._write_queued_batches()
        rows = self._observation_layout.get_indices(self.get_ids(indices))
        return self._next_observations.take_rows(rows, keys)

    def take_observations(
        self, indices: Array, keys: Iterable[str] | None = None
    ) -> dict[str, Array]:
        distance = self.predecessor_distance.take(indices)
        rows = self._observation_layout.get_indices(self.get_ids(indices) - distance)
        observations = self._next_observations.take_rows(rows, keys)
        initial = np.nonzero(distance == 0)
        pool_indices = self._initial_indices[indices[initial]]
        for key, rows in self._initial_observations.take_rows(pool_indices, keys).items():
            observations[key][initial] = rows
        return observations

    def take_flat_observations(self, indices: Array) -> Array:
        return flatten_observations(self.take_observations(indices))

    def get_successors(self) -> Array:
        """Return for each index that of the episode's next step, or NO_SUCCESSOR."""
        ids = self.get_ids_since(self._linked_count)
        self._linked_count, indices = self.insert_count, self.layout.get_indices(ids)
        predecessor_ids = ids - self.predecessor_distance[indices]
        is_linked = (predecessor_ids < ids) & self.is_stored(predecessor_ids)
        self._successors[indices] = NO_SUCCESSOR
        self._successors[self.layout.get_indices(predecessor_ids[is_linked])] = indices[is_linked]
        return self._successors

    def gather_n_step(
        self,
        indices: Array,
        n_steps: int,
        with_one_step: bool = False,
        get_rewards: Callable[[Array], Array] | None = None,
        history: ObservationReader | None = None,
        with_next_action: bool = False,
        is_cut: Array | None = None,
    ) -> Batch:
        """Return the transitions at `indices`, each extended to `n_steps` within its episode.

        Args:
            indices: Buffer indices of any shape.
            n_steps: The largest number of rewards to sum.
            with_one_step: Whether to fill `one_step_observation`.
            get_rewards: Returns the rewards to learn from at buffer indices, if not the stored.
            history: Reads the observations, for a policy with state.
            with_next_action: Whether to add the action taken at `next_observation` to the extras.
            is_cut: Flags the indices that no sum extends into.
        """
        successors = self.get_successors() if n_steps > 1 else None
        reward, discount, last_indices = compute_n_step_returns(
            indices, get_rewards or self.reward.take, self.discount, successors, n_steps, is_cut
        )
        reader = history or self
        extras = history.get_extras(indices, last_indices) if history else {}
        if with_next_action:
            next_indices = self.get_successors().take(last_indices)
            extras["next_action"] = self.action.take(next_indices, axis=0)
            extras["has_next_action"] = (next_indices != NO_SUCCESSOR).astype(np.float32)
        return Batch(
            reader.take_observations(indices),
            self.action.take(indices, axis=0),
            reward,
            discount,
            reader.take_next_observations(last_indices),
            reader.take_next_observations(indices) if with_one_step else {},
            extras,
        )

    def get_columns(self, start_id: int, stop_id: int) -> dict[str, Array]:
        """Return a range of transitions as the columns of a replay chunk.

        Rows that the buffer has already overwritten repeat the oldest stored row.
        """
        ids = np.arange(start_id, stop_id)
        indices = self.layout.get_indices(np.where(self.is_stored(ids), ids, self.oldest_id))
        columns = {name: getattr(self, name)[indices] for name in ("action", "reward", "discount")}
        vector_dim = self.spec.vector_dim
        for prefix, take in (("", self.take_observations), ("next_", self.take_next_observations)):
            flat = flatten_observations(take(indices))
            columns[f"{prefix}observation"] = flat[:, :vector_dim]
            if self.spec.has_images:
                columns[f"{prefix}pixels"] = flat[:, vector_dim:].astype(np.uint8)
        return columns

    def get_state(self) -> StateDict:
        """Return everything except the columns, which a run directory stores in chunks."""
        ids = self.get_ids_since(0)
        distance = self.predecessor_distance[self.layout.get_indices(ids)]
        distance[~self.is_stored(ids - distance)] = 0  # the predecessor was overwritten
        return {
            "insert_count": self.insert_count,
            "pinned_count": self.layout.pinned_count,
            "predecessor_distance": distance,
        }

    def set_state(self, state: StateDict, chunks: Iterable[tuple[int, dict[str, Array]]]) -> None:
        """Fill an empty buffer. `chunks` yields each chunk's first id and columns, oldest first."""
        distances = state["predecessor_distance"]
        for start_id, columns in chunks:
            if self.insert_count == self.layout.pinned_count:  # skip the overwritten ids
                self._write_queued_batches()
                self.insert_count = self.layout.get_oldest_id(state["insert_count"])
                self._written_count = self.insert_count
            rows = {name: x[self.insert_count - start_id :] for name, x in columns.items()}
            observation, next_observation = (
                np.hstack([rows[name] for name in names if name in rows])
                for names in (("observation", "pixels"), ("next_observation", "next_pixels"))
            )
            terminated = rows["discount"] == 0
            distance, distances = np.split(distances, [len(terminated)])
            self.add_batch(
                TransitionBatch(
                    observation,
                    rows["action"],
                    rows["reward"],
                    next_observation,
                    terminated,
                    distance,
                )
            )
        if self.insert_count != state["insert_count"]:
            raise ValueError(f"the chunks end at {self.insert_count}, not {state['insert_count']}")
