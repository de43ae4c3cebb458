"""The collector and the replay buffer, against a list that stores every transition in full."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import assert_trees_equal
from hypothesis import example, given, settings
from hypothesis import strategies as st

from td3.collection.collector import Collector
from td3.collection.exploration import ExplorationPolicy
from td3.config import Config
from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.replay.storage import flatten_observations
from td3.replay.sum_tree import SumTree
from td3.runs.writer import CHUNK_BYTES, compute_chunk_ranges
from td3.types import EnvSpec, ObservationField, StepBatch, TransitionBatch

GAMMA = 0.5
SPECS = {
    "vector": EnvSpec(2, 1),
    "image": EnvSpec(4, 1, (ObservationField("", 0, (2, 2), (1, 2, 2, 1)),)),
    "vector and two images": EnvSpec(
        9,
        1,
        (
            ObservationField("sensor", 0, (2,)),
            ObservationField("first", 2, (2, 2), (1, 2, 2, 1)),
            ObservationField("second", 6, (1, 3), (1, 1, 3, 1)),
        ),
    ),
}


@dataclass(frozen=True)
class Scenario:
    spec_name: str = "vector"
    env_count: int = 1
    capacity: int = 50
    step_count: int = 30
    done_probability: float = 0.2
    skips_after_done: bool = False  # as with NEXT_STEP autoreset
    drop_probability: float = 0.0  # an unstable step: it is omitted, and its episode is truncated
    n_steps: int = 3
    seed: int = 0
    pinned_count: int = 0


scenarios = st.builds(
    Scenario,
    st.sampled_from(list(SPECS)),
    st.integers(1, 6),
    st.integers(1, 40),
    st.integers(1, 30),
    st.sampled_from([0.0, 0.1, 0.4, 1.0]),
    st.booleans(),
    st.sampled_from([0.0, 0.15]),
    st.integers(1, 5),
    st.integers(0, 2**16),
    st.just(0) | st.integers(1, 20),
)


@dataclass
class Transition:
    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    successor: "Transition | None" = None


class Simulation:
    """Feeds the same random vector steps to a replay buffer and to `transitions`."""

    def __init__(self, scenario):
        self.scenario, self.spec, env_count = (
            scenario,
            SPECS[scenario.spec_name],
            scenario.env_count,
        )
        self.rng, self.transitions = np.random.default_rng(scenario.seed), []
        exploration = ExplorationPolicy(Config(n_envs=env_count), 1, seed=0)
        self.collector, self.buffer = (
            Collector(exploration, PolicyInterface(EnvSpec(1, 1)), env_count, 0),
            self.create_buffer(),
        )
        self.observations, self.is_resetting = self.sample_observations(), np.zeros(env_count, bool)
        self.predecessors = {}
        while len(self.transitions) < scenario.pinned_count:
            self.add_dataset_transition()

    def add_dataset_transition(self):
        """Episodes of a dataset have three steps, and its last one ends with it."""
        previous = self.transitions[-1] if len(self.transitions) % 3 else None
        observation, next_observation = (self.sample_observations()[0] for _ in range(2))
        observation = previous.next_observation if previous else observation
        values = (
            observation,
            np.float32([0.5]),
            len(self.transitions) + 1.0,
            next_observation,
            False,
        )
        self.transitions.append(Transition(*values))
        if previous:
            previous.successor = self.transitions[-1]
        self.buffer.add_batch(
            TransitionBatch(*(np.array([x]) for x in (*values, int(bool(previous)))))
        )

    def create_buffer(self):
        scenario = self.scenario
        return ReplayBuffer(
            scenario.capacity, self.spec, GAMMA, scenario.env_count, scenario.pinned_count
        )

    def sample_observations(self):
        shape = self.scenario.env_count, self.spec.observation_dim
        observations = self.rng.integers(256, size=shape).astype(np.float32)
        observations[:, : self.spec.vector_dim] -= 100.5  # not representable as a pixel
        return observations

    def run_step(self):
        scenario, rng, env_count = self.scenario, self.rng, self.scenario.env_count
        next_observations = self.sample_observations()
        actions = rng.uniform(-1, 1, (env_count, 1)).astype(np.float32)
        is_dropped = (rng.random(env_count) < scenario.drop_probability) & ~self.is_resetting
        is_valid = ~(self.is_resetting | is_dropped)
        rewards = is_valid * rng.integers(1, 100, env_count).astype(float)
        is_done = is_dropped | (is_valid & (rng.random(env_count) < scenario.done_probability))
        terminated = is_done & is_valid & (rng.random(env_count) < 0.5)
        step = StepBatch(
            next_observations,
            rewards,
            terminated,
            {},
            done_indices=np.flatnonzero(is_done) if is_done.any() else None,
            valid_indices=None if is_valid.all() else np.flatnonzero(is_valid),
        )
        collected = self.collector.record_step(self.observations, actions, step)
        self.buffer.add_batch(collected.transitions)

        columns = self.observations, actions, rewards, next_observations, terminated
        for env_index in range(env_count):
            predecessor = self.predecessors.pop(env_index, None)
            if is_valid[env_index]:
                transition = Transition(*(column[env_index].copy() for column in columns))
                self.transitions.append(transition)
                if predecessor:
                    predecessor.successor = transition
                if not is_done[env_index]:
                    self.predecessors[env_index] = transition
        self.is_resetting = is_done & scenario.skips_after_done
        self.observations = np.where(
            (is_done & ~self.is_resetting)[:, None], self.sample_observations(), next_observations
        )

    def assert_buffer_matches_reference(self):
        pinned_count, n_steps = self.scenario.pinned_count, self.scenario.n_steps
        latest = self.transitions[pinned_count:][-self.scenario.capacity :]
        stored = self.transitions[:pinned_count] + latest
        assert len(self.buffer) == len(stored)
        if not stored:
            return
        batch = self.buffer.gather_n_step(self.buffer.get_indices_since(0), n_steps, True)
        actual = [flatten_observations(x) if isinstance(x, dict) else x for x in batch[:6]]
        rows = [compute_expected_row(transition, n_steps) for transition in stored]
        assert_trees_equal(actual, [np.array(column) for column in zip(*rows, strict=True)])


def compute_expected_row(first, n_steps):
    """Return the fields of a Batch for one transition."""
    steps = [first]
    while len(steps) < n_steps and steps[-1].successor:
        steps.append(steps[-1].successor)
    reward = sum(GAMMA**offset * step.reward for offset, step in enumerate(steps))
    discount = 0 if steps[-1].terminated else GAMMA ** len(steps)
    next_observations = steps[-1].next_observation, first.next_observation
    return first.observation, first.action, reward, discount, *next_observations


@settings(max_examples=100)
@given(scenarios, st.integers(1, 9))
@example(Scenario(env_count=6, capacity=2), 1)
@example(Scenario(env_count=5, capacity=200, step_count=150, done_probability=1.0), 30)
@example(Scenario(env_count=5, capacity=200, step_count=300, done_probability=0.3), 30)
def test_n_step_batches_match_reference(scenario, sampling_interval):
    simulation = Simulation(scenario)
    for step_index in range(scenario.step_count):
        simulation.run_step()
        if step_index % sampling_interval == 0:  # successor links are updated when sampling
            simulation.assert_buffer_matches_reference()
    simulation.assert_buffer_matches_reference()


@settings(max_examples=60)
@given(scenarios, st.integers(1, 12), st.integers(1, 9))
@example(Scenario(env_count=6, capacity=2), 5, 1)
def test_restored_buffer_matches_reference_and_continues(scenario, chunk_size, save_interval):
    simulation, chunks = Simulation(scenario), {}
    for step_count in range(1, scenario.step_count + 1):
        simulation.run_step()
        if step_count % save_interval:
            continue
        saved = simulation.buffer
        ranges = compute_chunk_ranges(saved.insert_count, *saved.layout, CHUNK_BYTES // chunk_size)
        # As in a run directory, a chunk is written once, and later contains overwritten rows.
        chunks = {ids: chunks.get(ids) or saved.get_columns(*ids) for ids in ranges}
        simulation.buffer = simulation.create_buffer()
        simulation.buffer.set_state(
            saved.get_state(), [(start_id, columns) for (start_id, _), columns in chunks.items()]
        )
        assert_trees_equal(simulation.buffer.get_state(), saved.get_state())
        simulation.assert_buffer_matches_reference()
        simulation.collector.truncate_episodes()  # a resumed run starts new episodes
        simulation.predecessors.clear()
    simulation.assert_buffer_matches_reference()


def test_set_state_rejects_missing_chunk():
    simulation = Simulation(Scenario())
    for _ in range(10):
        simulation.run_step()
    chunks = [(0, simulation.buffer.get_columns(0, 6))]
    with pytest.raises(ValueError, match="end at 6, not 10"):
        simulation.create_buffer().set_state(simulation.buffer.get_state(), chunks)


def test_allocation_per_transition_matches_declared_size():
    spec, capacity = EnvSpec(17, 6), 100_001
    tracemalloc.start()
    try:
        buffer = ReplayBuffer(capacity, spec, GAMMA)
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert spec.transition_bytes == 4 * (17 + 6) + 20
    # The pool of initial observations is reserved in full, but only one row per episode is written.
    reserved_bytes = spec.transition_bytes + spec.observation_bytes
    assert allocated_bytes / buffer.capacity == pytest.approx(reserved_bytes, abs=0.5)
    assert sum(level.nbytes for level in SumTree(capacity).levels) / capacity < 8.01
