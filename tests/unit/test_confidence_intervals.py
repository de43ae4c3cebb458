"""Confidence intervals: values against SciPy, and coverage in seeded simulations."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from td3.analysis.statistics import compare_seeds, summarize_seeds
from td3.report.series import RunData, aggregate_seeds
from td3.utils.intervals import compute_t_critical_value

TRIAL_COUNT = 2000  # the standard error of a coverage of 95% is 0.5 percentage points
DISTRIBUTIONS = {"normal": scipy.stats.norm(), "skewed": scipy.stats.expon()}
for_each_distribution = pytest.mark.parametrize(
    "distribution", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS
)


def compute_true_iqm(distribution):
    return distribution.expect(lb=distribution.ppf(0.25), ub=distribution.ppf(0.75)) / 0.5


def compute_coverage(intervals, true_value):
    low, high = np.transpose(intervals)
    return np.mean((low <= true_value) & (true_value <= high))


def create_run(returns, seconds_per_step=1):
    metrics = [
        {"step": step, "seconds": seconds_per_step * step, "eval/return": value}
        for step, value in enumerate(returns, 1)
    ]
    return RunData({}, metrics, None)


@pytest.mark.parametrize("degrees_of_freedom", [1, 1.5, 2, 9, 100, 10_000])
def test_t_critical_value_matches_scipy(degrees_of_freedom):
    expected = scipy.stats.t.ppf(0.975, degrees_of_freedom)
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, rel=1e-3)


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=20))
def test_iqm_is_trimmed_mean_and_inside_its_interval(scores):
    iqm, (low, high) = summarize_seeds(scores)
    assert iqm == pytest.approx(scipy.stats.trim_mean(scores, 0.25), abs=1e-9)
    assert low <= iqm <= high


def test_difference_without_trimming_has_welch_interval():
    scores, reference_scores = [0, 3, 9], [1, 2.5]
    expected = scipy.stats.ttest_ind(scores, reference_scores, equal_var=False)
    difference, interval = compare_seeds(scores, reference_scores)
    assert difference == 2.25
    assert interval == pytest.approx(expected.confidence_interval(), rel=1e-3)


def test_single_seed_has_no_interval_and_constant_scores_have_zero_width():
    assert summarize_seeds([3]) == compare_seeds([4, 6], [2]) == (3, None)
    assert summarize_seeds([3, 3]) == compare_seeds([5, 5], [2, 2]) == (3, (3, 3))


@for_each_distribution
@pytest.mark.parametrize("seed_count", [5, 10])
def test_group_interval_has_nominal_coverage(distribution, seed_count):
    trials = distribution.rvs((TRIAL_COUNT, seed_count), random_state=0)
    intervals = [summarize_seeds(scores)[1] for scores in trials]
    assert 0.935 < compute_coverage(intervals, compute_true_iqm(distribution)) < 0.975


@for_each_distribution
@pytest.mark.parametrize("scale", [1, 3])
def test_difference_interval_has_nominal_coverage_with_five_seeds(distribution, scale):
    trials = distribution.rvs((TRIAL_COUNT, 2, 5), random_state=0)
    intervals = [compare_seeds(scale * first, second)[1] for first, second in trials]
    true_difference = (scale - 1) * compute_true_iqm(distribution)
    assert 0.935 < compute_coverage(intervals, true_difference) < 0.985


@for_each_distribution
def test_report_band_has_nominal_coverage_with_five_seeds(distribution):
    groups = distribution.rvs((TRIAL_COUNT // 200, 5, 200), random_state=0)
    bands = [aggregate_seeds([*map(create_run, group)], "eval/return").band for group in groups]
    assert 0.935 < compute_coverage(np.hstack(bands).T, compute_true_iqm(distribution)) < 0.975


def test_fastest_seed_does_not_truncate_curve_against_seconds():
    runs = [create_run([1, 2, 3], seconds_per_step) for seconds_per_step in (1, 5)]
    curve = aggregate_seeds(runs, "eval/return", "seconds")
    assert curve.x.tolist() == [3, 6, 9] and curve.y.tolist() == [1, 2, 3]
