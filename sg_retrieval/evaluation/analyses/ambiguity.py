"""Recall by the size of a query, and by the number of photos that resemble it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.evaluation.analyses import Analysis, Finding
from sg_retrieval.evaluation.metrics import compute_wilson_interval, summarize_ranks
from sg_retrieval.evaluation.plots import create_figure, plot_bars
from sg_retrieval.evaluation.queries import load_queries

if TYPE_CHECKING:
    import pandas as pd

OBJECT_COUNT_BINS = (0, 5, 10, 15, 20, 25, np.inf)
SIMILAR_PHOTO_BINS = (0, 1, 2, 5, 20, np.inf)


def count_similar_graphs(graphs: Sequence[SceneGraph]) -> np.ndarray:
    """Count for each graph the graphs, itself included, that contain at least half of its objects."""
    import pandas as pd

    name_counts = [Counter(node.name for node in graph.objects) for graph in graphs]
    counts = pd.DataFrame(name_counts).fillna(0).to_numpy()
    return np.array(
        [(2 * np.minimum(counts[:, row > 0], row[row > 0]).sum(axis=1) >= row.sum()).sum() for row in counts]
    )


def _summarize_bins(
    measure: str, values: np.ndarray, bins: Sequence[float], ranks: np.ndarray
) -> Iterator[dict[str, object]]:
    for low, high in pairwise(bins):
        if (mask := (values > low) & (values <= high)).any():
            label = f"{low + 1}+" if np.isinf(high) else f"{high}" if high == low + 1 else f"{low + 1}-{high}"
            yield {"measure": measure, "range": label, "queries": mask.sum(), **summarize_ranks(ranks[mask])}


def compute_ambiguity(graphs: Sequence[SceneGraph], ranks: np.ndarray) -> pd.DataFrame:
    import pandas as pd

    object_counts, similar_counts = np.array([len(g.objects) for g in graphs]), count_similar_graphs(graphs)
    return pd.DataFrame(
        [
            *_summarize_bins("Objects in the query", object_counts, OBJECT_COUNT_BINS, ranks),
            *_summarize_bins("Photos with half of its objects", similar_counts, SIMILAR_PHOTO_BINS, ranks),
        ]
    )


def analyze_ambiguity(ranks: str, queries: str) -> Finding:
    graphs = [query.graph for query in load_queries(queries)]
    table = compute_ambiguity(graphs, store.read_hdf5(ranks, "ranks")["ranks"])
    figure = create_figure(10, 3.2)
    for axes, (measure, rows) in zip(
        figure.subplots(1, 2, sharex=True), table.groupby("measure"), strict=False
    ):
        labels = [f"{row.range} (n = {row.queries})" for row in rows.itertuples()]
        interval = compute_wilson_interval(rows["recall_at_1"], rows["queries"])
        plot_bars(axes, labels, rows["recall_at_1"], "R@1 (%)", interval)
        axes.set_title(str(measure), fontsize=11)
    caption = (
        "R@1 by the query's size, and by how many photos are annotated with at least half of its objects "
        "(its own photo included), with 95% intervals. n counts the queries of a group."
    )
    return Finding(table, figure, caption)


ANALYSES = [Analysis("ambiguity", "Ambiguity", analyze_ambiguity, position=30)]
