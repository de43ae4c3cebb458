"""An offline dataset in memory, independent of its file format."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box

from td3.envs.spaces import Spaces
from td3.errors import DatasetError
from td3.types import Array, StateDict, TransitionBatch

CHUNK_ROW_COUNT = 2**16  # bounds the size of temporary arrays


@dataclass(frozen=True, eq=False)
class OfflineDataset:
    """The transitions of an offline dataset, as returned by `read_log`.

    Attributes:
        transitions: The transitions, with flat actions in their original units.
        spaces: The spaces that the dataset declares, or that were inferred from a table.
        summary: A description of what was read and what was left out.
        action_bounds_source: Where the action bounds came from, for the summary.
        source: The `path` and the `options` of `read_log`, as JSON values.
    """

    transitions: TransitionBatch
    spaces: Spaces
    summary: str
    action_bounds_source: str
    source: StateDict | None = None

    @property
    def size(self) -> int:
        """The number of transitions."""
        return len(self.transitions.reward)

    def format_summary_with_bounds(self) -> str:
        """Return `summary` followed by the bounds of each action."""
        scale = self.spaces.action
        bounds = zip(self.spaces.get_names()[1], scale.low, scale.high, strict=True)
        ranges = ", ".join(f"{name} {low:.6g} to {high:.6g}" for name, low, high in bounds)
        return f"{self.summary}\nAction bounds, from {self.action_bounds_source}: {ranges}."

    def check_spaces(self, spaces: Spaces) -> None:
        """Check that an agent or environment with `spaces` can use these transitions.

        Raises:
            EnvError: The dataset is incompatible with `spaces`.
            DatasetError: The dataset and `spaces` order their `Dict` keys differently.
        """
        self.spaces.check_compatibility(spaces)
        if not self.spaces.columns and self.spaces.spec != spaces.spec:
            raise DatasetError(
                f"The dataset's observation space {self.spaces.observation.space} and the "
                f"environment's {spaces.observation.space} must order their keys identically."
            )

    def iterate_normalized_chunks(self, spaces: Spaces) -> Iterator[TransitionBatch]:
        """Yield the transitions, with actions scaled so that the bounds of `spaces` are ±1."""
        for start in range(0, self.size, CHUNK_ROW_COUNT):
            chunk = TransitionBatch(*(x[start : start + CHUNK_ROW_COUNT] for x in self.transitions))
            yield chunk._replace(action=spaces.action.normalize_action(chunk.action, len(chunk[0])))

    def compute_fingerprint(self) -> str:
        """Return a hash of the transitions and the action bounds."""
        digest = hashlib.sha256()
        for column in (*self.transitions, self.spaces.action.low, self.spaces.action.high):
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()[:16]

    def get_state(self) -> StateDict:
        return {
            "transitions": self.transitions._asdict(),
            "spaces": self.spaces.get_state(),
            "summary": self.summary,
            "action_bounds_source": self.action_bounds_source,
            "source": self.source,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls(
            TransitionBatch(**state["transitions"]),
            Spaces.from_state(state["spaces"]),
            state["summary"],
            state["action_bounds_source"],
            state["source"],
        )


def compute_predecessor_distances(has_successor: Array) -> Array:
    """Convert flags of whether each row is followed by its episode's next step."""
    return np.concatenate([[False], has_successor[:-1]]).astype(np.int32)


def infer_action_space(
    action_range: tuple[Array, Array], names: list[str], action_low: Any, action_high: Any
) -> tuple[Box, str]:
    """Create the action space of a table.

    Args:
        action_range: The minimum and maximum of each action in the table.
        names: The name of each action.
        action_low: The lower bounds that the user passed, or `None`.
        action_high: The upper bounds that the user passed, or `None`.

    Returns:
        The space, and a description of where its bounds came from.

    Raises:
        DatasetError: No action varies, or the bounds are incomplete or exclude a logged action.
    """
    minimum, maximum = action_range
    if action_low is None and action_high is None:
        if (minimum == maximum).all():
            raise DatasetError(f"The actions {names} are constant, so no policy can be learned.")
        return Box(minimum, maximum), "the data"
    bounds = action_low, action_high
    if any(bound is None or np.size(bound) not in (1, len(names)) for bound in bounds):
        raise DatasetError(
            f"--action-low is {action_low} and --action-high is {action_high}. Pass both, each "
            f"with one number or one per action in {names}."
        )
    low, high = (np.full(len(names), np.ravel(bound), np.float32) for bound in bounds)
    for index in np.flatnonzero(~((low <= minimum) & (maximum <= high))):
        raise DatasetError(
            f"{names[index]} ranges from {minimum[index]:g} to {maximum[index]:g} in the data, "
            f"outside the bounds {low[index]:g} to {high[index]:g}. Widen --action-low and "
            "--action-high, or log the actions after clipping."
        )
    return Box(low, high), "the options"
