"""The solvers' common input and shared kernels: unary scores, conflicts and the incumbent."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Float64, Int32, Int64

from sg_retrieval.core.jit import inline_kernel, inline_source, jit, kernel
from sg_retrieval.inference.factors.pairwise import add_edge_scores, get_edge_bound
from sg_retrieval.inference.problem import MISSING, Candidates, Groundings, Query
from sg_retrieval.inference.simd import LANES, load, pad_to_lanes, prefetch, reduce_max, splat, store


class Batch(NamedTuple):
    """The photos that one call of a solver processes."""

    query: Query
    candidates: Candidates
    rows: Int64[np.ndarray, " batch"]
    """The rows of `photos`, `thresholds` and `results` to process."""
    photos: Int64[np.ndarray, " rows"]
    thresholds: Float64[np.ndarray, " rows"]
    """A solver may skip a photo once it proves that the photo cannot score above its threshold."""
    results: Groundings
    unary: Float32[np.ndarray, "nodes capacity"]
    """The buffer of `Photo.unary`."""


class Photo(NamedTuple):
    boxes: Float32[np.ndarray, "boxes fields"]
    unary: Float32[np.ndarray, "nodes capacity"]
    """Each node's score for each box, padded with -inf to a multiple of LANES."""


class Incumbent(NamedTuple):
    """The buffers of `update_incumbent`."""

    candidate: Int32[np.ndarray, " nodes"]
    """A feasible grounding to compare with the best so far."""
    columns: Float32[np.ndarray, "fields lanes"]
    scores: Float32[np.ndarray, " lanes"]


def compute_capacity(max_box_count: int) -> int:
    """Return a row length that holds every box and MISSING, and allows a vector store at any of them."""
    return pad_to_lanes(max_box_count + 1) + LANES


def allocate_incumbent(node_count: int, field_count: int) -> Incumbent:
    return Incumbent(
        candidate=np.empty(node_count, np.int32),
        columns=np.empty((field_count, LANES), np.float32),
        scores=np.empty(LANES, np.float32),
    )


@inline_kernel
def compute_max(scores: np.ndarray, count: int) -> float:
    """Return the maximum of `scores[:count]`, which must be padded with -inf to a multiple of LANES."""
    best = splat(-np.inf)
    for start in range(0, count, LANES):
        best = max(load(scores, start), best)
    return reduce_max(best)


@inline_kernel
def _sum_terms(query: Query, candidates: Candidates, photo_index: int, node: int, scores: np.ndarray) -> None:
    """Fill `scores`, the row of `Photo.unary` for `node`."""
    first_box, end_box = candidates.offsets[photo_index], candidates.offsets[photo_index + 1]
    box_count = end_box - first_box
    vectorized_count = box_count & -LANES
    for start in range(0, box_count, LANES):
        store(scores, start, 0.0)
    for entry in range(query.node_offsets[node], query.node_offsets[node + 1]):
        term = candidates.term_scores[query.node_terms[entry]][first_box:end_box]
        # Terms are far apart in memory, so the hardware prefetcher cannot predict the next one.
        next_term = candidates.term_scores[query.node_terms[min(entry + 1, len(query.node_terms) - 1)]]
        for start in range(0, vectorized_count, LANES):
            prefetch(next_term, first_box + start)
            store(scores, start, load(scores, start) + load(term, start))
        for box in range(vectorized_count, box_count):
            scores[box] += term[box]
    store(scores, box_count, -np.inf)


@inline_kernel
def _compute_node_peak(query: Query, candidates: Candidates, photo_index: int, node: int) -> float:
    """Return an upper bound on the score of `node`, from the maximum of each of its terms."""
    total = 0.0
    for entry in range(query.node_offsets[node], query.node_offsets[node + 1]):
        total += candidates.term_peaks[query.node_terms[entry], photo_index]
    return max(total, query.node_missing[node])


@kernel
def _compute_peak_bound(query: Query, candidates: Candidates, photo_index: int) -> float:
    bound = 0.0
    for node in range(len(query.node_missing)):
        bound += _compute_node_peak(query, candidates, photo_index, node)
    for edge in range(len(query.edges)):
        bound += get_edge_bound(query, edge)
    return bound


@jit
def compute_peak_bounds(query: Query, candidates: Candidates, bounds: Float64[np.ndarray, " photos"]) -> None:
    """Fill `bounds` with an upper bound for each photo, using only `candidates.term_peaks`."""
    for photo_index in range(len(bounds)):
        bounds[photo_index] = _compute_peak_bound(query, candidates, photo_index)


@kernel
def load_photo(batch: Batch, row: int) -> bool:
    """Fill `batch.unary` for `row`. Return False as soon as the row's bound is below its threshold."""
    query, candidates, unary, bounds = batch.query, batch.candidates, batch.unary, batch.results.bounds
    photo_index, threshold = batch.photos[row], batch.thresholds[row]
    box_count = candidates.offsets[photo_index + 1] - candidates.offsets[photo_index]
    if threshold > -np.inf:
        bounds[row] = _compute_peak_bound(query, candidates, photo_index)
    # Only nodes with multiple terms can tighten the bound, so they are summed first.
    for multiple_terms in (True, False):
        for node in range(len(unary)):
            if bounds[row] < threshold:
                return False
            if (query.node_offsets[node + 1] - query.node_offsets[node] > 1) == multiple_terms:
                _sum_terms(query, candidates, photo_index, node, unary[node])
                if multiple_terms and threshold > -np.inf:
                    best = max(compute_max(unary[node], box_count), query.node_missing[node])
                    bounds[row] -= _compute_node_peak(query, candidates, photo_index, node) - best
    return True


@jit
def compute_unary_bounds(batch: Batch) -> None:
    """Bound each photo by its nodes' best boxes, stopping early below its threshold, which must be finite."""
    for row in batch.rows:
        load_photo(batch, row)


@inline_source
def unpack_row(batch: Batch, row: int) -> tuple[Query, Photo, float, np.ndarray]:
    """Return the query, photo, threshold and output grounding of `row`, after `load_photo`."""
    offsets, photo_index = batch.candidates.offsets, batch.photos[row]
    boxes = batch.candidates.boxes[offsets[photo_index] : offsets[photo_index + 1]]
    return batch.query, Photo(boxes, batch.unary), batch.thresholds[row], batch.results.boxes[row]


@inline_kernel
def are_exclusive(query: Query, first_node: int, second_node: int) -> bool:
    """Return whether two different nodes are forbidden to take conflicting boxes."""
    return query.max_overlap < 1 and query.node_groups[first_node] == query.node_groups[second_node]


@inline_kernel
def has_conflict(boxes: np.ndarray, first: int, second: int, max_overlap: float) -> bool:
    """Return whether the IoU of `boxes[first]` and `boxes[second]` exceeds `max_overlap`."""
    if first == MISSING or second == MISSING:
        return False
    intersection = first_area = second_area = 1.0
    for axis in range(2):
        first_start, first_size = np.float64(boxes[first, axis]), np.float64(boxes[first, axis + 2])
        second_start, second_size = np.float64(boxes[second, axis]), np.float64(boxes[second, axis + 2])
        end = min(first_start + first_size, second_start + second_size)
        intersection *= max(end - max(first_start, second_start), 0.0)
        first_area *= first_size
        second_area *= second_size
    return intersection > max_overlap * (first_area + second_area - intersection)


@inline_kernel
def is_feasible(query: Query, boxes: np.ndarray, grounding: np.ndarray, node: int, box: int) -> bool:
    """Return whether `node` can take `box`, given a partial `grounding` in which `node` has no box."""
    if query.max_overlap < 1:
        for other in range(len(grounding)):
            if are_exclusive(query, node, other) and has_conflict(
                boxes, box, grounding[other], query.max_overlap
            ):
                return False
    return True


@kernel
def update_incumbent(
    query: Query, photo: Photo, incumbent: Incumbent, best_score: float, best_grounding: np.ndarray
) -> float:
    """Copy `incumbent.candidate` to `best_grounding` if it exceeds `best_score`. Return the higher score.

    The score is recomputed from the factors, so it has no rounding error from messages or multipliers.
    """
    candidate, columns, scores = incumbent
    total = 0.0
    for node, box in enumerate(candidate):
        total += query.node_missing[node] if box == MISSING else photo.unary[node, box]
    for edge in range(len(query.edges)):
        subject, object_ = candidate[query.edges[edge, 0]], candidate[query.edges[edge, 1]]
        if min(subject, object_) == MISSING:
            total += query.edge_missing[edge]
        else:
            for field in range(len(columns)):
                store(columns[field], 0, photo.boxes[object_, field])
            store(scores, 0, 0.0)
            add_edge_scores(query, edge, photo.boxes[subject], True, columns, 1, scores)
            total += scores[0]
    if total > best_score:
        for node, box in enumerate(candidate):
            best_grounding[node] = box
    return max(total, best_score)
