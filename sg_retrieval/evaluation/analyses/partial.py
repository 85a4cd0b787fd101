"""Johnson et al.'s partial queries: two objects, one relationship, and one or two attributes."""

from sg_retrieval.core import store
from sg_retrieval.evaluation.analyses import Analysis, Finding, Method
from sg_retrieval.evaluation.metrics import METRICS, summarize_ranks
from sg_retrieval.evaluation.plots import plot_methods
from sg_retrieval.evaluation.published import PARTIAL_QUERY_ROWS
from sg_retrieval.evaluation.queries import MIN_PARTIAL_MATCHES


def analyze_partial_queries(partial_methods: list[Method], include_published: bool) -> Finding:
    import pandas as pd

    rows = []
    for method in partial_methods:
        stored = store.read_hdf5(method.ranks, "ranks")
        row = method.labels | {"gallery": stored["gallery"], "queries": len(stored["ranks"])}
        if row["queries"]:
            row |= summarize_ranks(stored["ranks"])
            row["mean_average_precision"] = 100 * stored["average_precisions"].mean()
        rows.append(row)
    columns = [*partial_methods[0].labels, "gallery", "queries", *METRICS, "mean_average_precision"]
    table = pd.DataFrame(rows + (PARTIAL_QUERY_ROWS if include_published else []), columns=columns)
    if not rows[0]["queries"]:
        return Finding(
            table, None, f"Not measured: no partial query occurs in {MIN_PARTIAL_MATCHES} test photos."
        )
    caption = (
        f"Queries of two objects, one relationship and one or two attributes (n = {rows[0]['queries']}), "
        f"with 95% intervals. R@1 is {rows[0]['recall_at_1']:.1f}."
    )
    if include_published:
        best = PARTIAL_QUERY_ROWS[-1]
        caption += (
            f" The published R@1 is {best['recall_at_1']}, on a different set of {best['queries']} queries "
            f"among {best['gallery']:,} photos."
        )
    axis_titles = {"recall_at_1": "R@1 (%)", "recall_at_10": "R@10 (%)"}
    return Finding(table, plot_methods(table, axis_titles, table["queries"]), caption)


ANALYSES = [
    Analysis("partial", "Partial queries", analyze_partial_queries, position=110, top_level_suffixes=("csv",))
]
