"""Evaluation during training: when it runs, on which environment, and which policy it keeps."""

import logging
import math
import time
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from td3.collection.rollouts import Rollout, run_episodes
from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.factory import EnvFactory
from td3.errors import EnvError
from td3.inference.graph import InferenceGraph
from td3.seeding import EVAL_SEED_START
from td3.training.policy_selection import BestPolicy, PolicyScore
from td3.training.trainer import Trainer
from td3.types import Array

logger = logging.getLogger("td3")

MIN_EVAL_INTERVAL = 1000
UNTIMED_RESERVE_FRACTION = 0.2  # of max_minutes, for a final evaluation whose duration is unknown


class EvaluationTimeoutError(Exception):
    """An evaluation exceeded its time limit under max_minutes."""


class PolicyEvaluation(NamedTuple):
    policy: InferenceGraph
    score: PolicyScore
    metrics: dict[str, float]
    episode: dict[str, Array]


class Evaluator:
    def __init__(self, trainer: Trainer, env_factory: EnvFactory) -> None:
        self.trainer, self.state, self.training_factory = trainer, trainer.state, env_factory
        self.env_factory = env_factory.eval_factory or env_factory
        self.config = config = trainer.state.config
        self.env_count = max(1, min(config.n_envs, config.eval_episodes))
        self.last_duration: float | None = None
        self.check_signals: Callable[[], None] = lambda: None
        self._step_limit_warned = False
        self._vector_step_count = 0  # of the current evaluation
        self._deadline = math.inf

    @cached_property
    def envs(self) -> VectorEnvAdapter:
        """Separate environments if they can be created, or else the training environments."""
        training_envs = self.trainer.collector.envs
        assert training_envs
        factory, is_training_env = (
            self.env_factory,
            self.env_factory.is_equivalent(self.training_factory),
        )
        if factory.jax_env or (training_envs.jax_env and is_training_env):
            episode_count = max(1, self.config.eval_episodes)  # they cost about as much as one
            return factory.create_envs(self.state.spaces, episode_count)
        if factory.is_instance:
            return training_envs if is_training_env else factory.create_envs(self.state.spaces)
        try:
            return self.env_factory.create_envs(
                self.state.spaces, self.env_count, self.config.subprocesses
            )
        except EnvError as error:
            if not is_training_env:
                raise EnvError(f"eval_env cannot be used: {error}") from error.__cause__
            logger.info("Evaluating on the training environment, as a second one failed. %s", error)
            return training_envs

    def acquire_eval_envs(self) -> VectorEnvAdapter:
        if self.envs is self.trainer.collector.envs:
            self.trainer.truncate_episodes()
        return self.envs

    def get_next_evaluation_step(self) -> float:
        """With a dataset, the first evaluation waits for the offline updates to finish."""
        state, config = self.state, self.config
        if not config.eval_episodes:
            return math.inf
        if state.next_evaluation_step or config.eval_every:
            return state.next_evaluation_step or config.eval_every
        if state.dataset_size and config.offline_updates:
            return config.offline_updates
        return config.learning_starts + MIN_EVAL_INTERVAL

    def are_envs_available(self) -> bool:
        """Shared environments are available once each has completed an episode, or is too long."""
        collector = self.trainer.collector
        if self.envs is not collector.envs:
            return True
        lengths = collector.accumulator.lengths
        is_available = (lengths == 0) | (
            lengths >= self.envs.get_step_limit(self.config.eval_max_steps)
        )
        if collector.env_count > 1:  # they may never all be between episodes at once
            is_available |= collector.has_completed_episode
        return bool(is_available.all())

    def get_reserved_seconds(self) -> float:
        """Return how long before the time limit training must stop, for the final evaluation."""
        limit = self.state.stop_criteria.seconds
        if limit is None or not self.config.eval_episodes:
            return 0.0
        if self.last_duration is None:
            return UNTIMED_RESERVE_FRACTION * (limit - self.state.history.seconds)
        return 1.5 * self.last_duration

    def run_evaluation(self, is_final: bool = False) -> dict[str, float]:
        """Evaluate the policy, keep it if it is the best so far, and return the metrics.

        Under max_minutes, a periodic evaluation may take half of the remaining time, and the final
        one all of it. An evaluation that exceeds this is abandoned, and gives no metrics.
        """
        metrics: dict[str, float] = {}
        if self._run_with_deadline(
            lambda: metrics.update(self._select_policy()), 1 if is_final else 0.5
        ):
            self.last_duration = self._duration
        if not is_final:
            self._schedule_next_evaluation()
        return metrics

    def reevaluate_best_policy(self) -> None:
        """Score the stored best policy again if the environment may have changed since."""
        best = self.state.best_policy
        if best and best.needs_reevaluation and self.config.eval_episodes:
            self._run_with_deadline(self._rescore_best_policy, 0.5)

    def _run_with_deadline(self, function: Callable[[], None], time_fraction: float) -> bool:
        """Call `function` within a fraction of the remaining time. Return whether it finished."""
        state, start_time = self.state, time.perf_counter()
        state.update_elapsed_time()
        limit = math.inf if state.stop_criteria.seconds is None else state.stop_criteria.seconds
        self._deadline = start_time + time_fraction * (limit - state.history.seconds)
        try:
            self._check_deadline()
            function()
        except EvaluationTimeoutError:
            logger.warning(
                "The evaluation at step %s did not fit within max_minutes. For a shorter one, "
                "lower eval_episodes or eval_max_steps.",
                f"{state.step_count:,}",
            )
            return False
        finally:
            self._duration = time.perf_counter() - start_time
            state.history.evaluation_seconds += self._duration
        return True

    def _check_deadline(self) -> None:
        if time.perf_counter() >= self._deadline:
            raise EvaluationTimeoutError

    def _rescore_best_policy(self) -> None:
        best = self.state.best_policy
        if best and best.needs_reevaluation:
            evaluation = self._evaluate_policy(best.policy, with_critics=False)
            if not math.isclose(evaluation.score.mean_return, best.score.mean_return, rel_tol=1e-6):
                self.trainer.schedule.reset_threshold()
            best.score, best.episode = evaluation.score, evaluation.episode
            best.needs_reevaluation = False

    def _select_policy(self) -> dict[str, float]:
        self._rescore_best_policy()
        self._vector_step_count, trainer, best = 0, self.trainer, self.state.best_policy
        selected, *others = map(self._evaluate_policy, trainer.schedule.get_candidate_policies())
        for other in others:
            selected = other if other.score.is_at_least(selected.score) else selected
        trainer.schedule.select_policy(selected.policy)
        if not best or selected.score.is_at_least(best.score):
            networks = trainer.learner.get_networks_state()
            self.state.best_policy = BestPolicy(
                self.state.step_count, selected.score, selected.policy, networks, selected.episode
            )
        return selected.metrics

    def _evaluate_policy(
        self, policy: InferenceGraph, with_critics: bool = True
    ) -> PolicyEvaluation:
        state, config = self.state, self.config
        columns: dict[str, list[Array]] = {"value": [], "terminated": [], "comparison": []}
        episode: dict[str, Array] = {}

        def select_actions(observations: Array) -> Array:
            self.check_signals()  # a slow evaluation can outlast a scheduler's grace period
            self._check_deadline()
            self._vector_step_count += 1
            return policy(observations)

        def record_rollout(rollout: Rollout) -> None:
            columns["value"].append(rollout.compute_mean_values())
            columns["terminated"].append(rollout.terminated)
            if with_critics:
                snapshot = self.trainer.learner.get_critics_snapshot()
                comparison = rollout.compare_with_critics(
                    lambda states: snapshot.compute_q_values(states, policy(states))
                )
                columns["comparison"].append(np.stack(comparison, axis=1))
            if not episode:
                episode.update({name: np.array(rows) for name, rows in rollout.sample.items()})

        first_seed = EVAL_SEED_START + state.eval_seed_offset
        seeds = range(first_seed, first_seed + config.eval_episodes)
        try:
            result = run_episodes(
                lambda: select_actions,
                self.acquire_eval_envs(),
                seeds,
                config.eval_max_steps,
                config.gamma,
                record_rollout,
                self.trainer.interface,
                self.trainer.constraints,
            )
        except EnvError as error:
            state.eval_seed_offset += len(seeds)  # or resuming would repeat the failure
            state.invalidate_best_return()
            message = (
                f"The environment failed in the evaluation at step {state.step_count}: {error}"
            )
            raise EnvError(message) from error.__cause__
        if result.capped and not self._step_limit_warned:
            self._step_limit_warned = True
            logger.warning(result.format_step_limit_warning())
        score = PolicyScore(
            result.mean_return,
            float(np.mean(result.lengths)),
            float(np.concatenate(columns["value"]).mean()),
            int(np.concatenate(columns["terminated"]).sum()),
            result.capped,
            result.violation_episode_count,
        )
        metrics = {
            "eval/return": result.mean_return,
            "eval/return_std": result.std_return,
            "eval/length": score.mean_length,
        }
        if self.trainer.constraints:
            metrics["eval/violation_episode_count"] = result.violation_episode_count
        if with_critics:
            estimated, actual = np.concatenate(columns["comparison"]).mean(axis=0).tolist()
            metrics |= {"eval/estimated_value": estimated, "eval/actual_value": actual}
        metrics |= {f"eval/info/{key}": value for key, value in result.info.items()}
        return PolicyEvaluation(policy, score, metrics, episode)

    def _schedule_next_evaluation(self) -> None:
        """By default, evaluation takes at most a third of the steps, and less as the run grows."""
        step_count, interval = self.state.step_count, self.config.eval_every
        env_count = max(self.config.n_envs, self.envs.num_envs if self.envs.jax_env else 1)
        cost = self._vector_step_count * env_count  # in training steps
        gap = 1 if interval else max(MIN_EVAL_INTERVAL, 2 * cost, step_count // 20)
        grid = interval or MIN_EVAL_INTERVAL
        self.state.next_evaluation_step = math.ceil((step_count + gap) / grid) * grid

    def close(self) -> None:
        if vars(self).get("envs") not in (None, self.trainer.collector.envs):
            self.env_factory.close_envs(self.envs)
