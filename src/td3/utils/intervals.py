"""Student's t intervals."""

import functools

import numpy as np

CONFIDENCE_LEVEL = 0.95

Interval = tuple[float, float]


@functools.lru_cache
def compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the two-sided critical value of Student's t distribution at `CONFIDENCE_LEVEL`."""
    # Substituting t = √ν tan θ gives the density cos^(ν-1) θ. Integrate it by the midpoint rule.
    angles = np.linspace(0, np.pi / 2, 20_001)
    cdf = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(CONFIDENCE_LEVEL * cdf[-1], cdf, angles[1:])
    return float(np.sqrt(degrees_of_freedom) * np.tan(angle))


def compute_t_interval(estimate: float, variance: float, degrees_of_freedom: float) -> Interval:
    """Return the t interval around an `estimate` whose squared standard error is `variance`."""
    margin = compute_t_critical_value(degrees_of_freedom) * np.sqrt(variance)
    return float(estimate - margin), float(estimate + margin)
