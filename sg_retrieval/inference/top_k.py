"""The k highest-scoring photos of a gallery, found without solving the photos that bounds rule out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float64, Int32, Int64

from sg_retrieval.inference.factors.pairwise import validate_problem
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import FUNCTION, TOLERANCE, Candidates, Query, allocate_groundings
from sg_retrieval.inference.solve import SolverPool
from sg_retrieval.inference.solvers.batch import compute_peak_bounds

type Part = tuple[Query, Candidates, Float[np.ndarray, " photos"]]

# The first k photos to solve are chosen from SHORTLIST_FACTOR * k, so that the threshold starts high.
SHORTLIST_FACTOR = 10
# The threshold rises quickly at first and then slowly, so the rounds grow geometrically.
ROUND_GROWTH = 2
# Prunes nothing. Unlike -inf, it makes `load_photo` compute a bound.
MIN_THRESHOLD = np.finfo(float).min
# Photos within this margin of the k-th score are solved too, so that rounding cannot change the result.
THRESHOLD_MARGIN = 10 * TOLERANCE


class Hits(NamedTuple):
    """Photos by descending score. Ties are in gallery order."""

    parts: Int64[np.ndarray, " k"]
    photos: Int64[np.ndarray, " k"]
    """The index of each photo within its part."""
    scores: Float64[np.ndarray, " k"]
    """The grounding's score plus the photo's offset."""
    boxes: Int32[np.ndarray, "k nodes"]
    optimal: Bool[np.ndarray, " k"]


class _Gallery:
    """The concatenated `parts`, with each photo's current result. Scores and bounds include the offsets."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.shards = [validate_problem(query, candidates) for query, candidates, _ in parts]
        photo_counts = [len(candidates.offsets) - 1 for _, candidates in self.shards]
        self.offsets = np.concatenate([offsets for _, _, offsets in parts], dtype=float)
        if photo_counts != [len(offsets) for _, _, offsets in parts] or not np.isfinite(self.offsets).all():
            raise ValueError("Each part must have one finite score offset per photo.")
        self.part_indices = np.repeat(np.arange(len(parts)), photo_counts)
        self.photos = np.concatenate([np.arange(count) for count in photo_counts])
        self.results = allocate_groundings(len(self.photos), len(self.shards[0][0].node_missing))
        shard_bounds = np.split(self.results.bounds, np.cumsum(photo_counts)[:-1])
        for shard, bounds in zip(self.shards, shard_bounds, strict=True):
            compute_peak_bounds(*shard, bounds)
        self.results.bounds[:] += self.offsets

    def update_results(
        self, pool: SolverPool, rows: np.ndarray, threshold: float, bounds_only: bool = False
    ) -> None:
        """Call `pool.solve_photos` on the photos at `rows`, and store its results."""
        offsets = self.offsets[rows]
        results = pool.solve_photos(
            self.part_indices[rows], self.photos[rows], threshold - offsets, bounds_only
        )
        results = results._replace(scores=results.scores + offsets, bounds=results.bounds + offsets)
        for field, values in zip(self.results, results, strict=True):
            field[rows] = values

    def compute_threshold(self, k: int) -> float:
        """Return a score below which a photo cannot be in the top `k`."""
        if len(self.photos) < k:
            return -np.inf
        return np.partition(self.results.scores, -k)[-k] - THRESHOLD_MARGIN

    def rank_rows(self, rows: np.ndarray, threshold: float = -np.inf) -> np.ndarray:
        """Return the `rows` whose bound is at least `threshold`, by descending bound."""
        rows = rows[self.results.bounds[rows] >= threshold]
        return rows[np.argsort(-self.results.bounds[rows], kind="stable")]


def top_k(parts: Sequence[Part], k: int, options: Inference, threads: int = 1) -> Hits:
    """Return the `k` photos that calling `solve` on every part would rank highest.

    Args:
        parts: For each shard of the gallery, the query with that shard's potentials, its candidates, and an
            offset to add to each photo's score. All queries must have the same structure.
        k: The number of photos. A gallery of fewer photos is returned whole.
        options: The solver and its limits.
        threads: The number of threads. Results do not depend on it.
    """
    if k < 1 or not parts:
        raise ValueError(f"k and len(parts) must be at least 1, got {k} and {len(parts)}.")
    if any(query.edge_form == FUNCTION for query, _, _ in parts):
        raise ValueError("top_k does not support FUNCTION edges. Call solve on each part.")
    gallery = _Gallery(parts)
    scores, boxes, _, optimal = gallery.results
    with SolverPool(options, gallery.shards, threads) as pool:
        shortlist, others = np.split(gallery.rank_rows(np.arange(len(scores))), [SHORTLIST_FACTOR * k])
        gallery.update_results(pool, shortlist, MIN_THRESHOLD, bounds_only=True)
        initial, shortlist = np.split(gallery.rank_rows(shortlist), [k])
        gallery.update_results(pool, initial, -np.inf)
        threshold = gallery.compute_threshold(k)
        gallery.update_results(pool, gallery.rank_rows(others, threshold), threshold, bounds_only=True)

        pending = remaining = np.concatenate([shortlist, others])
        round_size = k
        while len(pending := gallery.rank_rows(pending, threshold)):
            gallery.update_results(pool, pending[:round_size], threshold)
            threshold = gallery.compute_threshold(k)
            pending, round_size = pending[round_size:], round_size * ROUND_GROWTH
        if options.solver == "exact":
            # A threshold changes the search order, and so which of several tied groundings is returned.
            gallery.update_results(pool, remaining[scores[remaining] >= threshold], -np.inf)

    best = np.argsort(-scores, kind="stable")[:k]
    return Hits(gallery.part_indices[best], gallery.photos[best], scores[best], boxes[best], optimal[best])
