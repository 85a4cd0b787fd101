"""The exact solver: `and_or` plus Lagrangian relaxation and branching on conflicts between exclusive nodes.

A clique is a set of mutually conflicting boxes, of which a group's nodes can take at most one. Subtracting a
clique's multiplier from each node that takes it, and adding the multiplier once, lowers no feasible
grounding's score. So the relaxed optimum is an upper bound for any nonnegative multipliers. If updating them
leaves a conflict, the search branches: one conflicting node is either fixed to its box or forbidden from it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32, Int64

from sg_retrieval.core.jit import inline_kernel, jit, kernel
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING, TOLERANCE, Query
from sg_retrieval.inference.solvers.and_or import (
    SearchStack,
    allocate_search_stack,
    decode_greedily,
    search_tree,
)
from sg_retrieval.inference.solvers.batch import (
    Batch,
    Incumbent,
    Photo,
    allocate_incumbent,
    are_exclusive,
    has_conflict,
    is_feasible,
    load_photo,
    unpack_row,
    update_incumbent,
)
from sg_retrieval.inference.solvers.elimination import PseudoTree, get_pseudo_tree
from sg_retrieval.inference.solvers.minibuckets import (
    VISITED,
    MiniBuckets,
    TableCache,
    Tables,
    allocate_minibuckets,
    allocate_table_cache,
    get_box,
    initialize_buckets,
    run_upward_pass,
)

# A branch is closed when its bound is within this distance of the incumbent's score.
GAP_TOLERANCE = TOLERANCE / 2
# The number of subgradient steps before the first branching, and before each later one.
ROOT_STEP_COUNT, BRANCH_STEP_COUNT = 10, 3
ALLOWED = np.iinfo(np.int32).max
# The clique index of states that are in no clique. Its multiplier is always 0.
NO_CLIQUE = 0


class LagrangeMultipliers(NamedTuple):
    groups: Int64[np.ndarray, " nodes"]
    """The first node of each node's group, or -1 if the node is exclusive with no other."""
    cliques: Int32[np.ndarray, "nodes capacity"]
    """The clique of each state, indexed by group."""
    initialized: Bool[np.ndarray, " nodes"]
    """Whether `_initialize_multipliers` has run, indexed by group."""
    seed_boxes: Int64[np.ndarray, " cliques"]
    values: Float32[np.ndarray, " cliques"]
    usage_counts: Int64[np.ndarray, " cliques"]
    """The number of nodes that the relaxed solution assigns to each clique."""
    clique_count: Int64[np.ndarray, " 1"]
    member_buffer: Int32[np.ndarray, " capacity"]


class Workspace(NamedTuple):
    tree: PseudoTree
    cache: TableCache
    buckets: MiniBuckets
    stack: SearchStack
    multipliers: LagrangeMultipliers
    incumbent: Incumbent
    forbidden_depths: Int32[np.ndarray, "nodes capacity"]
    """The branching depth at which each state was forbidden, or ALLOWED."""
    decisions: Int64[np.ndarray, "nodes 2"]
    """The node and the box that were fixed at each depth."""
    budget: int


def create_workspace(query: Query, capacity: int, field_count: int, options: Inference) -> Workspace:
    tree, node_count = get_pseudo_tree(query), len(query.node_missing)
    max_clique_count = node_count * capacity + 1
    return Workspace(
        tree=tree,
        cache=allocate_table_cache(tree, capacity, field_count),
        buckets=allocate_minibuckets(tree, capacity),
        stack=allocate_search_stack(node_count),
        multipliers=LagrangeMultipliers(
            groups=np.empty(node_count, np.int64),
            cliques=np.empty((node_count, capacity), np.int32),
            initialized=np.empty(node_count, bool),
            seed_boxes=np.empty(max_clique_count, np.int64),
            values=np.empty(max_clique_count, np.float32),
            usage_counts=np.empty(max_clique_count, np.int64),
            clique_count=np.empty(1, np.int64),
            member_buffer=np.empty(capacity, np.int32),
        ),
        incumbent=allocate_incumbent(node_count, field_count),
        forbidden_depths=np.empty((node_count, capacity), np.int32),
        decisions=np.empty((node_count, 2), np.int64),
        budget=options.budget,
    )


@inline_kernel
def _reset_multipliers(tables: Tables, multipliers: LagrangeMultipliers) -> None:
    query_nodes, groups = tables.tree.nodes, multipliers.groups
    groups.fill(-1)
    multipliers.initialized.fill(False)
    for node in range(len(query_nodes)):
        for other in range(node):
            if groups[node] < 0 and are_exclusive(tables.query, query_nodes[node], query_nodes[other]):
                groups[node] = groups[other] = other
                multipliers.cliques[other].fill(NO_CLIQUE)
    multipliers.clique_count[0], multipliers.values[NO_CLIQUE] = 1, 0


@inline_kernel
def _has_multipliers(multipliers: LagrangeMultipliers, node: int) -> bool:
    """A group has no multipliers until two of its nodes conflict."""
    return multipliers.groups[node] >= 0 and multipliers.initialized[multipliers.groups[node]]


@kernel
def _create_clique(tables: Tables, multipliers: LagrangeMultipliers, node: int, seed_box: int) -> None:
    """Grow a clique greedily from `seed_box`, over the boxes in no clique, in the rank order of `node`."""
    query, _, boxes, cache = tables
    cliques, members = multipliers.cliques[multipliers.groups[node]], multipliers.member_buffer
    clique = multipliers.clique_count[0]
    multipliers.clique_count[0] += 1
    cliques[seed_box], multipliers.values[clique], multipliers.usage_counts[clique] = clique, 0, 0
    multipliers.seed_boxes[clique] = members[0] = seed_box
    size = 1
    for box in cache.ranked_states[node][: cache.state_counts[node]]:
        is_member = box < len(boxes) and cliques[box] == NO_CLIQUE
        for member in members[:size]:
            is_member = is_member and has_conflict(boxes, box, member, query.max_overlap)
        if is_member:
            cliques[box], members[size] = clique, box
            size += 1


@inline_kernel
def _find_best_free_state(unary: np.ndarray, cliques: np.ndarray) -> int:
    """Return the state in no clique that maximizes `unary`, whose last state is MISSING."""
    best = len(unary) - 1
    for state in range(best):
        if cliques[state] == NO_CLIQUE and unary[state] > unary[best]:
            best = state
    return best


@kernel
def _initialize_multipliers(
    tables: Tables, multipliers: LagrangeMultipliers, unary: np.ndarray, node: int
) -> None:
    """Create one clique per member of the group of `node`, around its best boxes.

    Each multiplier is the clique's minimum advantage, over the group's nodes, on the best remaining state.
    That is optimal for nodes with equal scores, for which subgradient steps would oscillate.
    """
    group, state_count = multipliers.groups[node], len(tables.boxes) + 1
    cliques, first_clique = multipliers.cliques[group], multipliers.clique_count[0]
    multipliers.initialized[group] = True
    for member in range(len(unary)):
        seed_box = _find_best_free_state(unary[node][:state_count], cliques)
        if multipliers.groups[member] == group and seed_box < len(tables.boxes):
            _create_clique(tables, multipliers, node, seed_box)
    fallback = _find_best_free_state(unary[node][:state_count], cliques)
    for clique in range(first_clique, multipliers.clique_count[0]):
        advantage, box = np.inf, multipliers.seed_boxes[clique]
        for member in range(len(unary)):
            if multipliers.groups[member] == group:
                advantage = min(advantage, unary[member, box] - unary[member, fallback])
        multipliers.values[clique] = advantage if 0 < advantage < np.inf else 0


@inline_kernel
def _count_clique_usage(tables: Tables, multipliers: LagrangeMultipliers, states: np.ndarray) -> float:
    """Count the nodes that `states` assigns to each clique. Return the multiplier sum of unused cliques."""
    multipliers.usage_counts[: multipliers.clique_count[0]].fill(0)
    for node, group in enumerate(multipliers.groups):
        if _has_multipliers(multipliers, node) and states[node] < len(tables.boxes):
            if multipliers.cliques[group, states[node]] == NO_CLIQUE:
                _create_clique(tables, multipliers, node, states[node])
            multipliers.usage_counts[multipliers.cliques[group, states[node]]] += 1
    unused_sum = 0.0
    for clique in range(1, multipliers.clique_count[0]):
        if multipliers.usage_counts[clique] == 0:
            unused_sum += multipliers.values[clique]
    return unused_sum


@inline_kernel
def _update_multipliers(multipliers: LagrangeMultipliers, gap: float) -> bool:
    """Take a subgradient step with Polyak's step size for `gap`. Return False if the subgradient is 0."""
    values, usage_counts = multipliers.values, multipliers.usage_counts
    squared_norm = 0
    for clique in range(1, multipliers.clique_count[0]):
        if usage_counts[clique] > 0 or values[clique] > 0:
            squared_norm += (usage_counts[clique] - 1) ** 2
    if squared_norm == 0:
        return False
    for clique in range(1, multipliers.clique_count[0]):
        values[clique] = max(values[clique] + (usage_counts[clique] - 1) * gap / squared_norm, 0.0)
    return True


@inline_kernel
def _zero_unused_multipliers(multipliers: LagrangeMultipliers) -> None:
    for clique in range(1, multipliers.clique_count[0]):
        if multipliers.usage_counts[clique] == 0:
            multipliers.values[clique] = 0


@inline_kernel
def _sum_multipliers(multipliers: LagrangeMultipliers) -> float:
    total = 0.0
    for clique in range(1, multipliers.clique_count[0]):
        total += multipliers.values[clique]
    return total


@inline_kernel
def _find_conflict(tables: Tables, states: np.ndarray, grounding: np.ndarray) -> int:
    """Convert `states` to `grounding`. Return the first node in tree order that has a conflict, or -1."""
    query, tree, boxes, _ = tables
    grounding.fill(MISSING)
    conflict_node = -1
    for node in range(len(states) - 1, -1, -1):
        box = get_box(states[node], boxes)
        if not is_feasible(query, boxes, grounding, tree.nodes[node], box):
            conflict_node = node
        grounding[tree.nodes[node]] = box
    return conflict_node


@inline_kernel
def _push_branch(tables: Tables, workspace: Workspace, depth: int, node: int, box: int) -> None:
    """Fix `node` to `box`, and forbid the boxes that conflict with it for the rest of its group."""
    workspace.decisions[depth, 0], workspace.decisions[depth, 1] = node, box
    groups, boxes, depths = workspace.multipliers.groups, tables.boxes, workspace.forbidden_depths
    for state in range(len(boxes) + 1):
        conflicts = has_conflict(boxes, box, get_box(state, boxes), tables.query.max_overlap)
        for other in range(len(groups)):
            if (state != box) if other == node else (conflicts and groups[other] == groups[node]):
                depths[other, state] = min(depths[other, state], depth + 1)


@inline_kernel
def _pop_branch(workspace: Workspace, depth: int) -> None:
    """Undo the decision at `depth`, and forbid its box for its node."""
    depths = workspace.forbidden_depths.reshape(-1)
    for index in range(len(depths)):
        depths[index] = ALLOWED if depths[index] > depth else depths[index]
    workspace.forbidden_depths[workspace.decisions[depth, 0], workspace.decisions[depth, 1]] = depth


@inline_kernel
def _update_unary_scores(photo: Photo, query: Query, workspace: Workspace) -> None:
    """Set `buckets.unary` to the original scores minus the multipliers, and to -inf where forbidden."""
    multipliers, box_count = workspace.multipliers, len(photo.boxes)
    for node, group in enumerate(multipliers.groups):
        if _has_multipliers(multipliers, node):
            query_node = workspace.tree.nodes[node]
            for state in range(box_count + 1):
                score = (
                    photo.unary[query_node, state] if state < box_count else query.node_missing[query_node]
                )
                penalized = score - multipliers.values[np.uintp(multipliers.cliques[group, state])]
                is_allowed = workspace.forbidden_depths[node, state] == ALLOWED
                workspace.buckets.unary[node, state] = penalized if is_allowed else -np.inf


@kernel
def _search_photo(batch: Batch, row: int, workspace: Workspace) -> tuple[float, float]:
    """Write the grounding of `row`. Return its score and an upper bound."""
    query, photo, threshold, grounding = unpack_row(batch, row)
    tables = Tables(query, workspace.tree, photo.boxes, workspace.cache)
    buckets, multipliers, stack = workspace.buckets, workspace.multipliers, workspace.stack
    states, candidate = stack.states, workspace.incumbent.candidate
    initialize_buckets(tables, buckets, photo)
    _reset_multipliers(tables, multipliers)
    workspace.forbidden_depths.fill(ALLOWED)
    best_score, root_bound = -np.inf, np.inf
    depth, remaining_steps, is_first_pass = 0, ROOT_STEP_COUNT, True
    while True:
        # Solve the Lagrangian relaxation of the current branch.
        multiplier_sum = _sum_multipliers(multipliers)
        target = max(best_score + GAP_TOLERANCE, threshold) - multiplier_sum
        value = run_upward_pass(tables, buckets, target, 0.0, is_first_pass)
        if is_first_pass:
            root_bound, is_first_pass = value, False
        conflict_node = -1
        if value > target:
            value = search_tree(tables, buckets, stack, value, target, workspace.budget)
        is_over_budget = workspace.cache.counters[VISITED] > workspace.budget
        if value > target:
            conflict_node = _find_conflict(tables, states, candidate)
            if conflict_node < 0 or decode_greedily(tables, buckets, stack, candidate):
                best_score = update_incumbent(query, photo, workspace.incumbent, best_score, grounding)
            if depth == 0 and not is_over_budget:
                root_bound = min(root_bound, value + multiplier_sum)
        if is_over_budget:
            return best_score, root_bound

        # Close the branch, or tighten its bound by the cheapest remaining method.
        gap = value + multiplier_sum - max(best_score, threshold) if value > target else 0.0
        unused_sum = _count_clique_usage(tables, multipliers, states) if gap > GAP_TOLERANCE else 0.0
        if gap <= GAP_TOLERANCE or (conflict_node < 0 and unused_sum <= GAP_TOLERANCE):
            if depth == 0:
                return best_score, max(best_score, threshold)
            depth, remaining_steps = depth - 1, BRANCH_STEP_COUNT
            _pop_branch(workspace, depth)
        elif conflict_node >= 0 and not _has_multipliers(multipliers, conflict_node):
            _initialize_multipliers(tables, multipliers, buckets.unary, conflict_node)
        elif remaining_steps > 0 and gap < np.inf and _update_multipliers(multipliers, gap):
            remaining_steps -= 1
        elif conflict_node >= 0:
            _push_branch(tables, workspace, depth, conflict_node, states[conflict_node])
            depth, remaining_steps = depth + 1, BRANCH_STEP_COUNT
        else:
            _zero_unused_multipliers(multipliers)
        _update_unary_scores(photo, query, workspace)


@jit
def search_photos(batch: Batch, workspace: Workspace) -> None:
    for row in batch.rows:
        if load_photo(batch, row):
            batch.results.scores[row], batch.results.bounds[row] = _search_photo(batch, row, workspace)
