"""An environment's observation and action spaces, and their JSON form in a saved run."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from td3.envs.observations import ObservationLayout
from td3.envs.structured_actions import create_action_scaler
from td3.envs.validation import GYM_IMPORT_FIX
from td3.errors import EnvError, SettingError
from td3.types import EnvSpec, StateDict

BOUND_TOLERANCE = 1e-3  # fraction of the action range by which rounded data may exceed a bound


class Spaces:
    """`columns` holds the observation and action column names, if the spaces came from a table."""

    def __init__(
        self, observation_space: Any, action_space: Any, columns: list[list[str]] | None = None
    ) -> None:
        if any(
            type(space).__module__.startswith("gym.") for space in (observation_space, action_space)
        ):
            raise EnvError(
                f"The environment's spaces come from the old gym package. {GYM_IMPORT_FIX}"
            )
        self.action = create_action_scaler(action_space)
        self.observation = ObservationLayout(observation_space)
        self.spec = EnvSpec(
            self.observation.flat_dim, self.action.action_dim, self.observation.get_fields()
        )
        self.columns = columns
        self.signal_names: list[list[str]] = [[], []]  # of observations and actions, if given

    def get_names(self) -> list[list[str]]:
        """Return the names of the vector features, and those of the action's entries."""
        default_names = self.columns or [self.observation.get_names(), self.action.get_names()]
        return [
            given or default
            for given, default in zip(self.signal_names, default_names, strict=True)
        ]

    def set_names(self, observation_names: Any, action_names: Any) -> None:
        """Replace the names that are given. Raises SettingError unless they fit the spaces."""
        for index, names in enumerate((observation_names, action_names)):
            if names is None or not len(names):
                continue
            current = self.get_names()[index]
            if isinstance(names, str) or not len(set(map(str, names))) == len(names) == len(
                current
            ):
                raise SettingError(
                    f"{('observation', 'action')[index]}_names needs {len(current)} different "
                    f"names, for {current[:30]}; got {names!r}."
                )
            self.signal_names = [*self.signal_names]
            self.signal_names[index] = [*map(str, names)]

    def read_metadata_names(self, env: Any) -> None:
        metadata = getattr(env, "metadata", None)
        if isinstance(metadata, Mapping):
            self.set_names(metadata.get("observation_names"), metadata.get("action_names"))

    def describe_non_vector_parts(self) -> list[str]:
        """Name the parts of the spaces that are not plain vectors of real numbers."""
        parts = {
            "image observations": self.spec.has_images,
            "discrete observations": any(leaf.categories for leaf in self.observation.leaves),
            f"the action space {self.action.space}": not isinstance(self.action.space, spaces.Box),
        }
        return [name for name, is_present in parts.items() if is_present]

    def remove_keys(self, keys: Container[str]) -> "Spaces":
        """Return these spaces without some members of the Dict observation."""
        members = [(key, space) for key, space in self.observation.space.items() if key not in keys]
        reduced = Spaces(spaces.Dict(members), self.action.space)
        reduced.action, names = self.action, self.get_names()
        kept_names = dict(zip(self.observation.get_names(), names[0], strict=True))
        reduced.set_names([kept_names[name] for name in reduced.observation.get_names()], names[1])
        return reduced

    def check_compatibility(self, other: "Spaces") -> None:
        """Raise EnvError unless a policy for these spaces can act in the spaces `other`."""
        if self.columns:
            self._check_table_compatibility(other)
            return
        if set(self.observation.leaves) != set(other.observation.leaves):
            raise EnvError(
                f"The agent observes {self.observation.space}, but this environment returns "
                f"{other.observation.space}."
            )
        expected, actual = self.action, other.action
        if (expected.get_names(), expected.action_dim) != (
            actual.get_names(),
            actual.action_dim,
        ) or not np.allclose(
            [expected.low, expected.high], [actual.low, actual.high], rtol=1e-6, atol=0
        ):
            raise EnvError(
                f"The agent acts in {expected.space}, but this environment takes {actual.space}."
            )

    def _check_table_compatibility(self, other: "Spaces") -> None:
        """A table has no structure, and its action bounds cover only the logged actions."""
        logged, available = self.action, other.action
        if other.spec.has_images:
            raise EnvError("This environment has images, so its dataset must be a Minari dataset.")
        if (self.spec.observation_dim, logged.low.size) != (
            other.spec.observation_dim,
            available.low.size,
        ):
            raise EnvError(
                f"The dataset has the observations {self.get_names()[0]} and the actions "
                f"{self.get_names()[1]}, but this environment returns {other.observation.space} "
                f"and takes {available.space}."
            )
        tolerance = BOUND_TOLERANCE * (available.high - available.low)
        if (
            (logged.low < available.low - tolerance) | (logged.high > available.high + tolerance)
        ).any():
            raise EnvError(
                f"The dataset's actions range from {logged.low} to {logged.high}, beyond this "
                f"environment's {available.space}. Log them as applied, in the environment's units."
            )

    def align_spaces(self, other: "Spaces") -> None:
        """Check `other`, and change it in place to use this feature order and action scale."""
        self.check_compatibility(other)
        if self.columns:
            other.action, other.spec = other.action.restrict_range(self.action), self.spec
        else:
            other.observation = self.observation  # its Dict may list the keys in another order

    @contextlib.contextmanager
    def use_full_action_range(self) -> Iterator[None]:
        """For controllers other than the agent, whose range no dataset has restricted."""
        aligned, self.action = self.action, create_action_scaler(self.action.space)
        try:
            yield
        finally:
            self.action = aligned

    def get_state(self) -> StateDict:
        return {
            "observation": serialize_space(self.observation.space),
            "action": serialize_space(self.action.space),
            "columns": self.columns,
            "names": self.signal_names,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        observation, action = (deserialize_space(state[key]) for key in ("observation", "action"))
        restored = cls(observation, action, state["columns"])
        restored.set_names(*state["names"])
        return restored


def serialize_space(space: Any) -> StateDict:
    if isinstance(space, spaces.Dict):
        members = [[key, serialize_space(member)] for key, member in space.items()]
        return {"kind": "Dict", "members": members}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "members": [serialize_space(member) for member in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "shape": list(space.shape)}
    # Bounds are text, because JSON has no infinity. Multiplying by 1 converts booleans.
    low, high = (" ".join(map(str, (1 * x).ravel().tolist())) for x in (space.low, space.high))
    shape, dtype = list(space.shape), space.dtype.name
    return {"kind": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}


def deserialize_space(state: StateDict) -> Any:
    match state:
        case {"kind": "Dict", "members": members}:
            return spaces.Dict([(key, deserialize_space(member)) for key, member in members])
        case {"kind": "Tuple", "members": members}:
            return spaces.Tuple(deserialize_space(member) for member in members)
        case {"kind": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"kind": "MultiDiscrete", "n": n, "start": start}:
            return spaces.MultiDiscrete(n, start=start)
        case {"kind": "MultiBinary", "shape": shape}:
            return spaces.MultiBinary(shape)
        case {"kind": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            parse = float if np.dtype(dtype).kind == "f" else int
            low, high = (
                np.array([*map(parse, text.split())], dtype).reshape(shape) for text in (low, high)
            )
            return spaces.Box(low, high, dtype=dtype)
    raise ValueError(f"not a space: {state}")
