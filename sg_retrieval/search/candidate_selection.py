"""Selection of the photos of a large gallery that are scored in full, from their sketches alone.

Each stage is slower than the one before, and sees fewer photos:

1. `sketch_scan` scores every photo by each name's best logit and count, and the best by their similarity.
2. `sketch_conditions` checks positions, colors and relationships on the boxes.
3. `sketch_batch` runs the scorer itself on a few boxes of each remaining photo.

The constants of all stages were chosen with benchmarks/search_recall.py, on its development queries.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.likelihood_ratio import count_parts
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer, compute_ranking_weights
from sg_retrieval.models.open_vocabulary.variants import expand_alternatives
from sg_retrieval.search.gallery import Gallery, Indices
from sg_retrieval.search.rounds import score_in_rounds
from sg_retrieval.search.sketch_batch import SketchTruthModel
from sg_retrieval.search.sketch_conditions import SketchConditions
from sg_retrieval.search.sketch_regression import SketchName
from sg_retrieval.search.sketch_scan import SketchScan, WholePhotoMatrix, read_statistics
from sg_retrieval.search.threads import map_in_threads

SIMILARITY_FACTOR, SECOND_STAGE_FACTOR, THIRD_STAGE_FACTOR = 300, 80, 12
"""The photos that each step sees for each photo of the shortlist."""
MAX_SIMILARITY_GAIN = 0.1
"""The similarity is also computed for each photo that this much of it could lift into the shortlist."""
MAX_THIRD_STAGE_GROWTH, BEST_FRACTION = 4, 0.05
"""The third stage grows by up to this factor. Its `best_count` is this fraction of the shortlist."""
MAX_THIRD_STAGE_PARTS = 12
"""A longer query is decided by its names, which the scan knows."""
MAX_BATCH_SIZE = 4096
SKETCH_INFERENCE = Inference(solver="beam", beam_width=1)
SCAN_WEIGHT = 0.8
"""Of the earlier stages in the third."""


def _find_best(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending indices of the `count` highest `scores`."""
    if len(scores) <= count:
        return np.arange(len(scores))
    # Partitioning values is several times as fast as partitioning their indices.
    threshold = np.partition(scores, -count)[-count]
    is_kept = scores > threshold
    is_kept[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(is_kept)]] = True
    return np.flatnonzero(is_kept)


def _rank_best(scores: np.ndarray, count: int) -> np.ndarray:
    best = _find_best(scores, count)
    return best[np.argsort(-scores[best], kind="stable")]


class CandidateSelector:
    """Selects the candidates of one query."""

    def __init__(
        self, pack: Pack, gallery: Gallery, graph: SceneGraph, embeddings: TextEmbeddings, thread_count: int
    ) -> None:
        self._pack, self._gallery, self._graph = pack, gallery, graph
        self._embeddings, self._thread_count = embeddings, thread_count
        self._variants = [variant.graph for variant in expand_alternatives(graph)]
        words = sorted({node.name for node in graph.objects})
        self._names = {word: SketchName(pack.potentials, word, embeddings) for word in words}
        self._statistics = {
            word: read_statistics(name, gallery.segments) for word, name in self._names.items()
        }
        self._scans = [SketchScan(pack, variant, embeddings, self._statistics) for variant in self._variants]
        self._similarity_weight = max(scan.similarity_weight for scan in self._scans)

    def _scan_photos(self, indices: Indices, shortlist: int) -> tuple[Indices, np.ndarray]:
        """Return the best photos by their names and their similarity, and each variant's scores of them."""
        gallery = self._gallery
        scores = np.array([scan.score_names(gallery.segments) for scan in self._scans])
        if len(indices) < scores.shape[1]:
            scores = scores[:, gallery.rows[indices]]
        if len(indices) > (count := SIMILARITY_FACTOR * shortlist):
            best = scores.max(axis=0)
            highest = np.partition(best, -count)[-count:]
            reachable = (
                np.partition(highest, -shortlist)[-shortlist] - MAX_SIMILARITY_GAIN * self._similarity_weight
            )
            kept = np.flatnonzero(best >= min(highest[0], reachable))
            indices, scores = indices[kept], scores[:, kept]
        whole_photos: Any = WholePhotoMatrix(gallery.group_rows(indices), self._thread_count)
        # All variants share the query's similarity, which saves a pass for each.
        scores += self._similarity_weight * self._embeddings.compute_similarities(self._graph, whole_photos)
        kept = _find_best(scores.max(axis=0), SECOND_STAGE_FACTOR * shortlist)
        indices, scores = indices[kept], scores[:, kept]
        whole_photos = WholePhotoMatrix(gallery.group_rows(indices), self._thread_count)
        return indices, scores + [
            scan.score_captions(gallery.rows[indices], whole_photos) for scan in self._scans
        ]

    def _get_best_codes(self, indices: Indices) -> dict[str, np.ndarray]:
        rows = self._gallery.rows[indices]
        return {word: statistics.logits[rows] for word, statistics in self._statistics.items()}

    def _score_conditions(self, graph: SceneGraph, indices: Indices) -> np.ndarray | int:
        if conditions := SketchConditions(self._pack.potentials, graph, self._embeddings, self._names):
            return self._map_batches(
                lambda batch: conditions.score_photos(
                    self._gallery.group_rows(batch), self._get_best_codes(batch)
                ),
                indices,
                len(indices),
            )
        return 0

    def _score_sketches(self, indices: Indices) -> np.ndarray:
        potentials, groups = self._pack.potentials, self._gallery.group_rows(indices)
        truth = SketchTruthModel(
            potentials, groups, self._embeddings, self._variants, self._names, self._get_best_codes(indices)
        )
        scorer, scores = OpenVocabularyScorer(self._pack, truth.photos, self._embeddings), []
        for graph in self._variants:
            weights = compute_ranking_weights(potentials, graph)
            terms = scorer.compute_terms(graph, truth, weights, SKETCH_INFERENCE)
            scores.append(sum(getattr(weights, name) * values for name, values in terms.items()))
        return np.max(scores, axis=0)

    def _map_batches(
        self, function: Callable[[Indices], np.ndarray], indices: Indices, size: int
    ) -> np.ndarray:
        count = min(max(self._thread_count, len(indices) // size), len(indices))
        return np.concatenate(map_in_threads(function, np.array_split(indices, count), self._thread_count))

    def _estimate_scores(self, indices: Indices, shortlist: int) -> tuple[Indices, np.ndarray]:
        indices, variant_scores = self._scan_photos(indices, shortlist)
        if not self._graph.objects or count_parts(self._graph)[1:].sum() > MAX_THIRD_STAGE_PARTS:
            return indices, variant_scores.max(axis=0)
        if len(self._variants) == 1:
            variant_scores += self._score_conditions(self._variants[0], indices)
        scores = variant_scores.max(axis=0)
        # A sketch's boxes say little about a name that they cannot list.
        if not all(name.is_known for name in self._names.values()):
            return indices, scores
        order = _rank_best(scores, THIRD_STAGE_FACTOR * MAX_THIRD_STAGE_GROWTH * shortlist)

        def score_photos(batch: Indices) -> np.ndarray:
            sketch_scores = self._map_batches(self._score_sketches, batch, MAX_BATCH_SIZE)
            return SCAN_WEIGHT * scores[np.searchsorted(indices, batch)] + sketch_scores

        final_scores = score_in_rounds(
            indices[order], THIRD_STAGE_FACTOR * shortlist, math.ceil(BEST_FRACTION * shortlist), score_photos
        )
        return indices[order[: len(final_scores)]], final_scores

    def rank_candidates(self, indices: Indices, shortlist: int, max_count: int) -> np.ndarray:
        """Return up to `max_count` of the distinct photos `indices`, the most promising first."""
        indices, scores = self._estimate_scores(indices, shortlist)
        return indices[_rank_best(scores, max_count)]
