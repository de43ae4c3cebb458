"""Runs whole episodes without exploration noise, in memory that is independent of their length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from td3.collection.constraints import ConstraintMonitor
from td3.collection.episodes import EpisodeAccumulator, EpisodeBatch
from td3.collection.exploration import Policy
from td3.collection.value_probes import ValueProbes
from td3.envs.adapters.base import VectorEnvAdapter
from td3.inference.interface import PolicyInterface
from td3.types import Array, StepBatch

SAMPLE_EPISODE_STEPS = 2000
SAMPLE_EPISODE_NUMBERS = 2**20


@dataclass(frozen=True)
class EvaluationResult:
    """The outcome of whole episodes, in the environment's units.

    Attributes:
        returns: The undiscounted return of each episode.
        lengths: The number of steps in each episode.
        info: For each numeric `info` key, the mean over episodes of the episode's mean.
        capped: The number of episodes that had not ended at the step limit.
        info_min: For each numeric `info` key, its minimum over all steps.
        info_max: Its maximum.
        mean_action_change: For each action, the mean absolute change between consecutive steps.
        violation_episode_count: The number of episodes that violated any of `constraints`.
        worst_constraint_values: For each constraint, the value nearest to or furthest beyond it.
    """

    returns: list[float]
    lengths: list[int]
    info: dict[str, float]
    capped: int
    info_min: dict[str, float] = field(default_factory=dict)
    info_max: dict[str, float] = field(default_factory=dict)
    mean_action_change: list[float] = field(default_factory=list)
    violation_episode_count: int = 0
    worst_constraint_values: dict[str, float] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """The sample standard deviation, or 0 for one episode."""
        return float(np.std(self.returns, ddof=1)) if len(self.returns) > 1 else 0.0

    def format_step_limit_warning(self) -> str:
        return (
            f"{self.capped} of {len(self.returns)} evaluation episodes had not ended and were "
            f"capped at {max(self.lengths):,} steps. Give the environment a time limit, or set "
            "eval_max_steps."
        )


class Rollout:
    """One episode in each of the first `episode_count` environments, started together."""

    def __init__(
        self,
        envs: VectorEnvAdapter,
        episode_count: int,
        gamma: float,
        interface: PolicyInterface,
        constraints: ConstraintMonitor | None,
    ) -> None:
        self.envs, self.gamma, spec = envs, gamma, envs.spaces.spec
        self.terminated, self.is_capped = np.zeros((2, episode_count), bool)
        self.returns, self.lengths = np.zeros(episode_count), np.zeros(episode_count, np.int64)
        self.interface, self.constraints = interface, constraints
        input_dim = interface.input_spec.observation_dim
        self.final_observations = np.zeros((episode_count, input_dim), np.float32)
        self.action_travel = np.zeros((envs.num_envs, len(envs.spaces.action.low)))
        constraint_count = len(constraints.constraints) if constraints else 0
        self.max_excess = np.full((envs.num_envs, constraint_count), -np.inf)
        self.episodes: list[EpisodeBatch] = []
        self.probes = ValueProbes(gamma, envs.num_envs * input_dim)
        # The start of environment 0's episode, for the report.
        self.sample: dict[str, list[Array]] = {"observations": [], "actions": [], "rewards": []}
        self._sample_steps = min(
            SAMPLE_EPISODE_STEPS, SAMPLE_EPISODE_NUMBERS // (spec.vector_dim + 1)
        )

    def run_episodes(self, policy: Policy, first_seed: int, step_limit: int) -> None:
        envs, accumulator = self.envs, EpisodeAccumulator(self.envs.num_envs)
        is_active, vector_dim = (
            np.arange(envs.num_envs) < len(self.returns),
            envs.spaces.spec.vector_dim,
        )
        get_seeds = partial(np.add, first_seed)
        interface, state = self.interface, self.interface.create_state(envs.num_envs)
        self._previous_values: Array | None = None
        envs.request_reset()
        for step_count in range(1, step_limit + 1):
            observations = envs.reset_envs(get_seeds)
            frames = interface.create_frames(observations, state)
            inputs = interface.get_inputs(frames)
            actions = interface.limit_actions(policy(inputs), frames)
            step = envs.step(actions)
            if interface.is_stateful:
                state = interface.compute_next_state(frames, actions)
            excess = self._record_control_metrics(actions, step, is_active)
            accumulator.add_step(step)
            self.probes.add_step(inputs, step.reward * is_active)
            if step_count <= self._sample_steps and is_active[0]:
                self.sample["observations"].append(observations[0, :vector_dim].copy())
                self.sample["actions"].append(actions[0].copy())
                self.sample["rewards"].append(step.reward[0])
                if self.constraints:
                    values = self.constraints.convert_to_values(excess[0])
                    self.sample.setdefault("constraint_values", []).append(values)
            if step.done_indices is None and step_count < step_limit:
                continue
            is_done = np.zeros(envs.num_envs, bool)
            is_done[[] if step.done_indices is None else step.done_indices] = True
            ended = np.flatnonzero(is_active & (is_done | (step_count == step_limit)))
            self.episodes.append(episodes := accumulator.pop_episodes(ended))
            self.returns[ended], self.lengths[ended] = episodes.returns, episodes.lengths
            self.terminated[ended], self.is_capped[ended] = step.terminated[ended], ~is_done[ended]
            final_frames = interface.create_frames(step.next_observation[ended], state[ended])
            self.final_observations[ended], is_active[ended] = (
                interface.get_inputs(final_frames),
                False,
            )
            if not is_active.any():
                break

    def _record_control_metrics(self, actions: Array, step: StepBatch, is_active: Array) -> Array:
        """Accumulate travel and violations, and return the [env, constraint] excess."""
        values, mask = self.envs.spaces.action.compute_values(actions), is_active[:, None]
        if self._previous_values is not None:
            self.action_travel += np.abs(values - self._previous_values) * mask
        self._previous_values = values
        if not self.constraints:
            return self.max_excess
        excess = self.constraints.compute_excess(step)
        np.fmax(self.max_excess, excess, self.max_excess, where=mask)
        return excess

    def compare_with_critics(
        self, estimate_values: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Return each episode's mean estimated value, and its mean actual discounted return."""
        episode_ends = self.lengths, self.terminated, self.final_observations
        return self.probes.compare_with_critics(estimate_values, *episode_ends)

    def compute_mean_values(self) -> Array:
        """Return each episode's discounted return, averaged over its states and times 1 − γ.

        This is the quantity that training maximizes, and it is comparable between episodes of
        different lengths. A truncated episode is assumed to continue at its mean reward.
        """
        gamma, lengths = self.gamma, np.maximum(self.lengths, 1)
        if gamma == 1:
            return self.returns
        initial_returns = self.probes.compute_returns()[0, : len(lengths)]
        continuation = self.returns / lengths * gamma * (1 - gamma**lengths) / (1 - gamma)
        # (1 − γ) Σ_t G_t = Σ_t r_t − γ G_0
        totals = self.returns - gamma * initial_returns + np.where(self.terminated, 0, continuation)
        mean_values: Array = totals / lengths
        return mean_values


def run_episodes(
    create_policy: Callable[[], Policy],
    envs: VectorEnvAdapter,
    seeds: range,
    eval_max_steps: int,
    gamma: float = 1.0,
    on_rollout: Callable[[Rollout], None] | None = None,
    interface: PolicyInterface | None = None,
    constraints: ConstraintMonitor | None = None,
) -> EvaluationResult:
    """Run one episode for each seed, in rounds of one episode per environment.

    Rounds keep short episodes from being over-represented.

    Args:
        create_policy: Returns the policy for a round, so that a stateful one starts from its reset.
        envs: The environments.
        seeds: Consecutive reset seeds.
        eval_max_steps: The step limit of an episode, unless a longer time limit is declared.
        gamma: The discount of the value probes.
        on_rollout: Receives each finished round.
        interface: Builds the policy's input and limits its action. By default it changes neither.
        constraints: The limits to check.
    """
    returns: list[float] = []
    lengths: list[int] = []
    episodes: list[EpisodeBatch] = []
    capped_count, action_travel, max_excess = 0, np.zeros(len(envs.spaces.action.low)), []
    interface = interface or PolicyInterface(envs.spaces.spec)
    for first_seed in seeds[:: envs.num_envs]:
        rollout = Rollout(
            envs, min(envs.num_envs, seeds.stop - first_seed), gamma, interface, constraints
        )
        try:
            rollout.run_episodes(create_policy(), first_seed, envs.get_step_limit(eval_max_steps))
        finally:
            envs.request_reset()  # training may use these environments next
        returns, lengths = returns + rollout.returns.tolist(), lengths + rollout.lengths.tolist()
        episodes += rollout.episodes
        capped_count += int(rollout.is_capped.sum())
        action_travel += rollout.action_travel.sum(axis=0)
        max_excess.append(rollout.max_excess)
        if on_rollout:
            on_rollout(rollout)
    excess, worst_values = np.concatenate(max_excess), {}
    if constraints:
        values = constraints.convert_to_values(excess.max(axis=0)).tolist()
        worst_values = {
            text: x for text, x in zip(constraints.texts, values, strict=True) if np.isfinite(x)
        }
    return EvaluationResult(
        returns,
        lengths,
        reduce_by_key([batch.info_means for batch in episodes], np.nanmean),
        capped_count,
        reduce_by_key([batch.info_minimums for batch in episodes], np.nanmin),
        reduce_by_key([batch.info_maximums for batch in episodes], np.nanmax),
        (action_travel / max(1, sum(lengths) - len(lengths))).tolist(),
        int((excess > 0).any(axis=1).sum()),
        worst_values,
    )


def reduce_by_key(
    tables: Sequence[Mapping[str, Any]], reduce: Callable[[Array], np.floating]
) -> dict[str, float]:
    keys = {key: None for table in tables for key in table}
    return {
        key: float(reduce(np.hstack([table[key] for table in tables if key in table])))
        for key in keys
    }
