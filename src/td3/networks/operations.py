"""The operations that networks are built from.

Each runs on Keras tensors, or records itself when given a `GraphValue`. So one definition of a
network serves training and, as an inference graph, acting and every export.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from td3.backend.base import ops
from td3.inference.graph import GraphValue
from td3.inference.numpy_ops import L1_EPSILON, LAYER_NORM_EPSILON, OBSERVATION_CLIP
from td3.types import Tensor


def apply_dense(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return ops.add(ops.matmul(x, kernel), bias)


def apply_conv(x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
    return ops.add(ops.conv(x, kernel, stride, data_format="channels_last"), bias)


def standardize_features(x: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    """Clipping keeps one outlier from dominating the other features."""
    return ops.clip((x - mean) * inverse_std, -OBSERVATION_CLIP, OBSERVATION_CLIP)


def apply_avg_l1_norm(x: Tensor) -> Tensor:
    """x / mean|x|, which keeps an embedding from growing or collapsing (Fujimoto et al. 2023)."""
    return x / ops.maximum(ops.mean(ops.abs(x), axis=-1, keepdims=True), L1_EPSILON)


def apply_layer_norm(x: Tensor) -> Tensor:
    """Ba et al. 2016, without the learned gain and offset, which would slow the update."""
    centered = x - ops.mean(x, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
    return centered * ops.rsqrt(variance + LAYER_NORM_EPSILON)


def compute_expectation(logits: Tensor, limit: float) -> Tensor:
    """Return the mean of a distribution over evenly spaced atoms within ±`limit`, as [batch, 1]."""
    atoms = np.linspace(-limit, limit, logits.shape[1], dtype=np.float32)
    return ops.sum(ops.softmax(logits) * atoms, axis=1, keepdims=True)


def move_planes_to_channels(x: Tensor) -> Tensor:
    _, planes, height, width, channels = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 3, 1, 4)), (-1, height, width, planes * channels))


KERAS_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "slice_reshape": lambda x, start, *shape: ops.reshape(
        x[:, start : start + math.prod(shape)], (-1, *shape)
    ),
    "channels_last": move_planes_to_channels,
    "conv": apply_conv,
    "gather": lambda x, indices: ops.take(x, np.array(indices), axis=1),
    "flatten": lambda x: ops.reshape(x, (-1, math.prod(x.shape[1:]))),
    "dense": apply_dense,
    "standardize": standardize_features,
    "avg_l1_norm": apply_avg_l1_norm,
    "layer_norm": apply_layer_norm,
    "expectation": compute_expectation,
    "scale": lambda x, factor: x * factor,
    "concatenate": lambda *inputs: ops.concatenate(list(inputs), axis=-1),
    "relu": ops.relu,
    "elu": ops.elu,
    "tanh": ops.tanh,
}


def apply_operation(
    operation: str, *inputs: Tensor, weights: Sequence[Any] = (), attributes: Sequence[Any] = ()
) -> Tensor:
    if isinstance(inputs[0], GraphValue):
        return inputs[0].builder.add_node(operation, inputs, weights, attributes)
    return KERAS_OPERATIONS[operation](*inputs, *weights, *attributes)


def concatenate_features(*inputs: Tensor) -> Tensor:
    return apply_operation("concatenate", *inputs) if len(inputs) > 1 else inputs[0]


def scale_features(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else apply_operation("scale", x, attributes=[factor])
