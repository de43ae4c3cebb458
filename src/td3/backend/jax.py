"""The JAX backend. JAX transforms pure functions, so variables are passed in and out as values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import jax

from td3.backend.base import Backend, LossFunction, PreparedCall, Variable, keras
from td3.backend.devices import COMPILER_OPTIONS, describe_jax_device
from td3.types import Tensor

Values = list[Tensor]  # one for each variable of the backend


class JaxBackend(Backend):
    variables: Sequence[Variable] = ()

    def describe_device(self) -> str:
        return describe_jax_device()

    def use_precision(self) -> AbstractContextManager[Any]:
        if jax.default_backend() == "cpu" and not self.compiler:  # which may target a GPU
            return nullcontext()  # a CPU has no TF32, and an explicit precision slows its updates
        precision = "tensorfloat32" if self.allow_tf32 else "float32"
        return cast(AbstractContextManager[Any], jax.default_matmul_precision(precision))

    def compute_gradients(
        self, loss_function: LossFunction, variables: Sequence[Variable]
    ) -> tuple[tuple[Tensor, Any], list[Tensor]]:
        current_values = list(zip(self.variables, self.get_values(), strict=True))

        def compute_loss(values: Values) -> tuple[Tensor, Any]:
            with keras.StatelessScope([*current_values, *zip(variables, values, strict=True)]):
                return loss_function()

        values = [variable.value for variable in variables]
        return jax.value_and_grad(compute_loss, has_aux=True)(values)

    def run_conditionally(self, condition: Tensor, function: Callable[[], None]) -> None:
        values, pure_function = self.get_values(), self.make_pure(function)
        self.set_values(jax.lax.cond(condition, lambda: pure_function(values)[0], lambda: values))

    def run_scan(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        values, results = jax.lax.scan(self.make_pure(function), self.get_values(), inputs)
        self.set_values(values)
        return results

    def compile_function(
        self, function: Callable[..., Any], variables: Sequence[Variable]
    ) -> Callable[..., PreparedCall]:
        self.variables = variables
        compiler = self.compiler or partial(jax.jit, compiler_options=COMPILER_OPTIONS)
        compiled = compiler(self.make_pure(function))

        def run_compiled(*arguments: Any) -> Any:
            values, result = compiled(self.get_values(), *arguments)
            self.set_values(values)
            return jax.block_until_ready(result)

        return lambda *arguments: partial(run_compiled, *jax.device_put(arguments))

    def make_pure(self, function: Callable[..., Any]) -> Callable[..., tuple[Values, Any]]:
        """Return `function` as `(values, *arguments) -> (new_values, result)`, for scan or vmap."""

        def pure_function(values: Values, *arguments: Any) -> tuple[Values, Any]:
            scope = keras.StatelessScope(list(zip(self.variables, values, strict=True)))
            with scope, self.use_precision():
                result = function(*arguments)
                return self.get_values(), result

        return pure_function

    def get_values(self) -> Values:
        return [variable.value for variable in self.variables]

    def set_values(self, values: Values) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)


BACKEND_CLASS = JaxBackend
