"""Updates per second of the td3 preset at each precision, on the backend's default device.

    KERAS_BACKEND=jax python benchmarks/precision.py

It repeats one block of updates, so it excludes the environment, sampling and transfers.
"""

import time

import numpy as np
from synthetic_envs import TrivialEnv
from tables import format_value, print_row, print_table

import td3

PRECISIONS = ("float32", "tf32", "mixed")
NETWORK_SIZES = ((256, 256), (512, 8192))  # (hidden width, batch size)
MEASUREMENT_SECONDS = 1


def measure_update_rate(**settings):
    trainer = td3.TD3(TrivialEnv, "td3", eval_episodes=0, **settings).learn(1000).trainer
    block = trainer.sampler.sample_batches(0)
    run_block = trainer.learner.compiled.prepare_updates(*block[1:], trainer.get_normalization())
    run_block()
    start_time, update_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_time) < MEASUREMENT_SECONDS:
        update_count += len(np.asarray(run_block()[0]))
    return update_count / seconds


def main():
    print_table(["Width", "Batch size", *PRECISIONS])
    for width, batch_size in NETWORK_SIZES:
        rates = [
            measure_update_rate(hidden_sizes=(width, width), batch_size=batch_size, precision=name)
            for name in PRECISIONS
        ]
        print_row([str(width), str(batch_size), *map(format_value, rates)])


if __name__ == "__main__":
    main()
