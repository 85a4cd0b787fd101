"""MAP inference with FUNCTION edges, which compiled code cannot call.

The compiled beam scores a few dozen pairs at a time, so the overhead of a Python call would dominate. Beam
search therefore advances many photos together here, with one call per edge. Every other case runs a compiled
solver on each photo's TABLE edges.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int64

from sg_retrieval.core.errors import InputError
from sg_retrieval.inference.factors.dense import PhotoFactors
from sg_retrieval.inference.factors.function import MIN_SCORE, compute_function_scores, compute_function_table
from sg_retrieval.inference.factors.table import append_index_field, pack_table
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import (
    MISSING,
    TABLE,
    TOLERANCE,
    Candidates,
    Groundings,
    Query,
    allocate_groundings,
    compute_exclusion_matrix,
)

# Limits the memory of one step, which is proportional to photos * beam width * boxes.
MAX_EXTENSIONS = 2**20
# The best box of each of this many blocks is scored first, to find a threshold that prunes the others.
BLOCK_COUNT = 16
MAX_TABLE_ENTRIES = 2**28

type CompiledSolver = Callable[[Query, Candidates, Inference], Groundings]


class _Beams:
    """The beams of several photos, for a query with neither MISSING nor exclusive nodes."""

    def __init__(self, query: Query, candidates: Candidates, photos: np.ndarray, width: int) -> None:
        self.query, self.candidates = query, candidates
        self.boxes = np.ascontiguousarray(candidates.boxes[:, :4])
        self.starts, box_counts = candidates.offsets[photos], np.diff(candidates.offsets)[photos]
        columns = np.arange((box_counts.max() // BLOCK_COUNT + 1) * BLOCK_COUNT)
        self.box_indices = np.minimum(self.starts[:, None] + columns, len(self.boxes) - 1)
        self.padding = np.where(columns < box_counts[:, None], 0, -np.inf).astype(np.float32)
        self.hypotheses = np.zeros((width, len(photos), len(query.node_missing)), np.int64)
        """Indices into `boxes`."""
        self.scores = np.full((width, len(photos)), -np.inf)
        """In descending order for each photo."""
        self.scores[0] = 0
        self.bounds = np.zeros(len(photos))

    def _score_extensions(
        self,
        node: int,
        unary: Float32[np.ndarray, "photos columns"],
        entries: Int64[np.ndarray, " entries"],
        thresholds: Float64[np.ndarray, " photos"],
    ) -> Float64[np.ndarray, "width entries"]:
        """Score each hypothesis with each flat index into `unary`. Scores up to `thresholds` are bounds."""
        photos, boxes = entries // unary.shape[1], self.box_indices.take(entries)
        totals = self.scores.take(photos, axis=1) + unary.take(entries)
        is_promising, ranks = totals > thresholds.take(photos), np.arange(len(totals))[:, None]
        for edge in np.flatnonzero(self.query.edges.max(axis=1) == node):
            subject, object_ = self.query.edges[edge]
            fixed_boxes = self.hypotheses[:, :, min(subject, object_)]
            # Hypotheses that agree on the neighbor share the edge scores of the best of them.
            sources = (fixed_boxes == fixed_boxes[:, None]).argmax(axis=1).take(photos, axis=1)
            is_scored = is_promising & (sources == ranks)
            pairs = (
                fixed_boxes.take(photos, axis=1)[is_scored],
                np.broadcast_to(boxes, totals.shape)[is_scored],
            )
            gains = np.zeros(totals.shape, np.float32)
            gains[is_scored] = compute_function_scores(
                self.query.edge_parameters[edge, 0], self.boxes, *(pairs if object_ == node else pairs[::-1])
            )
            totals += gains.take(sources * len(entries) + np.arange(len(entries)))
        return totals

    def extend_hypotheses(self, node: int) -> None:
        (width, photo_count), unary = self.scores.shape, self.padding.copy()
        for term in self.query.node_terms[slice(*self.query.node_offsets[node : node + 2])]:
            unary += self.candidates.term_scores[term].take(self.box_indices)
        blocks = unary.reshape(photo_count * BLOCK_COUNT, -1)
        entries = blocks.argmax(axis=1) + np.arange(0, unary.size, blocks.shape[1])
        self.bounds += unary.take(entries).reshape(photo_count, -1).max(axis=1)
        totals = self._score_extensions(node, unary, entries, np.full(photo_count, -np.inf))
        thresholds = np.sort(totals.T.reshape(photo_count, -1))[:, -width]
        thresholds -= TOLERANCE * (1 + np.abs(thresholds))

        min_unary = thresholds - np.nan_to_num(self.scores[0])
        entries = np.flatnonzero(unary > min_unary[:, None])
        totals = self._score_extensions(node, unary, entries, thresholds)
        parents, columns = np.nonzero(totals > thresholds.take(entries // unary.shape[1]))
        scores, photos = totals[parents, columns], entries[columns] // unary.shape[1]
        # The sort is stable, so ties are broken by hypothesis and then by box.
        order = np.lexsort((-scores, photos))
        ranks = np.arange(len(order)) - np.searchsorted(photos[order], photos[order])
        order, ranks = order[ranks < width], ranks[ranks < width]
        self.hypotheses[ranks, photos[order]] = self.hypotheses[parents[order], photos[order]]
        self.hypotheses[ranks, photos[order], node] = self.box_indices.take(entries[columns[order]])
        self.scores.fill(-np.inf)
        self.scores[ranks, photos[order]] = scores[order]


def _search_beams(query: Query, candidates: Candidates, photos: np.ndarray, width: int) -> Groundings:
    results = allocate_groundings(len(photos), len(query.node_missing))
    batch_size = max(MAX_EXTENSIONS // (width * np.diff(candidates.offsets).max(initial=1)), 1)
    for start in range(0, len(photos), batch_size):
        rows = slice(start, start + batch_size)
        beams = _Beams(query, candidates, photos[rows], width)
        for node in range(len(query.node_missing)):
            beams.extend_hypotheses(node)
        scores, boxes = beams.scores[0], beams.hypotheses[0] - beams.starts[:, None]
        results.scores[rows], results.bounds[rows] = scores, np.maximum(beams.bounds, scores)
        results.boxes[rows] = np.where(scores[:, None] > -np.inf, boxes, MISSING)
    results.optimal[:] = results.scores + TOLERANCE >= results.bounds
    return results


def _find_viable_states(factors: PhotoFactors, min_score: float) -> Bool[np.ndarray, "nodes states"]:
    """Return the states that can be part of a grounding without MISSING that scores at least `min_score`."""
    peaks = factors.unary.max(axis=1, keepdims=True)
    slack = peaks.sum() - min_score + TOLERANCE * (1 + abs(min_score)) if min_score > -np.inf else np.inf
    return factors.unary >= peaks - slack


def _build_table_problem(factors: PhotoFactors, min_score: float) -> tuple[Query, Candidates]:
    """Return the photo's problem with TABLE edges. Only the pairs that can reach `min_score` are scored."""
    query, boxes, is_viable = factors.query, factors.boxes, _find_viable_states(factors, min_score)
    if len(query.edges) * len(boxes) ** 2 > MAX_TABLE_ENTRIES:
        raise InputError(
            f"The tables of {len(query.edges):,} edges over {len(boxes):,} boxes exceed "
            f"{MAX_TABLE_ENTRIES:,} entries. Use fewer edges or boxes."
        )
    rows = []
    for function, endpoints in zip(query.edge_parameters.flat, query.edges, strict=True):
        subjects, objects = is_viable[endpoints, :-1]
        scores = np.full((max(len(boxes), 1),) * 2, MIN_SCORE, np.float32)
        scores[np.ix_(subjects, objects)] = compute_function_table(function, boxes[subjects], boxes[objects])
        rows.append(pack_table(scores))
    query, candidates = factors.build_problem(np.where(is_viable, factors.unary, -np.inf))
    return (
        query._replace(edge_form=TABLE, edge_parameters=np.array(rows)),
        candidates._replace(boxes=append_index_field(boxes)),
    )


def solve_photos(
    query: Query,
    candidates: Candidates,
    options: Inference,
    photos: Int64[np.ndarray, " photos"],
    solve_tables: CompiledSolver,
) -> Groundings:
    """Implement `solve.solve` for a validated problem. `solve_tables` solves one with TABLE edges."""
    results = allocate_groundings(len(photos), len(query.node_missing))
    is_unconstrained = np.isneginf(query.node_missing).all() and not compute_exclusion_matrix(query).any()
    if is_unconstrained and len(candidates.boxes):
        results = _search_beams(query, candidates, photos, options.beam_width)
        if options.solver == "beam":
            return results
    for row, photo in enumerate(photos):
        problem = _build_table_problem(PhotoFactors(query, candidates, photo), results.scores[row])
        for field, (value,) in zip(results, solve_tables(*problem, options), strict=True):
            field[row] = value
    return results
