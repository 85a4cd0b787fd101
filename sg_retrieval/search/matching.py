"""Scoring of one query against a batch of photos, with groundings in the form that users see."""

import math

import numpy as np

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.explanation import Box, Explanation, ObjectExplanation, explain_photo
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer
from sg_retrieval.models.open_vocabulary.variants import expand_alternatives
from sg_retrieval.search.gallery import GalleryBatch
from sg_retrieval.search.results import Grounding, Instance, Match, ObjectMatch, PixelBox

MIN_PART_PROBABILITY = 1e-4
"""Keeps the score of a part that was not found finite."""


def _compute_log(probability: float) -> float:
    return math.log(max(probability, MIN_PART_PROBABILITY))


class GraphMatcher:
    """A photo's score must not depend on the rest of `batch`, because `Index` merges batches by score."""

    def __init__(
        self,
        pack: Pack,
        batch: GalleryBatch,
        graph: SceneGraph,
        embeddings: TextEmbeddings,
        inference: Inference,
        threads: int = 1,
    ) -> None:
        self._graph, self._batch, self._variants = graph, batch, expand_alternatives(graph)
        scorer = OpenVocabularyScorer(pack, batch.photos, embeddings)
        self._truth, (self._variant_scores,) = scorer.score_variants([graph], inference, threads)
        self.scores = self._variant_scores.max(axis=0)

    def find_matches(self, count: int, min_score: float) -> dict[int, Match]:
        """Return the best `count` photos of the batch that score at least `min_score`, by their number."""
        best = np.argsort(-self.scores, kind="stable")[:count]
        # With a pack that allows no missing object, some photos have no grounding.
        return {
            photo: self._build_match(photo)
            for photo in best.tolist()
            if -np.inf < self.scores[photo] >= min_score
        }

    def find_groundings(self, photo: int, count: int) -> list[Grounding]:
        """Return the best grounding in the batch's photo number `photo`, then others with different boxes."""
        ranked = np.argsort(-self._variant_scores[:, photo], kind="stable").tolist()
        explanations = [
            explain_photo(*self._truth.get_factors(self._variants[variant].graph), photo, count)
            for variant in ranked
        ]
        # An alternative that was not chosen keeps its probability, and loses its box.
        objects: dict[int, ObjectMatch] = {}
        for variant, (best, *_) in zip(ranked, explanations, strict=True):
            for index, explanation in zip(self._variants[variant].objects, best.objects, strict=True):
                objects.setdefault(
                    index, ObjectMatch(None, 0.0, 0.0, explanation.probability, explanation.attributes)
                )
        first, *others = (
            self._build_grounding(photo, ranked[0], explanation, objects) for explanation in explanations[0]
        )
        return [first, *sorted(others, key=lambda grounding: -grounding.score)]

    def _build_match(self, photo: int) -> Match:
        photo_id, (width, height) = self._batch.ids[photo], self._batch.sizes[photo].tolist()
        score, (grounding,) = float(self.scores[photo]), self.find_groundings(photo, 1)
        return Match(
            photo_id,
            self._batch.directory / photo_id,
            width,
            height,
            score,
            score - grounding.score,
            grounding,
        )

    def _scale_box(self, photo: int, box: Box) -> PixelBox:
        x, y, width, height = (box * np.tile(self._batch.sizes[photo], 2)).tolist()
        return x, y, width, height

    def _build_object_match(self, photo: int, explanation: ObjectExplanation) -> ObjectMatch:
        box, existence, probability, attributes, instances = explanation
        return ObjectMatch(
            None if box is None else self._scale_box(photo, box),
            existence,
            _compute_log(probability) + (0 if box is None else sum(map(_compute_log, attributes))),
            probability,
            attributes,
            tuple(Instance(self._scale_box(photo, box), value) for box, value in instances),
        )

    def _build_grounding(
        self, photo: int, variant: int, explanation: Explanation, unchosen: dict[int, ObjectMatch]
    ) -> Grounding:
        _, object_indices, relationship_indices = self._variants[variant]
        chosen = (self._build_object_match(photo, part) for part in explanation.objects)
        matches = unchosen | dict(zip(object_indices, chosen, strict=True))
        objects = tuple(matches[index] for index in range(len(self._graph.objects)))
        probabilities, scores = np.zeros((2, len(self._graph.relationships)))
        probabilities[list(relationship_indices)] = explanation.relationships
        scores[list(relationship_indices)] = list(map(_compute_log, explanation.relationships))
        total = sum(match.score for match in objects) + float(scores.sum())
        return Grounding(total, objects, tuple(scores.tolist()), tuple(probabilities.tolist()))
