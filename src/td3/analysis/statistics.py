"""95% confidence intervals for a mean over episodes and an interquartile mean (IQM) over seeds."""

from collections.abc import Sequence

import numpy as np

from td3.types import Array
from td3.utils.intervals import Interval, compute_t_critical_value, compute_t_interval

MIN_SEED_COUNT = 5  # with fewer seeds, an interval is usually too wide to support a decision


def compute_mean_interval(values: Sequence[float]) -> Interval | None:
    """Return the t interval of the mean of `values`, or None for fewer than two values."""
    if len(values) < 2:
        return None
    variance = float(np.var(values, ddof=1)) / len(values)
    return compute_t_interval(float(np.mean(values)), variance, len(values) - 1)


def select_central_scores(scores: Array) -> Array:
    """Sort the last axis and drop its lowest and highest quarter, rounded down."""
    seed_count = scores.shape[-1]
    return np.sort(scores)[..., seed_count // 4 : seed_count - seed_count // 4]


def compute_iqm(scores: Array) -> Array:
    """Return the interquartile mean along the last axis (Agarwal et al. 2021)."""
    iqm: Array = select_central_scores(scores).mean(axis=-1)
    return iqm


def estimate_iqm_variance(scores: Array) -> Array:
    """Return the squared standard error of the IQM along the last axis, of length 2 or more.

    This is the larger of the winsorized estimate (Yuen 1974) and the squared standard error of
    the mean. With five seeds the former depends on three scores and is often far too small; the
    latter is too small for light-tailed scores, whose IQM varies more than their mean.
    """
    central_scores = select_central_scores(scores)
    seed_count, central_count = scores.shape[-1], central_scores.shape[-1]
    winsorized_scores = np.clip(scores, central_scores[..., :1], central_scores[..., -1:])
    variance: Array = np.maximum(
        winsorized_scores.var(axis=-1) * seed_count / (central_count * (central_count - 1)),
        scores.var(axis=-1, ddof=1) / seed_count,
    )
    return variance


def compute_iqm_band(scores: Array) -> Array:
    """Return the intervals of the IQM of `[..., seed]` scores, with shape `[2, ...]`."""
    margin = compute_t_critical_value(scores.shape[-1] - 1) * np.sqrt(estimate_iqm_variance(scores))
    iqm = compute_iqm(scores)
    return np.stack([iqm - margin, iqm + margin])


def summarize_seeds(scores: Sequence[float]) -> tuple[float, Interval | None]:
    """Return the IQM of one score per seed, and its interval, which is None for a single seed."""
    score_array = np.array(scores, float)
    iqm = float(compute_iqm(score_array))
    if len(scores) < 2:
        return iqm, None
    low, high = compute_iqm_band(score_array).tolist()
    return iqm, (low, high)


def compare_seeds(
    scores: Sequence[float], reference_scores: Sequence[float]
) -> tuple[float, Interval | None]:
    """Compare two independent groups of seeds.

    Args:
        scores: One score per seed.
        reference_scores: One score per seed of the group that is subtracted.

    Returns:
        The difference of the IQMs and its Welch interval, which is None if either group has a
        single seed.
    """
    groups = [np.array(scores, float), np.array(reference_scores, float)]
    difference = float(compute_iqm(groups[0]) - compute_iqm(groups[1]))
    seed_counts = np.array([len(group) for group in groups])
    if seed_counts.min() < 2:
        return difference, None
    variances = np.array([estimate_iqm_variance(group) for group in groups])
    total_variance = float(variances.sum())
    if total_variance == 0:
        return difference, (difference, difference)
    degrees_of_freedom = 1 / float(np.sum((variances / total_variance) ** 2 / (seed_counts - 1)))
    return difference, compute_t_interval(difference, total_variance, degrees_of_freedom)
