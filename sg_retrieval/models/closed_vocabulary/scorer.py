"""The closed-vocabulary scorer: unary potentials from SVMs, pairwise potentials from Gaussian mixtures."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.query_set import restrict_query
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.problem import MIXTURE, Candidates, Query
from sg_retrieval.models.closed_vocabulary.potentials import (
    OBJECT,
    AppearanceModel,
    GeometryModel,
    format_triplet_name,
)
from sg_retrieval.models.scorer import Problem, Scorer, build_candidates, compute_offsets, get_edges

OFFSET_DEVIATIONS = 1.5
"""Folds are aligned this far above their mean score, since only high scores compete for the first ranks."""
HALF_OFFSET_PHOTO_COUNT = 20
"""From fewer validation photos, an offset is mostly noise, so it is shrunk toward 0."""


def compute_fold_offset(scores: Float[np.ndarray, " photos"]) -> float:
    """Return what a fold subtracts from the scores of a query that has `scores` on its validation photos."""
    reliability = 1 / (1 + (HALF_OFFSET_PHOTO_COUNT / len(scores)) ** 2)
    return reliability * (scores.mean() + OFFSET_DEVIATIONS * scores.std())


class ClosedVocabularyScorer(Scorer):
    """Precomputes every label's score on every box of `photos`. Ignores words outside `vocabulary`.

    With `is_cross_fitted`, scores are relative to those of the validation photos, which aligns the folds.
    """

    def __init__(
        self,
        appearance: AppearanceModel,
        geometry: GeometryModel,
        vocabulary: Vocabulary,
        photos: Iterable[Regions],
        device: str = "cpu",
        is_cross_fitted: bool = False,
    ) -> None:
        self.appearance, self.geometry, self.vocabulary = appearance, geometry, vocabulary
        self._is_cross_fitted = is_cross_fitted
        self._mixture_indices = {name: row for row, name in enumerate(geometry.names)}
        boxes, scores = zip(*(appearance.score_boxes(photo, device) for photo in photos), strict=True)
        self.candidates = build_candidates(compute_offsets(boxes), np.concatenate(boxes), np.hstack(scores))

    def _build_problem(self, full_graph: SceneGraph) -> Problem:
        graph, object_indices, _ = restrict_query(full_graph, self.vocabulary)
        node_terms = list(map(self.appearance.list_terms, graph.objects))
        # The beam cannot revise an early node, so the names that are localized best come first.
        order = np.argsort([-self.appearance.mean_ious[terms[0]] for terms in node_terms], kind="stable")
        terms = [term for node in order for term in node_terms[node]]
        mixtures = [
            self._mixture_indices.get(
                format_triplet_name(*graph.get_triplet(relationship)),
                self._mixture_indices[relationship.predicate],
            )
            for relationship in graph.relationships
        ]
        query = Query(
            node_offsets=compute_offsets([node_terms[node] for node in order], np.int32),
            node_terms=np.array(terms, np.int32),
            node_missing=np.full(len(order), -np.inf, np.float32),
            node_groups=np.arange(len(order), dtype=np.int32),
            max_overlap=1.0,
            edges=order.argsort().astype(np.int32)[get_edges(graph)],
            edge_form=MIXTURE,
            edge_parameters=self.geometry.parameters[mixtures],
            edge_missing=np.zeros(len(mixtures), np.float32),
        )
        photo_scores = np.zeros(len(self.candidates.offsets) - 1)
        if self._is_cross_fitted:
            photo_scores -= compute_fold_offset(self.appearance.validation_peaks[terms].sum(axis=0))
            photo_scores -= self.geometry.mean_scores[mixtures].sum()
        return Problem(query, self.candidates, photo_scores, [object_indices[node] for node in order])

    def build_problems(self, graphs: Sequence[SceneGraph]) -> Iterator[Problem]:
        return map(self._build_problem, graphs)

    def score_names(self, names: Sequence[str]) -> Candidates:
        rows = [self.appearance.label_indices[OBJECT + name] for name in names]
        return build_candidates(
            self.candidates.offsets, self.candidates.boxes, self.candidates.term_scores[rows]
        )
