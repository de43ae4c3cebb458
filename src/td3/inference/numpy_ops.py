"""The operations of an inference graph, in NumPy.

Each takes its inputs, then its weights, then its attributes. The networks and every export format
have a table with the same keys.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from td3.types import Array

OBSERVATION_CLIP = 10.0  # standard deviations
L1_EPSILON = 1e-8
LAYER_NORM_EPSILON = 1e-5

# Arrays, because NumPy would convert a Python number at every call.
_ZERO, _CLIP_LOW, _CLIP_HIGH = (
    np.array(value, np.float32) for value in (0, -OBSERVATION_CLIP, OBSERVATION_CLIP)
)


# `x = function(x, operand)`. Calling NumPy directly saves a Python call for each operation.
Step = tuple[Callable[[Array, Any], Array], Any]

# Each maps an operation's weights to its steps. A [1, n] operand avoids broadcasting for one row.
ELEMENTARY_OPERATIONS: dict[str, Callable[..., list[Step]]] = {
    "dense": lambda kernel, bias: [(np.ndarray.dot, kernel), (np.add, bias[None])],
    "clip": lambda low, high: [(np.maximum, low[None]), (np.minimum, high[None])],
    "standardize": lambda mean, inverse_std: [
        (np.subtract, mean[None]),
        (np.multiply, inverse_std[None]),
        (np.maximum, _CLIP_LOW),
        (np.minimum, _CLIP_HIGH),
    ],
    "scale": lambda factor: [(np.multiply, factor)],
    "relu": lambda: [(np.maximum, _ZERO)],
    "tanh": lambda: [(np.tanh, None)],
}


def apply_elementary_operation(operation: str, x: Array, *constants: Any) -> Array:
    for function, operand in ELEMENTARY_OPERATIONS[operation](*constants):
        x = function(x, operand)
    return x


def apply_avg_l1_norm(x: Array) -> Array:
    mean_abs = np.add.reduce(np.abs(x), axis=-1, keepdims=True) / x.shape[-1]
    y: Array = x / np.maximum(mean_abs, L1_EPSILON)
    return y


def apply_layer_norm(x: Array) -> Array:
    std = np.sqrt(x.var(axis=-1, keepdims=True) + LAYER_NORM_EPSILON)
    y: Array = (x - x.mean(axis=-1, keepdims=True)) / std
    return y


def compute_expectation(logits: Array, limit: float) -> Array:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    atoms = np.linspace(-limit, limit, logits.shape[1], dtype=np.float32)
    mean: Array = weights @ atoms[:, None] / weights.sum(axis=1, keepdims=True)
    return mean


def slice_and_reshape(x: Array, start: int, *shape: int) -> Array:
    return x[:, start : start + math.prod(shape)].reshape(-1, *shape)


def move_planes_to_channels(x: Array) -> Array:
    """[batch, plane, height, width, channel] to [batch, height, width, plane × channel]."""
    return x.transpose(0, 2, 3, 1, 4).reshape(len(x), *x.shape[2:4], -1)


def apply_conv(x: Array, kernel: Array, bias: Array, stride: int) -> Array:
    windows = sliding_window_view(x, kernel.shape[:3], axis=(1, 2, 3))[:, ::stride, ::stride, 0]
    y: Array = np.tensordot(windows, kernel, axes=3) + bias
    return y


def apply_feature_extractor(*arguments: Any) -> Array:
    from td3.inference.feature_extractor import run_extractor  # a user's model needs Keras

    return run_extractor(*arguments)


NUMPY_OPERATIONS: dict[str, Callable[..., Array]] = {
    "slice_reshape": slice_and_reshape,
    "channels_last": move_planes_to_channels,
    "conv": apply_conv,
    "gather": lambda x, indices: x.take(indices, axis=1),
    "flatten": lambda x: x.reshape(len(x), -1),
    "feature_extractor": apply_feature_extractor,
    "avg_l1_norm": apply_avg_l1_norm,
    "layer_norm": apply_layer_norm,
    "expectation": compute_expectation,  # only in critics, which are not exported
    "concatenate": lambda *inputs: np.concatenate(inputs, axis=-1),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, _ZERO))),
    **{name: partial(apply_elementary_operation, name) for name in ELEMENTARY_OPERATIONS},
}
