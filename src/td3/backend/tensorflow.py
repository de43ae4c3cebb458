"""The TensorFlow backend."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from td3.backend.base import AdamCoefficients, Backend, LossFunction, PreparedCall, Variable
from td3.types import Tensor


class Float32Scope:
    """Disables TF32 while any thread is inside. TensorFlow has only a process-wide option."""

    def __init__(self) -> None:
        self.lock, self.entry_count, self.was_enabled = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self.lock:
            if not self.entry_count:
                self.was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
                tf.config.experimental.enable_tensor_float_32_execution(False)
            self.entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.entry_count -= 1
            if not self.entry_count:
                tf.config.experimental.enable_tensor_float_32_execution(self.was_enabled)


FLOAT32_SCOPE = Float32Scope()


class TensorFlowBackend(Backend):
    def describe_device(self) -> str:
        gpus = tf.config.get_visible_devices("GPU")
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return f"{details.get('device_name', 'GPU' if gpus else 'CPU')} (TensorFlow)"

    def use_precision(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.allow_tf32 else FLOAT32_SCOPE

    def compute_gradients(
        self, loss_function: LossFunction, variables: Sequence[Variable]
    ) -> tuple[tuple[Tensor, Any], list[Tensor]]:
        watched = [variable.value for variable in variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            result = loss_function()
        return result, tape.gradient(result[0], watched)

    def run_conditionally(self, condition: Tensor, function: Callable[[], None]) -> None:
        tf.cond(condition, function, lambda: None)

    def run_scan(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        return tf.map_fn(function, inputs, fn_output_signature=tf.float32)

    def compile_function(
        self, function: Callable[..., Any], variables: Sequence[Variable]
    ) -> Callable[..., PreparedCall]:
        concrete_functions: dict[Any, Any] = {}

        def run_compiled(concrete_function: Any, tensors: list[Tensor]) -> Any:
            with self.use_precision():  # kernels read the option when they run, not when traced
                return concrete_function(*tensors)

        def prepare_call(*arguments: Any) -> PreparedCall:
            tensors = [tf.convert_to_tensor(array) for array in tf.nest.flatten(arguments)]
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            if shapes not in concrete_functions:
                concrete_functions[shapes] = tf.function(
                    lambda *leaves: function(*tf.nest.pack_sequence_as(arguments, leaves)),
                    jit_compile=self.use_xla,
                    autograph=False,
                ).get_concrete_function(*tensors)
            return partial(run_compiled, concrete_functions[shapes], tensors)

        return prepare_call

    def apply_adam_update(
        self,
        variable: Variable,
        momentum: Variable,
        velocity: Variable,
        gradient: Tensor,
        adam: AdamCoefficients,
    ) -> None:
        """Use the fused kernel. Outside XLA, separate operations make ten passes over memory."""
        tf.raw_ops.ResourceApplyAdam(
            var=variable.value.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            grad=gradient,
            lr=adam.learning_rate,
            beta1=adam.beta_1,
            beta2=adam.beta_2,
            beta1_power=adam.beta_1_power,
            beta2_power=adam.beta_2_power,
            epsilon=adam.epsilon,
        )


BACKEND_CLASS = TensorFlowBackend
