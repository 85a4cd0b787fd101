"""How well each name's top box score ranks the photos that are annotated with that name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard, concatenate_photos
from sg_retrieval.evaluation.plots import BLUE, create_figure, plot_bars

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PLOTTED_NAMES = 12
BOOTSTRAP_SAMPLES = 400


def measure_top_scores(shard: Shard) -> Measurement:
    names = shard.dataset.vocabulary.objects
    is_annotated = [np.isin(names, [node.name for node in graph.objects]) for graph, _ in shard.scenes]
    return {"scores": shard.name_candidates.term_peaks, "is_annotated": np.array(is_annotated, np.uint8).T}


def compute_weighted_precisions(
    scores: Float[np.ndarray, " photos"],
    labels: Bool[np.ndarray, " photos"],
    weights: Float[np.ndarray, "samples photos"],
) -> np.ndarray:
    """Return the average precision under each row of photo `weights` that includes a positive."""
    positive_weights = weights[:, labels]
    is_retrieved = (scores[:, None] >= scores[labels]).astype(float)
    precisions = positive_weights @ is_retrieved[labels] / np.maximum(weights @ is_retrieved, 1)
    totals = positive_weights.sum(axis=1)
    return (positive_weights * precisions).sum(axis=1)[totals > 0] / totals[totals > 0]


def compute_name_precisions(
    names: Sequence[str],
    scores: Float[np.ndarray, "names photos"],
    is_annotated: Bool[np.ndarray, "names photos"],
    seed: int,
) -> pd.DataFrame:
    """Return each name's average precision in percent, with a 95% bootstrap interval over photos."""
    import pandas as pd

    photo_count = scores.shape[1]
    uniform = np.full(photo_count, 1 / photo_count)
    resamples = np.random.default_rng(seed).multinomial(photo_count, uniform, BOOTSTRAP_SAMPLES)
    weights = np.vstack([np.ones(photo_count), resamples])
    rows = []
    for name, name_scores, labels in zip(names, scores, is_annotated.astype(bool), strict=True):
        if labels.any():
            estimate, *resampled = 100 * compute_weighted_precisions(name_scores, labels, weights)
            rows.append((name, labels.sum(), estimate, *np.percentile(resampled, [2.5, 97.5])))
    return pd.DataFrame(rows, columns=["name", "photos", "average_precision", "low", "high"])


def _plot_precisions(table: pd.DataFrame) -> Figure:
    figure = create_figure(12, 3.8)
    scatter, best, worst = figure.subplots(1, 3, width_ratios=[3, 2, 2])
    scatter.plot(table["photos"], table["average_precision"], ".", color=BLUE)
    scatter.set(xscale="log", xlabel="Photos with the name", ylabel="Average precision (%)", ylim=(0, 103))
    ordered = table.sort_values("average_precision", ascending=False)
    count = min(PLOTTED_NAMES, (len(table) + 1) // 2)
    for axes, rows, title in ((best, ordered.head(count), "Best"), (worst, ordered.tail(count), "Worst")):
        interval = rows["low"], rows["high"]
        labels = [f"{row.name} (n = {row.photos})" for row in rows.itertuples()]
        plot_bars(axes, labels, rows["average_precision"], "Average precision (%)", interval)
        axes.set(title=f"{title} names", xlim=(0, 100), xticks=range(0, 101, 25))
    return figure


def analyze_classes(annotations: str, measurements: list[Measurement], seed: int) -> Finding:
    scores, is_annotated = (concatenate_photos(measurements, name) for name in ("scores", "is_annotated"))
    table = compute_name_precisions(
        AnnotationReader(annotations).vocabulary.objects, scores, is_annotated, seed
    )
    if table.empty:
        return Finding(table, None, "Not measured: no test photo is annotated with a name of the vocabulary.")
    caption = (
        "How well each name's top box score ranks the photos annotated with it (n), with 95% bootstrap "
        f"intervals. The mean over {len(table)} names is {table['average_precision'].mean():.1f}%."
    )
    return Finding(table, _plot_precisions(table), caption)


ANALYSES = [Analysis("classes", "Names", analyze_classes, position=80, measure_shard=measure_top_scores)]
