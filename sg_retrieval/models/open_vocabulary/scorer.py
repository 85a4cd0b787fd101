"""The open-vocabulary model's score: the log odds that a query is true of a photo.

It weighs the probability of the graph's parts, the whole photo's similarity to the text, and the likelihood
ratio of the best grounding. The weights depend on how much of the query the parts can vouch for.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import batched
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sg_retrieval.core.boxes import compute_area
from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import Candidates
from sg_retrieval.models.linear import log_sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_scene_words
from sg_retrieval.models.open_vocabulary.likelihood_ratio import (
    SIMILARITY_SCALE,
    LikelihoodRatio,
    count_parts,
)
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, Pack, get_color_index
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.predicates import DIRECTIONS
from sg_retrieval.models.open_vocabulary.probability import Edge, Node, compute_conditional, compute_presence
from sg_retrieval.models.open_vocabulary.truth import (
    CAPTION_SIMILARITY,
    TruthModel,
    compute_caption_probability,
)
from sg_retrieval.models.open_vocabulary.variants import expand_alternatives, select_objects
from sg_retrieval.models.scorer import GRAPH_BATCH_SIZE, Problem, Scorer, build_candidates
from sg_retrieval.parsing.parse import parse


class RankingWeights(NamedTuple):
    bias: float
    part_count: float
    """Even the true photo misses some parts of a long description, so each part raises the score."""
    presence: float
    """Of the log probability that the objects are there."""
    conditional: float
    """Of the log probability of all else, given the objects."""
    typicality: float
    """The same for the clearest instances alone, which are those that people mean."""
    certainty: float
    """Of minus the log probability that the query is false, which orders the likely photos."""
    similarity: float
    prominence: float
    clutter: float
    likelihood_ratio: float
    learnt_exponent: float
    """Tempers the learnt relationships, and the attributes other than colors, within `conditional`."""


EXACT_WEIGHTS = RankingWeights(0.6, 0.0, 1.0, 1.3, 0.8, 0.7, 0.12, 0.08, 0.0, 0.0, 1.0)
"""For a short query whose every word the model has a calibrated part for."""
SENTENCE_WEIGHTS = RankingWeights(-0.7, 0.0, 0.18, 0.5, 0.0, 0.0, 0.5, 0.0, 0.0, 0.25, 0.15)
"""For a sentence with other words. SENTENCE_FRACTIONS gives its share for 0, 1, and 2 or more."""
LONG_WEIGHTS = RankingWeights(-1.4, 0.24, 0.3, 0.1, 0.0, 0.0, 0.0, 0.0, 0.15, 0.5, 1.0)
"""For a graph with at least the larger of LONG_PART_COUNTS objects, attributes and relationships."""
SENTENCE_FRACTIONS = 0.0, 0.8, 1.0
LONG_PART_COUNTS = 12, 22
MIN_PRESENCE, MIN_CONDITIONAL, MIN_DOUBT = 1e-3, 1e-2, 1e-2
"""Floors that keep one wrong part, or one overconfident part, from deciding a score."""
SALIENCE_SCALE = 0.05
"""With probabilities this small, "any grounding" becomes a weighted mean over groundings."""
PROMINENT_AREA, TYPICAL_NAME_COUNT = 0.1, 8.0


@lru_cache(maxsize=256)
def _has_unused_words(caption: str) -> bool:
    """This is cached because each variant and each batch of photos asks again."""
    return bool(parse(caption).unused)


def _count_open_words(potentials: OpenPotentials, graph: SceneGraph) -> float:
    """Count the words of `graph` that the whole photo can judge better than a box can.

    A phrase that only the caption has, such as "at sunset", counts twice, since no box judges it at all.
    A name that training never saw counts half.
    """
    names = {node.name for node in graph.objects}
    attributes = {word for node in graph.objects for word in node.attributes}
    predicates = {edge.predicate for edge in graph.relationships}
    return (
        len(list_scene_words(graph))
        + sum(not potentials.covers_trained_name(name) for name in names) / 2
        + sum(get_color_index(word) is None for word in attributes)
        + len(predicates.difference(DIRECTIONS, potentials.pairs.predicates.words))
        + (len(names) > 2)
        + 2 * (_has_unused_words(graph.caption) or all(node.absent for node in graph.objects))
    )


def compute_ranking_weights(potentials: OpenPotentials, graph: SceneGraph) -> RankingWeights:
    sentence = (
        np.interp(_count_open_words(potentials, graph), range(3), SENTENCE_FRACTIONS) if graph.caption else 0
    )
    long = np.interp(count_parts(graph)[1:].sum(), LONG_PART_COUNTS, [0, 1])
    fractions = np.array([(1 - long) * (1 - sentence), (1 - long) * sentence, long])
    return RankingWeights(*(fractions @ [EXACT_WEIGHTS, SENTENCE_WEIGHTS, LONG_WEIGHTS]).tolist())


def _is_counted(node: Node) -> bool:
    return node.absent or (node.min_count, node.max_count) != (1, None)


def _weight_by_salience(nodes: Sequence[Node]) -> list[Node]:
    """Weight the instances of each object that needs only one by their squared probability."""
    name_counts = Counter(node.name for node in nodes)
    return [
        node
        if _is_counted(node) or name_counts[node.name] > 1
        else replace(node, existence=SALIENCE_SCALE * node.existence**2)
        for node in nodes
    ]


def _temper_factors(
    graph: SceneGraph, nodes: Sequence[Node], edges: Sequence[Edge], exponent: float
) -> tuple[list[Node], list[Edge]]:
    """Raise the learnt factors to `exponent`. Counts and absences keep their true probabilities."""
    is_counted = list(map(_is_counted, nodes))
    tempered = list(nodes)
    for index, (node, query_node) in enumerate(zip(nodes, graph.objects, strict=True)):
        if not is_counted[index]:
            attributes = list(node.attributes)
            for position, word in enumerate(query_node.attributes):
                attributes[position] = attributes[position] ** (
                    exponent if get_color_index(word) is None else 1
                )
            tempered[index] = replace(node, attributes=attributes)
    return tempered, [
        edge
        if edge.predicate in DIRECTIONS or is_counted[edge.subject] or is_counted[edge.object]
        else edge._replace(table=edge.table**exponent)
        for edge in edges
    ]


def _compute_prominence(nodes: Sequence[Node]) -> Float[np.ndarray, " photos"]:
    """Return the mean log area of the required objects, since a speck is rarely what a person means."""
    areas = [
        (node.evidence * compute_area(node.boxes)).max(axis=1) / (node.evidence.max(axis=1) + 1e-30)
        for node in nodes
        if not node.absent
    ]
    return np.log(np.clip(areas, 1e-4, PROMINENT_AREA) / PROMINENT_AREA).mean(axis=0)


def _select_required_objects(graph: SceneGraph) -> SceneGraph:
    kept = [index for index, node in enumerate(graph.objects) if node.min_count and not node.absent]
    return select_objects(graph, kept).graph


class OpenVocabularyScorer(Scorer):
    def __init__(self, pack: Pack, photos: PhotoBatch, embeddings: TextEmbeddings) -> None:
        self.pack, self.photos, self.embeddings = pack, photos, embeddings
        self._ratio = LikelihoodRatio(pack, photos, embeddings)

    def _compute_likelihood_ratio(
        self, graph: SceneGraph, truth: TruthModel, inference: Inference, threads: int
    ) -> np.ndarray:
        from sg_retrieval.inference.solve import solve

        required = _select_required_objects(graph)
        log_probabilities = truth.get_log_probabilities(self._ratio.list_terms(required))
        similarities = self.embeddings.compute_similarities(graph, self.photos.whole_photos)
        query, candidates, offsets, _ = self._ratio.build_problem(required, log_probabilities, similarities)
        return solve(query, candidates, inference, threads=threads).scores + offsets

    def compute_terms(
        self,
        graph: SceneGraph,
        truth: TruthModel,
        weights: RankingWeights,
        inference: Inference,
        threads: int = 1,
    ) -> dict[str, np.ndarray]:
        """Return the terms that `weights` multiplies, by name. One that is left out is 0."""
        whole_photos, ones = self.photos.whole_photos, np.ones(len(self.photos))
        ratio_weights = self._ratio.get_weights(graph)
        # A kind of evidence that the pack's weights switch off counts in no term.
        nodes, edges = (
            truth.get_factors(graph) if ratio_weights["relationship"] else (truth.build_nodes(graph)[0], [])
        )
        if not ratio_weights["attribute"]:
            nodes = [
                replace(node, attributes=[np.ones_like(part) for part in node.attributes]) for node in nodes
            ]
        nodes, edges = _temper_factors(graph, nodes, edges, weights.learnt_exponent)
        presence, conditional = (
            (compute_presence(nodes), compute_conditional(nodes, edges))
            if nodes
            else (np.ones((0, len(ones))), ones)
        )
        for text in graph.negated_captions:
            conditional = conditional * (
                1 - compute_caption_probability(whole_photos @ self.embeddings.get_caption_vector(text))
            )

        # A caption alone is centered by CAPTION_SIMILARITY.
        terms = {"bias": ones * bool(len(presence) or not graph.caption)}
        terms["part_count"] = ones * count_parts(graph)[1:].sum()
        floor = MIN_CONDITIONAL ** np.clip(count_parts(graph)[2:].sum(), 1, 100)
        if nodes and weights.typicality:
            terms["typicality"] = np.log(compute_conditional(_weight_by_salience(nodes), edges) + floor)
        if ratio_weights["whole_photo"] if len(presence) else graph.caption:
            similarities = self.embeddings.compute_similarities(graph, whole_photos)
            terms["similarity"] = SIMILARITY_SCALE * (similarities - CAPTION_SIMILARITY)
        if len(presence):
            if weights.prominence:
                terms["prominence"] = _compute_prominence(nodes)
            if weights.clutter and ratio_weights["clutter"]:
                terms["clutter"] = -len(nodes) * np.log(self._ratio.expected_name_counts / TYPICAL_NAME_COUNT)
            if weights.likelihood_ratio:
                terms["likelihood_ratio"] = self._compute_likelihood_ratio(graph, truth, inference, threads)
        terms["presence"] = np.log(presence + MIN_PRESENCE).sum(axis=0)
        terms["conditional"] = np.log(conditional + floor)
        terms["certainty"] = -np.log(1 + MIN_DOUBT - presence.prod(axis=0) * conditional)
        return terms

    def _score_variant(
        self,
        graph: SceneGraph,
        truth: TruthModel,
        weights: RankingWeights,
        inference: Inference,
        threads: int,
    ) -> np.ndarray:
        check_cancelled()
        terms = self.compute_terms(graph, truth, weights, inference, threads)
        # np.sum would add in an order that depends on the number of photos.
        return reduce(np.add, (getattr(weights, name) * values for name, values in terms.items()))

    def score_variants(
        self, graphs: Sequence[SceneGraph], inference: Inference, threads: int = 1
    ) -> tuple[TruthModel, list[Float[np.ndarray, "variants photos"]]]:
        """Return the model that explains the scores, and the scores of each graph's variants."""
        potentials = self.pack.potentials
        groups = [[variant.graph for variant in expand_alternatives(graph)] for graph in graphs]
        # The variants of one query share their weights, so that their scores can be compared.
        group_weights = [
            RankingWeights(
                *np.mean([compute_ranking_weights(potentials, graph) for graph in group], axis=0).tolist()
            )
            for group in groups
        ]
        ratio_terms = (
            term
            for group, weights in zip(groups, group_weights, strict=True)
            if weights.likelihood_ratio
            for graph in group
            for term in self._ratio.list_terms(_select_required_objects(graph))
        )
        variants = [graph for group in groups for graph in group]
        truth = TruthModel(potentials, self.photos, self.embeddings, variants, ratio_terms)
        scores = [
            np.array([self._score_variant(graph, truth, weights, inference, threads) for graph in group])
            for group, weights in zip(groups, group_weights, strict=True)
        ]
        return truth, scores

    def score_photos(self, graphs: Sequence[SceneGraph], inference: Inference) -> list[np.ndarray]:
        return [scores.max(axis=0) for scores in self.score_variants(graphs, inference)[1]]

    def build_problems(self, graphs: Sequence[SceneGraph]) -> Iterator[Problem]:
        for batch in batched(graphs, GRAPH_BATCH_SIZE, strict=False):
            log_probabilities = self._ratio.compute_log_probabilities(batch)
            yield from (self._ratio.build_problem(graph, log_probabilities) for graph in batch)

    def score_names(self, names: Sequence[str]) -> Candidates:
        potentials = self.pack.potentials
        weights = potentials.vocabulary_weights[[potentials.names.basis.rows[name] for name in names]]
        logits = self.photos.project(np.ascontiguousarray(weights[:, :-1])) + weights[:, -1:]
        return build_candidates(self.photos.offsets, self.photos.boxes, log_sigmoid(logits))
