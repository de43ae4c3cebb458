"""The floating-point operations of a TD3 update, and the rate at which this machine does them."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from timing import RateMeter, repeat_call

MATRIX_SIZE = 256


def count_update_flops(observation_dim, action_dim, hidden_sizes, batch_size):
    """Return the mean matrix-product FLOPs of an update with two critics and policy delay 2."""
    actor_layers = [m * n for m, n in pairwise([observation_dim, *hidden_sizes, action_dim])]
    critic_layers = [m * n for m, n in pairwise([observation_dim + action_dim, *hidden_sizes, 1])]
    actor_forward, critic_forward = sum(actor_layers), sum(critic_layers)
    # A backward pass has two products per layer, but needs no gradient of the first layer's input.
    actor_training = 3 * actor_forward - actor_layers[0]
    critic_training = 3 * critic_forward - critic_layers[0]
    critic_update = actor_forward + 2 * critic_forward + 2 * critic_training
    actor_update = actor_training + 2 * critic_forward  # Q, and its gradient by the action
    return 2 * batch_size * (critic_update + actor_update / 2)


def create_gflops_meter(thread_count):
    """Return a function of seconds: the float32 GFLOP/s of independent products on each thread."""
    shape = (thread_count, 3, MATRIX_SIZE, MATRIX_SIZE)
    operands = np.random.default_rng(0).random(shape, np.float32)  # left, right and output

    def multiply_matrices(count):
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(lambda arrays: repeat_call(np.matmul, *arrays)(count), operands))

    meter = RateMeter(multiply_matrices, multiple=64)
    return lambda seconds: meter(seconds) * thread_count * 2 * MATRIX_SIZE**3 / 1e9


def create_matmul_metrics(**sizes):
    """The `matmul` case of overhead.py. It needs OPENBLAS_NUM_THREADS=1."""
    gigaflops = count_update_flops(**sizes) / 1e9
    all_cores = create_gflops_meter(len(os.sched_getaffinity(0)))
    return {
        f"{MATRIX_SIZE}×{MATRIX_SIZE} products, one core (GFLOP/s)": create_gflops_meter(1),
        f"{MATRIX_SIZE}×{MATRIX_SIZE} products, all cores (GFLOP/s)": all_cores,
        f"One update with {sizes} (MFLOP)": lambda _: gigaflops * 1e3,
        "Upper bound on all cores (updates/s)": lambda seconds: all_cores(seconds) / gigaflops,
    }
