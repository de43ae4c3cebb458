"""Layers with weights. Each variable has a stable path, which is its key in a checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from td3.backend.base import Variable, create_variable, keras, ops
from td3.inference.graph import GraphValue
from td3.networks.operations import apply_dense, apply_operation
from td3.types import Tensor

BATCH_NORM_EPSILON = 1e-5

BatchStatistics = list[tuple[Tensor, Tensor]]  # the mean and inverse std of each layer in turn


class Module:
    """A named tree of variables."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}

    def add_module[M: "Module"](self, name: str, module: M) -> M:
        self.variables |= {f"{name}/{path}": value for path, value in module.variables.items()}
        return module


class AffineLayer(Module):
    """Initialized as in the TD3 authors' code, which uses PyTorch's default."""

    def __init__(self, kernel_shape: tuple[int, ...], rng: np.random.Generator) -> None:
        super().__init__()
        limit = math.prod(kernel_shape[:-1]) ** -0.5
        for name, shape in (("kernel", kernel_shape), ("bias", kernel_shape[-1:])):
            initial_value = rng.uniform(-limit, limit, shape).astype(np.float32)
            self.variables[name] = keras.Variable(initial_value, dtype="float32", name=name)
        self.weights = list(self.variables.values())


class Dense(AffineLayer):
    def __init__(
        self, input_dim: int, units: int, rng: np.random.Generator, dtype: str = "float32"
    ) -> None:
        super().__init__((input_dim, units), rng)
        self.dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(x, GraphValue):  # inference is always float32
            return apply_operation("dense", x, weights=self.weights)
        return apply_dense(*(ops.cast(tensor, self.dtype) for tensor in (x, *self.weights)))


class BatchNormDense(Dense):
    """A dense layer whose outputs are standardized over the batch (Ioffe and Szegedy 2015).

    It has no learned gain or offset, and each unit's weights have length 1. The output does not
    depend on that length, and its growth would lower the learning rate (Palenicek et al. 2025).
    """

    def __init__(
        self, input_dim: int, units: int, rng: np.random.Generator, dtype: str = "float32"
    ) -> None:
        super().__init__(input_dim, units, rng, dtype)
        self.variables["bias"].trainable = False  # the mean cancels it, so it has no gradient
        self.statistics = [create_variable(np.zeros(units)), create_variable(np.ones(units))]
        self.variables |= dict(zip(("mean", "inverse_std"), self.statistics, strict=True))
        self.normalize_kernel()

    def __call__(self, x: Tensor, statistics: BatchStatistics | None = None) -> Tensor:
        """Use the batch's statistics and append them to `statistics`, or else the stored ones."""
        x = super().__call__(x)
        if statistics is None:
            return apply_operation("standardize", x, weights=self.statistics)
        x = ops.cast(x, "float32")
        mean = ops.mean(x, axis=0)
        inverse_std = ops.rsqrt(ops.mean(ops.square(x - mean), axis=0) + BATCH_NORM_EPSILON)
        statistics.append((mean, inverse_std))
        return (x - mean) * inverse_std

    def store_statistics(self, statistics: Sequence[Tensor]) -> None:
        for variable, value in zip(self.statistics, statistics, strict=True):
            variable.assign(value)

    def normalize_kernel(self) -> None:
        kernel = self.variables["kernel"]
        kernel.assign(kernel * ops.rsqrt(ops.sum(ops.square(kernel), axis=0)))


class Conv(AffineLayer):
    """Windows overlap by half, and are widened so that the last one reaches the image's edge."""

    def __init__(
        self, input_shape: Sequence[int], filters: int, stride: int, rng: np.random.Generator
    ) -> None:
        *sides, channels = input_shape
        super().__init__((*(2 * stride + side % stride for side in sides), channels, filters), rng)
        self.stride = stride
        self.output_shape = (*(side // stride - 1 for side in sides), filters)

    def __call__(self, x: Tensor) -> Tensor:
        return apply_operation("conv", x, weights=self.weights, attributes=[self.stride])


class MLP(Module):
    """A multilayer perceptron with a linear output.

    Under mixed precision, the first and last layers stay float32, because they carry observations
    and values.
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        activation: str,
        rng: np.random.Generator,
        precision: str,
        layer_norm_position: str | None = None,
        hidden_type: type[Dense] = Dense,
    ) -> None:
        super().__init__()
        self.activation, self.layer_norm_position = activation, layer_norm_position
        self.hidden_layers: list[Any] = []
        for depth, units in enumerate(layer_sizes[1:-1]):
            dtype = "bfloat16" if depth and precision == "mixed" else "float32"
            layer = hidden_type(layer_sizes[depth], units, rng, dtype)
            self.hidden_layers.append(self.add_module(f"hidden_{depth}", layer))
        self.output_layer = self.add_module("output", Dense(layer_sizes[-2], layer_sizes[-1], rng))

    def __call__(self, x: Tensor, statistics: BatchStatistics | None = None) -> Tensor:
        for depth, layer in enumerate(self.hidden_layers):
            x = layer(x) if statistics is None else layer(x, statistics)
            if self.layer_norm_position == "first" and not depth:
                x = apply_operation("layer_norm", x)
            x = apply_operation(self.activation, x)
            if self.layer_norm_position == "all":
                x = apply_operation("layer_norm", x)
        return self.output_layer(x)
