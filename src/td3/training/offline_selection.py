"""Keeps the best policy of an offline run, by its estimated return on held-out episodes."""

from functools import cached_property

import numpy as np

from td3.estimation.counterfactual import CounterfactualEstimator, OfflineEvaluation
from td3.inference.graph import InferenceGraph
from td3.replay.samplers import DatasetSampler
from td3.seeding import RandomStream, create_rng
from td3.training.callbacks import Callback, MetricsCallback
from td3.training.policy_selection import BestPolicy, PolicyScore
from td3.types import Array

EVALUATION_INTERVAL = 2000
MAX_SAMPLE_STEPS = 500


class OfflineSelectionCallback(Callback):
    """Selects the latest supported policy whose interval reaches the highest estimate so far.

    The highest estimate alone would often select an undertrained policy by the models' error.
    """

    def __init__(self, metrics: MetricsCallback) -> None:
        self.metrics, self.trainer, self.state = metrics, metrics.trainer, metrics.state
        self.interval = self.state.config.eval_every or EVALUATION_INTERVAL

    @cached_property
    def sampler(self) -> DatasetSampler | None:
        """The run's sampler, if it holds out episodes that can be evaluated."""
        sampler, config = self.trainer.sampler.index_sampler, self.state.config
        # The estimate ignores constraints, so it would prefer a policy that violates them.
        is_enabled = self.state.is_offline and config.eval_episodes and not config.constraints
        if is_enabled and isinstance(sampler, DatasetSampler):
            return sampler if sampler.validation_segments else None
        return None

    @cached_property
    def estimator(self) -> CounterfactualEstimator:
        assert self.sampler and self.sampler.validation_segments
        return CounterfactualEstimator(
            self.trainer.replay_buffer,
            self.trainer.interface,
            self.sampler.validation_segments,
            self.sampler.training_indices,
            create_rng(self.state.seed, RandomStream.DATASET_MODELS),
        )

    def on_step(self) -> None:
        if self.state.step_count % self.interval == 0 and self.sampler:
            self.run_evaluation()

    def on_finish(self) -> None:
        records = self.state.history.records
        is_evaluated = self.state.history.last_step == self.state.step_count and (
            not records or "offline/estimated_return" in records[-1]
        )
        if not is_evaluated and self.metrics.writer and self.sampler:
            self.run_evaluation()

    def run_evaluation(self) -> None:
        policy, state = self.trainer.schedule.get_eval_policy(), self.state
        result = self.estimator.evaluate_policy(policy)
        supported = [x for x in state.history.records if "offline/difference_high" in x]
        highest = max((x["offline/estimated_return"] for x in supported), default=-np.inf)
        if result.interval and result.behavior_return + result.interval[1] >= highest:
            score = PolicyScore(result.estimated_return, result.horizon, 0.0, 0, 0)
            networks, episode = self.trainer.learner.get_networks_state(), self.take_episode(policy)
            state.best_policy = BestPolicy(state.step_count, score, policy, networks, episode)
        self.metrics.append_record(get_offline_metrics(result))

    def take_episode(self, policy: InferenceGraph) -> dict[str, Array]:
        """Return a held-out episode, with the policy's action at each logged observation."""
        segments = self.sampler and self.sampler.validation_segments
        assert segments
        indices = segments.starts[0] + np.arange(min(segments.lengths[0], MAX_SAMPLE_STEPS))
        buffer, sampler = self.trainer.replay_buffer, self.trainer.sampler
        actions = policy(sampler.take_inputs(indices))
        extras = sampler.history.get_extras(indices, indices) if sampler.history else {}
        return {
            "observations": sampler.interface.add_offset(buffer.take_flat_observations(indices)),
            "actions": actions.clip(extras.get("action_low", -1), extras.get("action_high", 1)),
            "logged_actions": buffer.action[indices],
            "rewards": buffer.reward[indices],
        }


def get_offline_metrics(result: OfflineEvaluation) -> dict[str, float]:
    metrics = {
        "offline/estimated_return": result.estimated_return,
        "offline/behavior_return": result.behavior_return,
        "offline/unsupported_fraction": result.unsupported_fraction,
    }
    if result.interval:
        metrics["offline/difference_low"], metrics["offline/difference_high"] = result.interval
    return metrics
