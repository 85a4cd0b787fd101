"""The fraction of annotated objects that the solver's candidate boxes cover."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard
from sg_retrieval.evaluation.plots import BLUE, GREEN, ORANGE, create_figure

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

BOX_COUNTS = (5, 10, 20, 50, 100, 200, 400, 650, 2000)
IOU_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def compute_best_ious(annotated_boxes: Boxes, ranked_boxes: Boxes) -> Float[np.ndarray, "objects counts"]:
    """Return each object's highest IoU among the first n of `ranked_boxes`, for each n in `BOX_COUNTS`."""
    running_maxima = np.maximum.accumulate(compute_iou_matrix(annotated_boxes, ranked_boxes), axis=1)
    return running_maxima[:, np.minimum(BOX_COUNTS, len(ranked_boxes)) - 1]


def measure_coverage(shard: Shard) -> Measurement:
    candidates = shard.scorer.score_names(shard.dataset.vocabulary.objects[:1])
    photo_boxes = np.split(candidates.boxes, candidates.offsets[1:-1])
    ious = [
        compute_best_ious(annotated_boxes, boxes)
        for (_, annotated_boxes), boxes in zip(shard.scenes, photo_boxes, strict=True)
    ]
    return {"ious": np.concatenate(ious), "max_box_count": max(map(len, photo_boxes))}


def compute_coverage(ious: Float[np.ndarray, "objects counts"], max_box_count: int) -> pd.DataFrame:
    import pandas as pd

    rows = [
        (min(count, max_box_count), threshold, 100 * np.mean(column >= threshold))
        for count, column in zip(BOX_COUNTS, ious.T, strict=True)
        for threshold in IOU_THRESHOLDS
    ]
    return pd.DataFrame(rows, columns=["boxes", "iou", "coverage"]).drop_duplicates()


def _plot_coverage(table: pd.DataFrame) -> Figure:
    figure = create_figure(10, 3.8)
    by_iou, by_count = figure.subplots(1, 2, sharey=True)
    all_boxes = table[table["boxes"] == table["boxes"].max()]
    by_iou.plot(all_boxes["iou"], all_boxes["coverage"], "o-", color="black")
    by_iou.set(xlabel="IoU threshold, with all boxes", ylabel="Objects covered (%)", ylim=(0, 103))
    for threshold, color, style in ((0.3, GREEN, "^-"), (0.5, BLUE, "o-"), (0.7, ORANGE, "s-")):
        rows = table[table["iou"] == threshold]
        by_count.plot(rows["boxes"], rows["coverage"], style, color=color, label=f"IoU {threshold}")
    by_count.set(xscale="log", xlabel="Boxes per photo")
    figure.legend(loc="outside right center")
    return figure


def analyze_coverage(measurements: list[Measurement]) -> Finding:
    max_box_count = max(part["max_box_count"] for part in measurements)
    table = compute_coverage(np.concatenate([part["ious"] for part in measurements]), max_box_count)
    coverage = table[table["iou"] == 0.5]["coverage"].max()
    caption = (
        f"With at most {max_box_count} candidate boxes per photo, {coverage:.1f}% of the annotated objects "
        "are covered at IoU 0.5, which limits localization. The right panel keeps each photo's first boxes."
    )
    return Finding(table, _plot_coverage(table), caption)


ANALYSES = [
    Analysis("coverage", "Candidate boxes", analyze_coverage, position=50, measure_shard=measure_coverage)
]
