"""Dispatch on `Query.edge_form`. Solvers access edges only through this module.

The parameter row of every compiled edge form starts with an upper bound on its score.
"""

import math

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.jit import inline_kernel, jit
from sg_retrieval.inference.factors import mixture, network, table
from sg_retrieval.inference.factors.mixture import UPPER_BOUND, add_mixture_scores
from sg_retrieval.inference.factors.network import add_network_scores
from sg_retrieval.inference.factors.table import add_table_scores
from sg_retrieval.inference.problem import (
    FUNCTION,
    MIXTURE,
    NETWORK,
    TABLE,
    Candidates,
    Query,
    validate_candidates,
    validate_query,
)
from sg_retrieval.inference.simd import pack_columns


def _validate_edge_parameters(edge_form: int, parameters: np.ndarray, field_count: int) -> None:
    if edge_form not in (MIXTURE, NETWORK, TABLE, FUNCTION):
        raise ValueError(f"edge_form must be MIXTURE, NETWORK, TABLE or FUNCTION, got {edge_form}.")
    if not len(parameters):
        return
    if edge_form == FUNCTION:
        if parameters.shape[1] != 1 or not all(map(callable, parameters.flat)):
            raise ValueError("edge_parameters of FUNCTION edges must come from pack_functions.")
        return
    if edge_form == TABLE:
        box_count = math.isqrt(max(parameters.shape[1] - table.HEADER_SIZE, 0))
        if not box_count or (parameters[:, table.BOX_COUNT] != box_count).any():
            raise ValueError("edge_parameters of TABLE edges must come from pack_table.")
        if field_count <= table.INDEX_FIELD:
            raise ValueError("The boxes of TABLE edges must come from append_index_field.")
        return
    if edge_form == NETWORK:
        if parameters.shape[1] < network.HEADER_SIZE:
            raise ValueError("edge_parameters of NETWORK edges must come from pack_networks.")
        return
    max_components = (parameters.shape[1] - mixture.HEADER_SIZE) // mixture.BLOCK_SIZE
    counts = parameters[:, mixture.COMPONENT_COUNT : mixture.COMPONENT_COUNT + 1]
    if max_components < 1 or counts.min() < 1 or counts.max() > max_components:
        raise ValueError("edge_parameters of MIXTURE edges must come from pack_mixture.")


def validate_problem(query: Query, candidates: Candidates) -> tuple[Query, Candidates]:
    """Return `query` and `candidates` in a form that is safe for compiled code, which checks no bounds."""
    candidates = validate_candidates(candidates)
    query = validate_query(query, len(candidates.term_scores))
    _validate_edge_parameters(query.edge_form, query.edge_parameters, candidates.boxes.shape[1])
    return query, candidates


@inline_kernel
def add_edge_scores(
    query: Query,
    edge: int,
    fixed_box: Float32[np.ndarray, " fields"],
    fixed_is_subject: bool,
    columns: Float32[np.ndarray, "fields capacity"],
    count: int,
    totals: Float32[np.ndarray, " capacity"],
) -> None:
    """Add to `totals[i]` the score of `edge` between `fixed_box` and `columns[:, i]`, for each i < `count`.

    `columns` and `totals` must be padded to a multiple of LANES. The padding of `totals` is overwritten.
    """
    parameters = query.edge_parameters[edge]
    if query.edge_form == MIXTURE:
        add_mixture_scores(parameters, fixed_box, fixed_is_subject, columns, count, totals)
    elif query.edge_form == NETWORK:
        add_network_scores(parameters, fixed_box, fixed_is_subject, columns, count, totals)
    else:
        add_table_scores(parameters, fixed_box, fixed_is_subject, columns, count, totals)


@inline_kernel
def get_edge_bound(query: Query, edge: int) -> float:
    """Return an upper bound on the score of `edge` in any grounding, including MISSING endpoints."""
    upper_bound = query.edge_parameters[edge, UPPER_BOUND]
    if max(query.node_missing[query.edges[edge, 0]], query.node_missing[query.edges[edge, 1]]) > -np.inf:
        return max(upper_bound, query.edge_missing[edge])
    return upper_bound


@jit
def _fill_edge_table(
    query: Query, edge: int, subjects: np.ndarray, columns: np.ndarray, scores: np.ndarray
) -> None:
    for row in range(len(subjects)):
        add_edge_scores(query, edge, subjects[row], True, columns, scores.shape[1], scores[row])


def compute_edge_table(
    query: Query,
    edge: int,
    subjects: Float32[np.ndarray, "subjects fields"],
    objects: Float32[np.ndarray, "objects fields"],
) -> Float32[np.ndarray, "subjects objects"]:
    """Return the score of `edge` for every combination of a box in `subjects` and a box in `objects`."""
    if query.edge_form == FUNCTION:
        # A module-level import would make it part of the key of the compiled code.
        from sg_retrieval.inference.factors.function import compute_function_table

        return compute_function_table(query.edge_parameters[edge, 0], subjects, objects)
    columns = pack_columns(objects)
    scores = np.zeros((len(subjects), columns.shape[1]), np.float32)
    _fill_edge_table(query, edge, np.array(subjects, np.float32, order="C"), columns, scores)
    return scores[:, : len(objects)]
