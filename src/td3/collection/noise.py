"""Exploration noise of unit variance, as [env, action] arrays."""

import numpy as np

from td3.types import Array

OU_THETA = 0.15  # as in DDPG (Lillicrap et al. 2016)
PINK_LENGTH = 1000  # the longest correlation, in steps
WHITE_NOISE_ROWS = 64  # drawn at once, because each call of the generator is slow


class GaussianNoise:
    def __init__(self, env_count: int, action_dim: int) -> None:
        self.shape = env_count, action_dim
        self._samples: list[Array] = []

    def sample_noise(self, rng: np.random.Generator) -> Array:
        if not self._samples:
            step_count = max(1, WHITE_NOISE_ROWS // self.shape[0])
            self._samples = list(rng.standard_normal((step_count, *self.shape), np.float32)[::-1])
        return self._samples.pop()

    def reset_noise(self, env_indices: Array) -> None:
        """Make the next samples of these environments independent of their earlier ones."""
        if len(env_indices) == self.shape[0]:  # a run resumed here has no samples left either
            self._samples = []


class OrnsteinUhlenbeckNoise(GaussianNoise):
    def __init__(self, env_count: int, action_dim: int) -> None:
        super().__init__(env_count, action_dim)
        self._state = np.zeros(self.shape, np.float32)
        self._needs_reset = np.ones((env_count, 1), bool)

    def sample_noise(self, rng: np.random.Generator) -> Array:
        white_noise, decay = super().sample_noise(rng), 1 - OU_THETA
        continued = decay * self._state + (1 - decay**2) ** 0.5 * white_noise
        self._state = np.where(self._needs_reset, white_noise, continued)
        self._needs_reset[:] = False
        return self._state

    def reset_noise(self, env_indices: Array) -> None:
        super().reset_noise(env_indices)
        self._needs_reset[env_indices] = True


class PinkNoise(GaussianNoise):
    """White noise, filtered so that its power falls as 1/f (Eberhard et al. 2023)."""

    def __init__(self, env_count: int, action_dim: int) -> None:
        super().__init__(env_count, action_dim)
        frequency = np.maximum(np.abs(np.fft.fftfreq(PINK_LENGTH)), 1 / PINK_LENGTH)
        self._gain = np.sqrt(1 / frequency / np.mean(1 / frequency))
        self._sequences = np.zeros((PINK_LENGTH, *self.shape), np.float32)
        self._position = PINK_LENGTH  # shared by all environments: the sequences are stationary
        self._reset_indices: list[Array] = []

    def sample_noise(self, rng: np.random.Generator) -> Array:
        if self._position == PINK_LENGTH:
            self._position, self._reset_indices = 0, [np.arange(self.shape[0])]
        while self._reset_indices:
            indices = self._reset_indices.pop()
            spectrum = np.fft.fft(rng.standard_normal((len(indices), self.shape[1], PINK_LENGTH)))
            self._sequences[:, indices] = np.fft.ifft(spectrum * self._gain).real.transpose(2, 0, 1)
        self._position += 1
        sample: Array = self._sequences[self._position - 1]
        return sample

    def reset_noise(self, env_indices: Array) -> None:
        if len(env_indices) == self.shape[0]:
            self._position = PINK_LENGTH
        elif self._position < PINK_LENGTH:
            self._reset_indices.append(env_indices)


# For the compiled loop, each kind as a sum of Ornstein-Uhlenbeck processes with these decays per
# step. Equal variance in each interval of log-frequency gives power that falls as 1/f.
NOISE_DECAYS = {
    "gaussian": [0.0],
    "ou": [1 - OU_THETA],
    "pink": np.exp(-np.geomspace(5 / PINK_LENGTH, 2, 6)).tolist(),
}
NOISE_TYPES = {"gaussian": GaussianNoise, "ou": OrnsteinUhlenbeckNoise, "pink": PinkNoise}
