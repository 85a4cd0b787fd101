"""Mini-bucket elimination over lazily computed pair tables: an upper bound for every subtree.

A node's states are the photo's boxes followed by MISSING. Its belief is its unary score plus its descendants'
messages, and is split equally among its pairs. A pair's message is the maximum of that fraction plus the
pair's score, for each state of the ancestor. On a forest this is exact dynamic programming.

Messages start from the edges' upper bounds, and are tightened only for states with high beliefs. A table row
holds a pair's scores for one state of the ancestor and the descendant's states by descending belief. Rows are
computed one block of LANES states at a time, and most need only their first blocks.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32, Int64, UInt32

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.jit import inline_kernel, kernel
from sg_retrieval.inference.factors.pairwise import add_edge_scores, get_edge_bound
from sg_retrieval.inference.problem import MISSING, TOLERANCE, Query
from sg_retrieval.inference.simd import (
    LANES,
    Vector,
    compare_greater,
    find_first_lane,
    load,
    multiply_add,
    pad_to_lanes,
    reduce_max,
    store,
)
from sg_retrieval.inference.solvers.batch import Photo, compute_max
from sg_retrieval.inference.solvers.elimination import PseudoTree

MAX_TABLE_BYTES = 2**31
# States are ranked by an approximate counting sort, because their order affects only speed.
BIN_COUNT, BINS_PER_NAT = 128, 16
# Indices into `TableCache.counters`: the scores in the pool, and the scores read (see `Inference.budget`).
STORED, VISITED = range(2)
# Each pair adds min(MARGIN_PER_SLACK * slack, MAX_MARGIN) nats to its descendant's `MiniBuckets.margins`.
MARGIN_PER_SLACK, MAX_MARGIN = 3.0, 2.5


class TableCache(NamedTuple):
    """The ranked states of each node, and the blocks of the pair tables that have been computed."""

    ranked_states: Int32[np.ndarray, "nodes capacity"]
    state_counts: Int64[np.ndarray, " nodes"]
    columns: Float32[np.ndarray, "nodes blocks fields lanes"]
    """The boxes of `ranked_states`."""
    missing_lanes: Int64[np.ndarray, "nodes blocks"]
    """The lane of MISSING in each block, or -1."""
    column_block_counts: Int64[np.ndarray, " nodes"]
    """The number of valid blocks of `columns`."""
    row_block_counts: Int32[np.ndarray, "pairs capacity"]
    """The number of computed blocks of each row."""
    block_offsets: Int64[np.ndarray, "blocks pairs capacity"]
    """The index of each computed block in `pool`."""
    pool: Float32[np.ndarray, " scores"]
    counters: Int64[np.ndarray, " 2"]
    sort_buffer: UInt32[np.ndarray, "3 length"]


class Tables(NamedTuple):
    """The pair tables of one photo."""

    query: Query
    tree: PseudoTree
    boxes: Float32[np.ndarray, "boxes fields"]
    cache: TableCache


class MiniBuckets(NamedTuple):
    """Beliefs and messages. Nodes are in pseudo tree order."""

    unary: Float32[np.ndarray, "nodes capacity"]
    """Indexed by state, and padded with -inf."""
    beliefs: Float32[np.ndarray, "nodes capacity"]
    """Indexed by state."""
    ranked_beliefs: Float32[np.ndarray, "nodes capacity"]
    """The beliefs at the time of the upward pass, in the order of `TableCache.ranked_states`."""
    suffix_maxima: Float32[np.ndarray, "nodes blocks+1"]
    """The maximum of `ranked_beliefs` from each block onward."""
    messages: Float32[np.ndarray, "pairs capacity"]
    """Indexed by the ancestor's state."""
    pair_bounds: Float32[np.ndarray, " pairs"]
    fractions: Float32[np.ndarray, " pairs"]
    """The fraction of the descendant's belief that each pair receives."""
    margins: Float32[np.ndarray, " nodes"]
    """Beliefs within this distance of the node's maximum are tightened. It affects only speed."""
    partial_maxima: Float32[np.ndarray, " pairs"]
    """The buffer of `tighten_belief`."""


def allocate_tables(table_count: int, capacity: int) -> Float32[np.ndarray, "tables capacity capacity"]:
    """Reserve virtual memory for `table_count` tables. Only the pages that are written become resident."""
    if (byte_count := 4 * table_count * capacity**2) > MAX_TABLE_BYTES:
        raise InputError(
            f"This solver needs {byte_count / 2**30:.1f} GiB for {table_count:,} tables of box pairs, and "
            f"the limit is {MAX_TABLE_BYTES / 2**30:.0f} GiB. Use the beam solver, or fewer boxes per photo."
        )
    return np.empty((table_count, capacity, capacity), np.float32)


def allocate_table_cache(tree: PseudoTree, capacity: int, field_count: int) -> TableCache:
    node_count, pair_count, block_count = len(tree.nodes), len(tree.ancestors), capacity // LANES
    return TableCache(
        pool=allocate_tables(pair_count, capacity).reshape(-1),
        ranked_states=np.empty((node_count, capacity), np.int32),
        state_counts=np.empty(node_count, np.int64),
        columns=np.ones((node_count, block_count, field_count, LANES), np.float32),
        missing_lanes=np.empty((node_count, block_count), np.int64),
        column_block_counts=np.empty(node_count, np.int64),
        row_block_counts=np.empty((pair_count, capacity), np.int32),
        block_offsets=np.empty((block_count, pair_count, capacity), np.int64),
        counters=np.zeros(2, np.int64),
        sort_buffer=np.empty((3, max(capacity, BIN_COUNT + 1)), np.uint32),
    )


def allocate_minibuckets(tree: PseudoTree, capacity: int) -> MiniBuckets:
    node_count, pair_count = len(tree.nodes), len(tree.ancestors)
    return MiniBuckets(
        unary=np.empty((node_count, capacity), np.float32),
        beliefs=np.empty((node_count, capacity), np.float32),
        ranked_beliefs=np.empty((node_count, capacity), np.float32),
        suffix_maxima=np.empty((node_count, capacity // LANES + 1), np.float32),
        messages=np.empty((pair_count, capacity), np.float32),
        pair_bounds=np.empty(pair_count, np.float32),
        fractions=(1 / np.diff(tree.pair_offsets)[tree.descendants]).astype(np.float32),
        margins=np.empty(node_count, np.float32),
        partial_maxima=np.empty(pair_count, np.float32),
    )


@inline_kernel
def get_box(state: int, boxes: np.ndarray) -> int:
    """Convert `state` to an index into `boxes`, or to MISSING."""
    return state if state < len(boxes) else MISSING


@inline_kernel
def clear_cache(cache: TableCache) -> None:
    cache.row_block_counts.fill(0)
    cache.column_block_counts.fill(0)
    cache.counters.fill(0)


@kernel
def _rank_states(
    scores: np.ndarray, state_count: int, best: float, cutoff: float, buffer: np.ndarray, output: np.ndarray
) -> int:
    """Write the states whose `scores` exceed `cutoff` to `output`, best first. Return their count."""
    states, bins, bin_starts = buffer[0], buffer[1], buffer[2]
    for bin_index in range(BIN_COUNT + 1):
        bin_starts[bin_index] = 0
    count = 0
    for start in range(0, state_count, LANES):
        mask = compare_greater(load(scores, start), cutoff)
        while mask:
            state = np.uintp(start + find_first_lane(mask))
            mask &= mask - 1
            states[count] = state
            distance = (best - scores[state]) * BINS_PER_NAT
            bins[count] = min(distance, BIN_COUNT - 1.0) if distance > 0 else 0.0
            bin_starts[bins[count] + np.uint32(1)] += 1
            count += 1
    for bin_index in range(BIN_COUNT):
        bin_starts[bin_index + 1] += bin_starts[bin_index]
    for index in range(count):
        output[bin_starts[bins[index]]] = states[index]
        bin_starts[bins[index]] += 1
    return count


@inline_kernel
def _gather_block(boxes: np.ndarray, cache: TableCache, node: int, block: int) -> None:
    cache.missing_lanes[node, block] = -1
    for lane in range(min(LANES, cache.state_counts[node] - block * LANES)):
        state = cache.ranked_states[node, block * LANES + lane]
        if state == len(boxes):
            cache.missing_lanes[node, block] = lane
        else:
            for field in range(boxes.shape[1]):
                cache.columns[node, block, field, lane] = boxes[state, field]
    cache.column_block_counts[node] += 1


@inline_kernel
def get_row_block(tables: Tables, pair: int, state: int, block: int) -> Vector:
    """Return `block` of the row of `pair` for the ancestor's `state`. Request a row's blocks in order."""
    query, tree, boxes, cache = tables
    cache.counters[VISITED] += LANES
    if block < cache.row_block_counts[pair, state]:
        return load(cache.pool, cache.block_offsets[block, pair, state])
    descendant = tree.descendants[pair]
    if block == cache.column_block_counts[descendant]:
        _gather_block(boxes, cache, descendant, block)
    offset = cache.block_offsets[block, pair, state] = cache.counters[STORED]
    cache.counters[STORED] += LANES
    cache.row_block_counts[pair, state] += 1
    scores, missing_score = cache.pool[offset:], np.float32(0)
    store(scores, 0, 0.0)
    for edge in tree.edges[tree.edge_offsets[pair] : tree.edge_offsets[pair + 1]]:
        missing_score += query.edge_missing[edge]
        if state < len(boxes):
            is_subject = query.edges[edge, 1] == tree.nodes[descendant]
            columns = cache.columns[descendant, block]
            add_edge_scores(query, edge, boxes[state], is_subject, columns, LANES, scores)
    if state == len(boxes):
        store(scores, 0, missing_score)
    elif cache.missing_lanes[descendant, block] >= 0:
        scores[cache.missing_lanes[descendant, block]] = missing_score
    return load(scores, 0)


@kernel
def initialize_buckets(tables: Tables, buckets: MiniBuckets, photo: Photo) -> None:
    """Load the unary scores of `photo`, and compute `buckets.pair_bounds` and `buckets.margins`."""
    query, tree, boxes, cache = tables
    for node, query_node in enumerate(tree.nodes):
        for start in range(0, len(boxes) + 1, LANES):
            store(buckets.unary[node], start, load(photo.unary[query_node], start))
        buckets.unary[node, len(boxes)] = query.node_missing[query_node]
        # One block of evenly spaced states is the sample from which slack is estimated.
        for rank in range(LANES):
            cache.ranked_states[node, rank] = rank * len(boxes) // LANES
        cache.state_counts[node], buckets.margins[node] = LANES, 0
    clear_cache(cache)
    for pair, descendant in enumerate(tree.descendants):
        buckets.pair_bounds[pair] = 0
        for edge in tree.edges[tree.edge_offsets[pair] : tree.edge_offsets[pair + 1]]:
            buckets.pair_bounds[pair] += get_edge_bound(query, edge)
        # The looser a pair's bound is, the more of the descendant's states its messages depend on.
        slack = buckets.pair_bounds[pair] - reduce_max(get_row_block(tables, pair, max(len(boxes) - 1, 0), 0))
        buckets.margins[descendant] += min(MARGIN_PER_SLACK * slack, MAX_MARGIN)
    clear_cache(cache)


@inline_kernel
def compute_suffix_bound(tree: PseudoTree, buckets: MiniBuckets, pair: int, block: int) -> float:
    """Return an upper bound on `compute_message_terms` for `block` and all later blocks."""
    max_belief = buckets.suffix_maxima[tree.descendants[pair], block]
    return max_belief * buckets.fractions[pair] + buckets.pair_bounds[pair]


@inline_kernel
def compute_message_terms(tables: Tables, buckets: MiniBuckets, pair: int, state: int, block: int) -> Vector:
    """Return one `block` of the values whose maximum is the message of `pair` to the ancestor's `state`."""
    beliefs = load(buckets.ranked_beliefs[tables.tree.descendants[pair]], block * LANES)
    return multiply_add(beliefs, buckets.fractions[pair], get_row_block(tables, pair, state, block))


@inline_kernel
def tighten_belief(tables: Tables, buckets: MiniBuckets, node: int, state: int, cutoff: float) -> float:
    """Tighten the messages to `state` until they are exact or its belief is at most `cutoff`. Return it."""
    tree = tables.tree
    incoming = tree.incoming[tree.incoming_offsets[node] : tree.incoming_offsets[node + 1]]
    belief = np.float64(buckets.beliefs[node, state])
    block, is_loose = 0, True
    # A row's first blocks tighten its message most, so pairs are processed round-robin.
    while is_loose:
        is_loose = False
        for pair in incoming:
            if belief <= cutoff:
                break
            lower = buckets.partial_maxima[pair] if block else np.float32(-np.inf)
            message = buckets.messages[pair, state]
            if lower < message:
                lower = max(reduce_max(compute_message_terms(tables, buckets, pair, state, block)), lower)
                upper = min(max(lower, compute_suffix_bound(tree, buckets, pair, block + 1)), message)
                buckets.partial_maxima[pair], buckets.messages[pair, state] = lower, upper
                belief -= message - upper
                is_loose = is_loose or bool(lower < upper)
        block += 1
    buckets.beliefs[node, state] = belief
    return belief


@inline_kernel
def _store_ranked_beliefs(cache: TableCache, buckets: MiniBuckets, node: int) -> None:
    count = cache.state_counts[node]
    ranked_beliefs, maxima = buckets.ranked_beliefs[node], buckets.suffix_maxima[node]
    for rank in range(count):
        ranked_beliefs[rank] = buckets.beliefs[node, np.uintp(cache.ranked_states[node, rank])]
    store(ranked_beliefs, count, -np.inf)
    block_count = pad_to_lanes(count) // LANES
    maxima[block_count] = -np.inf
    for block in range(block_count - 1, -1, -1):
        maxima[block] = max(reduce_max(load(ranked_beliefs, block * LANES)), maxima[block + 1])


@kernel
def run_upward_pass(
    tables: Tables, buckets: MiniBuckets, threshold: float, gap: float, is_first_pass: bool
) -> float:
    """Return an upper bound on the best grounding, stopping early once it is at most `threshold`.

    Beliefs within `gap` of a node's maximum become exact. A photo's first pass ranks the states and drops
    those that cannot exceed `threshold`. Later passes keep that order and reuse the cached rows, even if
    `buckets.unary` has changed.
    """
    tree, cache, maxima = tables.tree, tables.cache, buckets.suffix_maxima
    node_count, state_count, counts = len(tree.nodes), len(tables.boxes) + 1, cache.state_counts
    cache.counters[VISITED] += node_count * state_count
    bound = 0.0
    for node in range(node_count):
        maxima[node, 0] = compute_max(buckets.unary[node], state_count)
        bound += maxima[node, 0]
    for pair in range(len(tree.ancestors)):
        bound += buckets.pair_bounds[pair]

    for node in range(node_count - 1, -1, -1):
        if bound <= threshold:
            break
        beliefs, states = buckets.beliefs[node], cache.ranked_states[node]
        incoming = tree.incoming[tree.incoming_offsets[node] : tree.incoming_offsets[node + 1]]
        message_sum = 0.0
        for pair in incoming:
            message = compute_suffix_bound(tree, buckets, pair, 0)
            message_sum += message
            for start in range(0, state_count, LANES):
                store(buckets.messages[pair], start, message)
        for start in range(0, state_count, LANES):
            store(beliefs, start, load(buckets.unary[node], start) + message_sum)
        belief_bound = maxima[node, 0] + message_sum
        cutoff = belief_bound - (bound - threshold) - TOLERANCE
        if is_first_pass:
            counts[node] = _rank_states(beliefs, state_count, belief_bound, cutoff, cache.sort_buffer, states)
        if len(incoming):
            margin = gap + buckets.margins[node]
            best = -np.inf
            for state in states[: counts[node]]:
                state_cutoff = max(best - margin, cutoff)
                if beliefs[state] > state_cutoff:
                    best = max(tighten_belief(tables, buckets, node, state, state_cutoff), best)
            if is_first_pass:
                counts[node] = _rank_states(beliefs, state_count, best, cutoff, cache.sort_buffer, states)
        _store_ranked_beliefs(cache, buckets, node)
        if maxima[node, 0] <= cutoff:
            return threshold
        bound -= belief_bound - maxima[node, 0]
    return bound
