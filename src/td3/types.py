"""The data types that cross between packages."""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
Tensor = Any  # of the active Keras backend
StateDict = dict[str, Any]  # nested dicts and lists of arrays and JSON values
MetricsRecord = dict[str, Any]  # one line of metrics.jsonl
Info = dict[str, Any]  # per key, a float for one environment or an [env] array; NaN if absent

VECTOR = "vector"  # the key of all features that are not pixels, in a dict observation


class ObservationField(NamedTuple):
    """The position of one member of the observation space in the flat observation."""

    name: str
    start: int
    shape: tuple[int, ...]
    image_shape: tuple[int, int, int, int] | None = None  # planes, height, width, channels

    @property
    def index_slice(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class EnvSpec(NamedTuple):
    """The dimensions of the flat observation and of the normalized action."""

    observation_dim: int
    action_dim: int
    fields: tuple[ObservationField, ...] = ()
    critic_only_indices: tuple[int, ...] = ()  # vector features that the actor does not read

    @property
    def image_fields(self) -> list[ObservationField]:
        return [field for field in self.fields if field.image_shape]

    @property
    def vector_dim(self) -> int:
        """The number of features that are not pixels. They precede the pixels."""
        return next((field.start for field in self.image_fields), self.observation_dim)

    @property
    def has_images(self) -> bool:
        return self.vector_dim < self.observation_dim

    @property
    def observation_bytes(self) -> int:
        """The size of one stored observation: float32 features and uint8 pixels."""
        return 3 * self.vector_dim + self.observation_dim

    @property
    def transition_bytes(self) -> int:
        """The replay memory per transition: one observation, the action and five scalars."""
        return self.observation_bytes + 4 * (self.action_dim + 5)

    def get_input_fields(self) -> dict[str, ObservationField]:
        """Return the arrays of a dict observation: VECTOR, then each image as "image_N"."""
        vector = {VECTOR: ObservationField(VECTOR, 0, (self.vector_dim,))}
        images = {
            f"image_{index}": field._replace(shape=field.image_shape or ())
            for index, field in enumerate(self.image_fields)
        }
        return (vector if self.vector_dim else {}) | images


class FeatureExtractorSpec(NamedTuple):
    """A user's Keras model, serialized."""

    config_json: str  # the Keras configuration, and the observation fields that it reads
    weights: list[Array]


class StepBatch(NamedTuple):
    """The result of one vector step. Arrays have one row per environment."""

    next_observation: Array  # the final observation, where an episode ended
    reward: Array
    terminated: Array
    info: Info
    done_indices: Array | None = None  # episodes that terminated or were truncated; None if none
    # The rows that are transitions; None if all are. An automatic reset is not a transition.
    valid_indices: Array | None = None


class TransitionBatch(NamedTuple):
    """Transitions in insertion order, with flat observations and normalized actions."""

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    terminated: Array
    # How many transitions earlier the previous step of the episode was inserted; 0 at its start.
    predecessor_distance: Array


class Batch(NamedTuple):
    """The input of one update. A block of updates takes these with a leading [update] axis."""

    observation: dict[str, Any]  # [batch, ...] arrays, keyed as in EnvSpec.get_input_fields
    action: Any  # [batch, action]
    reward: Any  # [batch], the discounted sum of up to n rewards
    discount: Any  # [batch], γ to the number of summed rewards, or 0 after a termination
    next_observation: dict[str, Any]  # the observation that the target bootstraps from
    # If a loss needs it and next_observation can be more than one step later. Otherwise empty.
    one_step_observation: dict[str, Any]
    # [batch, ...] arrays that some settings add, such as the bounds of a rate-limited action.
    extras: dict[str, Any] = {}  # noqa: RUF012


class Normalization(NamedTuple):
    """The statistics and loss weights that are constant during a block of updates."""

    observation_mean: Any
    observation_inverse_std: Any
    reward_scale: Any
    bc_weight: Any
