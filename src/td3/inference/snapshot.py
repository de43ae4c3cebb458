"""The networks after a block of updates, in a form that needs no framework."""

from typing import NamedTuple, Self

from td3.inference.graph import InferenceGraph, get_graph_state, restore_graph
from td3.types import Array, StateDict


class NetworkSnapshot(NamedTuple):
    actor: InferenceGraph
    critics: InferenceGraph | None  # None in a format-1 run, until its learner is built
    reward_scale: float
    losses: dict[str, float]  # of the last update; empty before the first

    def compute_q_values(self, observations: Array, actions: Array) -> Array:
        """Return the mean of the critics' estimates, in the environment's reward units."""
        assert self.critics
        q_values: Array = self.critics(observations, actions).mean(axis=1) * self.reward_scale
        return q_values

    def get_state(self) -> StateDict:
        return {
            "actor": self.actor.get_state(),
            "critics": get_graph_state(self.critics),
            "reward_scale": self.reward_scale,
            "losses": self.losses,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        actor, critics = InferenceGraph.from_state(state["actor"]), restore_graph(state["critics"])
        return cls(actor, critics, state["reward_scale"], state["losses"])
