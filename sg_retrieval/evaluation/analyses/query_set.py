"""Metrics of the queries in the `query_set` file, per query and by kind."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from sg_retrieval.core import store
from sg_retrieval.datasets.query_set import JudgedQuery, restrict_query
from sg_retrieval.evaluation.analyses import Analysis, Finding, Method
from sg_retrieval.evaluation.metrics import (
    bin_probabilities,
    compute_average_precision,
    compute_calibration_error,
    compute_contrast,
    compute_paired_interval,
    compute_relevant_ranks,
)
from sg_retrieval.evaluation.plots import BLUE, ORANGE, create_figure, plot_bars, plot_reliability
from sg_retrieval.evaluation.queries import load_queries
from sg_retrieval.evaluation.tables import write_csv
from sg_retrieval.models.loading import Model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SUMMARY = "query_set_summary"
MAX_PLOTTED_KINDS = 20
MATCH_PROBABILITY = 0.5
ALL_KINDS = "all kinds"

type QueryMatrix = Float[np.ndarray, "queries photos"]


def _split_probabilities(query: JudgedQuery, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of the relevant photos, and those of the other judged photos."""
    return probabilities[list(query.relevant)], np.delete(probabilities, query.relevant + query.unjudged)


def evaluate_queries(
    queries: Sequence[JudgedQuery], scores: QueryMatrix, probabilities: QueryMatrix | None = None
) -> pd.DataFrame:
    """Return one row per query. Average precision and contrast are fractions, and NaN where undefined."""
    import pandas as pd

    rows = []
    for index, (query, row) in enumerate(zip(queries, scores, strict=True)):
        ranks = compute_relevant_ranks(row, query.relevant, query.unjudged)
        true_positives = false_positives = np.nan
        if probabilities is not None:
            groups = _split_probabilities(query, probabilities[index])
            true_positives, false_positives = (int(np.sum(group >= MATCH_PROBABILITY)) for group in groups)
        rows.append(
            {
                "id": query.id,
                "rank": ranks[0],
                "average_precision": compute_average_precision(ranks),
                "contrast": compute_contrast(row, query.relevant, query.contradicting),
                "kind": query.kind,
                "relevant": len(query.relevant),
                "true_positives": true_positives,
                "false_positives": false_positives,
            }
        )
    return pd.DataFrame(rows)


def summarize_by_kind(query_metrics: pd.DataFrame) -> pd.DataFrame:
    """Summarize the table of `evaluate_queries` in percent, in one row per kind and a last row `ALL_KINDS`.

    Ranking metrics are averaged over the queries of a kind, and then over the kinds. Precision and recall
    pool the (query, photo) pairs of the row. `recall_at_1` covers the queries with one relevant photo.
    """
    is_first = (query_metrics["rank"] == 1).astype(float).where(query_metrics["relevant"] == 1)
    by_kind = query_metrics.assign(recall_at_1=is_first, queries=1).groupby("kind")
    means = 100 * by_kind[["average_precision", "contrast", "recall_at_1"]].mean()
    counts = by_kind[["queries", "relevant", "true_positives", "false_positives"]].sum(min_count=1)
    means.loc[ALL_KINDS], counts.loc[ALL_KINDS] = means.mean(), counts.sum(min_count=1)
    summary = means.rename(columns={"average_precision": "mean_average_precision"}).assign(
        precision=100 * counts["true_positives"] / (counts["true_positives"] + counts["false_positives"]),
        recall=100 * counts["true_positives"] / counts["relevant"],
    )
    summary.insert(0, "queries", counts["queries"].astype(int))
    return summary.reset_index()


def list_skipped_terms(queries: Sequence[JudgedQuery], model: Model) -> list[list[str]]:
    """Return the parts of each query that `model` does not score. An open vocabulary skips none."""
    if (vocabulary := model.load_vocabulary()) is None:
        return [[] for _ in queries]
    return [
        list(dict.fromkeys([*restrict_query(query.graph, vocabulary).skipped_terms, *query.unparsed_words]))
        for query in queries
    ]


def _evaluate_scores(queries: Sequence[JudgedQuery], scores_path: str) -> pd.DataFrame:
    stored = store.read_hdf5(scores_path, "scores")
    return evaluate_queries(queries, stored["scores"], stored.get("probabilities"))


def write_query_set(queries: str, scores: str, model: Model, output: str) -> None:
    """Write one row per query."""
    query_set = load_queries(queries)
    skipped = ["; ".join(terms) for terms in list_skipped_terms(query_set, model)]
    write_csv(output, _evaluate_scores(query_set, scores).assign(skipped=skipped))


def _compute_interval(query_metrics: pd.DataFrame, kind: str, column: str) -> tuple[float, float]:
    """Return the 95% interval, in percent, of a mean within one kind or of the mean over all kinds."""
    rows = query_metrics if kind == ALL_KINDS else query_metrics[query_metrics["kind"] == kind]
    groups = [100 * values.to_numpy() for _, values in rows.dropna(subset=column).groupby("kind")[column]]
    if not groups or min(map(len, groups)) < 2:
        return np.nan, np.nan
    means, _, highs = np.array([compute_paired_interval(values) for values in groups]).T
    half_width = np.linalg.norm(highs - means) / len(groups)
    return max(means.mean() - half_width, 0), min(means.mean() + half_width, 100)


def _plot_summary(table: pd.DataFrame, metrics: dict[str, pd.DataFrame], bins: np.ndarray | None) -> Figure:
    rows = table if table["kind"].nunique() <= MAX_PLOTTED_KINDS else table[table["kind"] == ALL_KINDS]
    panels = [("mean_average_precision", "average_precision", "Mean average precision (%)")]
    if table["contrast"].notna().any():
        panels.append(("contrast", "contrast", "Contrast (%)"))
    figure = create_figure(12, max(3.8, 1 + 0.26 * len(rows)))
    grid = figure.add_gridspec(1, len(panels) + (bins is not None))
    labels = [f"{row.kind}: {row.method}" for row in rows.itertuples()]
    colors = [BLUE if method == table["method"].iloc[0] else ORANGE for method in rows["method"]]
    for index, (column, query_column, title) in enumerate(panels):
        intervals = [_compute_interval(metrics[r.method], r.kind, query_column) for r in rows.itertuples()]
        axes = figure.add_subplot(grid[index])
        plot_bars(axes, labels, rows[column], title, tuple(np.transpose(intervals)), colors)
        axes.set(xlim=(0, 115), xticks=range(0, 101, 25))
        axes.tick_params(labelleft=index == 0)
    if bins is not None:
        axes = figure.add_subplot(grid[-1], box_aspect=1)
        plot_reliability(axes, bins, table["method"].iloc[0])
    return figure


def analyze_query_set(query_set_methods: list[Method], query_set_model: Model) -> Finding:
    """The first of `query_set_methods` is the run's own, which uses `query_set_model`."""
    import pandas as pd

    queries = load_queries(query_set_methods[0].queries)
    metrics = {
        method.labels["method"]: _evaluate_scores(queries, method.scores) for method in query_set_methods
    }
    summaries = pd.concat(
        {name: summarize_by_kind(rows) for name, rows in metrics.items()}, names=["method", "row"]
    )
    table = summaries.sort_index(level="row", sort_remaining=False, kind="stable").reset_index("method")
    table = table.reset_index(drop=True)
    totals = table[table["kind"] == ALL_KINDS]
    precisions = " and ".join(
        f"{row.mean_average_precision:.1f} for {row.method}" for row in totals.itertuples()
    )
    caption = (
        f"The queries of query_set (n = {len(queries):,}), with 95% intervals. Averaged within each "
        f"kind and then over the kinds, mean average precision is {precisions}."
    )
    if table["contrast"].notna().any():
        caption += " Contrast is how often a relevant photo outscores a contradicting one, and chance is 50."
    if skipped_count := sum(map(bool, list_skipped_terms(queries, query_set_model))):
        caption += (
            f" The closed vocabulary skips terms in {skipped_count:,} of the queries; the column 'skipped' "
            "of query_set.csv lists them."
        )
    bins, probabilities = None, store.read_hdf5(query_set_methods[0].scores, "scores").get("probabilities")
    if probabilities is not None:
        groups = map(_split_probabilities, queries, probabilities, strict=True)
        bins = np.sum([bin_probabilities(*group) for group in groups], axis=0)
        caption += (
            " The reliability diagram covers every judged (query, photo) pair, and gives the count in "
            f"each bin. The expected calibration error is {compute_calibration_error(bins):.3f}. Precision "
            f"and recall are at a probability of {MATCH_PROBABILITY}."
        )
    return Finding(table, _plot_summary(table, metrics, bins), caption)


ANALYSES = [
    Analysis(
        SUMMARY,
        "Query set",
        analyze_query_set,
        position=5,
        top_level_suffixes=("csv",),
        shows_table=True,
        required_setting="query_set",
    )
]
