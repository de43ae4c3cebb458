"""The batched environment interface. One environment is the case num_envs = 1."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from td3.envs.spaces import Spaces
from td3.types import Array, Info, StepBatch

if TYPE_CHECKING:
    from td3.envs.jax_envs import JaxEnv

SeedFunction = Callable[[Array], Array]  # maps environment indices to reset seeds


class VectorEnvAdapter(ABC):
    """Takes normalized [env, action_dim] actions, and returns flat observations."""

    spaces: Spaces
    num_envs: int
    time_limit: int | None
    jax_env: "JaxEnv | None" = None  # the pure functions, if the environment consists of them

    @abstractmethod
    def reset_envs(self, get_seeds: SeedFunction) -> Array:
        """Reset the environments whose episodes have ended, and return all current observations.

        Resetting this late leaves no environment state to save or to disturb between episodes.
        """

    @abstractmethod
    def step(self, actions: Array) -> StepBatch: ...

    @abstractmethod
    def request_reset(self) -> None:
        """Make the next `reset_envs` reset every environment."""

    @abstractmethod
    def compute_goal_rewards(
        self, achieved_goals: Array, desired_goals: Array, infos: Sequence[Info]
    ) -> tuple[Array, Array]:
        """Return the reward and the termination flag of each row, for hindsight replay."""

    @abstractmethod
    def close(self) -> None: ...

    def get_default_settings(self) -> dict[str, Any]:
        """Return the settings that the environment's conventions imply."""
        return {}

    def get_step_limit(self, eval_max_steps: int) -> int:
        """Return the length at which evaluation stops an episode. It never cuts a time limit."""
        return max(self.time_limit or 0, eval_max_steps)


def merge_env_settings(env_settings: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Add the result of `get_default_settings` to the user's settings, which take precedence.

    n_envs=1 does not, because a settings file or a saved group may list it for any environment.
    """
    explicit = {name: value for name, value in settings.items() if (name, value) != ("n_envs", 1)}
    return settings | env_settings | explicit
