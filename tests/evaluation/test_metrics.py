import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from sg_retrieval.evaluation.metrics import (
    bin_probabilities,
    compute_average_precision,
    compute_calibration_error,
    compute_paired_interval,
    compute_preference,
    compute_relevant_ranks,
    compute_wilson_interval,
    summarize_ranks,
)


def test_relevant_ranks_lose_ties_and_skip_unjudged_photos():
    scores = np.array([0.9, 0.5, 0.5, 0.7, -np.inf])
    assert compute_relevant_ranks(scores, [0]).tolist() == [1]
    assert compute_relevant_ranks(scores, [1]).tolist() == [4]  # After photos 0 and 3, and tied with 2.
    assert compute_relevant_ranks(scores, [4, 3], unjudged=[0]).tolist() == [1, 4]


def test_relevant_ranks_reject_nan():
    with pytest.raises(ValueError, match="NaN"):
        compute_relevant_ranks(np.array([1, np.nan]), [0])


def test_summarize_ranks_matches_manual_computation():
    assert list(summarize_ranks(np.array([1, 1, 5, 10, 33])).values()) == [40, 60, 80, 5, 10]


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_and_preference_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores, relevant = rng.normal(size=40), rng.permutation(40) < 6
    ranks = compute_relevant_ranks(scores, np.flatnonzero(relevant))
    assert compute_average_precision(ranks) == pytest.approx(average_precision_score(relevant, scores))
    assert compute_preference(ranks, 34) == pytest.approx(roc_auc_score(relevant, scores))


def test_paired_interval_matches_t_interval_for_many_queries():
    differences = np.random.default_rng(0).integers(-1, 2, 1000)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert compute_paired_interval(differences)[1:] == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("successes", [0, 3, 40])
def test_wilson_interval_matches_scipy(successes):
    expected = stats.binomtest(successes, 40).proportion_ci(method="wilson")
    assert compute_wilson_interval(100 * successes / 40, 40) == pytest.approx(100 * np.array(expected))


def test_bin_probabilities_reweights_negatives():
    bins = bin_probabilities(np.array([0.85]), np.array([0.85] + [0.05] * 5), negative_ratio=3)
    np.testing.assert_allclose(bins[:, [0, 8]], [[2.5, 1.5], [0, 1], [2.5 * 0.05, 1.5 * 0.85]])
    assert compute_calibration_error(bins) == pytest.approx((2.5 * 0.05 + 1.5 * (0.85 - 1 / 1.5)) / 4)
