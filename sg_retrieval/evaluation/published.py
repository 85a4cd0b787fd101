"""Results that others published on the Real-World Scene Graphs dataset, as rows of our tables."""

STUDY = "Hamdaoui et al. 2026"
JOHNSON = "Johnson et al. 2015"

_LABELS = {"source": "published", "dataset": "Real-World Scene Graphs"}


def _build_row(method: str, *values: float) -> dict[str, object]:
    columns = "gallery", "queries", "repeats", "recall_at_1", "recall_at_5", "recall_at_10", "median_rank"
    return {**_LABELS, "method": method, "training_photos": 4000, **dict(zip(columns, values, strict=True))}


WHOLE_GRAPH_ROWS = [
    _build_row(STUDY, 100, 100, 1, 35.0, 59.0, 70.0, 3),
    _build_row(STUDY, 1000, 1000, 1, 16.0, 32.5, 41.7, 19),
    _build_row(STUDY, 1000, 150, 10, 17.5, 34.7, 42.9, 19.6) | {"recall_at_1_sd": 3.15},
    _build_row(f"{JOHNSON}, objects", 1000, 150, 1, 11.3, 26.0, 34.7, 28),
    _build_row(f"{JOHNSON}, + attributes", 1000, 150, 1, 12.7, 34.0, 42.0, 17.5),
    _build_row(f"{JOHNSON}, + relationships", 1000, 150, 1, 13.3, 30.7, 43.3, 14),
]

PARTIAL_QUERY_ROWS = [
    _build_row(f"{JOHNSON}, objects", 1000, 119, 1, 5.9, 26.9, 41.2, 17),
    _build_row(f"{JOHNSON}, + attributes", 1000, 119, 1, 4.2, 29.4, 47.9, 12),
    _build_row(f"{JOHNSON}, + relationships", 1000, 119, 1, 10.9, 30.3, 47.9, 11),
]

LOCALIZATION_ROW = {
    **_LABELS,
    "method": JOHNSON,
    "median_iou": 0.067,
    "iou_at_least_0.1": 47.6,
    "iou_at_least_0.3": 35.7,
    "iou_at_least_0.5": 23.9,
}
