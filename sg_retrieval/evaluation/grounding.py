"""One query in one photo: the solver's problem, its best grounding and its marginals, by label."""

import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from sg_retrieval.core.boxes import to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.core.photos import load_thumbnail
from sg_retrieval.datasets.query_set import RestrictedQuery, restrict_query
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.evaluation.photo_plots import THUMBNAIL_SIZE, LabeledBox, draw_photo
from sg_retrieval.evaluation.plots import create_figure, use_plot_style
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING
from sg_retrieval.inference.solve import explain, solve
from sg_retrieval.inference.sum_product import Marginals, sum_product
from sg_retrieval.models.loading import Model
from sg_retrieval.models.open_vocabulary.variants import select_objects

if TYPE_CHECKING:
    import pandas as pd

BOX_COLUMNS = ["x", "y", "width", "height"]
PANEL_INCHES = 3.0
MAX_COLUMN_COUNT = 4
MAX_DRAWN_BOXES = 3
MIN_DRAWN_PROBABILITY = 0.02
MIN_BRIGHTNESS = 0.25

type PanelContent = tuple[Image.Image, list[LabeledBox], str]


def select_scored_terms(graph: SceneGraph, vocabulary: Vocabulary | None) -> RestrictedQuery:
    """Return the part of `graph` that is grounded. Without a `vocabulary`, every label is known."""
    if vocabulary:
        return restrict_query(graph, vocabulary)
    own_labels = Vocabulary(
        tuple(node.name for node in graph.objects),
        tuple(word for node in graph.objects for word in node.attributes),
        tuple(edge.predicate for edge in graph.relationships),
    )
    restricted = restrict_query(graph, own_labels)
    # An open vocabulary also reads the caption and any repeated relationships, which `restrict_query` drops.
    return restricted._replace(graph=select_objects(graph, restricted.object_indices).graph)


def _create_labels(graph: SceneGraph) -> list[str]:
    """Return each object's phrase, numbered if it repeats."""
    totals, counts, labels = Counter(node.phrase for node in graph.objects), Counter[str](), []
    for node in graph.objects:
        counts[node.phrase] += 1
        labels.append(f"{node.phrase} {counts[node.phrase]}" if totals[node.phrase] > 1 else node.phrase)
    return labels


def _render_panels(panels: Sequence[PanelContent], inches: float) -> Image.Image:
    column_count, size = min(len(panels), MAX_COLUMN_COUNT), np.array(panels[0][0].size)
    row_count, (width, height) = math.ceil(len(panels) / column_count), inches * size / size.max()
    with use_plot_style():
        figure = create_figure(column_count * max(width, inches / 2), row_count * (height + 0.3))
        for index, panel in enumerate(panels, 1):
            draw_photo(figure.add_subplot(row_count, column_count, index), *panel, inches)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return Image.open(buffer)


class QueryGrounding:
    """A notebook displays it as `draw_boxes()`. Boxes are in fractions of the photo's size."""

    def __init__(
        self,
        graph: SceneGraph,
        model: Model,
        region_path: str,
        inference: Inference,
        get_photo_path: Callable[[], Path],
    ) -> None:
        scorer = model.load_scorer([region_path], "cpu")
        self.graph, _, self.skipped_terms = select_scored_terms(graph, model.load_vocabulary())
        """The part of the query that is grounded, and a description of each other part."""
        if not self.graph.objects:
            raise InputError(f"The model can ground no object of the query. Skipped: {self.skipped_terms}.")
        (self.problem,) = scorer.build_problems([self.graph])
        self.score = float(scorer.score_photos([graph], inference)[0][0])
        """The score by which the photo is ranked."""
        self.labels = _create_labels(self.graph)
        self.node_labels = [self.labels[index] for index in self.problem.objects]
        """The label of each node of `problem`, in the solver's order."""
        self.solution = solve(self.problem.query, self.problem.candidates, inference)
        self._nodes = np.argsort(self.problem.objects)
        self._get_photo_path = get_photo_path

    @cached_property
    def _term_scores(self) -> tuple[np.ndarray, np.ndarray]:
        return explain(self.problem.query, self.problem.candidates, 0, self.solution.boxes[0])

    @cached_property
    def _marginals(self) -> Marginals:
        return sum_product(self.problem.query, self.problem.candidates, 0)

    @property
    def marginals_are_exact(self) -> bool:
        return self._marginals.exact

    @cached_property
    def boxes(self) -> pd.DataFrame:
        """The photo's candidate boxes, by index."""
        import pandas as pd

        return pd.DataFrame(self.problem.candidates.boxes[:, :4], columns=BOX_COLUMNS).rename_axis("box")

    @cached_property
    def marginals(self) -> pd.DataFrame:
        """P(box | query, photo), with a row per box, a last row for MISSING, and a column per label."""
        import pandas as pd

        index = pd.Index([*self.boxes.index, MISSING], name="box")
        return pd.DataFrame(self._marginals.probabilities[self._nodes].T, index, self.labels)

    @cached_property
    def objects(self) -> pd.DataFrame:
        """Each object's box in the best grounding, with its unary score and its marginal probability."""
        box_indices = self.solution.boxes[0, self._nodes]
        table = self.boxes.reindex(box_indices).reset_index().set_axis(self.labels).rename_axis("object")
        return table.assign(
            score=self._term_scores[0][self._nodes],
            marginal=self._marginals.probabilities[self._nodes, box_indices],
        )

    @cached_property
    def relationships(self) -> pd.DataFrame:
        """Each relationship's pairwise score in the best grounding."""
        import pandas as pd

        rows = [
            (self.labels[edge.subject], edge.predicate, self.labels[edge.object], score)
            for edge, score in zip(self.graph.relationships, self._term_scores[1], strict=True)
        ]
        return pd.DataFrame(rows, columns=["subject", "predicate", "object", "score"])

    def _load_photo(self) -> Image.Image:
        return load_thumbnail(self._get_photo_path(), THUMBNAIL_SIZE)

    def draw_boxes(self, assignment: Sequence[int] | None = None) -> Image.Image:
        """Draw the best grounding, or `assignment`: a box index for each node of `problem`."""
        box_indices = np.asarray(self.solution.boxes[0] if assignment is None else assignment)
        total = sum(map(np.sum, explain(self.problem.query, self.problem.candidates, 0, box_indices)))
        boxes = [
            LabeledBox(label, index, self.problem.candidates.boxes[box])
            for index, (label, box) in enumerate(zip(self.labels, box_indices[self._nodes], strict=True))
            if box != MISSING
        ]
        title = f"Sum of potentials {total:.2f}; objects with a box: {len(boxes)} of {len(self.labels)}"
        return _render_panels([(self._load_photo(), boxes, title)], 2 * PANEL_INCHES)

    def _build_marginal_panel(self, photo: Image.Image, label: str) -> PanelContent:
        boxes, probabilities = self.boxes.to_numpy(), self.marginals[label].to_numpy()
        left, top, right, bottom = (to_corners(boxes) * np.tile(photo.size, 2)).T[..., None]
        x, y = np.arange(photo.width) + 0.5, np.arange(photo.height) + 0.5
        coverage = (((top <= y) & (y < bottom)).T * probabilities[:-1]) @ ((left <= x) & (x < right))
        brightness = MIN_BRIGHTNESS + (1 - MIN_BRIGHTNESS) * coverage[..., None]
        likeliest = [
            LabeledBox(f"{probabilities[box]:.2f}", self.labels.index(label), boxes[box])
            for rank, box in enumerate(np.argsort(-probabilities[:-1])[:MAX_DRAWN_BOXES])
            if rank == 0 or probabilities[box] >= MIN_DRAWN_PROBABILITY
        ]
        title = f"{label} (no box: {probabilities[-1]:.2f})" if probabilities[-1] >= 0.005 else label
        return Image.fromarray((np.asarray(photo) * brightness).astype(np.uint8)), likeliest, title

    def draw_marginals(self, *labels: str) -> Image.Image:
        """Draw the likeliest boxes of `labels`, or of every object. Brightness is P(pixel is in its box)."""
        if unknown_labels := [label for label in labels if label not in self.labels]:
            raise InputError(f"The query has no object {unknown_labels[0]!r}. Its labels are {self.labels}.")
        photo = self._load_photo()
        panels = [self._build_marginal_panel(photo, label) for label in labels or self.labels]
        return _render_panels(panels, PANEL_INCHES)

    def _repr_png_(self) -> bytes:
        self.draw_boxes().save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
