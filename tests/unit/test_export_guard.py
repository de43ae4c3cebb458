"""The range of observations that an export accepts."""

import numpy as np
import pytest

from td3.export.guard import compute_accepted_range

RAMP = np.linspace(0, 1, 200)


@pytest.mark.parametrize(
    ("training_values", "accepted_values", "rejected_values"),
    [
        pytest.param(340 + 20 * RAMP, [300, 400], [0, 1000], id="temperature"),
        pytest.param(290 + 310 * RAMP, [200, 900], [0], id="temperature with runaway"),
        pytest.param(-600 + 310 * RAMP, [-200, -900], [0], id="negative"),
        pytest.param(350 + 0.01 * RAMP, [345, 355], [0], id="nearly constant"),
        pytest.param(0.01 + RAMP, [0, -0.1, 2], [10], id="near zero"),
        pytest.param(1e-6 * (RAMP - 0.5), [0, 2e-6], [1e-4], id="small unit"),
        pytest.param(0 * RAMP, [1, -500], [], id="constant zero"),
        pytest.param(0 * RAMP + 1, [0, 2], [], id="constant flag"),
        pytest.param(1.0 * (RAMP > 0.01), [0, 1], [], id="flag"),
        pytest.param(3.0 * (RAMP > 0.95), [0, 200], [1e6], id="sparse"),
    ],
)
def test_accepted_range(training_values, accepted_values, rejected_values):
    training_range = np.array([[training_values.min()], [training_values.max()]])
    (low,), (high,) = compute_accepted_range(training_range, training_values[:, None])
    assert all(low <= value <= high for value in [*training_values, *accepted_values])
    assert not any(low <= value <= high for value in rejected_values)


def test_unknown_range_accepts_every_value():
    unknown_range = np.array([[-np.inf], [np.inf]])
    accepted_range = compute_accepted_range(unknown_range, np.empty((0, 1)))
    np.testing.assert_array_equal(accepted_range, unknown_range)
