"""The first stage of candidate selection: each photo's similarity to the text, and its names' statistics."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.graph import MAX_RESOLVED_COUNT, SceneGraph
from sg_retrieval.models.linear import log_sigmoid, sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_scene_words
from sg_retrieval.models.open_vocabulary.likelihood_ratio import SIMILARITY_SCALE, TERMS, interpolate_weights
from sg_retrieval.models.open_vocabulary.pack import EVEN_ODDS_LOGIT, Pack
from sg_retrieval.models.open_vocabulary.scorer import RankingWeights, compute_ranking_weights
from sg_retrieval.models.open_vocabulary.truth import CAPTION_SIMILARITY, CAPTION_SOFTNESS
from sg_retrieval.search.segments import Segment
from sg_retrieval.search.sketch_kernels import Bytes, add_lookups, combine_rows, multiply_nibbles
from sg_retrieval.search.sketch_regression import SketchName
from sg_retrieval.search.sketches import (
    CODES_PER_INSTANCE,
    CODES_PER_NAT,
    LOGITS,
    MAX_BYTE,
    WHOLE_PHOTO_BLOCKS,
    encode_logits,
)
from sg_retrieval.search.threads import map_in_threads

MIN_PROBABILITY = 1e-3
SIMILARITY_GAIN = 1.2
"""The similarity also stands in for the parts that the scan ignores."""
LOGIT_WEIGHT, INSTANCE_WEIGHT = 0.06, 0.35
"""A name's probability saturates, but clearer and more numerous instances still rank higher."""
COUNT_WEIGHT = 1.5
"""Nats for each instance too few or too many."""
CONDITIONAL_ABSENCE_WEIGHT = 0.3
"""A photo with a helmet can still show a man without one, so such an absence is only a preference."""

# The scan looks each byte of a sketch up in a table.
PRESENCE = sigmoid(LOGITS - EVEN_ODDS_LOGIT)
ABSENCE_TABLE = np.log(1 + MIN_PROBABILITY - PRESENCE)
COUNTS = np.arange(MAX_BYTE + 1, dtype=np.float32) / CODES_PER_INSTANCE

type RowGroups = Sequence[tuple[Segment, np.ndarray]]


class WholePhotoMatrix:
    """The whole-photo vectors of `groups`, which support only a product with a vector."""

    def __init__(self, groups: RowGroups, thread_count: int = 1) -> None:
        self._groups, self._thread_count = groups, thread_count
        self._starts = np.cumsum([0, *(len(rows) for _, rows in groups)]).tolist()
        self._products: dict[bytes, np.ndarray] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __matmul__(self, vector: np.ndarray) -> Float32[np.ndarray, " photos"]:
        vector = np.ascontiguousarray(vector, np.float32)
        if (products := self._products.get(vector.tobytes())) is not None:
            return products
        products = self._products[vector.tobytes()] = np.empty(len(self), np.float32)

        def multiply_group(index: int) -> None:
            segment, rows = self._groups[index]
            codes, lows, steps = map(segment.sketch_blocks.__getitem__, WHOLE_PHOTO_BLOCKS)
            multiply_nibbles(codes, rows, vector, lows, steps, products[self._starts[index] :])

        map_in_threads(multiply_group, range(len(self._groups)), self._thread_count)
        return products


class NameStatistics(NamedTuple):
    """The encoded best logit and count of one name, for each row of all segments."""

    logits: Bytes
    counts: Bytes | None
    """None for an unknown name."""


def read_statistics(name: SketchName, segments: Sequence[Segment]) -> NameStatistics:
    def read_rows(rows: np.ndarray) -> Iterator[np.ndarray]:
        for segment in segments:
            segment.sketches.prefetch_rows("name_statistics", rows)
        return (segment.sketches.read_column("name_statistics", rows) for segment in segments)

    if name.is_known:
        # The statistics of a name include those of the names that it covers.
        rows = np.flatnonzero(name.is_same)[:1] if name.is_same.any() else np.flatnonzero(name.covers)
        parts = read_rows((2 * rows[:, None] + [0, 1]).ravel())
        return NameStatistics(*np.hstack([part.reshape(len(rows), 2, -1).max(axis=0) for part in parts]))
    rows, slopes, bias = name.regress_best_logit()
    bias = CODES_PER_NAT * (bias + LOGITS[0] * (slopes.sum() - 1))
    return NameStatistics(
        np.concatenate([combine_rows(slopes, bias, part) for part in read_rows(2 * rows)]), None
    )


class SketchScan:
    """Scores rows, which count through all segments, for one variant of a query. A score has three parts."""

    def __init__(
        self,
        pack: Pack,
        graph: SceneGraph,
        embeddings: TextEmbeddings,
        statistics: Mapping[str, NameStatistics],
    ) -> None:
        self._graph, self._embeddings, self._statistics = graph, embeddings, statistics
        self._scene_words = list_scene_words(graph)
        weights = compute_ranking_weights(pack.potentials, graph)
        ratio_weights = dict(zip(TERMS, interpolate_weights(graph) @ pack.score_weights.weights, strict=True))
        missing_score = -ratio_weights["missing_object"] if pack.score_weights.allow_missing else -np.inf
        self._tables = list(self._build_tables(weights, missing_score))
        self._clutter_weight = len(graph.objects) * (
            weights.clutter * bool(ratio_weights["clutter"])
            + weights.likelihood_ratio * ratio_weights["clutter"]
        )
        weight = weights.similarity + weights.likelihood_ratio * ratio_weights["whole_photo"]
        self.similarity_weight = np.float32(SIMILARITY_GAIN * SIMILARITY_SCALE * weight)
        """The first part is the similarity to the text times this."""

    def _build_tables(
        self, weights: RankingWeights, missing_score: float
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
        """Yield each object's name, and the scores of each encoded logit and of each encoded count."""
        required_table = (
            weights.presence * np.log(PRESENCE + MIN_PROBABILITY)
            + weights.likelihood_ratio * np.maximum(log_sigmoid(LOGITS), np.float32(missing_score))
            + weights.certainty * LOGIT_WEIGHT * LOGITS
        )
        related = {end for edge in self._graph.relationships for end in (edge.subject, edge.object)}
        min_counts: Counter[str] = Counter()
        for index, node in enumerate(self._graph.objects):
            is_conditional = index in related or node.attributes or node.negated_attributes or node.position
            weight = CONDITIONAL_ABSENCE_WEIGHT if is_conditional else 1
            if node.absent:
                yield node.name, weight * ABSENCE_TABLE, None
                continue
            min_counts[node.name] += min(node.min_count, MAX_RESOLVED_COUNT)
            if node.max_count is None:
                count_table = weights.certainty * INSTANCE_WEIGHT * np.log(np.minimum(COUNTS, 4) + 0.3)
            else:
                count_table = -COUNT_WEIGHT * weight * np.clip(COUNTS - node.max_count - 0.5, 0, 3)
            if min_counts[node.name] > 1:
                count_table -= COUNT_WEIGHT * np.clip(min_counts[node.name] - 0.5 - COUNTS, 0, node.min_count)
            yield node.name, bool(node.min_count) * required_table, count_table

    def score_names(self, segments: Sequence[Segment]) -> Float32[np.ndarray, " rows"]:
        """Return the part of every row's score that needs no whole-photo vector."""
        scores = np.zeros(sum(len(segment.all_rows) for segment in segments), np.float32)
        if self._clutter_weight:
            scores -= np.float32(self._clutter_weight) * np.concatenate(
                [segment.sketch_blocks["clutter"] for segment in segments]
            )
        for name, logit_table, count_table in self._tables:
            if name not in self._scene_words:
                add_lookups(scores, logit_table, self._statistics[name].logits)
            if count_table is not None and (counts := self._statistics[name].counts) is not None:
                add_lookups(scores, count_table, counts)
        return scores

    def score_captions(
        self, rows: np.ndarray, whole_photos: WholePhotoMatrix
    ) -> Float32[np.ndarray, " rows"]:
        """Return the part from scene words and negated captions. `whole_photos` are those of `rows`."""

        def match_caption(text: str) -> Bytes:
            """Return how well each whole photo fits `text`, on the scale of a name's logit."""
            similarities = whole_photos @ self._embeddings.get_caption_vector(text)
            return encode_logits((similarities - CAPTION_SIMILARITY) / CAPTION_SOFTNESS + EVEN_ODDS_LOGIT)

        scores = np.zeros(len(rows), np.float32)
        for text in self._graph.negated_captions:
            add_lookups(scores, ABSENCE_TABLE, match_caption(text))
        for name, logit_table, _ in self._tables:
            if name in self._scene_words:
                add_lookups(
                    scores, logit_table, np.maximum(self._statistics[name].logits[rows], match_caption(name))
                )
        return scores
