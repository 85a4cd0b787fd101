"""AND/OR branch and bound: the best grounding of the relaxed problem, in which nodes may take any boxes.

The search is depth-first over the pseudo tree. Given a node's state, each child's subtree is solved
independently, and a state is pruned once its mini-bucket bound is no better than the best solution.

A subtree's optimum depends only on the states of its context, so it is memoized in a direct-mapped hash
table. Without evictions, the search is exponential in the treewidth and not in the height of the tree.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32, Int64

from sg_retrieval.core.jit import inline_kernel, kernel
from sg_retrieval.inference.problem import MISSING
from sg_retrieval.inference.simd import (
    LANES,
    Vector,
    compare_greater,
    find_first_lane,
    load,
    reduce_max,
    store,
)
from sg_retrieval.inference.solvers.batch import is_feasible
from sg_retrieval.inference.solvers.elimination import VIRTUAL_ROOT, PseudoTree
from sg_retrieval.inference.solvers.minibuckets import (
    VISITED,
    MiniBuckets,
    Tables,
    get_box,
    get_row_block,
    tighten_belief,
)

# A state's bound must exceed the best score by this much, so that rounding does not reopen ties.
MIN_IMPROVEMENT = 2e-6
MEMO_SLOT_BITS = 15
# A node and the states of its context are packed into one int64 key, so larger contexts are not memoized.
KEY_FIELD_BITS, MAX_CONTEXT_SIZE = 15, 3
NO_KEY = -1

_FRAME = np.dtype(
    [
        ("target", float),  # The score that the subtree must exceed: the parent's threshold, then its best.
        ("solved", bool),  # Whether a solution has exceeded the parent's threshold.
        ("initial_bound", float),  # The subtree's contribution to its parent's `bound`.
        ("bound", float),  # The bound given the current state. It is exact once all children are solved.
        ("bypass", float),  # The sum of the messages from the node's descendants to its ancestors.
        ("offset_bound", float),  # An upper bound on everything except the node's belief.
        ("block", np.int64),  # The current block of ranked states.
        ("key", np.int64),  # The memo key under which to store the result.
    ],
    align=True,
)
_MEMO_ENTRY = np.dtype(
    [
        ("key", np.int64),
        ("generation", np.int64),  # Entries of earlier generations are invalid.
        ("score", float),
        ("solved", bool),  # If False, `score` is only an upper bound.
    ],
    align=True,
)


class Memo(NamedTuple):
    entries: np.ndarray
    states: Int32[np.ndarray, "slots nodes"]
    """The best states of each solved entry's subtree."""
    generation: Int64[np.ndarray, " 1"]
    """Incremented by each search."""


class SearchStack(NamedTuple):
    """A node is on the search path at most once, so the stack has one frame per node."""

    frames: np.ndarray
    frontiers: Float32[np.ndarray, "nodes lanes"]
    """The bound of each unvisited state in the current block."""
    states: Int32[np.ndarray, " nodes"]
    """The states of the current path and the solved subtrees. After the search, the solution."""
    greedy_states: Int32[np.ndarray, " nodes"]
    """The states that `decode_greedily` chooses."""
    best_states: Int32[np.ndarray, "nodes nodes"]
    """The best solution of each node's subtree."""
    memo: Memo


def allocate_search_stack(node_count: int) -> SearchStack:
    slot_count = 1 << MEMO_SLOT_BITS
    return SearchStack(
        frames=np.empty(node_count + 1, _FRAME),
        frontiers=np.empty((node_count, LANES), np.float32),
        states=np.empty(node_count, np.int32),
        greedy_states=np.empty(node_count, np.int32),
        best_states=np.empty((node_count, node_count), np.int32),
        memo=Memo(
            entries=np.zeros(slot_count, _MEMO_ENTRY),
            states=np.empty((slot_count, node_count), np.int32),
            generation=np.zeros(1, np.int64),
        ),
    )


@inline_kernel
def _compute_memo_key(tree: PseudoTree, states: np.ndarray, node: int) -> int:
    """Return NO_KEY if the context cannot recur, because it contains the parent and the parent's context."""
    offsets, parent = tree.context_offsets, tree.parents[node]
    context_size = offsets[node + 1] - offsets[node]
    if not 0 < context_size <= min(MAX_CONTEXT_SIZE, offsets[parent + 1] - offsets[parent]):
        return NO_KEY
    key, used_bits = 0, node
    for member in tree.contexts[offsets[node] : offsets[node + 1]]:
        key = key << KEY_FIELD_BITS | states[member]
        used_bits |= states[member]
    return NO_KEY if used_bits >> KEY_FIELD_BITS else key << KEY_FIELD_BITS | node


@inline_kernel
def _hash_key(key: int) -> int:
    """Return the memo slot of `key`, by Fibonacci hashing."""
    return int(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - MEMO_SLOT_BITS))


@inline_kernel
def _copy_subtree(tree: PseudoTree, node: int, source: np.ndarray, destination: np.ndarray) -> None:
    for member in range(node, tree.subtree_ends[node]):
        destination[member] = source[member]


@inline_kernel
def _read_memo(tree: PseudoTree, stack: SearchStack, node: int) -> None:
    """If the memo decides the subtree of `node`, set its new frame to the state of a completed search."""
    frame, memo = stack.frames[node], stack.memo
    frame["key"] = key = _compute_memo_key(tree, stack.states, node)
    if key == NO_KEY:
        return
    entry = memo.entries[_hash_key(key)]
    improves = entry["score"] > frame["target"]
    if (
        entry["key"] == key
        and entry["generation"] == memo.generation[0]
        and (entry["solved"] or not improves)
    ):
        frame["key"], frame["offset_bound"] = NO_KEY, -np.inf
        if improves:
            frame["target"], frame["solved"] = entry["score"], True
            _copy_subtree(tree, node, memo.states[_hash_key(key)], stack.best_states[node])


@inline_kernel
def _write_memo(tree: PseudoTree, stack: SearchStack, node: int) -> None:
    frame, memo = stack.frames[node], stack.memo
    if frame["key"] != NO_KEY:
        slot = _hash_key(frame["key"])
        entry = memo.entries[slot]
        entry["key"], entry["generation"] = frame["key"], memo.generation[0]
        entry["score"], entry["solved"] = frame["target"], frame["solved"]
        if frame["solved"]:
            _copy_subtree(tree, node, stack.best_states[node], memo.states[slot])


@inline_kernel
def _score_block(tables: Tables, buckets: MiniBuckets, states: np.ndarray, node: int, block: int) -> Vector:
    """Return the beliefs of one `block` of `node`, plus its pair scores given the ancestors' `states`."""
    tree, totals = tables.tree, load(buckets.ranked_beliefs[node], block * LANES)
    for pair in range(tree.pair_offsets[node], tree.pair_offsets[node + 1]):
        totals += get_row_block(tables, pair, states[tree.ancestors[pair]], block)
    return totals


@inline_kernel
def _sum_pair_bounds(tree: PseudoTree, buckets: MiniBuckets, node: int) -> float:
    """Return an upper bound on the pairs between `node` and its ancestors."""
    total = 0.0
    for pair in range(tree.pair_offsets[node], tree.pair_offsets[node + 1]):
        total += buckets.pair_bounds[pair]
    return total


@inline_kernel
def _sum_outgoing_messages(
    tree: PseudoTree, buckets: MiniBuckets, states: np.ndarray, node: int, first_sender: int
) -> float:
    """Sum the messages to the ancestors of `node` from its subtree, starting at `first_sender`."""
    total = 0.0
    for pair in range(tree.pair_offsets[first_sender], tree.pair_offsets[tree.subtree_ends[node]]):
        if tree.ancestors[pair] < node:
            total += buckets.messages[pair, states[tree.ancestors[pair]]]
    return total


@inline_kernel
def _pop_best_lane(frontier: np.ndarray) -> tuple[int, float]:
    """Return the index and the value of the maximum of `frontier`, and replace it with -inf."""
    values = load(frontier, 0)
    value = reduce_max(values)
    lane = find_first_lane(~compare_greater(value, values))
    frontier[lane] = -np.inf
    return lane, value


@inline_kernel
def _push_frame(tree: PseudoTree, buckets: MiniBuckets, stack: SearchStack, node: int) -> None:
    frame, parent_frame = stack.frames[node], stack.frames[tree.parents[node]]
    if tree.parents[node] == VIRTUAL_ROOT:
        frame["initial_bound"] = buckets.suffix_maxima[node, 0]
    else:
        frame["initial_bound"] = _sum_outgoing_messages(tree, buckets, stack.states, node, node)
    frame["target"] = parent_frame["target"] - (parent_frame["bound"] - frame["initial_bound"])
    frame["solved"], frame["block"] = False, -1
    frame["bypass"] = _sum_outgoing_messages(tree, buckets, stack.states, node, node + 1)
    frame["offset_bound"] = frame["bypass"] + _sum_pair_bounds(tree, buckets, node)
    store(stack.frontiers[node], 0, -np.inf)


@inline_kernel
def _advance_state(tables: Tables, buckets: MiniBuckets, stack: SearchStack, node: int) -> bool:
    """Assign `node` its next state whose bound exceeds its target. Return False if there is none."""
    frame = stack.frames[node]
    target = frame["target"] + MIN_IMPROVEMENT
    while True:
        lane, value = _pop_best_lane(stack.frontiers[node])
        if value + frame["bypass"] > target:
            rank = frame["block"] * LANES + lane
            state = stack.states[node] = tables.cache.ranked_states[node, rank]
            offset = value + frame["bypass"] - buckets.ranked_beliefs[node, rank]
            frame["bound"] = offset + tighten_belief(tables, buckets, node, state, target - offset)
            if frame["bound"] > target:
                return True
        else:
            frame["block"] += 1
            if not buckets.suffix_maxima[node, frame["block"]] + frame["offset_bound"] > target:
                return False
            frontier = _score_block(tables, buckets, stack.states, node, frame["block"])
            store(stack.frontiers[node], 0, frontier)


@kernel
def search_tree(
    tables: Tables, buckets: MiniBuckets, stack: SearchStack, bound: float, threshold: float, budget: int
) -> float:
    """Write the best solution to `stack.states` and return its score, or `threshold` if none exceeds that.

    `bound` is the result of `run_upward_pass`. After reading `budget` scores, the search stops backtracking
    and completes its solution greedily.
    """
    tree, frames, states = tables.tree, stack.frames, stack.states
    frames[VIRTUAL_ROOT]["target"], frames[VIRTUAL_ROOT]["bound"] = threshold, bound
    stack.memo.generation[0] += 1
    node, child, is_viable = VIRTUAL_ROOT, 0, True
    while True:
        frame = frames[node]
        if is_viable and child < tree.subtree_ends[node]:
            node = child
            _push_frame(tree, buckets, stack, node)
            _read_memo(tree, stack, node)
            frame = frames[node]
        elif node == VIRTUAL_ROOT:
            return frame["bound"] if is_viable else threshold
        elif is_viable:
            frame["target"], frame["solved"] = frame["bound"], True
            _copy_subtree(tree, node, states, stack.best_states[node])

        can_continue = tables.cache.counters[VISITED] <= budget or frame["target"] == -np.inf
        if can_continue and _advance_state(tables, buckets, stack, node):
            child, is_viable = node + 1, True
        else:
            _write_memo(tree, stack, node)
            child, is_viable = tree.subtree_ends[node], frame["solved"]
            if is_viable:
                _copy_subtree(tree, node, stack.best_states[node], states)
                frames[tree.parents[node]]["bound"] += frame["target"] - frame["initial_bound"]
            node = tree.parents[node]


@kernel
def decode_greedily(tables: Tables, buckets: MiniBuckets, stack: SearchStack, grounding: np.ndarray) -> bool:
    """Fill `grounding` in tree order with each node's best feasible box. Return False if a node has none."""
    query, tree, boxes, cache = tables
    grounding.fill(MISSING)
    for node, query_node in enumerate(tree.nodes):
        best, block, pair_bound = -np.inf, 0, _sum_pair_bounds(tree, buckets, node)
        while buckets.suffix_maxima[node, block] + pair_bound > best:
            store(stack.frontiers[node], 0, _score_block(tables, buckets, stack.greedy_states, node, block))
            lane, value = _pop_best_lane(stack.frontiers[node])
            while value > best:
                state = cache.ranked_states[node, block * LANES + lane]
                if is_feasible(query, boxes, grounding, query_node, get_box(state, boxes)):
                    best, stack.greedy_states[node] = value, state
                lane, value = _pop_best_lane(stack.frontiers[node])
            block += 1
        if best == -np.inf:
            return False
        grounding[query_node] = get_box(stack.greedy_states[node], boxes)
    return True
