"""A JAX environment behind the NumPy interface, for evaluation and for the host trainer."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from td3.envs.adapters.base import SeedFunction, VectorEnvAdapter
from td3.envs.jax_envs import PRIVILEGED_KEY, EnvState, JaxEnv
from td3.envs.spaces import Spaces
from td3.envs.validation import call_user_code
from td3.errors import EnvError
from td3.types import Array, Info, StepBatch


class JaxVectorAdapter(VectorEnvAdapter):
    jax_env: JaxEnv

    def __init__(self, jax_env: JaxEnv, env_count: int, agent_spaces: Spaces | None) -> None:
        self.jax_env, self.time_limit, self.metadata = jax_env, jax_env.time_limit, jax_env.metadata
        self.num_envs = env_count
        self.spaces = Spaces(jax_env.observation_space, jax_env.action_space)
        self.spaces.read_metadata_names(jax_env)
        if agent_spaces:
            agent_spaces.align_spaces(self.spaces)
        # A cheap step has less latency on the CPU. MJX keeps its model on the default device.
        self._device = None if jax_env.has_physics_engine else jax.devices("cpu")[0]
        self.env = self  # for a video
        self._state: EnvState | None = None  # None until the next reset of all environments
        self._done_indices: Array | None = None

    def get_default_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"n_envs": self.num_envs} if self.jax_env.num_envs else {}
        keys = getattr(self.spaces.observation.space, "spaces", ())
        if PRIVILEGED_KEY in keys and len(keys) > 1:
            settings["critic_only_keys"] = (PRIVILEGED_KEY,)
        return settings

    def reset_envs(self, get_seeds: SeedFunction) -> Array:
        indices = self._done_indices if self._state else np.arange(self.num_envs)
        if indices is not None:
            seeds, is_selected = np.zeros(self.num_envs, "<u8"), np.zeros(self.num_envs, bool)
            seeds[indices], is_selected[indices] = get_seeds(indices), True
            # The keys of jax.random.PRNGKey, which has the high half of the seed first.
            keys = jax.device_put(seeds.view("<u4").reshape(-1, 2)[:, ::-1], self._device)
            if self._state and not is_selected.all():
                reset = self.jax_env.reset_selected
                self._set_state(call_user_code("reset()", reset, self._state, keys, is_selected))
            else:
                self._set_state(call_user_code("reset()", self.jax_env.reset, keys))
            self._done_indices = None
        return self._observations

    def step(self, actions: Array) -> StepBatch:
        actions = self.spaces.action.denormalize_action(actions)
        state, output = call_user_code("step()", self.jax_env.step, self._state, actions)
        self._set_state(state)
        rewards, is_done = np.array(output.reward, float), np.asarray(output.is_done)
        if not (is_finite := np.isfinite(rewards)).all():
            raise EnvError(f"reward is {rewards[is_finite.argmin()]}")
        info = {
            key: np.array(values, float) if self.num_envs > 1 else values.item()
            for key, values in output.info.items()
        }
        self._done_indices = np.flatnonzero(is_done) if is_done.any() else None
        terminated = np.asarray(output.terminated)
        return StepBatch(self._observations, rewards, terminated, info, self._done_indices)

    def _set_state(self, state: EnvState) -> None:
        self._state = state
        self._observations = self.spaces.observation.flatten_observations(
            state.observation, self.num_envs
        )

    @property
    def raw_observation(self) -> Any:
        """The first environment's observation, for a user's baseline controller."""
        assert self._state
        return jax.tree.map(lambda x: np.array(x)[0], self._state.observation)

    def render(self) -> Any:
        assert self._state
        state = jax.tree.map(lambda x: x[0], self._state.simulator_state)
        return self.jax_env.render_state(state)

    def request_reset(self) -> None:
        self._state = None

    def compute_goal_rewards(
        self, achieved_goals: Array, desired_goals: Array, infos: Sequence[Info]
    ) -> tuple[Array, Array]:
        raise EnvError("hindsight needs compute_reward, which a JAX environment does not have.")

    def close(self) -> None:
        """Pure functions have nothing to release."""
