"""Example queries: the query's graph, beside its top-ranked photos with their groundings."""

from collections.abc import Sequence
from textwrap import shorten
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.drawing import get_color
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.photos import load_thumbnail
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.datasets.query_set import RestrictedQuery
from sg_retrieval.evaluation.analyses import Analysis, Finding
from sg_retrieval.evaluation.grounding import select_scored_terms
from sg_retrieval.evaluation.metrics import compute_own_photo_ranks, compute_relevant_ranks
from sg_retrieval.evaluation.photo_plots import THUMBNAIL_SIZE, LabeledBox, draw_label, draw_photo
from sg_retrieval.evaluation.plots import create_figure
from sg_retrieval.evaluation.queries import load_queries
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING
from sg_retrieval.inference.solve import solve
from sg_retrieval.models.loading import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RETRIEVED_PHOTOS = 3
ROW_INCHES = 0.2
PHOTO_INCHES = 3.1
MAX_ATTRIBUTES_LENGTH = 28
MAX_LISTED_TERMS = 12


class GalleryPhoto(NamedTuple):
    path: str
    model: Model
    region_path: str


class Panel(NamedTuple):
    title: str
    photo_path: str
    object_indices: list[int]
    boxes: Boxes
    """One for each of `object_indices`, in fractions of the photo's size."""
    line_style: str = "solid"


def _format_object(number: int, node: SceneObject) -> str:
    attributes = shorten(", ".join(node.attributes), MAX_ATTRIBUTES_LENGTH, placeholder=" …")
    return f"{number} {node.name}" + (attributes and f" ({attributes})")


def _draw_graph(axes: Axes, query: RestrictedQuery) -> None:
    """Draw the scored terms. Objects and relationships each have a column, so that no labels overlap."""
    graph, indices = query.graph, query.object_indices
    heights = (np.arange(len(indices)) + 0.5) / max(len(indices), 1)
    for index, node, height in zip(indices, graph.objects, heights, strict=True):
        draw_label(axes, (0.5, height), _format_object(index + 1, node), index, ha="right", va="center")
    for row, edge in enumerate(sorted(graph.relationships, key=lambda edge: edge.subject + edge.object)):
        height = (row + 0.5) / len(graph.relationships)
        text = f"{indices[edge.subject] + 1} {edge.predicate} {indices[edge.object] + 1}"
        axes.text(0.73, height, text, fontsize=7, va="center")
        for end, style in ((edge.subject, "-"), (edge.object, "--")):
            color = get_color(indices[end]).fill
            axes.plot([0.51, 0.72], [heights[end], height], style, color=color, linewidth=0.9)
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.set_title("Objects, and relationships (solid: subject, dashed: object)", fontsize=9)
    axes.set_axis_off()


def _draw_panel(axes: Axes, panel: Panel) -> None:
    boxes = [
        LabeledBox(str(index + 1), index, box)
        for index, box in zip(panel.object_indices, panel.boxes, strict=True)
    ]
    photo = load_thumbnail(panel.photo_path, THUMBNAIL_SIZE)
    draw_photo(axes, photo, boxes, panel.title, PHOTO_INCHES, panel.line_style)


def _plot_case(query: RestrictedQuery, panels: Sequence[Panel]) -> Figure:
    row_count = max(len(query.graph.objects), len(query.graph.relationships))
    figure = create_figure(12, max(6, ROW_INCHES * row_count))
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[2, 3])[0]
    _draw_graph(left.subplots(), query)
    for index, panel in enumerate(panels, 1):
        _draw_panel(right.add_subplot(2, 2, index), panel)
    return figure


class _Cases:
    """The whole-graph queries of a run. Query i is the graph of gallery photo i."""

    def __init__(
        self, annotations: str, queries: str, scores: str, gallery: list[GalleryPhoto], inference: Inference
    ) -> None:
        stored, vocabulary = store.read_hdf5(scores, "scores"), gallery[0].model.load_vocabulary()
        self.dataset, self.gallery, self.inference = load_gallery(annotations), gallery, inference
        self.scores, self.photo_ids = stored["scores"], stored["photo_ids"]
        self.ranks = compute_own_photo_ranks(self.scores, np.arange(len(self.scores)))
        self.graphs = [query.graph for query in load_queries(queries)]
        self.scored_queries = [select_scored_terms(graph, vocabulary) for graph in self.graphs]
        self.is_scored = np.array([bool(query.object_indices) for query in self.scored_queries])

    def shuffle_scored_queries(self, seed: int) -> np.ndarray:
        """Return the indices of the queries that have a scored term, or of all if none has."""
        indices = np.random.default_rng(seed).permutation(len(self.ranks))
        return indices[self.is_scored[indices]] if self.is_scored.any() else indices

    def _ground_graph(self, graph: SceneGraph, photo: GalleryPhoto) -> tuple[list[int], Boxes]:
        (problem,) = photo.model.load_scorer([photo.region_path], "cpu").build_problems([graph])
        assignment = solve(problem.query, problem.candidates, self.inference).boxes[0]
        nodes = [node for node in np.argsort(problem.objects) if assignment[node] != MISSING]
        return [problem.objects[node] for node in nodes], problem.candidates.boxes[assignment[nodes]]

    def describe_query(self, index: int, remark: str = "") -> Finding:
        import pandas as pd

        graph, query, scores = self.graphs[index], self.scored_queries[index], self.scores[index]
        top_photos = np.argsort(-scores, kind="stable")[:RETRIEVED_PHOTOS].tolist()
        panels, rows = [], []
        for photo in top_photos if index in top_photos else [*top_photos[:-1], index]:
            object_indices, boxes = self._ground_graph(graph, self.gallery[photo])
            (rank,) = compute_relevant_ranks(scores, [photo])
            suffix = ": the query's own photo" if photo == index else ""
            title = f"Rank {rank}, score {scores[photo]:.1f}{suffix}"
            panels.append(Panel(title, self.gallery[photo].path, object_indices, boxes))
            rows += [
                (self.photo_ids[photo], rank, object_index + 1, graph.objects[object_index].phrase, *box)
                for object_index, box in zip(object_indices, boxes, strict=True)
            ]
        boxes = self.dataset.boxes[self.dataset.splits.gallery[index]][query.object_indices]
        title = "Annotated boxes in the query's own photo"
        panels.append(Panel(title, self.gallery[index].path, query.object_indices, boxes, "dashed"))
        caption = (
            f"The graph of {self.photo_ids[index]} retrieves its photo at rank {self.ranks[index]} of "
            f"{len(scores):,}. Objects scored: {len(query.object_indices)} of {len(graph.objects)}."
        )
        if query.skipped_terms:
            terms = "; ".join(query.skipped_terms[:MAX_LISTED_TERMS])
            if (omitted_count := len(query.skipped_terms) - MAX_LISTED_TERMS) > 0:
                terms += f"; and {omitted_count} more"
            caption += f" Terms with a word outside the vocabulary are neither scored nor drawn: {terms}."
        if not query.object_indices:
            caption += " With no scored term all photos tie, and a tie counts as the last rank."
        table = pd.DataFrame(rows, columns=["photo", "rank", "object", "phrase", "x", "y", "width", "height"])
        return Finding(table, _plot_case(query, panels), f"{caption} {remark}".strip())


def show_success(
    annotations: str, queries: str, scores: str, gallery: list[GalleryPhoto], inference: Inference, seed: int
) -> Finding:
    cases = _Cases(annotations, queries, scores, gallery, inference)
    return cases.describe_query(min(cases.shuffle_scored_queries(seed), key=cases.ranks.item))


def show_failure(
    annotations: str, queries: str, scores: str, gallery: list[GalleryPhoto], inference: Inference, seed: int
) -> Finding:
    cases = _Cases(annotations, queries, scores, gallery, inference)
    remark = ""
    if unscored_count := np.sum(~cases.is_scored):
        remark = (
            f"Queries with no object in the vocabulary (n = {unscored_count}) tie on all photos and rank "
            "last. They are not candidates for this example."
        )
    return cases.describe_query(max(cases.shuffle_scored_queries(seed), key=cases.ranks.item), remark)


def show_random_query(
    annotations: str, queries: str, scores: str, gallery: list[GalleryPhoto], inference: Inference, seed: int
) -> Finding:
    cases = _Cases(annotations, queries, scores, gallery, inference)
    return cases.describe_query(cases.shuffle_scored_queries(seed)[-1])


def show_chosen_query(
    annotations: str,
    queries: str,
    scores: str,
    gallery: list[GalleryPhoto],
    inference: Inference,
    query_id: str | None,
) -> Finding:
    cases = _Cases(annotations, queries, scores, gallery, inference)
    if query_id not in cases.photo_ids:
        example = f"--config query_id={cases.photo_ids[0]}"
        raise InputError(f"query_id is {query_id!r}, which is not a test photo. Name one, as in {example}")
    return cases.describe_query(cases.photo_ids.index(query_id))


ANALYSES = [
    Analysis("success", "A success", show_success, position=10),
    Analysis("failure", "The worst failure", show_failure, position=11),
    Analysis("random", "A random query", show_random_query, position=12),
    Analysis("query", "The query of query_id", show_chosen_query, position=None),
]
