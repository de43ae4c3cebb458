"""Critic losses, and the terms of the actor loss.

A critic loss takes TD errors as [batch, critic]. It averages over the batch and sums over critics.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from td3.algorithm.targets import apply_rate_limit, compute_cloning_error
from td3.backend.base import Variable, ops
from td3.config.schema import UpdateConfig
from td3.types import Batch, Tensor

SATURATION_THRESHOLD = 2.5  # tanh(2.5) is 0.987, and its slope there is 0.03
SMOOTH_CHANGE = 0.01  # below this normalized change, the smoothness loss is quadratic


def compute_mse_loss(td_errors: Tensor) -> Tensor:
    """TD3's loss: the mean squared TD error."""
    return ops.sum(ops.mean(td_errors * td_errors, axis=0))


def compute_huber_loss(td_errors: Tensor, exponent: float = 0.0) -> Tensor:
    """δ²/2 up to |δ| = 1, and beyond it a curve with slope |δ|^exponent."""
    magnitude = ops.abs(td_errors)
    inner, outer = ops.minimum(magnitude, 1.0), ops.maximum(magnitude, 1.0)
    loss = inner * inner / 2 + (outer ** (1 + exponent) - 1) / (1 + exponent)
    return ops.sum(ops.mean(loss, axis=0))


def compute_pal_loss(td_errors: Tensor, exponent: float) -> Tensor:
    """PAL: with uniform replay, the expected gradient of Huber with LAP (Fujimoto et al. 2020)."""
    priorities = ops.maximum(ops.max(ops.abs(td_errors), axis=1), 1.0) ** exponent
    return compute_huber_loss(td_errors, exponent) / ops.stop_gradient(ops.mean(priorities))


CriticLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def get_critic_loss(config: UpdateConfig) -> CriticLoss:
    """Return a function from Q-values and their TD target to the loss and the TD errors."""
    losses: dict[str, Callable[[Tensor], Tensor]] = {
        "squared": compute_mse_loss,
        "huber": compute_huber_loss,
        "pal": partial(compute_pal_loss, exponent=config.priority_exponent),
    }

    def compute_loss(q_values: Tensor, target_q: Tensor) -> tuple[Tensor, Tensor]:
        td_errors = q_values - target_q[:, None]
        return losses[config.critic_loss](td_errors), td_errors

    return compute_loss


class ActorOutput(NamedTuple):
    """The inputs of an actor loss term."""

    pre_tanh: Tensor  # [batch, action]
    action: Tensor  # π(s), [batch, action]
    q_values: Tensor  # Q(s, π(s)), [batch, critic]
    batch: Batch


ActorLossTerm = Callable[[ActorOutput], Tensor]


def compute_policy_gradient_loss(output: ActorOutput) -> Tensor:
    """−Q(s, π(s)), whose gradient is the deterministic policy gradient (Silver et al. 2014)."""
    return -ops.mean(output.q_values)


def compute_td3_bc_loss(output: ActorOutput, bc_weight: Variable, reduction: str) -> Tensor:
    """Fujimoto and Gu 2021, equations 3 and 5, divided by α = 1 / `bc_weight`."""
    q_scale = ops.stop_gradient(ops.maximum(ops.mean(ops.abs(output.q_values)), 1e-8))
    logged_action = apply_rate_limit(output.batch.action, output.batch.extras)
    cloning_loss = ops.mean(compute_cloning_error(output.action, logged_action, reduction))
    return compute_policy_gradient_loss(output) / q_scale + bc_weight * cloning_loss


def compute_saturation_loss(output: ActorOutput, weight: float) -> Tensor:
    """Penalize outputs where tanh is flat, because the gradient of Q vanishes there."""
    excess = ops.relu(ops.abs(output.pre_tanh) - SATURATION_THRESHOLD)
    return weight * ops.mean(excess * excess)


def compute_pre_tanh_loss(output: ActorOutput, weight: float) -> Tensor:
    """Pull the action toward the middle of its range where Q does not depend on it."""
    return weight * ops.mean(ops.square(output.pre_tanh))


def compute_smoothness_loss(
    output: ActorOutput, weight: float, compute_next_action: Callable[[Batch], Tensor]
) -> Tensor:
    """Penalize the absolute change of the action between consecutive steps.

    A policy with history is compared with the previous action that it reads. Any other is compared
    with its own action one step later, as in CAPS (Mysore et al. 2021).
    """
    extras = output.batch.extras
    if "previous_action" in extras:
        change = (output.action - extras["previous_action"]) * extras["has_previous_action"]
    else:
        change = compute_next_action(output.batch) - ops.tanh(output.pre_tanh)
    return weight * ops.mean(ops.sqrt(change * change + SMOOTH_CHANGE**2))


def get_actor_loss_terms(
    config: UpdateConfig, bc_weight: Variable, compute_next_action: Callable[[Batch], Tensor]
) -> list[ActorLossTerm]:
    terms: list[ActorLossTerm] = [
        partial(compute_td3_bc_loss, bc_weight=bc_weight, reduction=config.cloning_reduction)
        if config.cloning
        else compute_policy_gradient_loss
    ]
    if config.saturation_penalty:
        terms.append(partial(compute_saturation_loss, weight=config.saturation_penalty))
    if config.pre_tanh_penalty:
        terms.append(partial(compute_pre_tanh_loss, weight=config.pre_tanh_penalty))
    if weight := config.action_smoothness_weight:
        terms.append(
            partial(compute_smoothness_loss, weight=weight, compute_next_action=compute_next_action)
        )
    return terms
