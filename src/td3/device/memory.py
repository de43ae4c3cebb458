"""How much memory the compiled loop needs, and how much the device has."""

import jax

from td3.config import Config
from td3.errors import SettingError
from td3.types import EnvSpec
from td3.utils.resources import get_memory_limit

REPLAY_DEVICE_FRACTION = 0.8  # the rest is for the networks, the batches and the physics


def get_replay_bytes(config: Config, spec: EnvSpec) -> int:
    """Return the size of one seed's `Replay`."""
    return config.buffer_size * (4 * (2 * spec.observation_dim + spec.action_dim + 3) + 1)


def count_fitting_seeds(config: Config, spec: EnvSpec) -> int:
    """Return how many seeds' replay fits on the device, and its copy on the host.

    Raises:
        SettingError: Not even one does.
    """
    device_bytes, host_limit = get_replay_bytes(config, spec), get_memory_limit()
    host_bytes = config.buffer_size * spec.transition_bytes
    if stats := jax.local_devices()[0].memory_stats():
        limit = stats["bytes_limit"]
    else:  # the CPU, which holds both copies
        limit, device_bytes = host_limit, device_bytes + host_bytes
    if (count := REPLAY_DEVICE_FRACTION * limit / device_bytes) < 1:
        raise SettingError(
            f"Replay with buffer_size={config.buffer_size:,} needs {device_bytes / 1e9:,.1f} GB, "
            f"and the device has {limit / 1e9:,.1f} GB. Set buffer_size to at most "
            f"{int(count * config.buffer_size):,}."
        )
    return max(1, int(min(count, REPLAY_DEVICE_FRACTION * host_limit / host_bytes)))
