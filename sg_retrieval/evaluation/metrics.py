"""Retrieval metrics on arrays. In a rank, a relevant photo loses every tie."""

from statistics import NormalDist

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

METRICS = ("recall_at_1", "recall_at_5", "recall_at_10", "median_rank", "mean_rank")
PROBABILITY_BIN_COUNT = 10
Z_95 = NormalDist().inv_cdf(0.975)


def compute_relevant_ranks(
    scores: Float[np.ndarray, " photos"], relevant: ArrayLike, unjudged: ArrayLike = ()
) -> Int[np.ndarray, " relevant"]:
    """Return the 1-based ranks of the `relevant` photos, ascending, in the gallery without `unjudged`."""
    if np.isnan(scores).any():
        raise ValueError("scores contains NaN, so the photos cannot be ranked.")
    relevant = np.asarray(relevant, int)
    other_scores = np.sort(np.delete(scores, np.concatenate([relevant, np.asarray(unjudged, int)])))
    preceding_counts = len(other_scores) - np.searchsorted(other_scores, np.sort(scores[relevant])[::-1])
    return preceding_counts + np.arange(1, len(relevant) + 1)


def compute_own_photo_ranks(
    scores: Float[np.ndarray, "queries photos"], photo_indices: Int[np.ndarray, " queries"]
) -> Int[np.ndarray, " queries"]:
    """Return the rank of each query's only relevant photo."""
    return np.array(
        [compute_relevant_ranks(row, [index])[0] for row, index in zip(scores, photo_indices, strict=True)]
    )


def compute_average_precision(ranks: Int[np.ndarray, " relevant"]) -> float:
    return float(np.mean(np.arange(1, len(ranks) + 1) / ranks))


def compute_preference(ranks: Int[np.ndarray, " relevant"], other_count: int) -> float:
    """Return the fraction of (relevant, other) photo pairs in which the relevant photo ranks first."""
    return 1 - float(np.mean(ranks - np.arange(1, len(ranks) + 1))) / max(other_count, 1)


def compute_contrast(
    scores: Float[np.ndarray, " photos"], relevant: ArrayLike, contradicting: ArrayLike
) -> float:
    """Return the fraction of (relevant, contradicting) pairs in which the relevant photo scores higher.

    A tie counts half. Without a contradicting photo the result is NaN.
    """
    positives = scores[np.asarray(relevant, int)]
    negatives = np.sort(scores[np.asarray(contradicting, int)])
    if not len(negatives):
        return np.nan
    lower_counts = [np.searchsorted(negatives, positives, side) for side in ("left", "right")]
    return float(np.mean(lower_counts)) / len(negatives)


def summarize_ranks(ranks: Int[np.ndarray, " queries"]) -> dict[str, float]:
    """Return the value of each of `METRICS`. Recalls are in percent."""
    recalls = (100 * np.mean(ranks <= k) for k in (1, 5, 10))
    return dict(zip(METRICS, map(float, (*recalls, np.median(ranks), np.mean(ranks))), strict=True))


def compute_paired_interval(differences: Float[np.ndarray, " queries"]) -> tuple[float, float, float]:
    """Return the mean of per-query `differences` and the bounds of its 95% normal confidence interval."""
    mean, count = float(np.mean(differences)), len(differences)
    half_width = Z_95 * float(np.std(differences, ddof=min(1, count - 1))) / count**0.5
    return mean, mean - half_width, mean + half_width


def compute_wilson_interval(percentages: ArrayLike, counts: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds, in percent, of the 95% Wilson interval of `percentages` of `counts` trials."""
    fractions, counts = np.asarray(percentages, float) / 100, np.asarray(counts, float)
    center = counts * fractions + Z_95**2 / 2
    half_width = Z_95 * np.sqrt(counts * fractions * (1 - fractions) + Z_95**2 / 4)
    scale = 100 / (counts + Z_95**2)
    return np.maximum(scale * (center - half_width), 0), np.minimum(scale * (center + half_width), 100)


def bin_probabilities(
    positives: np.ndarray, negatives: np.ndarray, negative_ratio: float | None = None
) -> Float[np.ndarray, "3 bins"]:
    """Return each probability bin's total weight, count of positives and weighted sum of probabilities.

    With `negative_ratio`, the negatives are reweighted to that many per positive.
    """
    negative_weight = negative_ratio * len(positives) / max(len(negatives), 1) if negative_ratio else 1
    probabilities, counts = np.concatenate([positives, negatives]), [len(positives), len(negatives)]
    labels, weights = np.repeat([1, 0], counts), np.repeat([1, negative_weight], counts)
    bins = np.minimum(probabilities * PROBABILITY_BIN_COUNT, PROBABILITY_BIN_COUNT - 1).astype(int)
    summands = weights, labels, weights * probabilities
    return np.array([np.bincount(bins, values, PROBABILITY_BIN_COUNT) for values in summands])


def compute_calibration_error(bins: Float[np.ndarray, "3 bins"]) -> float:
    """Return the expected calibration error of the result of `bin_probabilities`."""
    weights, positives, probability_sums = bins
    return float(np.abs(probability_sums - positives).sum() / weights.sum())
