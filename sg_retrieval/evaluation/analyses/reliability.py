"""Calibration of the unary potential Φ and the pairwise potential Ψ on the test photos."""

from typing import TYPE_CHECKING

import numpy as np

from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard
from sg_retrieval.evaluation.analyses.geometry import compute_edge_probabilities, iterate_annotated_queries
from sg_retrieval.evaluation.analyses.oracles import find_labeled_boxes
from sg_retrieval.evaluation.metrics import (
    PROBABILITY_BIN_COUNT,
    bin_probabilities,
    compute_calibration_error,
)
from sg_retrieval.evaluation.plots import create_figure, plot_reliability
from sg_retrieval.models.closed_vocabulary.potentials import OBJECT

if TYPE_CHECKING:
    import pandas as pd


def _bin_name_probabilities(shard: Shard, negative_ratio: float | None) -> np.ndarray:
    """With `negative_ratio`, the negatives are only the boxes on other annotated objects."""
    candidates = shard.name_candidates
    boxes_by_label = find_labeled_boxes(candidates, shard.scenes)
    labeled_boxes = np.unique(np.concatenate([[], *boxes_by_label.values()])).astype(int)
    boxes = labeled_boxes if negative_ratio else np.arange(len(candidates.boxes))
    bins = np.zeros((3, PROBABILITY_BIN_COUNT))
    for name, scores in zip(shard.dataset.vocabulary.objects, candidates.term_scores, strict=True):
        probabilities, is_positive = (
            np.exp(scores[boxes]),
            np.isin(boxes, boxes_by_label.get(OBJECT + name, [])),
        )
        bins += bin_probabilities(probabilities[is_positive], probabilities[~is_positive], negative_ratio)
    return bins


def _bin_edge_probabilities(shard: Shard, negative_ratio: float) -> np.ndarray:
    """The negatives of a relationship are the photo's related pairs that have another predicate."""
    bins = np.zeros((3, PROBABILITY_BIN_COUNT))
    for graph, query, boxes, _ in iterate_annotated_queries(shard):
        predicates = np.array([edge.predicate for edge in graph.relationships])
        for edge, predicate in enumerate(predicates):
            if (is_negative := predicates != predicate).any():
                probabilities = compute_edge_probabilities(query, edge, boxes, boxes)[*query.edges.T]
                bins += bin_probabilities(probabilities[[edge]], probabilities[is_negative], negative_ratio)
    return bins


def measure_reliability(shard: Shard, negative_ratio: float | None) -> Measurement:
    """`negative_ratio` is that of the model's Platt scaling, or None if the model uses none."""
    return {
        "names": _bin_name_probabilities(shard, negative_ratio),
        "edges": _bin_edge_probabilities(shard, negative_ratio or 1),
    }


def tabulate_bins(bins_by_potential: dict[str, np.ndarray]) -> pd.DataFrame:
    import pandas as pd

    rows = [
        (potential, weight, probability_sum / weight, positives / weight)
        for potential, bins in bins_by_potential.items()
        for weight, positives, probability_sum in bins.T
        if weight > 0
    ]
    return pd.DataFrame(rows, columns=["potential", "weight", "predicted", "observed"])


def analyze_reliability(measurements: list[Measurement], negative_ratio: float | None) -> Finding:
    totals = {
        potential: np.sum([part[name] for part in measurements], axis=0)
        for potential, name in (("Φ", "names"), ("Ψ", "edges"))
    }
    measured = {potential: bins for potential, bins in totals.items() if bins.any()}
    table = tabulate_bins(measured)
    if table.empty:
        return Finding(table, None, "Not measured: no box covers an annotated object of the vocabulary.")
    figure = create_figure(4.5 * len(measured), 4)
    for index, (potential, bins) in enumerate(measured.items(), 1):
        plot_reliability(figure.add_subplot(1, len(measured), index), bins, potential)
    negatives = (
        f"Φ is tested against other annotated objects, and Ψ against the photo's other related pairs, at "
        f"{negative_ratio:g} negatives per positive. Ψ is tested on annotated boxes, so it can "
        "deviate if it was fitted on candidate boxes."
        if negative_ratio
        else "Φ is tested on every box, so an object that was not annotated counts against it. Ψ is tested "
        "against the photo's other related pairs, at one negative per positive."
    )
    caption = (
        f"Calibration of names (Φ) and relationships (Ψ) on the test photos. {negatives} Each point is "
        "labeled with its weighted count of examples."
    )
    for potential, bins in measured.items():
        caption += f" The expected calibration error of {potential} is {compute_calibration_error(bins):.3f}"
        # The lowest bin can hold nearly all examples, and hide the error of the others.
        if bins[0, 1:].any():
            error = compute_calibration_error(bins[:, 1:])
            caption += f" ({error:.3f} for predictions above {1 / PROBABILITY_BIN_COUNT:g})"
        caption += "."
    return Finding(table, figure, caption)


ANALYSES = [
    Analysis(
        "reliability", "Calibration", analyze_reliability, position=90, measure_shard=measure_reliability
    )
]
