"""One vector step on the device: reset, explore, step, and track each episode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from td3.collection.episodes import LAST_VALUE_KEYS
from td3.collection.exploration import STD_RESAMPLING_INTERVAL, compute_episode_std
from td3.collection.noise import NOISE_DECAYS
from td3.config import Config
from td3.envs.jax_envs import EnvState, JaxEnv
from td3.envs.spaces import Spaces
from td3.envs.validation import call_user_code
from td3.errors import EnvError
from td3.types import Array, Tensor, TransitionBatch


class Episodes(NamedTuple):
    """The current episode of each environment."""

    indices: Tensor
    lengths: Tensor  # 0 until its first step, which begins with the reset
    returns: Tensor
    info_means: dict[str, Tensor]


class CollectorState(NamedTuple):
    envs: EnvState
    episodes: Episodes
    noise: Tensor  # [process, env, action]: processes of unit variance, which are summed
    noise_std: Tensor  # [env, 1]


class StepRecord(NamedTuple):
    transitions: TransitionBatch
    policy_actions: Tensor  # without noise; infinite in the random phase
    is_done: Tensor
    episodes: Episodes  # including this step


class DeviceCollector:
    """The counterpart of `Collector` and `ExplorationPolicy`, as pure functions.

    Args:
        env: The environment.
        config: The run's settings.
        spaces: The agent's spaces.
        offset: The observation offset of `PolicyInterface`.
        batch_axes: The names of the enclosing `vmap` axes.
    """

    def __init__(
        self,
        env: JaxEnv,
        config: Config,
        spaces: Spaces,
        offset: Array | None,
        batch_axes: tuple[str, ...],
    ) -> None:
        self.env, self.config, self.spaces = env, config, spaces
        self.offset, self.batch_axes = offset, batch_axes
        self.noise_decays = np.array(NOISE_DECAYS[config.noise_kind], np.float32)[:, None, None]

    def get_state_shapes(self) -> CollectorState:
        """Return the shapes and types of the state, or raise the environment's EnvError."""
        count, action_dim = self.config.n_envs, self.spaces.spec.action_dim
        keys, floats = jax.ShapeDtypeStruct((count, 2), jnp.uint32), np.zeros(count, np.float32)
        envs = call_user_code("reset()", jax.eval_shape, self.env.reset, keys)
        jax.eval_shape(self.flatten_observations, envs.observation)
        actions = jax.ShapeDtypeStruct((count, *self.spaces.action.space.shape), jnp.float32)
        _, output = call_user_code("step()", jax.eval_shape, self.env.step, envs, actions)
        counts = np.zeros(count, np.int32)
        noise = np.zeros((len(self.noise_decays), count, action_dim), np.float32)
        episodes = Episodes(counts, counts, floats, output.info)
        return CollectorState(envs, episodes, noise, floats[:, None])

    def get_record_shapes(self, state: CollectorState) -> StepRecord:
        """Return arrays with the shapes and types of a record."""
        observations, actions = self.flatten_observations(state.envs.observation), state.noise[0]
        _, lengths, returns, _ = state.episodes
        flags = lengths > 0
        transitions = TransitionBatch(observations, actions, returns, observations, flags, lengths)
        return StepRecord(transitions, actions, flags, state.episodes)

    def collect_step(
        self,
        state: CollectorState,
        actor: Callable[[Tensor], Tensor],
        key: Tensor,
        is_random_phase: Tensor,
        noise_factor: Tensor,
    ) -> tuple[CollectorState, StepRecord]:
        reset_key, exploration_key = jax.random.split(key)
        state = self.start_episodes(state, reset_key)
        observations = self.flatten_observations(state.envs.observation)
        policy_actions = actor(observations)
        state, noise, random_actions = self.explore(state, exploration_key)
        actions: Tensor = jnp.where(
            is_random_phase, random_actions, policy_actions + noise_factor * noise
        )
        actions = actions.clip(-1, 1)
        envs, output = self.env.step(state.envs, self.denormalize_actions(actions))

        indices, lengths, returns, info_means = state.episodes
        has_started, lengths = lengths > 0, lengths + 1
        transitions = TransitionBatch(
            observations,
            actions,
            output.reward,
            self.flatten_observations(envs.observation),
            output.terminated,
            has_started * jnp.int32(self.config.n_envs),
        )
        returns = jnp.where(has_started, returns, 0) + output.reward
        info_means = {
            name: jnp.where(
                has_started & (name not in LAST_VALUE_KEYS),
                mean + (output.info[name] - mean) / lengths,
                output.info[name],
            )
            for name, mean in info_means.items()
        }
        episodes = Episodes(indices, lengths, returns, info_means)
        policy_actions = jnp.where(is_random_phase, jnp.inf, policy_actions)
        record = StepRecord(transitions, policy_actions, output.is_done, episodes)
        episodes = episodes._replace(
            indices=indices + output.is_done, lengths=jnp.where(output.is_done, 0, lengths)
        )
        return state._replace(envs=envs, episodes=episodes), record

    def start_episodes(self, state: CollectorState, key: Tensor) -> CollectorState:
        """Reset the environments whose episodes have ended, and draw the scale of their noise."""
        config, episodes = self.config, state.episodes
        needs_std = episodes.lengths % STD_RESAMPLING_INTERVAL == 0

        def reset_envs() -> CollectorState:
            keys = jax.random.split(key, config.n_envs + 1)
            env_keys = jax.vmap(jax.random.fold_in)(keys[1:], episodes.indices)
            envs = self.env.reset_selected(state.envs, env_keys, episodes.lengths == 0)
            std: Any = config.exploration_noise
            if config.has_noise_range:
                fractions: Tensor = jax.random.uniform(keys[0], (config.n_envs, 1))
                std = compute_episode_std(fractions, config)
            std = jnp.where(needs_std[:, None], std, state.noise_std)
            return state._replace(envs=envs, noise_std=std)

        # A reset can cost as much as a step. With a condition per seed, vmap would always run it.
        is_needed = jax.lax.psum(needs_std.sum(), self.batch_axes) > 0
        started: CollectorState = jax.lax.cond(is_needed, reset_envs, lambda: state)
        return started

    def explore(self, state: CollectorState, key: Tensor) -> tuple[CollectorState, Tensor, Tensor]:
        """Return the next state, the noise for the actor's action, and a random action."""
        white_noise = jax.random.normal(key, state.noise.shape)
        decays = self.noise_decays * (state.episodes.lengths > 0)[:, None]
        processes = decays * state.noise + jnp.sqrt(1 - decays**2) * white_noise
        noise = processes.sum(axis=0) / len(processes) ** 0.5
        if self.config.warm_up_noise:
            random_actions = self.config.warm_up_noise * noise
        else:  # uniform, without a second draw
            random_actions = jax.lax.erf(white_noise[0] / 2**0.5)
        return state._replace(noise=processes), state.noise_std * noise, random_actions

    def flatten_observations(self, observations: Any) -> Tensor:
        columns = []
        for leaf in self.spaces.observation.leaves:
            try:
                values = leaf.select_member(observations)
                columns.append(values.reshape(self.config.n_envs, leaf.flat_dim))
            except (LookupError, TypeError, AttributeError) as error:
                raise EnvError(
                    f"{leaf.expression} is not an array of shape {leaf.shape} ({error})"
                ) from None
        flat = jnp.concatenate(columns, axis=1, dtype=jnp.float32)
        return flat if self.offset is None else flat - self.offset.astype(np.float32)

    def denormalize_actions(self, actions: Tensor) -> Tensor:
        scaler = self.spaces.action
        values = scaler.center + jnp.matmul(actions, scaler.scale_matrix, precision="float32")
        values = values.clip(scaler.low, scaler.high)
        return values.astype(jnp.float32).reshape(-1, *scaler.space.shape)
