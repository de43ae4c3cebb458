"""The interface that the learner needs from a framework."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from td3.backend.initialization import import_framework, initialize_backend
from td3.errors import SettingError
from td3.types import Tensor

BACKEND_NAME = initialize_backend()
keras: Any = import_framework("keras")  # other modules take it from here, after the options are set
ops = keras.ops

Variable = Any  # a keras.Variable
LossFunction = Callable[[], tuple[Tensor, Any]]  # returns (scalar loss, auxiliary output)
PreparedCall = Callable[[], Any]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # of pure functions, like jax.jit


class AdamCoefficients(NamedTuple):
    learning_rate: Tensor
    beta_1: float
    beta_2: float
    beta_1_power: Tensor  # β₁ to the number of the step, counted from 1
    beta_2_power: Tensor
    epsilon: float


class Backend(ABC):
    """Differentiates and compiles functions that read and assign Keras variables."""

    def __init__(self, use_xla: bool, allow_tf32: bool, compiler: Compiler | None) -> None:
        self.use_xla, self.allow_tf32, self.compiler = use_xla, allow_tf32, compiler

    @abstractmethod
    def describe_device(self) -> str:
        """Return the device that compiled functions run on, and the framework."""

    @abstractmethod
    def use_precision(self) -> AbstractContextManager[Any]:
        """Return a context in which float32 products are not rounded to TF32, unless `allow_tf32`.

        Both frameworks use TF32 on a recent GPU by default. Compiled functions enter this context.
        """

    @abstractmethod
    def compute_gradients(
        self, loss_function: LossFunction, variables: Sequence[Variable]
    ) -> tuple[tuple[Tensor, Any], list[Tensor]]:
        """Return the result of `loss_function`, and the gradient of its loss for each variable."""

    @abstractmethod
    def run_conditionally(self, condition: Tensor, function: Callable[[], None]) -> None:
        """Apply the assignments in `function` only if `condition` is true."""

    @abstractmethod
    def run_scan(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Call `function` on each leading index of `inputs` in order, and stack the results."""

    @abstractmethod
    def compile_function(
        self, function: Callable[..., Any], variables: Sequence[Variable]
    ) -> Callable[..., PreparedCall]:
        """Compile `function`, which may assign `variables` and no others.

        Returns:
            A function that converts array arguments to tensors, and returns the call that
            runs `function` on them. That call releases the GIL only once, for its computation, so
            a second thread can make it without competing with the first for the GIL.
        """

    def apply_adam_update(
        self,
        variable: Variable,
        momentum: Variable,
        velocity: Variable,
        gradient: Tensor,
        adam: AdamCoefficients,
    ) -> None:
        """Apply one Adam step in place (Kingma and Ba 2015, the end of section 2)."""
        step_size = adam.learning_rate * ops.sqrt(1 - adam.beta_2_power) / (1 - adam.beta_1_power)
        momentum.assign_add((gradient - momentum) * (1 - adam.beta_1))
        velocity.assign_add((ops.square(gradient) - velocity) * (1 - adam.beta_2))
        variable.assign_sub(momentum * step_size / (ops.sqrt(velocity) + adam.epsilon))


def create_backend(
    use_xla: bool = False, allow_tf32: bool = False, compiler: Compiler | None = None
) -> Backend:
    """Return a backend of the active framework. `compiler` replaces `jax.jit`, and needs JAX."""
    if compiler and BACKEND_NAME != "jax":
        raise SettingError(
            f"vmap_seeds needs Keras on JAX, but the main script imports it on {BACKEND_NAME}. "
            "Set KERAS_BACKEND=jax."
        )
    module = importlib.import_module(f"td3.backend.{BACKEND_NAME}")
    backend: Backend = module.BACKEND_CLASS(use_xla, allow_tf32, compiler)
    return backend


def create_variable(value: Any, dtype: str = "float32") -> Variable:
    return keras.Variable(value, dtype=dtype, trainable=False, name="variable")
