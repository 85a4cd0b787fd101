"""Whether "a near b" retrieves the same photos as "b near a"."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from sg_retrieval.core.boxes import compute_area
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.query_set import JudgedQuery
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Scene, Shard, concatenate_photos
from sg_retrieval.evaluation.metrics import (
    compute_average_precision,
    compute_paired_interval,
    compute_relevant_ranks,
)
from sg_retrieval.evaluation.plots import BLUE, ORANGE, create_figure
from sg_retrieval.evaluation.queries import MIN_DIRECTION_PHOTOS, load_queries
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.loading import Model
from sg_retrieval.models.scorer import score_graphs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

TOP_COUNT = 10
SOLVER_STYLES: dict[str, Any] = {
    "beam": {"marker": "o", "color": ORANGE, "fillstyle": "none"},
    "exact": {"marker": "+", "color": BLUE},
}


def score_directions(
    shard: Shard, direction_queries: str, direction_models: list[Model], inference: Inference
) -> Measurement:
    """Return the scores under each solver that is worth comparing."""
    graphs, model = [query.graph for query in load_queries(direction_queries)], direction_models[shard.fold]
    if not graphs:
        return {}
    # An open vocabulary has other text embeddings for these queries, and scores them without a solver.
    scorer = shard.scorer if model == shard.model else model.load_scorer(shard.region_paths, shard.device)
    solvers = (
        list(SOLVER_STYLES) if shard.has_fast_exact_solver and not model.SCORES_ARE_LOG_ODDS else ["beam"]
    )
    return {
        solver: score_graphs(scorer, graphs, inference.model_copy(update={"solver": solver}))
        for solver in solvers
    }


def _compute_top_overlap(scores: Float[np.ndarray, "2 photos"]) -> float:
    first, second = np.argsort(-scores, axis=1, kind="stable")[:, :TOP_COUNT]
    return 100 * len(np.intersect1d(first, second)) / len(first)


def _compute_gain(scores: Float[np.ndarray, "2 photos"], relevant: Sequence[int]) -> float:
    forward, reverse = (100 * compute_average_precision(compute_relevant_ranks(s, relevant)) for s in scores)
    return forward - reverse


def compare_directions(
    queries: Sequence[JudgedQuery],
    scores_by_solver: Mapping[str, Float[np.ndarray, "queries photos"]],
    scenes: Iterable[Scene],
) -> pd.DataFrame:
    """Compare each query at an even index with its reverse, which follows it.

    A gain is the average precision with the first name as the subject, minus that with the second. Under the
    exact solver, a difference can only come from the model.
    """
    import pandas as pd

    areas = defaultdict(list)
    for graph, boxes in scenes:
        for node, area in zip(graph.objects, compute_area(boxes), strict=True):
            areas[node.name].append(area)
    rows = []
    for index in range(0, len(queries), 2):
        query, score_pairs = (
            queries[index],
            [scores[index : index + 2] for scores in scores_by_solver.values()],
        )
        first, predicate, second = query.graph.get_triplet(query.graph.relationships[0])
        ratios = [statistic(areas[first]) / statistic(areas[second]) for statistic in (len, np.median)]
        gains = [_compute_gain(scores, query.relevant) for scores in score_pairs]
        rows.append((first, predicate, second, *ratios, *map(_compute_top_overlap, score_pairs), *gains))
    labels, measures = ["first", "predicate", "second", "count_ratio", "area_ratio"], ("shared", "gain")
    measured, columns = (
        [*labels, *(f"{measure}_{solver}" for measure in measures for solver in solvers)]
        for solvers in (scores_by_solver, SOLVER_STYLES)
    )
    return pd.DataFrame(rows, columns=measured).reindex(columns=columns)


def compute_subject_gains(table: pd.DataFrame, solver: str) -> dict[str, tuple[float, float, float]]:
    """Return the mean gain of the rarer name as the subject, and of the larger one, with 95% intervals."""
    gains = table[f"gain_{solver}"].to_numpy(float)
    return {
        "rarer": compute_paired_interval(gains * np.where(table["count_ratio"] < 1, 1, -1)),
        "larger": compute_paired_interval(gains * np.where(table["area_ratio"] > 1, 1, -1)),
    }


def _plot_gains(table: pd.DataFrame, solvers: Sequence[str]) -> Figure:
    figure = create_figure(10, 3.8)
    axis_titles = {
        "count_ratio": "Subject's count / object's count",
        "area_ratio": "Subject's median area / object's median area",
    }
    limit = 1.1 * np.abs(table[[f"gain_{solver}" for solver in solvers]].to_numpy(float)).max(initial=1)
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), axis_titles.items(), strict=True):
        axes.axhline(0, color="gray", linewidth=0.8)
        for solver in solvers:
            axes.plot(
                table[column], table[f"gain_{solver}"], linestyle="", label=solver, **SOLVER_STYLES[solver]
            )
        axes.set(xscale="log", xlabel=title, ylim=(-limit, limit))
    figure.axes[0].set_ylabel("Gain in average precision (points)")
    if len(solvers) > 1:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def analyze_direction(annotations: str, direction_queries: str, measurements: list[Measurement]) -> Finding:
    dataset = AnnotationReader(annotations)
    scores = {
        name: concatenate_photos(measurements, name) for name in SOLVER_STYLES if name in measurements[0]
    }
    scenes = dataset.iterate_scenes(range(dataset.photo_count))
    table = compare_directions(load_queries(direction_queries), scores, scenes)
    if table.empty:
        reason = f"it needs a predicate, and two names that share {MIN_DIRECTION_PHOTOS} test photos"
        return Finding(table, None, f"Not measured: {reason}.")
    predicate = table["predicate"][0]
    caption = (
        f'Each point is a frequent pair of names (n = {len(table)}). Its gain is the average precision of "a '
        f'{predicate} b" minus that of "b {predicate} a", at finding the photos with both.'
    )
    for solver in scores:
        prefix = f"Under {solver} search, the" if len(scores) > 1 else "The"
        shared = table[f"shared_{solver}"].mean()
        caption += f" {prefix} two top-{TOP_COUNT} lists share {shared:.0f}% of their photos."
        if len(table) > 1:
            gains = ", and ".join(
                f"the {subject} name gains {mean:z.1f} points (95% interval {low:z.1f} to {high:z.1f})"
                for subject, (mean, low, high) in compute_subject_gains(table, solver).items()
            )
            caption += f" As the subject, {gains}."
    return Finding(table, _plot_gains(table, list(scores)), caption)


ANALYSES = [
    Analysis("direction", "Direction", analyze_direction, position=60, measure_shard=score_directions)
]
