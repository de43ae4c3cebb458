"""TD targets, and the update of the target networks."""

from td3.backend.base import create_variable, ops
from td3.config.schema import UpdateConfig
from td3.networks.layers import Module
from td3.types import Tensor


def add_target_noise(action: Tensor, noise: Tensor, std: float, noise_clip: float) -> Tensor:
    """Target policy smoothing: clip(a + clip(σε, -c, c), -1, 1) (Fujimoto et al. 2018, eq. 14).

    Args:
        action: The target actor's action, [batch, action].
        noise: Standard normal samples ε, [batch, action].
        std: σ.
        noise_clip: c.
    """
    assert action.shape == noise.shape, (action.shape, noise.shape)
    return ops.clip(action + ops.clip(std * noise, -noise_clip, noise_clip), -1.0, 1.0)


def apply_rate_limit(action: Tensor, extras: dict[str, Tensor], prefix: str = "") -> Tensor:
    """Clip `action` to the batch's bounds, if it has any, and pass its gradient through.

    The gradient of the clipped action would be zero, and the actor could not leave a bound.
    """
    if f"{prefix}action_low" not in extras:
        return action
    limited = ops.clip(action, extras[f"{prefix}action_low"], extras[f"{prefix}action_high"])
    return action + ops.stop_gradient(limited - action)


def compute_cloning_error(action: Tensor, logged_action: Tensor, reduction: str) -> Tensor:
    """Return the "mean" or "sum" of the squared differences over the actions, as [batch]."""
    return getattr(ops, reduction)(ops.square(action - logged_action), axis=1)


def compute_cloning_penalty(action: Tensor, extras: dict[str, Tensor], reduction: str) -> Tensor:
    """ReBRAC's ‖a′ − â′‖², or 0 without a logged next action â′ (Tarasov et al. 2023)."""
    error = compute_cloning_error(action, extras["next_action"], reduction)
    return error * extras["has_next_action"]


def compute_td_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """Return r + γ Q′ as [batch].

    Args:
        reward: [batch].
        discount: [batch]. It is 0 after a termination, but not after a truncation.
        next_q: The bootstrap value, [batch].
    """
    # [batch] with [batch, 1] would silently broadcast to [batch, batch].
    assert len(reward.shape) == 1, reward.shape
    assert reward.shape == discount.shape == next_q.shape, (discount.shape, next_q.shape)
    return reward + discount * next_q


def polyak_update(target: Module, source: Module, tau: float) -> None:
    """θ′ ← τθ + (1 − τ)θ′."""
    for path, variable in target.variables.items():
        value = source.variables[path]
        variable.assign(value if tau == 1 else variable + tau * (value - variable))


class TargetValues(Module):
    """TD3's unclipped TD target."""

    def select_minimum(self, q_values: Tensor) -> Tensor:
        """From the outputs of all target critics, [batch, critic], return the smallest."""
        return ops.min(q_values, axis=1)

    def compute_td_target(self, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        return compute_td_target(reward, discount, next_q)

    def update_clip_range(self) -> None:
        """Called with each update of the target networks."""


class TargetValueBounds(TargetValues):
    """Clips bootstrap values to the returns that the rewards so far allow.

    If Q′ ≤ M = max r / (1 − γ) over all transitions, then r + γQ′ ≤ M. So the bounds exclude no
    true value, and extrapolation errors cannot accumulate beyond them.
    """

    def __init__(self) -> None:
        self.bounds = create_variable([1e30, -1e30])
        self.variables = {"bounds": self.bounds}

    def compute_td_target(self, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        limits = reward / ops.maximum(1 - discount, 1e-6)
        low = ops.minimum(self.bounds[0], ops.min(limits))
        high = ops.maximum(self.bounds[1], ops.max(limits))
        self.bounds.assign(ops.stack([low, high]))
        return compute_td_target(reward, discount, ops.clip(next_q, low, high))


class TargetValueClipper(TargetValues):
    """Clips bootstrap values to the range of earlier TD targets (Fujimoto et al. 2023)."""

    def __init__(self) -> None:
        self.running_range = create_variable([1e30, -1e30])
        self.clip_range = create_variable([0.0, 0.0])
        self.variables = {"running_range": self.running_range, "clip_range": self.clip_range}

    def compute_td_target(self, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        next_q = ops.clip(next_q, self.clip_range[0], self.clip_range[1])
        target_q = compute_td_target(reward, discount, next_q)
        low = ops.minimum(self.running_range[0], ops.min(target_q))
        high = ops.maximum(self.running_range[1], ops.max(target_q))
        self.running_range.assign(ops.stack([low, high]))
        return target_q

    def update_clip_range(self) -> None:
        self.clip_range.assign(self.running_range)


def create_target_values(config: UpdateConfig) -> TargetValues:
    if config.value_clamp:  # its range is the narrower one
        return TargetValueClipper()
    return TargetValueBounds() if config.value_bounds else TargetValues()
