"""Everything that an export is built from and verified against."""

from collections.abc import Callable
from typing import Any, NamedTuple

from td3.envs.spaces import Spaces
from td3.inference.graph import InferenceGraph
from td3.inference.interface import PolicyInterface
from td3.types import Array


class TrainedPolicy(NamedTuple):
    """Attributes that hold observations are flat, in the environment's units, and complete."""

    graph: InferenceGraph  # from the interface's inputs to normalized actions
    interface: PolicyInterface
    spaces: Spaces  # without critic-only keys
    actor_indices: Array  # the position of each feature of `spaces` in the complete observation
    observations: Array  # a sample from replay, which may be empty
    observation_range: Array  # [2, vector_dim]: the minimum and maximum seen in training
    predict: Callable[..., tuple[Any, Any]]  # TD3.predict
