"""Maps of the pairwise potential Ψ over the position of a relationship's object."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard
from sg_retrieval.evaluation.grounding import select_scored_terms
from sg_retrieval.evaluation.plots import create_figure
from sg_retrieval.inference.factors.network import UPPER_BOUND
from sg_retrieval.inference.factors.pairwise import compute_edge_table
from sg_retrieval.inference.problem import NETWORK, Query
from sg_retrieval.models.open_vocabulary.likelihood_ratio import RELATIONSHIP_BOUND

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED_PREDICATES = 12
MAP_SIZE = 61
COLUMN_COUNT = 4
MIN_COLOR_RANGE = 0.05
CONSTANT_RANGE = 1e-4


def compute_edge_probabilities(
    query: Query, edge: int, subjects: Boxes, objects: Boxes
) -> Float[np.ndarray, "subjects objects"]:
    """Return Ψ as a probability. A network's output is unweighted, and assumes equal priors."""
    scores = compute_edge_table(query, edge, subjects, objects)
    if query.edge_form != NETWORK:
        return np.exp(scores)
    return expit(scores * RELATIONSHIP_BOUND / max(query.edge_parameters[edge, UPPER_BOUND], 1e-9))


def compute_geometry_map(query: Query, edge: int, sizes: Float[np.ndarray, " 4"]) -> Float[np.ndarray, "y x"]:
    """Return Ψ over the object's center, for a centered subject. `sizes` is both boxes' width and height."""
    centers = np.dstack(np.meshgrid(*[np.linspace(0, 1, MAP_SIZE)] * 2)).reshape(-1, 2)
    objects = np.hstack([centers - sizes[2:] / 2, np.broadcast_to(sizes[2:], centers.shape)])
    subject = np.concatenate([0.5 - sizes[:2] / 2, sizes[:2]])[None]
    return compute_edge_probabilities(query, edge, subject, objects).reshape(MAP_SIZE, MAP_SIZE)


class AnnotatedQuery(NamedTuple):
    graph: SceneGraph
    """The scored part of a photo's own query. Its relationships are the edges of `query`, in order."""
    query: Query
    boxes: Boxes
    """The annotated box of each node of `query`."""
    is_reversed: np.ndarray
    """Whether each edge runs from its relationship's object, as when "part of" is read as "has"."""


def iterate_annotated_queries(shard: Shard) -> Iterator[AnnotatedQuery]:
    vocabulary, graphs = shard.model.load_vocabulary(), shard.own_graphs
    for graph, problem, (_, boxes) in zip(
        graphs, shard.scorer.build_problems(graphs), shard.scenes, strict=True
    ):
        scored_graph, object_indices, _ = select_scored_terms(graph, vocabulary)
        subjects = [object_indices[edge.subject] for edge in scored_graph.relationships]
        is_reversed = np.array(problem.objects, int)[problem.query.edges[:, 0]] != subjects
        yield AnnotatedQuery(scored_graph, problem.query, boxes[problem.objects], is_reversed)


def measure_geometry(shard: Shard) -> Measurement:
    """Compute a map for the most frequent triplet of each of the most frequent predicates."""
    sizes, edges = defaultdict(list), {}
    for graph, query, boxes, is_reversed in iterate_annotated_queries(shard):
        for edge in np.flatnonzero(~is_reversed).tolist():
            triplet = graph.get_triplet(graph.relationships[edge])
            sizes[triplet].append(boxes[query.edges[edge], 2:].ravel())
            edges[triplet] = query, edge
    predicate_counts = Counter(predicate for (_, predicate, _), examples in sizes.items() for _ in examples)
    triplets = [
        max((triplet for triplet in sizes if triplet[1] == predicate), key=lambda key: len(sizes[key]))
        for predicate, _ in predicate_counts.most_common(PLOTTED_PREDICATES)
    ]
    median_sizes = {triplet: np.median(sizes[triplet], axis=0) for triplet in triplets}
    return {
        "triplets": tuple(map(" ".join, triplets)),
        "sizes": np.array(list(median_sizes.values())),
        "maps": np.array([compute_geometry_map(*edges[key], size) for key, size in median_sizes.items()]),
    }


def _plot_maps(triplets: tuple[str, ...], sizes: np.ndarray, maps: np.ndarray) -> Figure:
    from matplotlib.patches import Rectangle

    row_count = math.ceil(len(triplets) / COLUMN_COUNT)
    figure = create_figure(11, 0.2 + 2.4 * row_count)
    for index, (triplet, (width, height, *_), values) in enumerate(zip(triplets, sizes, maps, strict=True)):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, index + 1, xticks=[], yticks=[])
        # A scale per map shows the shape of a weak Ψ. Its minimum range keeps a constant Ψ uniform.
        low, high = values.min(), max(values.max(), values.min() + MIN_COLOR_RANGE)
        image = axes.imshow(values, cmap="viridis", vmin=low, vmax=high, extent=(0, 1, 1, 0))
        color_bar = figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.05, 1)), format="%.2f")
        color_bar.ax.tick_params(labelsize=7)
        color_bar.ax.set_title("Ψ", fontsize=8)
        corner = 0.5 - width / 2, 0.5 - height / 2
        axes.add_patch(Rectangle(corner, width, height, fill=False, color="white"))
        axes.set_title(triplet, fontsize=9)
        if np.ptp(values) < CONSTANT_RANGE:
            axes.text(0.03, 0.03, f"Constant: {low:.2f}", color="white", size=9, transform=axes.transAxes)
    return figure


def analyze_geometry(measurements: list[Measurement]) -> Finding:
    import pandas as pd

    triplets, sizes, maps = (measurements[0][name] for name in ("triplets", "sizes", "maps"))
    rows = [
        (triplet, x / (MAP_SIZE - 1), y / (MAP_SIZE - 1), value)
        for triplet, values in zip(triplets, maps, strict=True)
        for (y, x), value in np.ndenumerate(values)
    ]
    table = pd.DataFrame(rows, columns=["triplet", "x", "y", "psi"])
    if table.empty:
        return Finding(table, None, "Not measured: the first fold's queries have no scored relationship.")
    caption = (
        "Ψ by the position of the object's center in the photo, around the subject's box (white), both at "
        "their median size, in the first fold's model. The maps show the most frequent triplet of each of "
        f"its {len(triplets)} most frequent predicates. Each map has its own color scale."
    )
    if (np.ptp(maps, axis=(1, 2)) < CONSTANT_RANGE).any():
        caption += " Calibration makes Ψ constant where geometry did not help on the validation photos."
    return Finding(table, _plot_maps(triplets, sizes, maps), caption)


ANALYSES = [
    Analysis("geometry", "Learned geometry", analyze_geometry, position=100, measure_shard=measure_geometry)
]
