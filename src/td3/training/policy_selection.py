"""Which of two evaluated policies is better, and the record of the best one."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from td3.inference.graph import InferenceGraph
from td3.types import Array, StateDict


class PolicyScore(NamedTuple):
    """The summary of one evaluation."""

    mean_return: float
    mean_length: float
    mean_value: float  # see Rollout.compute_mean_values
    terminated_count: int
    capped_count: int
    violation_count: int = 0  # episodes that violated a constraint

    def is_at_least(self, other: "PolicyScore") -> bool:
        """Compare by violations, and then by return unless episode length confounds it.

        A sum of costs favors the policy that fails first, and a sum that the step limit cut is
        arbitrary. In both cases the discounted value decides, which is what training maximizes.
        """
        if self.violation_count != other.violation_count:
            return self.violation_count < other.violation_count
        shorter, longer = sorted((self, other), key=lambda score: score.mean_length)
        is_confounded = shorter.mean_length < longer.mean_length and (
            self.capped_count + other.capped_count > 0
            or (shorter.terminated_count > 0 and shorter.mean_return > longer.mean_return)
        )
        if is_confounded:
            return self.mean_value >= other.mean_value
        return self.mean_return >= other.mean_return


@dataclass
class BestPolicy:
    step: int
    score: PolicyScore
    policy: InferenceGraph
    networks: StateDict | None  # the learner's variables at that step
    episode: dict[str, Array]  # the start of one evaluation episode, for the report
    needs_reevaluation: bool = False  # the environment or its seeds may have changed since `score`

    def get_state(self) -> StateDict:
        return {
            "step": self.step,
            "score": self.score._asdict(),
            "policy": self.policy.get_state(),
            "networks": self.networks,
            "episode": self.episode,
            "needs_reevaluation": self.needs_reevaluation,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls(
            state["step"],
            PolicyScore(**state["score"]),
            InferenceGraph.from_state(state["policy"]),
            state["networks"],
            state["episode"],
            state["needs_reevaluation"],
        )
