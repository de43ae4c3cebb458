"""Random-shift augmentation of sampled images (Yarats et al. 2022, section 3.1)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from td3.types import VECTOR, Array, Batch


def shift_images(images: Array, max_fraction: float, rng: np.random.Generator) -> None:
    """Translate each image in place by whole pixels, and fill the gap with its edge pixels.

    Args:
        images: [batch, plane, height, width, channel]. The planes of an image shift together.
        max_fraction: The largest shift along each axis, as a fraction of its length, rounded down.
        rng: The source of the uniform shifts.
    """
    batch_size, _, height, width, _ = images.shape
    max_shifts = int(max_fraction * height), int(max_fraction * width)
    if not any(max_shifts):
        return
    padded = np.pad(images, [(0, 0), (0, 0), *((x, x) for x in max_shifts), (0, 0)], mode="edge")
    windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3, 4))
    rows, columns = (rng.integers(2 * x + 1, size=batch_size) for x in max_shifts)
    images[:] = windows[np.arange(batch_size), 0, rows, columns, 0]


def augment_batches(batches: Batch, max_fraction: float, rng: np.random.Generator) -> None:
    """Shift every image of a block in place, independently at both ends of a transition."""
    for observation in batches.observation, batches.next_observation, batches.one_step_observation:
        for key, block_images in observation.items():
            if key != VECTOR:
                for images in block_images:  # one batch at a time fits in the CPU's cache
                    shift_images(images, max_fraction, rng)
