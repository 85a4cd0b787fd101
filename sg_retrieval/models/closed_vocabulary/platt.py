"""Platt scaling: logistic regression from a raw score to a probability."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sg_retrieval.models.linear import log_sigmoid

MAX_NEGATIVES = 3000
"""Enough negatives to fit a slope and an intercept."""
MAX_VALIDATION_PHOTOS = 1000
"""For the calibration steps that need whole photos."""
MIN_POSITIVES = 5
"""A calibrator with fewer validation positives is dominated by the pooled calibrator."""

type Calibrator = Float[np.ndarray, " 2"]
"""Slope and intercept."""


class ValidationScores(NamedTuple):
    """One label's raw scores on validation examples."""

    positives: Float[np.ndarray, " positives"]
    negatives: Float[np.ndarray, " negatives"]


class _WeightedExamples(NamedTuple):
    scores: Float[np.ndarray, " examples"]
    targets: Float[np.ndarray, " examples"]
    weights: Float[np.ndarray, " examples"]


def sample_negatives(indices: Int[np.ndarray, " negatives"], seed: int) -> Int[np.ndarray, " sample"]:
    """Return a sorted random sample of at most `MAX_NEGATIVES` of `indices`."""
    return np.sort(np.random.default_rng(seed).choice(indices, min(len(indices), MAX_NEGATIVES), False))


def sample_validation_photos[T: (range, np.ndarray)](photos: T) -> T:
    """Return an evenly spaced sample of at most `MAX_VALIDATION_PHOTOS` of `photos`."""
    return photos[:: math.ceil(len(photos) / MAX_VALIDATION_PHOTOS)]


def list_low_support_labels(labels: Iterable[str], scores: Sequence[ValidationScores]) -> tuple[str, ...]:
    """Return the `labels` whose `scores` have fewer than `MIN_POSITIVES` positives."""
    counts = (len(label_scores.positives) for label_scores in scores)
    return tuple(label for label, count in zip(labels, counts, strict=True) if count < MIN_POSITIVES)


def _weight_examples(scores: ValidationScores, negative_ratio: float) -> _WeightedExamples:
    # Weighting all negatives equals sampling `negative_ratio` per positive in expectation, without variance.
    counts = positive_count, negative_count = len(scores.positives), len(scores.negatives)
    return _WeightedExamples(
        scores=np.concatenate(scores, dtype=float),
        targets=np.repeat([1.0, 0.0], counts),
        weights=np.repeat(
            [negative_count > 0, negative_ratio * positive_count / max(negative_count, 1)], counts
        ),
    )


def _compute_hessian(examples: _WeightedExamples, calibrator: Calibrator) -> Float[np.ndarray, "2 2"]:
    """Return the Hessian of the weighted log loss at `calibrator`."""
    inputs = np.stack([examples.scores, np.ones(len(examples.scores))])
    probabilities = np.exp(log_sigmoid(calibrator @ inputs))
    return (inputs * (examples.weights * probabilities * (1 - probabilities))) @ inputs.T


def _fit_calibrator(
    examples: _WeightedExamples, prior_mean: Calibrator, prior_precision: Float[np.ndarray, "2 2"]
) -> Calibrator:
    """Return the MAP calibrator under a Gaussian prior, subject to slope >= 0."""
    from scipy.optimize import minimize

    scores, targets, weights = examples

    # Precondition with the Hessian. `basis` is lower triangular, so the slope's bound stays a box bound.
    basis = np.linalg.cholesky(np.linalg.inv(_compute_hessian(examples, prior_mean) + prior_precision))

    def compute_loss_and_gradient(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        calibrator = basis @ coordinates
        logits, deviation = calibrator[0] * scores + calibrator[1], calibrator - prior_mean
        log_probabilities, prior_gradient = log_sigmoid(logits), prior_precision @ deviation
        loss = weights @ ((1 - targets) * logits - log_probabilities) + deviation @ prior_gradient / 2
        residuals = weights * (np.exp(log_probabilities) - targets)
        return loss, (np.array([residuals @ scores, residuals.sum()]) + prior_gradient) @ basis

    start, bounds = np.linalg.solve(basis, prior_mean), [(0, None), (None, None)]
    result = minimize(compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, bounds=bounds)
    return basis @ result.x


def fit_calibrators(
    scores: Sequence[ValidationScores], negative_ratio: float, shrinkage: float
) -> Float[np.ndarray, "labels 2"]:
    """Return each label's slope and intercept, shrunk toward a calibrator of all labels pooled.

    Args:
        scores: The validation scores of each label.
        negative_ratio: The total weight of a label's negatives, per positive.
        shrinkage: The weight of the pooled calibrator, as an equivalent number of positives.
    """
    if not scores:
        return np.zeros((0, 2))
    label_examples = [_weight_examples(label_scores, negative_ratio) for label_scores in scores]
    pooled_examples = _WeightedExamples(*map(np.concatenate, zip(*label_examples, strict=True)))
    weak_precision = 0.01 * np.eye(2)
    pooled = _fit_calibrator(pooled_examples, np.array([1.0, 0.0]), weak_precision)
    positive_count = max(pooled_examples.weights @ pooled_examples.targets, 1)
    precision = (_compute_hessian(pooled_examples, pooled) + weak_precision) * shrinkage / positive_count
    return np.array([_fit_calibrator(examples, pooled, precision) for examples in label_examples])
