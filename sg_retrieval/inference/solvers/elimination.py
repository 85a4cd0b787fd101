"""The min-fill elimination order of a query's graph, and the pseudo tree that it induces."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from sg_retrieval.inference.problem import Query

# The parent of every root. It indexes the last entry, so arrays indexed by parent have one extra entry.
VIRTUAL_ROOT = -1


class PseudoTree(NamedTuple):
    """A forest in which every edge of the query joins a node to one of its ancestors.

    Given the states of a node and its ancestors, its children's subtrees are independent. Nodes are numbered
    in depth-first order. A *pair* merges all edges between one ancestor and one descendant.
    """

    nodes: Int32[np.ndarray, " nodes"]
    """The index of each node in the query."""
    parents: Int32[np.ndarray, " nodes"]
    subtree_ends: Int32[np.ndarray, " nodes+1"]
    """The subtree of node n is `range(n, subtree_ends[n])`."""
    contexts: Int32[np.ndarray, " members"]
    context_offsets: Int32[np.ndarray, " nodes+1"]
    """The subtree of n has edges to the ancestors `contexts[context_offsets[n] : context_offsets[n + 1]]`."""
    ancestors: Int32[np.ndarray, " pairs"]
    descendants: Int32[np.ndarray, " pairs"]
    pair_offsets: Int32[np.ndarray, " nodes+1"]
    """Node n is the descendant in the pairs `range(pair_offsets[n], pair_offsets[n + 1])`."""
    incoming: Int32[np.ndarray, " pairs"]
    incoming_offsets: Int32[np.ndarray, " nodes+1"]
    """Node n is the ancestor in the pairs `incoming[incoming_offsets[n] : incoming_offsets[n + 1]]`."""
    edges: Int32[np.ndarray, " edges"]
    edge_offsets: Int32[np.ndarray, " pairs+1"]
    """Pair p merges the query's edges `edges[edge_offsets[p] : edge_offsets[p + 1]]`."""


def compute_elimination_order(node_count: int, edges: Iterable[tuple[int, int]]) -> dict[int, set[int]]:
    """Map each node, in min-fill order, to its context: its neighbors at the time of its elimination."""
    neighbors: dict[int, set[int]] = {node: set() for node in range(node_count)}
    for first, second in edges:
        neighbors[first].add(second)
        neighbors[second].add(first)
    degrees = [len(neighbors[node]) for node in range(node_count)]
    # Bitmasks of `neighbors` make the fill count linear in a node's degree, not quadratic.
    masks = [sum(1 << other for other in neighbors[node]) for node in range(node_count)]

    def compute_cost(node: int) -> tuple[int, int]:
        fill_count = sum((masks[node] & ~masks[other]).bit_count() - 1 for other in neighbors[node]) // 2
        return fill_count, degrees[node]

    costs = {node: compute_cost(node) for node in neighbors}
    contexts = {}
    while costs:
        node = min(costs, key=costs.__getitem__)
        fill_count, _ = costs.pop(node)
        contexts[node] = context = neighbors.pop(node)
        for other in context:
            neighbors[other] = (neighbors[other] | context) - {node, other}
            masks[other] = (masks[other] | masks[node]) & ~(1 << node | 1 << other)
        affected = context.union(*(neighbors[other] for other in context)) if fill_count else context
        costs.update((other, compute_cost(other)) for other in affected)
    return contexts


def _compute_parents(contexts: dict[int, set[int]]) -> dict[int, int]:
    """Map each node, in depth-first order, to its parent: the first node of its context to be eliminated."""
    positions = {node: position for position, node in enumerate(contexts)}
    children = defaultdict(list)
    for node, context in contexts.items():
        children[min(context, key=positions.__getitem__, default=VIRTUAL_ROOT)].append(node)
    parents, stack = {}, [(root, VIRTUAL_ROOT) for root in children[VIRTUAL_ROOT]]
    while stack:
        node, parents[node] = stack.pop()
        stack += [(child, node) for child in children[node]]
    return parents


def _compute_offsets(sorted_nodes: Sequence[int], node_count: int) -> list[int]:
    """Return the index at which each node's run starts in `sorted_nodes`, followed by its length."""
    return [bisect_left(sorted_nodes, node) for node in range(node_count + 1)]


@lru_cache(maxsize=64)
def _build_pseudo_tree(node_count: int, query_edges: tuple[tuple[int, int], ...]) -> PseudoTree:
    contexts = compute_elimination_order(node_count, query_edges)
    query_parents = _compute_parents(contexts)
    tree_indices = {node: index for index, node in enumerate(query_parents)} | {VIRTUAL_ROOT: VIRTUAL_ROOT}
    parents = [tree_indices[parent] for parent in query_parents.values()]
    subtree_ends = [*range(1, node_count + 1), node_count]
    for node in reversed(range(node_count)):
        subtree_ends[parents[node]] = max(subtree_ends[parents[node]], subtree_ends[node])

    edges_by_pair = defaultdict(list)
    for edge, (subject, object_) in enumerate(query_edges):
        ancestor, descendant = sorted((tree_indices[subject], tree_indices[object_]))
        edges_by_pair[descendant, ancestor].append(edge)
    # A node with no edge to an ancestor still needs a pair, to send its message to its parent.
    connected = {descendant for descendant, _ in edges_by_pair}
    empty_pairs = [
        (node, parent)
        for node, parent in enumerate(parents)
        if parent != VIRTUAL_ROOT and node not in connected
    ]
    pairs = sorted([*edges_by_pair, *empty_pairs])
    descendants, ancestors = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    fields = {
        "nodes": list(query_parents),
        "parents": parents,
        "subtree_ends": subtree_ends,
        "contexts": [tree_indices[member] for node in query_parents for member in contexts[node]],
        "context_offsets": [0, *accumulate(len(contexts[node]) for node in query_parents)],
        "ancestors": ancestors,
        "descendants": descendants,
        "pair_offsets": _compute_offsets(descendants, node_count),
        "incoming": sorted(range(len(pairs)), key=ancestors.__getitem__),
        "incoming_offsets": _compute_offsets(sorted(ancestors), node_count),
        "edges": [edge for pair in pairs for edge in edges_by_pair[pair]],
        "edge_offsets": [0, *accumulate(len(edges_by_pair[pair]) for pair in pairs)],
    }
    return PseudoTree(**{name: np.array(values, np.int32) for name, values in fields.items()})


def get_pseudo_tree(query: Query) -> PseudoTree:
    """Return the pseudo tree of the edges of `query`, from a cache if possible. Groups are ignored."""
    return _build_pseudo_tree(len(query.node_missing), tuple(map(tuple, query.edges.tolist())))
