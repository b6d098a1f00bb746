import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.oneway import anova_oneway
from statsmodels.stats.weightstats import ttost_ind

from pgg_local.analysis import intervals
from scripts import calibrate


def test_the_guarded_interval_worked_by_hand():
    # Mean 1, so S = 9 + 9 * 9 = 90 and the fourth powers sum to 9 + 6561.
    estimate = intervals.paired(np.array([0.0] * 9 + [10.0]), 10)
    guarded = math.sqrt(90 / 90 + 2 * 6570 / 90 / 100)
    assert estimate.se == pytest.approx(1.0)
    assert estimate.interval() == pytest.approx(stats.t.interval(0.95, 9, 1, guarded))
    assert estimate.p == pytest.approx(2 * stats.t.sf(1 / guarded, 9))
    assert not estimate.floored


def test_identical_pairs_give_zero_with_the_width_of_the_floor():
    estimate = intervals.paired(np.zeros(20), 10)
    assert (estimate.diff, estimate.se, estimate.p, estimate.floored) == (0, 0, 1, True)
    assert estimate.interval() == pytest.approx(stats.t.interval(0.95, 19, 0, 0.25))


def test_one_game_rules_nothing_out_and_none_gives_no_number():
    for estimate in (intervals.paired(np.array([3.0]), 10), intervals.welch(np.array([4.0]), np.ones(9), 10)):
        assert (estimate.diff, estimate.interval(), estimate.p) == (3, (-10, 10), 1)
    for estimate in (intervals.paired(np.array([]), 10), intervals.welch(np.array([]), np.ones(9), 10)):
        assert np.isnan([estimate.diff, estimate.p, *estimate.interval()]).all()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(-200, 200), min_size=1, max_size=30))
def test_the_interval_holds_the_mean_mirrors_and_agrees_with_p(twentieths):
    differences = np.array(twentieths) / 20
    estimate = intervals.paired(differences, 10)
    low, high = estimate.interval()
    assert -10 <= low <= estimate.diff <= high <= 10
    assert low < high
    assert intervals.paired(-differences, 10).interval() == pytest.approx((-high, -low))
    assert (estimate.p < 0.05) == (low > 0 or high < 0)


def test_welch_and_its_equivalence_bound_match_the_libraries():
    rng = np.random.default_rng(0)
    a, b = rng.normal(5, 2, 7), rng.normal(4, 0.5, 30)
    estimate, expected = intervals.welch(a, b, 10), stats.ttest_ind(a, b, equal_var=False)
    assert estimate.interval() == pytest.approx(tuple(expected.confidence_interval()))
    assert estimate.p == pytest.approx(expected.pvalue)
    margin = estimate.equivalence_bound
    assert ttost_ind(a, b, -margin, margin, usevar="unequal")[0] == pytest.approx(0.05)


def test_two_constant_samples_do_not_get_an_interval_of_no_width():
    estimate = intervals.welch(np.full(10, 0.1), np.full(20, 0.1), 10)
    assert (estimate.diff, estimate.p, estimate.floored) == (0, 1, True)
    assert estimate.interval() == pytest.approx(stats.t.interval(0.95, 9, 0, 0.5))


def test_wordings_that_disagree_pool_as_a_t_over_wordings_however_many_games():
    diffs = [2.0, 0.0, 0.5, -0.25, 0.0]
    estimate = intervals.combined([intervals.paired(np.full(1000, diff), 10) for diff in diffs])
    expected = stats.ttest_1samp(diffs, 0)
    assert estimate.interval() == pytest.approx(tuple(expected.confidence_interval()))
    assert estimate.p == pytest.approx(expected.pvalue)


def test_wordings_that_agree_keep_their_own_error():
    estimate = intervals.combined([intervals.paired(np.ones(10), 10)] * 4)
    assert estimate.interval() == pytest.approx(stats.t.interval(0.95, 36, 1, 0.25))


def test_disagreement_is_welchs_anova():
    samples = np.random.default_rng(0).normal([[0], [0.5], [1]], 1, (3, 12))
    estimates = [intervals.Estimate(x.mean(), 0, (intervals.StandardError(stats.sem(x), 11),), 10) for x in samples]
    expected = (samples.mean(axis=1).std(ddof=1), anova_oneway(list(samples)).pvalue)
    assert intervals.disagreement(estimates) == pytest.approx(expected)


@pytest.mark.slow
def test_calibration_meets_its_targets_where_the_plain_t_does_not():
    for scenario in calibrate.SCENARIOS.values():
        assert min(calibrate.coverage(scenario, pairs, 4000) for pairs in calibrate.PAIRS) >= 0.93
    for pairs, widest in {20: 1.25, 50: 1.10, 100: 1.05}.items():
        assert 1 < calibrate.width_ratio(pairs, 4000) <= widest
    assert calibrate.combined_coverage(calibrate.SCENARIOS["J at 0.05"], 1, 5, 4000) >= 0.93
    assert calibrate.plain_coverage(calibrate.SCENARIOS["J at 0.05"], 20, 4000) < 0.7
