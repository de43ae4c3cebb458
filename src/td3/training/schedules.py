"""When updates run, and which policy acts and is evaluated in between."""

from td3.collection.collector import CollectedStep
from td3.inference.graph import InferenceGraph, get_graph_state, restore_graph
from td3.training.async_learner import AsyncLearner
from td3.training.run_state import RunState
from td3.types import StateDict

# TD7's values (Fujimoto et al. 2023, section 5.1).
MULTIPLE_EPISODES_START = 750_000
ASSESSMENT_EPISODE_COUNT = 20
THRESHOLD_REDUCTION = 0.1


class UpdateSchedule:
    """TD3's schedule: `updates_per_step` updates per transition, in full blocks."""

    def __init__(self, state: RunState, learner: AsyncLearner) -> None:
        self.state, self.learner = state, learner

    def is_block_due(self) -> bool:
        state, config = self.state, self.state.config
        update_count = (
            state.offline_step_count + self.get_released_steps() * config.updates_per_step
        )
        return update_count >= self.learner.update_count + config.block_size

    def get_released_steps(self) -> int:
        """Return the number of learning steps whose updates may run."""
        return self.state.learning_step_count

    def get_behavior_policy(self) -> InferenceGraph:
        return self.learner.get_behavior_snapshot().actor

    def get_eval_policy(self) -> InferenceGraph:
        """Return the policy of `predict`, evaluation and export."""
        return self.learner.get_averaged_policy()

    def get_candidate_policies(self) -> list[InferenceGraph]:
        """Return the policies to evaluate. The best is passed to `select_policy`."""
        return [self.get_eval_policy()]

    def select_policy(self, policy: InferenceGraph) -> None:
        """Make `get_eval_policy` return the candidate `policy`."""

    def record_step(self, collected: CollectedStep) -> None:
        """Called after each vector step."""

    def discard_episode(self) -> None:
        """Called when the current episode is abandoned."""

    def reset_threshold(self) -> None:
        """Called when earlier returns are no longer comparable with new ones."""

    def get_state(self) -> StateDict | None:
        return None

    def set_state(self, state: StateDict) -> None:
        """Restore the result of `get_state`."""


class TD7Schedule(UpdateSchedule):
    """TD7's policy checkpoints: assess a fixed policy by its worst episode, then run the updates.

    A policy that reaches the checkpoint's worst return in every episode replaces it. The first
    worse episode ends the assessment, so poor policies use few steps.
    """

    def __init__(self, state: RunState, learner: AsyncLearner) -> None:
        super().__init__(state, learner)
        self.policy: InferenceGraph | None = None
        self.best_min_return: float | None = None
        self.uses_multiple_episodes = False  # early in a run, one episode is a whole assessment
        self.returns: list[float] = []
        # One outlier episode can set a threshold that better policies miss, so evaluate both.
        self.prefers_actor = False
        self._released_steps = 0
        self.discard_episode()

    def get_released_steps(self) -> int:
        return self._released_steps

    def get_behavior_policy(self) -> InferenceGraph:
        return self.learner.get_latest_snapshot().actor

    def get_eval_policy(self) -> InferenceGraph:
        return super().get_eval_policy() if self.prefers_actor or not self.policy else self.policy

    def get_candidate_policies(self) -> list[InferenceGraph]:
        actor = super().get_eval_policy()
        return [actor, self.policy] if self.policy else [actor]

    def select_policy(self, policy: InferenceGraph) -> None:
        self.prefers_actor = policy is not self.policy

    def record_step(self, collected: CollectedStep) -> None:
        self._episode_return += float(collected.step.reward[0])
        self._episode_length += len(collected.transitions.reward)
        # An episode that never ends is assessed in segments.
        if collected.episodes or self._episode_length == self.state.config.eval_max_steps:
            episode_return, learning_steps = self._episode_return, self.state.learning_step_count
            self.discard_episode()
            # The first episode began with random actions, so it does not assess a policy.
            if learning_steps and (
                not self.learner.update_count
                or self.record_episode_return(episode_return, self.get_behavior_policy())
            ):
                self._released_steps = learning_steps

    def record_episode_return(self, episode_return: float, policy: InferenceGraph) -> bool:
        """Add one episode to the assessment of `policy`, and return whether that has ended."""
        self.returns.append(episode_return)
        if self.best_min_return is None or episode_return >= self.best_min_return:
            if len(self.returns) < (ASSESSMENT_EPISODE_COUNT if self.uses_multiple_episodes else 1):
                return False
            self.policy, self.best_min_return = policy, min(self.returns)
        self.returns = []
        if (
            not self.uses_multiple_episodes
            and self.state.learning_step_count >= MULTIPLE_EPISODES_START
        ):
            self.uses_multiple_episodes = True
            # The best single episode is too high a threshold for the worst of many.
            self.best_min_return -= THRESHOLD_REDUCTION * abs(self.best_min_return)
        return True

    def discard_episode(self) -> None:
        self._episode_return, self._episode_length = 0.0, 0

    def reset_threshold(self) -> None:
        self.best_min_return, self.returns = None, []

    def get_state(self) -> StateDict:
        return {
            "policy": get_graph_state(self.policy),
            "best_min_return": self.best_min_return,
            "uses_multiple_episodes": self.uses_multiple_episodes,
            "returns": list(self.returns),
            "prefers_actor": self.prefers_actor,
        }

    def set_state(self, state: StateDict) -> None:
        self.policy, self.prefers_actor = restore_graph(state["policy"]), state["prefers_actor"]
        self.best_min_return, self.returns = state["best_min_return"], state["returns"]
        self.uses_multiple_episodes = state["uses_multiple_episodes"]
