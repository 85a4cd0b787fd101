"""Max-product belief propagation, and the LP relaxation by dual decomposition (MPLP).

Both first prune the states that the mini-bucket bounds exclude from the optimum. They differ only in the
message update. Max-product sends each node the whole max-marginal, which is exact on a tree. MPLP splits it
between the two endpoints, so that the sum of the nodes' maximum beliefs is always an upper bound.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64

from sg_retrieval.core.jit import inline_kernel, jit, kernel
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING, TOLERANCE, Query, compute_exclusion_matrix
from sg_retrieval.inference.simd import (
    LANES,
    compare_greater,
    find_first_lane,
    load,
    reduce_max,
    select_greater,
    splat,
    store,
)
from sg_retrieval.inference.solvers.and_or import SearchStack, allocate_search_stack, decode_greedily
from sg_retrieval.inference.solvers.batch import (
    Batch,
    Incumbent,
    allocate_incumbent,
    compute_max,
    has_conflict,
    is_feasible,
    load_photo,
    unpack_row,
    update_incumbent,
)
from sg_retrieval.inference.solvers.elimination import VIRTUAL_ROOT, PseudoTree, get_pseudo_tree
from sg_retrieval.inference.solvers.minibuckets import (
    MiniBuckets,
    TableCache,
    Tables,
    allocate_minibuckets,
    allocate_table_cache,
    allocate_tables,
    clear_cache,
    compute_message_terms,
    compute_suffix_bound,
    get_box,
    get_row_block,
    initialize_buckets,
    run_upward_pass,
)

# The columns of `FactorGraph.factors`.
FIRST, SECOND, PAIR, EXCLUSIVE = range(4)
# Scores are clipped to at most this far below their upper bound, because -inf would make messages NaN.
MAX_PENALTY = 1000.0
# Much larger than the rounding error of a sum of float32 regrets.
PRUNING_MARGIN = 1e-2


class FactorGraph(NamedTuple):
    """Nodes are in pseudo tree order, and states are indexed by rank in `TableCache.ranked_states`."""

    factors: Int64[np.ndarray, "factors 4"]
    """Two nodes (FIRST < SECOND), their pair or -1, and whether they are exclusive. Sorted by SECOND."""
    pair_tables: Float32[np.ndarray, "pairs capacity capacity"]
    """One row per state of the FIRST node. Factors without a pair use `conflict_rows` instead."""
    conflict_rows: Float32[np.ndarray, "nodes capacity capacity"]
    """The score of each state of a node, given the (unranked) state of any node that is exclusive with it."""
    has_conflict_row: Bool[np.ndarray, "nodes capacity"]
    conflict_score: Float32[np.ndarray, " 1"]
    messages: Float32[np.ndarray, "factors 2 capacity"]
    """To the FIRST and the SECOND node."""
    beliefs: Float32[np.ndarray, "nodes capacity"]
    cavities: Float32[np.ndarray, "2 capacity"]
    """The beliefs of the current factor's nodes without its messages."""
    max_marginals: Float32[np.ndarray, "2 capacity"]
    """For each state of one node, the maximum of the factor's score plus the other node's cavity."""
    buffer: Float32[np.ndarray, " capacity"]
    decoded_ranks: Int64[np.ndarray, " nodes"]


class Workspace(NamedTuple):
    tree: PseudoTree
    cache: TableCache
    buckets: MiniBuckets
    stack: SearchStack
    incumbent: Incumbent
    regrets: Float32[np.ndarray, "nodes+1 capacity"]
    graph: FactorGraph
    max_iterations: int
    is_dual: bool


def _list_factors(query: Query, tree: PseudoTree) -> Int64[np.ndarray, "factors 4"]:
    exclusive = np.tril(compute_exclusion_matrix(query)[np.ix_(tree.nodes, tree.nodes)])
    pairs = np.full(exclusive.shape, -1, np.int64)
    pairs[tree.descendants, tree.ancestors] = np.arange(len(tree.ancestors))
    second, first = np.nonzero(exclusive | (pairs >= 0))
    return np.column_stack([first, second, pairs[second, first], exclusive[second, first]]).copy(order="C")


def create_workspace(query: Query, capacity: int, field_count: int, options: Inference) -> Workspace:
    tree, node_count = get_pseudo_tree(query), len(query.node_missing)
    factors = _list_factors(query, tree)
    graph = FactorGraph(
        factors=factors,
        pair_tables=allocate_tables(len(tree.ancestors), capacity),
        conflict_rows=allocate_tables(node_count if factors[:, EXCLUSIVE].any() else 0, capacity),
        has_conflict_row=np.empty((node_count, capacity), bool),
        conflict_score=np.empty(1, np.float32),
        messages=np.empty((len(factors), 2, capacity), np.float32),
        beliefs=np.empty((node_count, capacity), np.float32),
        cavities=np.empty((2, capacity), np.float32),
        max_marginals=np.empty((2, capacity), np.float32),
        buffer=np.empty(capacity, np.float32),
        decoded_ranks=np.empty(node_count, np.int64),
    )
    return Workspace(
        tree=tree,
        cache=allocate_table_cache(tree, capacity, field_count),
        buckets=allocate_minibuckets(tree, capacity),
        stack=allocate_search_stack(node_count),
        incumbent=allocate_incumbent(node_count, field_count),
        regrets=np.empty((node_count + 1, capacity), np.float32),
        graph=graph,
        max_iterations=options.iterations,
        is_dual=options.solver == "dual",
    )


@kernel
def _prune_states(tables: Tables, buckets: MiniBuckets, gap: float, regrets: np.ndarray) -> None:
    """Remove from `ranked_states` every state whose groundings all score at least `gap` below the bound.

    A grounding scores the bound minus a sum of nonnegative regrets: one per root for missing its maximum
    belief, and one per pair for missing its message. `regrets` receives a lower bound for each state.
    """
    tree, states, counts = tables.tree, tables.cache.ranked_states, tables.cache.state_counts
    pair_regrets = regrets[-1]
    for node in range(len(tree.nodes)):
        node_regrets, count, is_root = regrets[node], counts[node], tree.parents[node] == VIRTUAL_ROOT
        for rank in range(count):
            regret = buckets.suffix_maxima[node, 0] - buckets.ranked_beliefs[node, rank]
            node_regrets[rank] = regret if is_root else 0
        for pair in range(tree.pair_offsets[node], tree.pair_offsets[node + 1]):
            ancestor = tree.ancestors[pair]
            pair_regrets.fill(np.inf)
            for rank in range(counts[ancestor]):
                state, block = states[ancestor, rank], 0
                offset = regrets[ancestor, rank] + buckets.messages[pair, state]
                while offset - compute_suffix_bound(tree, buckets, pair, block) < gap:
                    values = offset - compute_message_terms(tables, buckets, pair, state, block)
                    store(pair_regrets, block * LANES, min(values, load(pair_regrets, block * LANES)))
                    block += 1
            for rank in range(count):
                node_regrets[rank] = max(node_regrets[rank], pair_regrets[rank])
        counts[node] = 0
        for rank in range(count):
            if node_regrets[rank] < gap:
                node_regrets[counts[node]], states[node, counts[node]] = (
                    node_regrets[rank],
                    states[node, rank],
                )
                counts[node] += 1
    clear_cache(tables.cache)


@inline_kernel
def _fill_conflict_row(tables: Tables, graph: FactorGraph, node: int, other_state: int) -> None:
    """Compute `graph.conflict_rows[node, other_state]`, unless it is already valid."""
    query, _, boxes, cache = tables
    row = graph.conflict_rows[node, other_state]
    if not graph.has_conflict_row[node, other_state]:
        graph.has_conflict_row[node, other_state] = True
        for rank in range(cache.state_counts[node]):
            box = get_box(cache.ranked_states[node, rank], boxes)
            conflicts = has_conflict(boxes, get_box(other_state, boxes), box, query.max_overlap)
            row[rank] = graph.conflict_score[0] if conflicts else 0
        store(row, cache.state_counts[node], 0.0)


@kernel
def _initialize_graph(tables: Tables, buckets: MiniBuckets, graph: FactorGraph, penalty: float) -> None:
    """Fill the tables, clipping scores at `penalty` below their upper bound, which keeps bounds valid."""
    states, counts, factors = tables.cache.ranked_states, tables.cache.state_counts, graph.factors
    for node in range(len(counts)):
        for rank in range(counts[node]):
            graph.beliefs[node, rank] = buckets.unary[node, states[node, rank]]
        store(graph.beliefs[node], counts[node], -np.inf)
    graph.messages.fill(0)
    graph.has_conflict_row.fill(False)
    graph.conflict_score[0] = -penalty
    for factor in range(len(factors)):
        first, second, pair = factors[factor, FIRST], factors[factor, SECOND], factors[factor, PAIR]
        if pair < 0:
            continue
        min_score = buckets.pair_bounds[pair] - penalty
        for rank in range(counts[first]):
            state, row = states[first, rank], graph.pair_tables[pair, rank]
            for start in range(0, counts[second], LANES):
                scores = max(get_row_block(tables, pair, state, start // LANES), min_score)
                if factors[factor, EXCLUSIVE]:
                    _fill_conflict_row(tables, graph, second, state)
                    conflicts = load(graph.conflict_rows[second, state], start)
                    scores = select_greater(0.0, conflicts, min_score, scores)
                store(row, start, scores)


@inline_kernel
def _maximize_pair_factor(graph: FactorGraph, pair: int, first_count: int, second_count: int) -> None:
    """Fill both rows of `graph.max_marginals` from the table of `pair`."""
    cavities, first_output, second_output = graph.cavities, graph.max_marginals[0], graph.max_marginals[1]
    for rank in range(first_count):
        row, best = graph.pair_tables[pair, rank], splat(-np.inf)
        for start in range(0, second_count, LANES):
            scores = load(row, start)
            best = max(scores + load(cavities[SECOND], start), best)
            store(second_output, start, max(scores + cavities[FIRST, rank], load(second_output, start)))
        first_output[rank] = reduce_max(best)


@inline_kernel
def _maximize_exclusion_factor(tables: Tables, graph: FactorGraph, factor: int, endpoint: int) -> None:
    """Fill `graph.max_marginals[endpoint]` for a `factor` that has no pair.

    Its scores are at most 0, so the sender's states are visited by descending cavity until none can raise a
    maximum. Few boxes conflict with any one box, so this reads a few rows and not the whole table.
    """
    receiver, sender = graph.factors[factor, endpoint], graph.factors[factor, 1 - endpoint]
    receiver_count, sender_count = tables.cache.state_counts[receiver], tables.cache.state_counts[sender]
    output, unvisited = graph.max_marginals[endpoint], graph.buffer
    for start in range(0, sender_count, LANES):
        store(unvisited, start, load(graph.cavities[1 - endpoint], start))
    store(output, receiver_count, np.inf)
    for _ in range(sender_count):
        cavity, improvable_lanes, rank = compute_max(unvisited, sender_count), 0, 0
        for start in range(0, receiver_count, LANES):
            improvable_lanes |= compare_greater(cavity, load(output, start))
        if not improvable_lanes:
            break
        for start in range(0, sender_count, LANES):
            lane = find_first_lane(~compare_greater(cavity, load(unvisited, start)))
            if lane < LANES:
                rank = start + lane
                break
        unvisited[rank] = -np.inf
        state = tables.cache.ranked_states[sender, rank]
        _fill_conflict_row(tables, graph, receiver, state)
        row = graph.conflict_rows[receiver, state]
        for start in range(0, receiver_count, LANES):
            store(output, start, max(load(row, start) + cavity, load(output, start)))


@kernel
def _update_messages(tables: Tables, graph: FactorGraph, factor: int, is_dual: bool) -> float:
    """Update both messages of `factor` and its nodes' beliefs. Return the largest change in a message."""
    counts, nodes, messages = tables.cache.state_counts, graph.factors[factor], graph.messages[factor]
    for endpoint in (FIRST, SECOND):
        beliefs = graph.beliefs[nodes[endpoint]]
        for start in range(0, counts[nodes[endpoint]], LANES):
            store(graph.cavities[endpoint], start, load(beliefs, start) - load(messages[endpoint], start))
            store(graph.max_marginals[endpoint], start, -np.inf)
    if nodes[PAIR] >= 0:
        _maximize_pair_factor(graph, nodes[PAIR], counts[nodes[FIRST]], counts[nodes[SECOND]])
    else:
        for endpoint in (FIRST, SECOND):
            _maximize_exclusion_factor(tables, graph, factor, endpoint)

    max_change = splat(0.0)
    for endpoint in (FIRST, SECOND):
        node, max_marginals = nodes[endpoint], graph.max_marginals[endpoint]
        store(max_marginals, counts[node], -np.inf)
        normalizer = compute_max(max_marginals, counts[node])
        for start in range(0, counts[node], LANES):
            values, cavity = load(max_marginals, start), load(graph.cavities[endpoint], start)
            message = (values - cavity) * 0.5 if is_dual else values - normalizer
            # Padding lanes have a cavity of -inf, and keep a message of 0.
            message = select_greater(cavity, -np.inf, message, 0.0)
            change = message - load(messages[endpoint], start)
            max_change = max(max(change, 0.0 - change), max_change)
            store(messages[endpoint], start, message)
            store(graph.beliefs[node], start, cavity + message)
    return reduce_max(max_change)


@kernel
def _decode_beliefs(tables: Tables, graph: FactorGraph, grounding: np.ndarray) -> bool:
    """Fill `grounding` in tree order with each node's best feasible box. Return False if a node has none."""
    query, tree, boxes, cache = tables
    scores, factors, ranks, factor = graph.buffer, graph.factors, graph.decoded_ranks, 0
    grounding.fill(MISSING)
    for node, query_node in enumerate(tree.nodes):
        for start in range(0, cache.state_counts[node], LANES):
            store(scores, start, load(graph.beliefs[node], start))
        while factor < len(factors) and factors[factor, SECOND] == node:
            first, pair = factors[factor, FIRST], factors[factor, PAIR]
            if pair >= 0:
                row = graph.pair_tables[pair, ranks[first]]
            else:
                state = cache.ranked_states[first, ranks[first]]
                _fill_conflict_row(tables, graph, node, state)
                row = graph.conflict_rows[node, state]
            for start in range(0, cache.state_counts[node], LANES):
                cavity = load(scores, start) - load(graph.messages[factor, SECOND], start)
                store(scores, start, cavity + load(row, start))
            factor += 1
        best = -np.inf
        for rank in range(cache.state_counts[node]):
            box = get_box(cache.ranked_states[node, rank], boxes)
            if scores[rank] > best and is_feasible(query, boxes, grounding, query_node, box):
                best, ranks[node] = scores[rank], rank
        if best == -np.inf:
            return False
        grounding[query_node] = get_box(cache.ranked_states[node, ranks[node]], boxes)
    return True


@kernel
def _search_photo(batch: Batch, row: int, workspace: Workspace) -> tuple[float, float]:
    """Write the grounding of `row`. Return its score and an upper bound."""
    query, photo, threshold, grounding = unpack_row(batch, row)
    tables = Tables(query, workspace.tree, photo.boxes, workspace.cache)
    buckets, graph, incumbent = workspace.buckets, workspace.graph, workspace.incumbent
    counts, factor_count = workspace.cache.state_counts, len(graph.factors)
    initialize_buckets(tables, buckets, photo)
    # Pruning states by `threshold` would make the result depend on it.
    bound = run_upward_pass(tables, buckets, -np.inf, 0.0, True)
    if bound <= threshold:
        return -np.inf, bound
    greedy_score = -np.inf
    if decode_greedily(tables, buckets, workspace.stack, incumbent.candidate):
        greedy_score = update_incumbent(query, photo, incumbent, greedy_score, grounding)
    bound = run_upward_pass(tables, buckets, -np.inf, bound - greedy_score + PRUNING_MARGIN, False)
    _prune_states(tables, buckets, bound - greedy_score + PRUNING_MARGIN, workspace.regrets)
    # A grounding that incurs this penalty scores below the greedy one.
    penalty = 1 - greedy_score
    for node in range(len(counts)):
        penalty += compute_max(buckets.unary[node], len(photo.boxes) + 1)
    for pair_bound in buckets.pair_bounds:
        penalty += pair_bound
    _initialize_graph(tables, buckets, graph, min(penalty, MAX_PENALTY))

    best_score = -np.inf
    for _ in range(workspace.max_iterations):
        max_change = 0.0
        # Leaves to root and back, so that max-product converges in one iteration on a tree.
        for step in range(2 * factor_count):
            factor = factor_count - 1 - step if step < factor_count else step - factor_count
            max_change = max(max_change, _update_messages(tables, graph, factor, workspace.is_dual))
        if _decode_beliefs(tables, graph, incumbent.candidate):
            best_score = update_incumbent(query, photo, incumbent, best_score, grounding)
        if workspace.is_dual:
            bound = 0.0
            for node in range(len(counts)):
                bound += compute_max(graph.beliefs[node], counts[node])
        if max_change < TOLERANCE or bound - best_score < TOLERANCE / 2:
            break
    # If no iteration decoded a feasible grounding, `grounding` still holds the greedy one.
    return best_score if best_score > -np.inf else greedy_score, bound


@jit
def search_photos(batch: Batch, workspace: Workspace) -> None:
    for row in batch.rows:
        if load_photo(batch, row):
            batch.results.scores[row], batch.results.bounds[row] = _search_photo(batch, row, workspace)
