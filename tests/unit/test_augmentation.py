"""Random-shift augmentation, against shifts computed by indexing."""

import itertools

import numpy as np
import pytest

from td3.config.presets import PRESETS
from td3.config.resolution import resolve_config
from td3.replay.augmentation import augment_batches, shift_images
from td3.types import VECTOR, Batch


def translate_image(image, row_shift, column_shift):
    _, height, width, _ = image.shape
    rows = np.clip(np.arange(height) + row_shift, 0, height - 1)
    return image[:, rows][:, :, np.clip(np.arange(width) + column_shift, 0, width - 1)]


@pytest.mark.parametrize(
    ("shape", "max_rows", "max_columns"),
    [((2, 21, 45, 3), 1, 2), ((1, 84, 19, 1), 4, 0), ((3, 19, 8, 1), 0, 0)],
)
def test_images_take_exactly_the_shifts_within_the_limit(shape, max_rows, max_columns):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=shape, dtype=np.uint8)
    images = np.repeat(image[None], 300, axis=0)

    shift_images(images, 0.05, rng)

    shifts = itertools.product(range(-max_rows, max_rows + 1), range(-max_columns, max_columns + 1))
    expected = {translate_image(image, *shift).tobytes() for shift in shifts}
    assert {shifted.tobytes() for shifted in images} == expected


def test_each_image_of_a_block_shifts_independently_and_vectors_do_not():
    rng = np.random.default_rng(0)
    image, vector = rng.integers(256, size=(1, 20, 20, 1), dtype=np.uint8), rng.random((2, 16, 3))
    observations = [
        {VECTOR: vector.copy(), "image_0": np.tile(image, (2, 16, 1, 1, 1, 1))} for _ in range(3)
    ]

    augment_batches(Batch(observations[0], None, None, None, *observations[1:]), 0.05, rng)

    assert len({batch.tobytes() for x in observations for batch in x["image_0"]}) == 6
    assert all(np.array_equal(x[VECTOR], vector) for x in observations)


def test_only_default_preset_augments():
    assert [name for name in PRESETS if resolve_config(name).random_shift] == ["default"]
