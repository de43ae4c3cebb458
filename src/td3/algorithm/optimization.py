"""The optimizer, and the counter that schedules delayed updates."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from td3.backend.base import (
    AdamCoefficients,
    Backend,
    LossFunction,
    Variable,
    create_variable,
    keras,
    ops,
)
from td3.networks.layers import Module
from td3.types import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
MAX_UNROLL_LENGTH = 4  # each unrolled update is traced separately


class Adam(Module):
    """Adam (Kingma and Ba 2015) over `parameters`, with its state keyed by their paths.

    With `weight_decay`, it is AdamW (Loshchilov and Hutter 2019).
    """

    def __init__(
        self,
        backend: Backend,
        parameters: Mapping[str, Variable],
        learning_rate: float,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.backend, self.parameters, self.weight_decay = backend, parameters, weight_decay
        self.variables = {
            "step_count": create_variable(0, "int32"),
            "learning_rate": create_variable(learning_rate),
            "last_loss": create_variable(0.0),
        } | {
            f"{moment}/{path}": create_variable(np.zeros(parameter.shape), parameter.dtype)
            for path, parameter in parameters.items()
            for moment in ("momentum", "velocity")
        }

    def apply_gradient_step(self, loss_function: LossFunction) -> Any:
        """Apply one optimizer step.

        Args:
            loss_function: Returns `(loss, auxiliary_output)`, where `loss` is a scalar.

        Returns:
            The auxiliary output, computed before the step.
        """
        state, parameters = self.variables, self.parameters
        (loss, auxiliary_output), gradients = self.backend.compute_gradients(
            loss_function, list(parameters.values())
        )
        state["last_loss"].assign(loss)
        state["step_count"].assign_add(1)
        step = ops.cast(state["step_count"], "float32")
        learning_rate = ops.convert_to_tensor(state["learning_rate"])
        adam = AdamCoefficients(learning_rate, BETA_1, BETA_2, BETA_1**step, BETA_2**step, EPSILON)
        for path, gradient in zip(parameters, gradients, strict=True):
            momentum, velocity = state[f"momentum/{path}"], state[f"velocity/{path}"]
            if self.weight_decay:
                parameters[path].assign(parameters[path] * (1 - learning_rate * self.weight_decay))
            self.backend.apply_adam_update(parameters[path], momentum, velocity, gradient, adam)
        return auxiliary_output


class UpdateCounter:
    """Counts updates, and unrolls `policy_delay` of them into one loop iteration.

    Which unrolled update trains the actor is then known while tracing. That is a tenth faster than
    a conditional, which prevents the operations before and after it from running in parallel.
    """

    def __init__(self, backend: Backend, policy_delay: int, block_size: int) -> None:
        self.backend = backend
        can_unroll = policy_delay <= MAX_UNROLL_LENGTH and block_size % policy_delay == 0
        self.unroll_length = policy_delay if can_unroll and not backend.use_xla else 1
        self.unroll_index = 0  # of the update that is being traced
        self.count = create_variable(0, "int32")

    def run_updates(self, update_step: Callable[..., Tensor], inputs: tuple[Any, ...]) -> Tensor:
        """Call `update_step` on each leading index of `inputs`, and stack the results."""

        def run_unrolled_updates(unrolled_inputs: tuple[Any, ...]) -> Tensor:
            results = []
            for index in range(self.unroll_length):
                self.unroll_index = index
                arguments = keras.tree.map_structure(itemgetter(index), unrolled_inputs)
                results.append(update_step(*arguments))
            self.count.assign_add(self.unroll_length)
            return ops.stack(results)

        grouped_inputs = keras.tree.map_structure(
            lambda x: ops.reshape(x, (-1, self.unroll_length, *x.shape[1:])), inputs
        )
        results = self.backend.run_scan(run_unrolled_updates, grouped_inputs)
        return ops.reshape(results, (-1, *results.shape[2:]))

    def run_periodically(self, period: int, function: Callable[[], None]) -> None:
        """Call `function` in updates 0, period, 2 × period, ..."""
        if self.unroll_index % math.gcd(period, self.unroll_length):
            return
        if self.unroll_length % period == 0:
            function()
        else:
            self.backend.run_conditionally((self.count + self.unroll_index) % period == 0, function)
