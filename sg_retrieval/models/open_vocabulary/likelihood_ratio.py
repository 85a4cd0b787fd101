"""The CRF whose best grounding singles out one photo from a long description."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.problem import MISSING, NETWORK, Query
from sg_retrieval.models.linear import log_sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, Pack
from sg_retrieval.models.open_vocabulary.photo_batch import (
    PhotoBatch,
    Term,
    TermLogits,
    compute_term_logits,
    condition_edges,
    match_edges,
)
from sg_retrieval.models.scorer import Problem, build_candidates, get_edges

TERMS = (
    "name", "attribute", "relationship", "missing_object", "missing_attribute", "missing_relationship",
    "whole_photo", "co_occurrence", "clutter",
)  # fmt: skip
"""The columns of `ScoreWeights.weights`."""
SHORT_QUERY, LONG_QUERY = 2, 10
"""In objects. A long query's terms are redundant, so each has a lower weight than in a short one."""
RELATIONSHIP_BOUND = 2.5
"""No geometry counts for more than this many nats, for or against."""
SIMILARITY_SCALE = 100
"""Near SigLIP's own inverse temperature, which puts a similarity in nats."""


def interpolate_weights(graph: SceneGraph) -> Float[np.ndarray, " 2"]:
    """Return the fractions of the short and of the long weights."""
    fraction = np.interp(len(graph.objects), [SHORT_QUERY, LONG_QUERY], [0, 1])
    return np.array([1 - fraction, fraction])


def count_parts(graph: SceneGraph) -> Float[np.ndarray, " 4"]:
    """Return 1 and the numbers of objects, attributes and relationships."""
    attribute_count = sum(len(node.attributes) for node in graph.objects)
    return np.array([1.0, len(graph.objects), attribute_count, len(graph.relationships)])


def count_expected_names(
    potentials: OpenPotentials, presence: Float[np.ndarray, "photos names"]
) -> Float[np.ndarray, " photos"]:
    """Return how many of the main dataset's names each photo holds, which measures its clutter."""
    return presence[:, : len(potentials.co_occurrence)].astype(np.float32, copy=False).sum(axis=1) + 1e-6


class LikelihoodRatio:
    """It reads names, attributes and relationships, and none of the other fields of a query."""

    def __init__(self, pack: Pack, photos: PhotoBatch, embeddings: TextEmbeddings) -> None:
        self.potentials, self.score_weights = pack.potentials, pack.score_weights
        self.photos, self.embeddings = photos, embeddings

    @cached_property
    def _presence(self) -> Float[np.ndarray, "photos names"]:
        return self.photos.summaries["presence"][:, : len(self.potentials.co_occurrence)].astype(np.float32)

    @cached_property
    def expected_name_counts(self) -> Float[np.ndarray, " photos"]:
        return count_expected_names(self.potentials, self._presence)

    def get_weights(self, graph: SceneGraph) -> dict[str, float]:
        return dict(
            zip(TERMS, (interpolate_weights(graph) @ self.score_weights.weights).tolist(), strict=True)
        )

    def list_terms(self, graph: SceneGraph) -> list[Term]:
        terms = [Term("name", node.name) for node in graph.objects]
        if self.get_weights(graph)["attribute"]:
            terms += [
                Term("attribute", word, node.name) for node in graph.objects for word in node.attributes
            ]
        return terms

    def _compute_box_terms(self, graph: SceneGraph, log_probabilities: TermLogits) -> dict[str, np.ndarray]:
        names, attributes = np.zeros((2, len(graph.objects), len(self.photos.boxes)), np.float32)
        for index, node in enumerate(graph.objects):
            names[index] = log_probabilities[Term("name", node.name)]
            for word in node.attributes:
                attributes[index] += log_probabilities.get(Term("attribute", word, node.name), 0)
        return {"name": names, "attribute": attributes}

    def _compute_photo_terms(
        self, graph: SceneGraph, weights: dict[str, float], similarities: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        terms = {}
        if weights["whole_photo"]:
            if similarities is None:
                similarities = self.embeddings.compute_similarities(graph, self.photos.whole_photos)
            terms["whole_photo"] = SIMILARITY_SCALE * similarities
        if weights["co_occurrence"]:
            ratios = self.potentials.co_occurrence
            rows = np.isin(self.potentials.vocabulary[: len(ratios)], [node.name for node in graph.objects])
            terms["co_occurrence"] = self._presence @ ratios[rows].sum(axis=0) / self.expected_name_counts
        if weights["clutter"]:
            # Subtracted once per query object, to offset the high maxima of cluttered photos.
            terms["clutter"] = -len(graph.objects) * np.log(self.expected_name_counts)
        return terms

    def _build_edges(self, graph: SceneGraph, weight: float) -> tuple[np.ndarray, np.ndarray]:
        # Importing the compiled kernels takes longer than a short query does.
        from sg_retrieval.inference.factors.network import pack_networks

        edges = match_edges(self.potentials, graph, self.embeddings)
        parameters = condition_edges(self.potentials, graph, edges, self.embeddings)
        hidden_biases, output_weights = np.hsplit(parameters[:, :-1], 2)
        bounds = -weight * RELATIONSHIP_BOUND, weight * RELATIONSHIP_BOUND
        units = slice(None if weight else 0)
        return np.array([(edge.subject, edge.object) for edge in edges], np.int32).reshape(
            -1, 2
        ), pack_networks(
            self.potentials.pairs.input_weights[units],
            hidden_biases[:, units],
            weight * output_weights[:, units],
            weight * parameters[:, -1],
            bounds,
        )

    def build_problem(
        self, graph: SceneGraph, log_probabilities: TermLogits, similarities: np.ndarray | None = None
    ) -> Problem:
        """`similarities` of the whole photos are by default those to `graph`."""
        weights, node_count = self.get_weights(graph), len(graph.objects)
        box_terms = self._compute_box_terms(graph, log_probabilities)
        attribute_counts = np.array([len(node.attributes) for node in graph.objects], np.float32)
        missing = -weights["missing_object"] - weights["missing_attribute"] * attribute_counts
        edges, parameters = self._build_edges(graph, weights["relationship"])
        query = Query(
            node_offsets=np.arange(node_count + 1, dtype=np.int32),
            node_terms=np.arange(node_count, dtype=np.int32),
            node_missing=missing
            if self.score_weights.allow_missing
            else np.full(node_count, -np.inf, np.float32),
            node_groups=np.unique([node.name for node in graph.objects], return_inverse=True)[1].astype(
                np.int32
            ),
            max_overlap=float(self.score_weights.max_overlap),
            edges=edges,
            edge_form=NETWORK,
            edge_parameters=parameters,
            edge_missing=np.full(len(edges), -weights["missing_relationship"], np.float32),
        )
        node_scores = box_terms["name"] + weights["attribute"] * box_terms["attribute"]
        photo_scores = np.full(len(self.photos), -count_parts(graph) @ self.score_weights.score_offset)
        for term, values in self._compute_photo_terms(graph, weights, similarities).items():
            photo_scores += weights[term] * values
        candidates = build_candidates(self.photos.offsets, self.photos.boxes, node_scores)
        return Problem(query, candidates, photo_scores, list(range(node_count)))

    def compute_score_terms(
        self,
        graph: SceneGraph,
        log_probabilities: TermLogits,
        boxes: Int[np.ndarray, "photos nodes"],
        totals: np.ndarray,
    ) -> Float[np.ndarray, "photos terms"]:
        """Return each term before it is weighted, for one grounding a photo that scored `totals`."""
        weights, is_missing = self.get_weights(graph), boxes == MISSING
        selected = np.arange(len(graph.objects)), self.photos.offsets[:-1, None] + boxes
        box_terms = self._compute_box_terms(graph, log_probabilities)
        terms = {term: (table[selected] * ~is_missing).sum(axis=1) for term, table in box_terms.items()}
        terms["missing_object"] = -is_missing.sum(axis=1)
        terms["missing_attribute"] = -(
            is_missing @ np.array([len(node.attributes) for node in graph.objects], int)
        )
        terms["missing_relationship"] = -is_missing[:, get_edges(graph)].any(axis=2).sum(axis=1)
        if weights["relationship"]:
            remainder = totals - sum(weights[term] * values for term, values in terms.items())
            terms["relationship"] = remainder / weights["relationship"]
        terms |= self._compute_photo_terms(graph, weights)
        return np.column_stack([terms.get(term, np.zeros(len(boxes))) for term in TERMS])

    def compute_log_probabilities(self, graphs: Sequence[SceneGraph]) -> TermLogits:
        terms = (term for graph in graphs for term in self.list_terms(graph))
        logits = compute_term_logits(self.potentials, self.photos, terms, self.embeddings)
        return {term: log_sigmoid(row) for term, row in logits.items()}
