"""One training iteration. `learn` and a user's own loop both run it."""

from dataclasses import dataclass

from td3.collection.collector import CollectedStep, Collector
from td3.collection.constraints import ConstraintMonitor
from td3.collection.exploration import apply_decay
from td3.inference.interface import PolicyInterface
from td3.replay.buffer import ReplayBuffer
from td3.replay.normalization import Normalizer
from td3.replay.samplers import BatchSampler
from td3.training.async_learner import AsyncLearner
from td3.training.run_state import RunState
from td3.training.schedules import UpdateSchedule
from td3.types import Array, Normalization


@dataclass
class Trainer:
    state: RunState
    collector: Collector
    replay_buffer: ReplayBuffer
    sampler: BatchSampler
    normalizer: Normalizer
    learner: AsyncLearner
    schedule: UpdateSchedule
    interface: PolicyInterface
    constraints: ConstraintMonitor | None

    def run_iteration(self, collected: CollectedStep | None = None) -> None:
        """Take one vector step, store it, and submit the updates that are due.

        Args:
            collected: A step that the user's own loop took in place of the collector.
        """
        state = self.state
        if state.dataset_size and not collected and state.is_in_offline_phase:
            state.step_count += 1
            state.offline_step_count += 1
        else:
            collected = collected or self.collector.collect_step(
                self.run_actor, state.env_step_count
            )
            self.store_transitions(collected)
            state.step_count += len(collected.transitions.reward)
            self.record_episode_progress(collected)

        while self.schedule.is_block_due():
            if self.sampler.index_sampler.uses_td_errors:
                self.learner.wait_for_updates()
            block = self.sampler.sample_batches(self.learner.update_count)
            self.learner.submit_updates(block, self.get_normalization())

    def run_actor(self, observations: Array) -> Array:
        return self.schedule.get_behavior_policy()(observations)

    def store_transitions(self, collected: CollectedStep) -> None:
        excess = self.constraints.compute_excess(collected.step) if self.constraints else None
        self.replay_buffer.add_batch(collected.transitions)
        if self.sampler.trace_cutter and collected.policy_actions is not None:
            self.sampler.trace_cutter.record_actions(
                collected.transitions.action, collected.policy_actions
            )
        if excess is not None and self.sampler.penalty:
            valid_indices = collected.step.valid_indices
            self.sampler.penalty.record_excess(
                excess if valid_indices is None else excess[valid_indices]
            )

    def record_episode_progress(self, collected: CollectedStep) -> None:
        self.schedule.record_step(collected)
        if collected.episodes:
            self.state.history.add_episodes(collected.episodes)
        if self.sampler.hindsight and self.collector.envs:
            self.sampler.hindsight.record_step(
                collected.step, self.collector.envs.compute_goal_rewards
            )

    def get_normalization(self) -> Normalization:
        config, step_count = self.state.config, self.state.learning_step_count
        bc_weight = apply_decay(config.cloning, config.cloning_half_life, step_count)
        return self.normalizer.get_normalization(self.interface.input_features, bc_weight)

    def truncate_episodes(self, advance_all_seeds: bool = False) -> None:
        """Abandon the unfinished episodes. See `Collector.truncate_episodes`."""
        self.collector.truncate_episodes(advance_all_seeds)
        self.schedule.discard_episode()
        if self.sampler.hindsight:
            self.sampler.hindsight.discard_pending_steps()
