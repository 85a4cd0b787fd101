"""From a query and the photos that pass its filters to the best matches, using every core."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.search.gallery import Gallery, Indices
from sg_retrieval.search.matching import GraphMatcher
from sg_retrieval.search.query import scale_batch_size
from sg_retrieval.search.results import Match
from sg_retrieval.search.rounds import score_in_rounds
from sg_retrieval.search.segments import FIRST_ROW
from sg_retrieval.search.sketches import MAX_UNSKETCHED_PHOTOS
from sg_retrieval.search.snapshot import Snapshot
from sg_retrieval.search.threads import map_in_threads

MAX_BATCH_SIZE = 2048
"""Photos that all threads together score at a time, which bounds the memory of an exhaustive search."""
MAX_THREADS = 4
"""Smaller batches would spend their time waiting for the interpreter's lock."""
MIN_PHOTOS_PER_THREAD = 128
MIN_REDUCTION = 5
"""Candidate selection pays only if there are more than this many times as many photos as candidates."""
MAX_GROWTH = 8
"""The shortlist can grow by this factor."""
MIN_BEST_COUNT = 10
"""At least this many photos count as the best, so a smaller `top` gives the first of the same results."""


def _load_kernels() -> None:
    from sg_retrieval.search.sketch_kernels import load_kernels

    load_kernels()


def preload_sketches(gallery: Gallery, thread_count: int) -> None:
    if pending := [segment for segment in gallery.segments if "sketch_blocks" not in vars(segment)]:
        # Opening a file needs the interpreter's lock throughout. Reading it can overlap with Numba's startup.
        for segment in pending:
            segment.sketches.prefetch_rows("blocks", FIRST_ROW)
        readers = (partial(getattr, segment, "sketch_blocks") for segment in pending)
        tasks: list[Callable[[], object]] = [_load_kernels, *readers]
        map_in_threads(lambda task: task(), tasks, thread_count)


class _BestMatches:
    """The best `top` photos so far that score at least `min_score`, best first."""

    def __init__(self, gallery: Gallery, top: int, min_score: float) -> None:
        self._gallery, self._top, self._min_score = gallery, top, min_score
        self.matches: list[Match] = []

    def add_batches(self, batches: Sequence[Indices], matchers: Sequence[GraphMatcher]) -> None:
        gallery, top = self._gallery, self._top
        scores = np.concatenate(
            [[match.score for match in self.matches], *(matcher.scores for matcher in matchers)]
        )
        # Explaining a match is slow, so only those that can be among the best are explained.
        if len(scores) >= top:
            self._min_score = max(self._min_score, np.sort(scores)[-top])
        added = [
            replace(
                match,
                taken=gallery.get_capture_time(indices[photo]),
                copies=gallery.get_copies(indices[photo]),
            )
            for indices, matcher in zip(batches, matchers, strict=True)
            for photo, match in matcher.find_matches(top, self._min_score).items()
        ]
        self.matches = sorted([*self.matches, *added], key=lambda match: (-match.score, match.photo))[:top]


class Ranking:
    """One search of the photos `indices`. It scores at least `candidate_count` in full, or for None all."""

    def __init__(
        self,
        snapshot: Snapshot,
        graph: SceneGraph,
        indices: Indices,
        candidate_count: int | None,
        core_count: int,
    ) -> None:
        self._gallery, self._pack = snapshot.gallery, snapshot.model.pack
        self._graph, self._indices, self._core_count = graph, indices, core_count
        self._thread_count = max(1, min(core_count, MAX_THREADS, len(indices) // MIN_PHOTOS_PER_THREAD))
        self._batch_size = scale_batch_size(MAX_BATCH_SIZE, graph)
        is_large = candidate_count is not None and len(indices) > MIN_REDUCTION * candidate_count
        self._candidate_count = candidate_count if is_large else None
        # All unfiltered searches of a small index score the same batches.
        self._keeps_batches = (
            not is_large
            and indices is self._gallery.distinct_indices
            and len(indices) <= min(MAX_UNSKETCHED_PHOTOS, self._batch_size)
        )

    def _split_batches(self, indices: Indices) -> list[Indices]:
        count = min(math.ceil(len(indices) / self._batch_size) * self._thread_count, len(indices))
        return np.array_split(indices, count) if count else []

    def preload_photos(self) -> None:
        """Read what does not depend on the query's text, which another thread can encode meanwhile."""
        if self._candidate_count:
            preload_sketches(self._gallery, self._thread_count)
        elif self._keeps_batches:
            for indices in self._split_batches(self._indices):
                self._gallery.load_batch(indices, keep=True)

    def _score_shortlist(
        self, embeddings: TextEmbeddings, count: int, top: int, score_photos: Callable[[Indices], np.ndarray]
    ) -> None:
        # It imports Numba, which takes longer than a search of a small index.
        from sg_retrieval.search.candidate_selection import CandidateSelector

        selector = CandidateSelector(self._pack, self._gallery, self._graph, embeddings, self._thread_count)
        ranked = selector.rank_candidates(self._indices, count, MAX_GROWTH * count)
        score_in_rounds(ranked, count, max(top, MIN_BEST_COUNT), score_photos)

    def find_matches(
        self, embeddings: TextEmbeddings, inference: Inference, top: int, min_score: float
    ) -> list[Match]:
        """Return the best `top` photos that score at least `min_score`, best first."""
        gallery, solver_threads = self._gallery, max(1, self._core_count // self._thread_count)
        best, read_lock = _BestMatches(gallery, top, min_score), threading.Lock()

        def score_batch(indices: Indices) -> GraphMatcher:
            # Two threads that make many short system calls would mostly wait for the interpreter's lock.
            with read_lock:
                batch = gallery.load_batch(indices)
            return GraphMatcher(self._pack, batch, self._graph, embeddings, inference, solver_threads)

        def score_photos(indices: Indices) -> np.ndarray:
            scores = [np.empty(0)]
            for batches in batched(self._split_batches(indices), self._thread_count, strict=False):
                check_cancelled()
                matchers = map_in_threads(score_batch, batches, self._thread_count)
                best.add_batches(batches, matchers)
                scores += [matcher.scores for matcher in matchers]
            return np.concatenate(scores)

        if self._candidate_count:
            self._score_shortlist(embeddings, self._candidate_count, top, score_photos)
        else:
            score_photos(self._indices)
        return best.matches
