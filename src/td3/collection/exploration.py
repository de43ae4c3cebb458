"""The behavior policy: random actions at first, then the actor's with noise."""

import math
from collections.abc import Callable

import numpy as np

from td3.collection.noise import NOISE_TYPES, WHITE_NOISE_ROWS
from td3.config.schema import CollectionConfig
from td3.seeding import RandomStream, create_rng
from td3.types import Array

Policy = Callable[[Array], Array]  # from the networks' inputs to normalized actions

STD_RESAMPLING_INTERVAL = 1000  # vector steps, for episodes that are longer

_LOW, _HIGH = np.array(-1, np.float32), np.array(1, np.float32)


def apply_decay[T: (float, Array)](value: T, half_life: int, step_count: T) -> T:
    return value * 0.5 ** (step_count / half_life) if half_life else value


def compute_episode_std(fraction: Array, config: CollectionConfig) -> Array:
    """Map a uniform sample of [0, 1) to the standard deviation of an episode's noise."""
    min_std, max_std = config.exploration_noise, config.max_exploration_noise
    if config.noise_scale_distribution == "uniform":
        return min_std + (max_std - min_std) * fraction
    return min_std * (max_std / min_std) ** fraction


class ExplorationPolicy:
    """Its generator restarts with each episode of environment 0, so resuming there is exact.

    Args:
        config: The exploration settings.
        action_dim: The length of a normalized action.
        seed: The run's seed.
        noise_scale: A factor on the noise of each action.
        discrete_dim: How many of the last actions are scores of discrete options.
    """

    def __init__(
        self,
        config: CollectionConfig,
        action_dim: int,
        seed: int,
        noise_scale: Array | float = 1.0,
        discrete_dim: int = 0,
    ) -> None:
        self.config, self.seed = config, seed
        self.noise_scale, self.discrete_dim = noise_scale, discrete_dim
        self.noise = NOISE_TYPES[config.noise_kind](config.n_envs, action_dim)
        # The last actions without noise. They are infinite in the random phase, which has none.
        self.policy_actions: Array = np.full(self.noise.shape, np.inf, np.float32)
        self._no_policy_actions = self.policy_actions
        self._rng: np.random.Generator | None = None
        self._random_actions: list[Array] = []
        self._std = np.full(self.noise.shape, config.exploration_noise * noise_scale, np.float32)
        self._std_age = STD_RESAMPLING_INTERVAL
        self._ended_indices: list[Array] = []

    def sample_actions(
        self, actor: Policy, observations: Array, step_count: int, episode_indices: Array
    ) -> Array:
        """Return an exploring action in [-1, 1] for each environment.

        Args:
            actor: The deterministic policy. It is not called during the random phase.
            observations: The actor's inputs, one row for each environment.
            step_count: The number of transitions that were collected so far.
            episode_indices: The index of the current episode of each environment.
        """
        config, rng = self.config, self._rng
        if rng is None:
            rng = self._rng = create_rng(
                self.seed, RandomStream.EXPLORATION, 0, int(episode_indices[0])
            )
        learning_step_count = step_count - config.learning_starts
        self.policy_actions = self._no_policy_actions
        if learning_step_count >= 0:
            self.policy_actions = actor(observations)
            actions = self.policy_actions + self._sample_noise(rng, learning_step_count)
            if self.discrete_dim:  # small noise never changes a decisive choice, so add ε-greedy
                scores = actions[:, -self.discrete_dim :]
                is_random = rng.random(scores.shape) < config.exploration_noise
                scores[is_random] = rng.uniform(-1, 1, np.count_nonzero(is_random))
        elif config.warm_up_noise:
            actions = config.warm_up_noise * self.noise.sample_noise(rng)
        else:
            return self._sample_uniform_actions(rng, -learning_step_count)
        clipped: Array = np.minimum(np.maximum(actions, _LOW), _HIGH)
        return clipped

    def _sample_uniform_actions(self, rng: np.random.Generator, remaining_steps: int) -> Array:
        if not self._random_actions:  # drawn together, because each call of the generator is slow
            count = math.ceil(min(WHITE_NOISE_ROWS, remaining_steps) / self.config.n_envs)
            samples = rng.uniform(-1, 1, (count, *self.noise.shape))
            self._random_actions = list(samples.astype(np.float32)[::-1])
        return self._random_actions.pop()

    def _sample_noise(self, rng: np.random.Generator, learning_step_count: int) -> Array:
        config = self.config
        if config.has_noise_range:
            if self._std_age == STD_RESAMPLING_INTERVAL:
                self._std_age, self._ended_indices = 0, [np.arange(config.n_envs)]
            self._std_age += 1
            while self._ended_indices:
                indices = self._ended_indices.pop()
                fractions = rng.random((len(indices), 1))
                self._std[indices] = self.noise_scale * compute_episode_std(fractions, config)
        noise: Array = self._std * self.noise.sample_noise(rng)
        if config.noise_half_life:
            noise *= apply_decay(1, config.noise_half_life, learning_step_count)
        return noise

    def end_episodes(self, env_indices: Array, has_new_first_episode: bool) -> None:
        """Reset the noise of `env_indices`, and the generator if environment 0 was reset."""
        self.noise.reset_noise(env_indices)
        if len(env_indices) == self.config.n_envs:
            self._std_age = STD_RESAMPLING_INTERVAL
        elif self._std_age < STD_RESAMPLING_INTERVAL:
            self._ended_indices.append(env_indices)
        if has_new_first_episode:
            self._rng, self._random_actions = None, []
