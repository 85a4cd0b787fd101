"""The IoU of each object with its annotated box, when a photo's graph is grounded in that photo."""

from typing import Any

import numpy as np

from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard
from sg_retrieval.evaluation.plots import plot_methods
from sg_retrieval.evaluation.published import LOCALIZATION_ROW
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING
from sg_retrieval.inference.solve import solve

IOU_COLUMNS = {threshold: f"iou_at_least_{threshold}" for threshold in (0.1, 0.3, 0.5)}


def localize_objects(shard: Shard, inference: Inference) -> Measurement:
    """An object that is assigned no box has an IoU of 0."""
    photo_ious, unassigned_count = [], 0
    for photo, problem in enumerate(shard.scorer.build_problems(shard.own_graphs)):
        _, annotated_boxes = shard.scenes[photo]
        assignment = solve(problem.query, problem.candidates, inference, [photo]).boxes[0]
        boxes = problem.candidates.boxes[problem.candidates.offsets[photo] + assignment]
        ious = np.zeros(len(annotated_boxes))
        ious[problem.objects] = compute_iou(boxes, annotated_boxes[problem.objects]) * (assignment != MISSING)
        photo_ious.append(ious)
        unassigned_count += len(ious) - int(np.sum(assignment != MISSING))
    return {"ious": np.concatenate(photo_ious), "unassigned_count": unassigned_count}


def analyze_localization(
    measurements: list[Measurement], labels: dict[str, Any], include_published: bool
) -> Finding:
    import pandas as pd

    ious = np.concatenate([part["ious"] for part in measurements])
    row = labels | {"objects": len(ious), "median_iou": np.median(ious)}
    row |= {column: 100 * np.mean(ious >= threshold) for threshold, column in IOU_COLUMNS.items()}
    table = pd.DataFrame([row, LOCALIZATION_ROW] if include_published else [row])
    caption = (
        f"Each graph grounded in its own photo. {row[IOU_COLUMNS[0.5]]:.1f}% of {len(ious):,} objects are "
        "localized at IoU 0.5. The 95% intervals treat objects as independent."
    )
    if unassigned_count := sum(part["unassigned_count"] for part in measurements):
        caption += (
            f" Objects that get no box, for an unknown name or by the solver's choice, count as errors "
            f"(n = {unassigned_count:,})."
        )
    if include_published:
        caption += f" The published figure at IoU 0.5 is {LOCALIZATION_ROW[IOU_COLUMNS[0.5]]}%."
    caption += f" {labels['note']}" if "note" in labels else ""
    axis_titles = {column: f"IoU ≥ {threshold} (%)" for threshold, column in IOU_COLUMNS.items()}
    return Finding(table, plot_methods(table, axis_titles, table["objects"]), caption)


ANALYSES = [
    Analysis(
        "localisation",
        "Localization",
        analyze_localization,
        position=120,
        measure_shard=localize_objects,
        top_level_suffixes=("csv",),
    )
]
