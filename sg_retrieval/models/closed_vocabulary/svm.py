"""A linear SVM with squared hinge loss and hard-negative mining.

This is liblinear's dual coordinate descent (Hsieh et al., 2008) on int8 features. liblinear itself copies its
input to float64, and its process-wide random generator makes multithreaded fits nondeterministic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Float64, Int8, Int64

from sg_retrieval.config.schema import Appearance
from sg_retrieval.core.jit import jit, jit_inline

MIN_INITIAL_NEGATIVES = 1500
MAX_POSITIVES = 20_000
"""A linear model of a few thousand features gains little from more."""
NEGATIVES_PER_ROUND = 3000
TOLERANCE = 0.05
MAX_EPOCHS = 100
MAPPED_ROWS = 65_536
"""One memory map serves this many consecutive rows, since each page that it reads stays resident."""


class QuantizedFeatures(NamedTuple):
    """Row i represents `values[i] * scales[i]`."""

    values: Int8[np.ndarray, "rows width"]
    scales: Float32[np.ndarray, " rows"]


type FeatureSource = Callable[[], QuantizedFeatures]
"""Returns all rows, usually as a new memory map."""


def quantize_features(features: Float32[np.ndarray, "rows width"]) -> QuantizedFeatures:
    scales = np.maximum(np.abs(features).max(axis=1), 1e-12).astype(np.float32) / 127
    return QuantizedFeatures(np.rint(features / scales[:, None]).astype(np.int8), scales)


@jit_inline
def _compute_margin(features: QuantizedFeatures, row: int, weights: np.ndarray) -> float:
    total = np.float32(0)
    for column in range(features.values.shape[1]):
        total += np.float32(features.values[row, column]) * weights[column]
    return total * features.scales[row] + weights[-1]


@jit
def _compute_margins(
    features: QuantizedFeatures,
    rows: Int64[np.ndarray, " selected"],
    weights: Float32[np.ndarray, " width+1"],
) -> Float32[np.ndarray, " selected"]:
    margins = np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        margins[index] = _compute_margin(features, row, weights)
    return margins


def _group_by_map(rows: Int64[np.ndarray, " selected"]) -> list[np.ndarray]:
    """Return groups of indices into `rows`, each for one range of `MAPPED_ROWS` rows."""
    ranges = rows // MAPPED_ROWS
    order = np.argsort(ranges, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ranges[order])) + 1)


def compute_margins(
    map_features: FeatureSource,
    rows: Int64[np.ndarray, " selected"],
    weights: Float32[np.ndarray, " width+1"],
) -> Float32[np.ndarray, " selected"]:
    """Return the decision value of each of `rows`. The last of `weights` is the bias."""
    margins = np.empty(len(rows), np.float32)
    for group in _group_by_map(rows):
        margins[group] = _compute_margins(map_features(), rows[group], weights)
    return margins


def _copy_rows(
    map_features: FeatureSource, rows: Int64[np.ndarray, " selected"], width: int
) -> QuantizedFeatures:
    copy = QuantizedFeatures(np.empty((len(rows), width), np.int8), np.empty(len(rows), np.float32))
    for group in _group_by_map(rows):
        copy.values[group], copy.scales[group] = (array[rows[group]] for array in map_features())
    return copy


@jit
def _run_epoch(
    features: QuantizedFeatures,
    order: Int64[np.ndarray, " selected"],
    signs: Float64[np.ndarray, " rows"],
    costs: Float64[np.ndarray, " rows"],
    duals: Float64[np.ndarray, " rows"],
    weights: Float32[np.ndarray, " width+1"],
) -> float:
    """Update `duals` and `weights` once per row in `order`. Return the largest projected gradient."""
    max_violation = 0.0
    for row in order:
        ridge = 0.5 / costs[row]
        gradient = signs[row] * _compute_margin(features, row, weights) - 1 + ridge * duals[row]
        if duals[row] == 0 and gradient >= 0:
            continue
        max_violation = max(max_violation, abs(gradient))
        values, scale = features.values[row], features.scales[row]
        squared_norm = np.float32(0)
        for column in range(len(values)):
            squared_norm += np.float32(values[column]) * np.float32(values[column])
        change = max(-duals[row], -gradient / (squared_norm * scale * scale + 1 + ridge))
        duals[row] += change
        step = np.float32(change * signs[row] * scale)
        for column in range(len(values)):
            weights[column] += step * np.float32(values[column])
        weights[-1] += change * signs[row]
    return max_violation


def fit_svm(
    map_features: FeatureSource,
    positives: Int64[np.ndarray, " positives"],
    negatives: Int64[np.ndarray, " negatives"],
    settings: Appearance,
    rng: np.random.Generator,
) -> Float32[np.ndarray, " width+1"]:
    """Return the weights, bias last.

    Args:
        map_features: Returns all examples.
        positives: Row indices of the positive examples.
        negatives: Row indices of the negative examples. Training starts from a random sample of them.
        settings: The weight C of the loss, whether the positives weigh as much in all as that sample, and how
            many times to add the highest-scoring margin violators and retrain.
        rng: Draws the initial negatives and the order of each epoch.
    """
    positives = rng.permutation(positives)[:MAX_POSITIVES]
    sample_size = min(len(negatives), max(MIN_INITIAL_NEGATIVES, len(positives)))
    positive_weight = max(sample_size, 1) / max(len(positives), 1) if settings.balanced else 1
    # The working set is the positives and then `negatives[active]`. Only its rows are copied to memory.
    active = rng.choice(len(negatives), sample_size, replace=False)
    duals = np.zeros(len(positives) + len(active))
    width = map_features().values.shape[1]
    weights = np.zeros(width + 1, np.float32)
    for round_index in range(settings.mining_rounds + 1):
        if round_index:
            positive_duals, negative_duals = np.split(duals, [len(positives)])
            support = np.flatnonzero(negative_duals)
            support = support[np.argsort(active[support])]
            margins = compute_margins(map_features, negatives, weights)
            violators = np.setdiff1d(np.flatnonzero(margins > -1), active[support], assume_unique=True)
            hardest = violators[np.argsort(-margins[violators], kind="stable")[:NEGATIVES_PER_ROUND]]
            active = np.concatenate([active[support], hardest])
            duals = np.concatenate([positive_duals, negative_duals[support], np.zeros(len(hardest))])
        rows, counts = np.concatenate([positives, negatives[active]]), (len(positives), len(active))
        working_set = _copy_rows(map_features, rows, width)
        signs, costs = (
            np.repeat([1.0, -1.0], counts),
            settings.cost * np.repeat([positive_weight, 1.0], counts),
        )
        for _ in range(MAX_EPOCHS):
            if _run_epoch(working_set, rng.permutation(len(rows)), signs, costs, duals, weights) < TOLERANCE:
                break
    return weights
