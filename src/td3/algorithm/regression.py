"""Supervised training of small networks, for the models that offline evaluation uses."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from td3.algorithm.optimization import Adam
from td3.backend.base import create_backend, ops
from td3.inference.graph import InferenceGraph, trace_graph
from td3.networks.layers import MLP, Module
from td3.types import Array, Tensor

BATCH_SIZE = 128
BLOCK_SIZE = 100  # updates per compiled call
MIN_XLA_UPDATES = 2000  # fewer do not recover the compilation time
PEAK_LEARNING_RATE = 5e-3
SMOOTH_ERROR = 0.02  # below this, the robust loss is quadratic
MIN_STD = 0.002

Loss = Callable[[Tensor, Tensor], Tensor]


def compute_robust_loss(output: Tensor, target: Tensor) -> Tensor:
    """A smooth absolute error, so that rare jumps, such as of a set point, do not bias the fit."""
    return ops.sqrt(ops.square(output - target) + SMOOTH_ERROR**2)


def compute_gaussian_loss(output: Tensor, target: Tensor) -> Tensor:
    """The negative log-likelihood of `output` = [mean, log σ], weighted by σ.

    Without the weight, the mean fits poorly where σ is large (Seitzer et al. 2022).
    """
    mean, log_std = ops.split(output, 2, axis=1)
    std = ops.exp(log_std) + MIN_STD
    return ops.stop_gradient(std) * (ops.log(std) + ops.square((target - mean) / std) / 2)


def compute_logistic_loss(output: Tensor, target: Tensor) -> Tensor:
    return ops.softplus(output) - target * output


def fit_networks(
    inputs: Array,
    targets: Array,
    member_rows: Sequence[Array],
    layer_sizes: Sequence[int],
    loss: Loss,
    update_count: int,
    rng: np.random.Generator,
) -> list[InferenceGraph]:
    """Train an ensemble of MLPs with Adam and a cosine learning rate schedule.

    Args:
        inputs: float32, [row, input].
        targets: float32, [row, target].
        member_rows: For each network, the row indices that it samples its batches from.
        layer_sizes: The width of each hidden layer, and then that of the output.
        loss: Maps a batch of outputs and targets to elementwise losses.
        update_count: Rounded up to a multiple of `BLOCK_SIZE`.
        rng: The source of the initial weights and of the batches.

    Returns:
        The trained networks.
    """
    backend, ensemble = create_backend(use_xla=update_count >= MIN_XLA_UPDATES), Module()
    networks = [
        ensemble.add_module(
            str(index), MLP([inputs.shape[1], *layer_sizes], "relu", rng, "float32")
        )
        for index in range(len(member_rows))
    ]
    optimizer = Adam(backend, dict(ensemble.variables), PEAK_LEARNING_RATE)
    ensemble.add_module("optimizer", optimizer)

    def update_step(batch: tuple[Tensor, Tensor]) -> Tensor:
        def compute_loss() -> tuple[Tensor, Tensor]:
            members = zip(networks, *map(ops.unstack, batch), strict=True)
            total = sum(ops.mean(loss(network(x), y)) for network, x, y in members)
            return total, total

        return optimizer.apply_gradient_step(compute_loss)

    def run_block(batches: tuple[Tensor, Tensor], learning_rate: Tensor) -> Tensor:
        optimizer.variables["learning_rate"].assign(learning_rate)
        return backend.run_scan(update_step, batches)

    prepare_block = backend.compile_function(run_block, list(ensemble.variables.values()))
    for progress in np.arange(0, update_count, BLOCK_SIZE) / update_count:
        rows = np.stack([rng.choice(x, (BLOCK_SIZE, BATCH_SIZE)) for x in member_rows], axis=1)
        learning_rate = PEAK_LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2
        prepare_block((inputs[rows], targets[rows]), np.array(learning_rate, np.float32))()
    return [
        trace_graph(network, 1).map_weights(lambda x: np.array(x.numpy())) for network in networks
    ]
