"""Sum-product inference in one photo: the partition function and each node's marginal distribution."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float64

from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.core.errors import InputError
from sg_retrieval.inference.factors.dense import PairTables, PhotoFactors
from sg_retrieval.inference.problem import Candidates, Query
from sg_retrieval.inference.solvers.elimination import compute_elimination_order

# Maximum joint states of a node and its context. Admits treewidth 2 at 1,000 boxes, and 3 at 150.
EXACT_BUDGET = 2**30
# Sums over more joint states use a matrix product, which is faster than log-sum-exp but can underflow.
MAX_LOG_DOMAIN_STATES = 2**16
# Every pair of nodes has a dense float64 table. These limit the time and the memory (1 GiB) of the tables.
MAX_PAIR_COUNT = 2048
MAX_TABLE_ENTRIES = 2**27
MAX_ITERATIONS = 200
CONVERGENCE_TOLERANCE = 1e-7


class Marginals(NamedTuple):
    log_partition: float
    """log Z: the log of the sum of exp(score) over all groundings."""
    probabilities: Float64[np.ndarray, "nodes states"]
    """One column per box, and a last column for MISSING. All are 0 if no grounding is feasible."""
    exact: bool
    """If False, the other fields are estimates from loopy belief propagation."""


class Factor(NamedTuple):
    nodes: tuple[int, ...]
    """In ascending order, one per axis of `scores`."""
    scores: np.ndarray


def sum_product(query: Query, candidates: Candidates, photo: int, budget: int = EXACT_BUDGET) -> Marginals:
    """Compute log Z and the marginals of `query` in one photo.

    Args:
        query: The CRF's structure and edge parameters. Exclusive nodes count as neighbors.
        candidates: The boxes and unary terms of the photos.
        photo: An index into the photos of `candidates`.
        budget: Variable elimination is used if no node and its context have more joint states than this.
            Otherwise the result is approximate.
    """
    photo_factors = PhotoFactors(query, candidates, photo)
    unary, pair_count = photo_factors.unary, photo_factors.count_pairs()
    state_count = unary.shape[1]
    if pair_count > (max_pair_count := min(MAX_PAIR_COUNT, MAX_TABLE_ENTRIES // state_count**2)):
        raise InputError(
            f"query has {pair_count:,} pairs of nodes that share an edge or a group, but sum_product "
            f"supports {max_pair_count:,} with {state_count - 1:,} boxes. Use fewer nodes, edges or boxes."
        )
    tables = photo_factors.compute_pair_tables()
    contexts = compute_elimination_order(len(unary), tables)
    exact = all(state_count ** (len(context) + 1) <= budget for context in contexts.values())
    if exact:
        factors = [Factor((node,), scores) for node, scores in enumerate(unary)]
        log_partition, beliefs = _run_elimination([*factors, *map(Factor._make, tables.items())], contexts)
    else:
        log_partition, beliefs = _run_belief_propagation(unary, tables)
    probabilities = np.array([_compute_softmax(scores) for scores in beliefs]).reshape(unary.shape)
    return Marginals(log_partition, probabilities * (log_partition > -np.inf), exact)


def _compute_shifted_exp(scores: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return exp(scores - shift) and shift, the maximum of `scores` over `axes` (0 where that is -inf)."""
    shift = np.nan_to_num(scores.max(axis=axes, keepdims=True), neginf=0)
    return np.exp(scores - shift), shift


def _compute_log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)


def _compute_logsumexp(scores: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    values, shift = _compute_shifted_exp(scores, axes)
    return _compute_log(values.sum(axis=axes)) + shift.squeeze(axes)


def _compute_softmax(scores: np.ndarray) -> np.ndarray:
    """Return all zeros if every score is -inf."""
    values, _ = _compute_shifted_exp(scores, (0,))
    return values / max(values.sum(), 1)


def _marginalize_factors(factors: Sequence[Factor], retained_nodes: set[int]) -> Factor:
    """Return the log of the product of `factors`, summed over every node outside `retained_nodes`."""
    check_cancelled()
    sizes = {node: size for nodes, scores in factors for node, size in zip(nodes, scores.shape, strict=True)}
    scope = sorted(sizes)
    summed_axes = tuple(axis for axis, node in enumerate(scope) if node not in retained_nodes)
    output_nodes = tuple(node for node in scope if node in retained_nodes)
    aligned = [
        scores.reshape([sizes[node] if node in nodes else 1 for node in scope]) for nodes, scores in factors
    ]
    if math.prod(sizes.values()) <= MAX_LOG_DOMAIN_STATES:
        return Factor(output_nodes, _compute_logsumexp(sum(aligned, np.zeros(())), summed_axes))
    operands: list[Any] = []
    shifts = np.zeros(())
    for (nodes, scores), aligned_scores in zip(factors, aligned, strict=True):
        values, shift = _compute_shifted_exp(aligned_scores, summed_axes)
        operands += [values.reshape(scores.shape), [scope.index(node) for node in nodes]]
        shifts = shifts + shift.squeeze(summed_axes)
    total = np.einsum(*operands, [scope.index(node) for node in output_nodes], optimize=True)
    return Factor(output_nodes, _compute_log(total) + shifts)


def _run_elimination(factors: list[Factor], contexts: dict[int, set[int]]) -> tuple[float, list[np.ndarray]]:
    """Return log Z and each node's log belief, by an upward and a downward pass over the bucket tree."""
    positions = {node: position for position, node in enumerate(contexts)}
    buckets: dict[int, list[Factor]] = defaultdict(list)
    children: dict[int, list[int]] = defaultdict(list)
    for factor in factors:
        buckets[min(factor.nodes, key=positions.__getitem__)].append(factor)
    upward_messages: dict[int, Factor] = {}
    log_partition = 0.0
    for node, context in contexts.items():
        child_messages = (upward_messages[child] for child in children[node])
        upward_messages[node] = _marginalize_factors([*buckets[node], *child_messages], context)
        if context:
            children[min(context, key=positions.__getitem__)].append(node)
        else:
            log_partition += float(upward_messages[node].scores)

    beliefs = {}
    for node in reversed(contexts):
        incoming = {child: upward_messages[child] for child in children[node]}
        beliefs[node] = _marginalize_factors([*buckets[node], *incoming.values()], {node}).scores
        for child in incoming:
            sibling_messages = (message for sender, message in incoming.items() if sender != child)
            buckets[child].append(_marginalize_factors([*buckets[node], *sibling_messages], contexts[child]))
    return log_partition, [beliefs[node] for node in sorted(beliefs)]


def _run_belief_propagation(
    unary: Float64[np.ndarray, "nodes states"], tables: PairTables
) -> tuple[float, list[np.ndarray]]:
    """Return the Bethe estimate of log Z and each node's log belief, by damped loopy sum-product."""
    potentials, log_partition = {}, 0.0
    for (first, second), table in tables.items():
        values, shift = _compute_shifted_exp(table, (0, 1))
        potentials[first, second], potentials[second, first] = values, values.T
        log_partition += shift.item()
    neighbors = [
        [sender for sender, receiver in potentials if receiver == node] for node in range(len(unary))
    ]
    messages = {direction: np.full(unary.shape[1], -math.log(unary.shape[1])) for direction in potentials}

    def compute_belief(node: int, excluded: int | None = None) -> np.ndarray:
        return unary[node] + sum(messages[sender, node] for sender in neighbors[node] if sender != excluded)

    def compute_message(sender: int, receiver: int) -> np.ndarray:
        values, shift = _compute_shifted_exp(compute_belief(sender, receiver), (0,))
        return _compute_log(values @ potentials[sender, receiver]) + shift

    for _ in range(MAX_ITERATIONS):
        check_cancelled()
        max_change = 0.0
        for direction, message in messages.items():
            updated, previous = _compute_softmax(compute_message(*direction)), np.exp(message)
            messages[direction] = _compute_log((updated + previous) / 2)
            max_change = max(max_change, np.abs(updated - previous).max())
        if max_change < CONVERGENCE_TOLERANCE:
            break

    beliefs = [compute_belief(node) for node in range(len(unary))]
    pair_beliefs = (
        compute_message(first, second) + compute_belief(second, first) for first, second in tables
    )
    log_partition += sum(float(_compute_logsumexp(scores, (0,))) for scores in pair_beliefs)
    log_normalizers = [float(_compute_logsumexp(scores, (0,))) for scores in beliefs]
    if -np.inf in (log_partition, *log_normalizers):
        return -np.inf, beliefs
    degrees = map(len, neighbors)
    correction = sum((1 - degree) * value for degree, value in zip(degrees, log_normalizers, strict=True))
    return log_partition + correction, beliefs
