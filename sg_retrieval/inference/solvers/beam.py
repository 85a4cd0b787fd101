"""The study's beam search: assign the nodes in query order, keeping the best partial groundings (hypotheses).

It keeps the same hypotheses as scoring every extension would, with ties broken by hypothesis and then by box.
Two optimizations save time. High-scoring boxes are scored first, and their results prune most of the others.
Hypotheses that assign the same boxes to a node's neighbors share that node's edge scores.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Float64, Int32, Int64

from sg_retrieval.core.jit import inline_kernel, jit, kernel
from sg_retrieval.inference.factors.pairwise import add_edge_scores, get_edge_bound
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING, TOLERANCE, Query
from sg_retrieval.inference.simd import (
    LANES,
    compare_greater,
    find_first_lane,
    load,
    select_greater,
    splat,
    store,
)
from sg_retrieval.inference.solvers.batch import (
    Batch,
    Photo,
    compute_max,
    is_feasible,
    load_photo,
    unpack_row,
)

# An extension's sort key is `hypothesis << BOX_BITS | box`. MISSING sets all box bits, so it sorts last.
BOX_BITS = 32


class Workspace(NamedTuple):
    hypotheses: Int32[np.ndarray, "nodes+1 width nodes"]
    """The partial groundings before each step."""
    scores: Float64[np.ndarray, "nodes+1 width"]
    """Their scores in descending order, padded with -inf."""
    keys: Int64[np.ndarray, " width"]
    """The sort keys of the best extensions in the current step."""
    back_edges: Int64[np.ndarray, "edges 2"]
    """Each edge from the current node to an earlier node, and that earlier node."""
    shortlist: Int32[np.ndarray, " capacity"]
    """The boxes to score next."""
    columns: Float32[np.ndarray, "fields capacity"]
    gains: Float32[np.ndarray, "width capacity"]
    """The score that each shortlisted box adds to each hypothesis."""
    unvisited_scores: Float32[np.ndarray, " capacity"]
    """The current node's unary scores, with -inf for boxes that were already shortlisted."""
    suffix_bounds: Float64[np.ndarray, " nodes+1"]
    """An upper bound on the score that the steps from each node onward can add."""


def create_workspace(query: Query, capacity: int, field_count: int, options: Inference) -> Workspace:
    node_count, width = len(query.node_missing), options.beam_width
    return Workspace(
        hypotheses=np.empty((node_count + 1, width, node_count), np.int32),
        scores=np.empty((node_count + 1, width)),
        keys=np.empty(width, np.int64),
        back_edges=np.empty((len(query.edges), 2), np.int64),
        shortlist=np.empty(capacity, np.int32),
        columns=np.ones((field_count, capacity), np.float32),
        gains=np.empty((width, capacity), np.float32),
        unvisited_scores=np.empty(capacity, np.float32),
        suffix_bounds=np.empty(node_count + 1),
    )


@inline_kernel
def _insert_extension(scores: np.ndarray, keys: np.ndarray, score: float, hypothesis: int, box: int) -> None:
    """Insert the extension of `hypothesis` by `box` into the sorted `scores` and `keys`, if it ranks."""
    key = hypothesis << BOX_BITS | box & (1 << BOX_BITS) - 1
    rank = len(scores)
    while rank > 0 and (score > scores[rank - 1] or (score == scores[rank - 1] and key < keys[rank - 1])):
        rank -= 1
        if rank + 1 < len(scores):
            scores[rank + 1], keys[rank + 1] = scores[rank], keys[rank]
        scores[rank], keys[rank] = score, key


@inline_kernel
def _find_equivalent_hypothesis(hypotheses: np.ndarray, hypothesis: int, back_edges: np.ndarray) -> int:
    """Return the first hypothesis that agrees with `hypothesis` on the nodes in `back_edges`."""
    for other in range(hypothesis):
        is_equivalent = True
        for index in range(len(back_edges)):
            neighbor = back_edges[index, 1]
            is_equivalent &= hypotheses[other, neighbor] == hypotheses[hypothesis, neighbor]
        if is_equivalent:
            return other
    return hypothesis


@inline_kernel
def _shortlist_lane_maxima(unary: np.ndarray, box_count: int, workspace: Workspace) -> int:
    """Shortlist each lane's best box, to approximate the top LANES without sorting. Return the count."""
    best, best_start = splat(-np.inf), splat(0.0)
    for start in range(0, box_count, LANES):
        scores = load(unary, start)
        store(workspace.unvisited_scores, start, scores)
        best_start = select_greater(scores, best, start, best_start)
        best = max(scores, best)
    starts = workspace.gains[0]
    store(starts, 0, best_start)
    count = min(box_count, LANES)
    for lane in range(count):
        workspace.shortlist[lane] = int(starts[lane]) + lane
        workspace.unvisited_scores[workspace.shortlist[lane]] = -np.inf
    return count


@inline_kernel
def _shortlist_unvisited_boxes(threshold: float, box_count: int, workspace: Workspace) -> int:
    """Shortlist the unvisited boxes whose unary score exceeds `threshold`. Return the count."""
    count = 0
    for start in range(0, box_count, LANES):
        mask = compare_greater(load(workspace.unvisited_scores, start), threshold)
        while mask:
            workspace.shortlist[count] = start + find_first_lane(mask)
            mask &= mask - 1
            count += 1
    return count


@inline_kernel
def _gather_columns(boxes: np.ndarray, indices: np.ndarray, count: int, columns: np.ndarray) -> None:
    """Copy `boxes[indices[:count]]` to `columns`, in the layout that `add_edge_scores` reads."""
    for field in range(boxes.shape[1]):
        for column in range(count):
            columns[field, column] = boxes[np.uintp(indices[column]), field]


@inline_kernel
def _compute_min_gain(target_score: float, base_score: float) -> float:
    """Return the gain that takes `base_score` to `target_score`, minus a margin for float32 rounding."""
    return target_score - base_score - TOLERANCE * (1 + abs(target_score))


@kernel
def _score_shortlist(
    query: Query,
    photo: Photo,
    node: int,
    back_edges: np.ndarray,
    edge_bound: float,
    count: int,
    workspace: Workspace,
) -> None:
    """Extend each hypothesis by the first `count` shortlisted boxes. `edge_bound` bounds `back_edges`."""
    hypotheses, unary, shortlist = workspace.hypotheses[node], photo.unary[node], workspace.shortlist
    base_scores, best_scores = workspace.scores[node], workspace.scores[node + 1]
    if len(back_edges):
        _gather_columns(photo.boxes, shortlist, count, workspace.columns)
    max_unary = np.float32(-np.inf)
    for hypothesis in range(len(base_scores)):
        base_score = base_scores[hypothesis]
        if base_score == -np.inf or (
            hypothesis > 0 and max_unary + edge_bound < _compute_min_gain(best_scores[-1], base_score)
        ):
            break
        equivalent = _find_equivalent_hypothesis(hypotheses, hypothesis, back_edges)
        gains = workspace.gains[equivalent]
        if equivalent == hypothesis:
            for column in range(count):
                gains[column] = unary[np.uintp(shortlist[column])]
                max_unary = max(max_unary, gains[column])
            store(gains, count, -np.inf)
            for index in range(len(back_edges)):
                edge, neighbor = back_edges[index, 0], back_edges[index, 1]
                if hypotheses[hypothesis, neighbor] == MISSING:
                    for start in range(0, count, LANES):
                        store(gains, start, load(gains, start) + query.edge_missing[edge])
                else:
                    fixed_box = photo.boxes[hypotheses[hypothesis, neighbor]]
                    is_subject = neighbor == query.edges[edge, 0]
                    add_edge_scores(query, edge, fixed_box, is_subject, workspace.columns, count, gains)
        for start in range(0, count, LANES):
            mask = compare_greater(load(gains, start), _compute_min_gain(best_scores[-1], base_score))
            while mask:
                column = start + find_first_lane(mask)
                mask &= mask - 1
                score, box = base_score + gains[column], shortlist[column]
                if score >= best_scores[-1] and is_feasible(
                    query, photo.boxes, hypotheses[hypothesis][:node], node, box
                ):
                    _insert_extension(best_scores, workspace.keys, score, hypothesis, box)


@inline_kernel
def _extend_hypotheses(query: Query, photo: Photo, node: int, workspace: Workspace) -> None:
    """Compute the beam after `node` from the beam before it."""
    base_scores, best_scores, keys = workspace.scores[node], workspace.scores[node + 1], workspace.keys
    edge_count, edge_bound, missing_gain = 0, 0.0, query.node_missing[node]
    for edge in range(len(query.edges)):
        subject, object_ = query.edges[edge, 0], query.edges[edge, 1]
        if max(subject, object_) == node:
            workspace.back_edges[edge_count, 0] = edge
            workspace.back_edges[edge_count, 1] = min(subject, object_)
            edge_count += 1
            edge_bound += get_edge_bound(query, edge)
            missing_gain += query.edge_missing[edge]
    back_edges = workspace.back_edges[:edge_count]

    for rank in range(len(best_scores)):
        best_scores[rank], keys[rank] = -np.inf, -1
    for hypothesis in range(len(base_scores)):
        _insert_extension(best_scores, keys, base_scores[hypothesis] + missing_gain, hypothesis, MISSING)
    count = _shortlist_lane_maxima(photo.unary[node], len(photo.boxes), workspace)
    _score_shortlist(query, photo, node, back_edges, edge_bound, count, workspace)
    min_unary = _compute_min_gain(best_scores[-1], base_scores[0] + edge_bound)
    count = _shortlist_unvisited_boxes(min_unary, len(photo.boxes), workspace)
    _score_shortlist(query, photo, node, back_edges, edge_bound, count, workspace)

    for rank in range(len(best_scores)):
        if best_scores[rank] > -np.inf:
            parent = workspace.hypotheses[node, keys[rank] >> BOX_BITS]
            extension = workspace.hypotheses[node + 1, rank]
            for earlier_node in range(node):
                extension[earlier_node] = parent[earlier_node]
            extension[node] = np.int32(keys[rank])


@inline_kernel
def _fill_suffix_bounds(query: Query, photo: Photo, bounds: np.ndarray) -> None:
    """Set `bounds[n]` to an upper bound on the nodes from n onward and the edges incident to them."""
    node_count = len(query.node_missing)
    for node in range(node_count):
        bounds[node] = max(compute_max(photo.unary[node], len(photo.boxes)), query.node_missing[node])
    bounds[node_count] = 0.0
    for edge in range(len(query.edges)):
        bounds[max(query.edges[edge, 0], query.edges[edge, 1])] += get_edge_bound(query, edge)
    for node in range(node_count - 1, -1, -1):
        bounds[node] += bounds[node + 1]


@kernel
def _search_photo(batch: Batch, row: int, workspace: Workspace) -> tuple[float, float]:
    """Write the grounding of `row`. Return its score and an upper bound."""
    query, photo, threshold, grounding = unpack_row(batch, row)
    node_count, bounds = len(query.node_missing), workspace.suffix_bounds
    _fill_suffix_bounds(query, photo, bounds)
    for rank in range(workspace.scores.shape[1]):
        workspace.scores[0, rank] = -np.inf if rank else 0.0
    for node in range(node_count):
        if not bounds[node] > _compute_min_gain(threshold, workspace.scores[node, 0]):
            return -np.inf, bounds[0]
        _extend_hypotheses(query, photo, node, workspace)
    score = workspace.scores[node_count, 0]
    if score > -np.inf:
        for node in range(node_count):
            grounding[node] = workspace.hypotheses[node_count, 0, node]
    return score, bounds[0]


@jit
def search_photos(batch: Batch, workspace: Workspace) -> None:
    for row in batch.rows:
        if load_photo(batch, row):
            batch.results.scores[row], batch.results.bounds[row] = _search_photo(batch, row, workspace)
